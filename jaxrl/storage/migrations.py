"""All that exists to open older stored data, so that other code sees only today's form."""

import dataclasses
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, TypeGuard

from jaxrl.core import Config, ConfigError, describe
from jaxrl.core.archive import earlier_values
from jaxrl.core.behaviour.comparison import SECTION
from jaxrl.core.config import Planned, plain
from jaxrl.core.family import DEFAULT, family_of
from jaxrl.core.problem import as_stored, public_data
from jaxrl.core.record import find_type

_LEGACY_PHYSICS, _LEGACY_ROWS = "legacy_physics", "legacy_rows"
_ANSWER_MATCH, _CHECKER = "answer_match", "checker"

# What follows is version 0.1.0 as it was. Later tasks and methods record their own.
_ENTRIES_BEFORE_CHECKSUMS = {
    "config.json": {
        *("algorithm", "env", "seeds", "sweep", "score_metric", "minimizes_score"),
        *("steps", "iterations", "machines", "batches", "format_version"),
    },
    "summary.json": {"runs", "timing", "format_version"},
}
_CONTROL_SUITE = (
    *("AcrobotSwingup", "CartpoleBalance", "CartpoleSwingup", "CheetahRun", "FingerSpin"),
    *("FingerTurnHard", "FishSwim", "HopperHop", "HopperStand", "HumanoidRun", "HumanoidStand"),
    *("PendulumSwingup", "ReacherEasy", "WalkerRun", "WalkerStand", "WalkerWalk"),
)
# Each task's episode length, and the range of its return.
_CONTROL_RANGES = {
    **dict.fromkeys(_CONTROL_SUITE, (1000, 0.0, 1000.0)),
    "CartPole-v1": (500, 0.0, 500.0),
    "CueRecall": (64, 0.0, 1.0),
    "Pendulum-v1": (200, -3255.0, 0.0),
    "FourGoals": (30, -47.5, 0.0),
    "Detour": (30, -81.0, 30.0),
    "TwoHills": (30, 0.0, 30.01),
}
_CONTROL_TASKS = (
    *("Ant-v5", "HalfCheetah-v5", "Hopper-v5", "Humanoid-v5", "Reacher-v5", "Walker2d-v5"),
    *("ThinIce", *_CONTROL_RANGES),
)
_TOP_TEXT_SCORES = {"Drafts": 5.0, "KeyDoor": 10.0, "Sokoban": 10.0, "Knapsack": None}
_ONE_ANSWER_TASKS = ("Arithmetic", "Medley", "ReasoningGym", "Sorting")
_PARSED_TASKS = (*_ONE_ANSWER_TASKS, "Countdown", "Guesses", "RunningSum", "Sudoku")
# These score a reply as they did, unless it has thoughts or marks, which no tiny model writes.
_MARKED_TASKS = ("KeyDoor", "Knapsack", "Sokoban", "Wordsmith")
_SCORED_BY = {"dco": "jaxrl.DCO", "tms": "jaxrl.TMS", "leak_attack": "jaxrl.LeakAttack"}


def upgraded(stored: Mapping[str, Any], current: Mapping[str, Any] = {}) -> dict[str, Any]:
    """A run's config as it would be written today.

    Only `current`, that of the same task today, shows whether a fix to the physics concerns it.
    """
    config = _inferred(stored) | dict(stored)
    config |= {name: completed(as_stored(stored[name])) for name in ("algorithm", "sweep")}
    config["env"] = completed_task(_with_answer_match(stored, current), current.get("env", {}))
    task, now = config["env"], current.get("env", {})
    # With that version's tokens, the checksums cover all that its way of reading rows changes.
    is_alike = all(task.get(side) == now.get(side) for side in ("train", "held_out"))
    is_alike = is_alike and stored["algorithm"].get("legacy_tokens", True)
    if is_alike and _LEGACY_ROWS in now.get("options", ()):
        task["options"] = task.get("options", {}) | {_LEGACY_ROWS: now["options"][_LEGACY_ROWS]}
    if behaviour := stored.get(SECTION):
        config[SECTION] = behaviour | {"tasks": list(map(_with_wrapped, behaviour["tasks"]))}
    return config


def completed(stored: Any) -> Any:
    """What `describe` once gave, with the options that its configs have gained since."""
    if isinstance(stored, list):
        return [completed(item) for item in stored]
    if not isinstance(stored, dict):
        return stored
    inner = {name: completed(item) for name, item in stored.items()}
    if inner.get("model") and inner.keys() >= {"architecture", "lora_rank"}:
        inner["architecture"] = None  # Beside a checkpoint, it was that of the tiny default.
    return _with_options(inner, _config_class(stored.get("type")))


def completed_task(stored: dict[str, Any], current: Mapping[str, Any] = {}) -> dict[str, Any]:
    """The same for a task's description, which keeps options without the name of their class."""
    task = {name: completed(item) for name, item in as_stored(stored).items()}
    if _LEGACY_PHYSICS in current:
        task.setdefault(_LEGACY_PHYSICS, True)
    if "privileged_keys" in current:
        task.setdefault("privileged_keys", [])
    if _ANSWER_MATCH in current:
        task.setdefault(_ANSWER_MATCH, task.get("options", {}).get(_ANSWER_MATCH, "whole"))
    if task.get("family") == "text" and task.get("options") and "path" not in task["options"]:
        task.setdefault(_CHECKER, 2)  # The questions are the same. See `corrected_checkers`.
    kind = _config_class(task.get("type"))
    if kind and task.keys() >= {"options", "constants"}:
        return _with_constants(task, kind)
    if isinstance(task.get("options"), dict) and "family" in task:
        factory = family_of(task).built_in_tasks().get(task["name"])
        if "quotes" in current.get("options", ()):  # The examples' checksums show what it changes.
            task["options"] = {"quotes": current["options"]["quotes"]} | task["options"]
        for role in ("answer", "completion", "level"):  # Its own name stood for none.
            if "held_out_path" in task["options"] and task["options"].get(f"{role}_column") == role:
                task["options"][f"{role}_column"] = None
        task["options"] = _with_options(task["options"], _if_config(factory))
    if isinstance(task.get("pixels"), dict):
        task["pixels"] = _with_options(task["pixels"], _config_class("jaxrl.Pixels"))
    return _with_options(task, kind)


def physics_options(config: Mapping[str, Any]) -> dict[str, bool]:
    """Those that simulate a run's model as it was. Fingerprints are newer than all fixes."""
    is_legacy = config["env"].get(_LEGACY_PHYSICS, SECTION not in config)
    return {_LEGACY_PHYSICS: True} if is_legacy and config["env"].get("model") else {}


def corrected_physics(stored: Mapping[str, Any], current: Mapping[str, Any]) -> Iterator[str]:
    """For a run that is older than fingerprints: the changed tasks that its config leaves out."""
    for task in () if SECTION in stored else current[SECTION]["tasks"]:
        swept = {f"the task with {task.get('swept')}": task}
        for name, described in (swept | task.get("wraps", {})).items():
            if described.get(_LEGACY_PHYSICS) is False:
                yield f"{name} had other physics in version 0.1.0, so set legacy_physics=true"


def corrected_checkers(stored: Mapping[str, Any], current: Mapping[str, Any]) -> Iterator[str]:
    """For a run on a built-in text task: whether its replies were read by an earlier checker."""
    task, algorithm = stored["env"], stored["algorithm"]
    if _CHECKER in task or _CHECKER not in current["env"]:
        return
    is_tiny = not algorithm.get("model") and "model" not in str(stored["sweep"])
    compared_tokens = task["exact"] or (
        task["exact"] is None and is_tiny and task["name"] in _ONE_ANSWER_TASKS
    )
    is_packed = task["options"].get("packs") or "bcr" in algorithm["name"].split("+")
    changed = _PARSED_TASKS if is_tiny else _PARSED_TASKS + _MARKED_TASKS
    if task["name"] in changed and (is_packed or not compared_tokens):
        yield f"{task['name']} scores the whole final answer, and this run's checker did not"


def legacy_row(row: Mapping[str, Any]) -> dict[str, Any]:
    """What version 0.1.0 read in a row of a file, as the fields of an `Example`."""
    given = {k: x for k, x in row.items() if str(x).strip() and x not in (None, []) and x == x}
    prompt, completion = given.get("prompt"), given.get("completion")
    if prompt is None and _are_messages(prompt := given.get("messages")):
        if prompt[-1]["role"] == "assistant":
            prompt, completion = prompt[:-1], prompt[-1:]
    elif prompt is None and _are_messages(given.get("chosen")):
        prompt = given["chosen"][:-1]
    prompt = prompt if _are_messages(prompt) else _legacy_text([] if prompt is None else prompt)
    answer, chosen, rejected = (
        _legacy_text(given.get(x)) for x in ("answer", "chosen", "rejected")
    )
    return {
        "prompt": prompt,
        "fields": {**row, "prompt": prompt},
        "answer": answer,
        "completion": _legacy_text(completion) or answer,
        "pair": (chosen, rejected) if chosen and rejected else None,
    }


def plans(config: Mapping[str, Any], declared: Any, steps_per_iteration: int) -> dict[str, Any]:
    """How a run's options follow the budget. An older run has only their values for its own.

    `declared` is the algorithm that the user's code makes, or else only the class.
    """
    schedule = config["schedule"]
    if "plans" in schedule:
        return dict(schedule["plans"])
    iterations = schedule["iterations"] or math.ceil(schedule["steps"] / steps_per_iteration)
    steps = schedule["steps"] or iterations * steps_per_iteration
    found = {}
    for name in schedule["options"]:
        value, default = config["algorithm"][name], getattr(declared, name, None)
        is_in_proportion = isinstance(value, float) and getattr(default, "grows", True)
        if name in schedule["varied"] and not is_in_proportion:
            if isinstance(default, Planned) and not isinstance(declared, type):
                found[name] = {"value": plain(default), **vars(default)}
                continue
            raise ConfigError(
                f"This sweep does not record the {name} of each configuration. Repeat its whole "
                "command once."
            )
        unit, budget = ("iterations", iterations) if "iterations" in name else ("steps", steps)
        found[name] = {"value": value, "budget": budget, "unit": unit, "grows": True}
    return found


def predates_checksums(file_name: str, document: Mapping[str, Any]) -> bool:
    """Whether version 0.1.0 can have written a run's config, summary or checkpointed progress."""
    if file_name == "progress.json":
        return "warnings" not in document
    return document.keys() <= _ENTRIES_BEFORE_CHECKSUMS[file_name]


def is_unknown_total(array_name: str) -> bool:
    """Whether an array that a checkpoint lacks is a task's metric, summed over an episode so far.

    It is restored as NaN, which leaves the episodes under way out of that metric's average.
    """
    return ".episode.task_totals." in array_name


def summary_matches(status: str, steps: int, last_step: int, has_failed: bool) -> bool:
    """Whether a run in a summary of version 0.1.0, which has no manifest, is a checkpoint's."""
    if status == "diverged":
        return has_failed
    return last_step == steps if status == "ok" else last_step <= steps


def has_same_weights(stored: Any, current: Any, option: str) -> bool:
    """Of two described algorithms. Before `sources`, a run recorded only its weights' checksum."""
    for name in f"{option}_checksum".split("."):
        stored, current = (x.get(name) if isinstance(x, dict) else None for x in (stored, current))
    return stored is not None and stored == current


def _inferred(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that an older config lacks."""
    is_built_in, is_cvar = _was_built_in(stored), stored.get("score_metric") == "eval/cvar"
    base = _SCORED_BY.get(stored["algorithm"].get("name"), "jaxrl.Algorithm")
    return {
        "minimizes_score": False,
        "built_in_task": is_built_in,
        "algorithm_base": "jaxrl.CVaRLearner" if is_cvar else base,
        "score_options": ["alpha", "gamma"] if is_cvar else [],
        "score_range": _range_by_name(stored["env"]) if is_built_in else None,
    }


def _was_built_in(stored: Mapping[str, Any]) -> bool:
    task = stored["env"]
    if task.get("family") == "mean_field":
        return str(task.get("type")).startswith("jaxrl.")
    if task.get("family", DEFAULT) != DEFAULT or "/" in str(task.get("name")):
        return "options" in task
    has_own_code = any(x.get("code") for x in stored.get(SECTION, {}).get("tasks", ()))
    return task.get("name") in _CONTROL_TASKS and not has_own_code


def _range_by_name(task: Mapping[str, Any]) -> list[float] | None:
    if task.get("family") == "text":
        options, top = task["options"], _TOP_TEXT_SCORES.get(task["name"], 1.0)
        if options.get("reward_function") or options.get("environment"):
            return None  # The reward is the user's.
        top = top if options.get("solver_noise") is None else 1.0
        return [0.0, top] if top else None
    length, *ends = _CONTROL_RANGES.get(task["name"], (0,))
    repeat = task.get("pixels", {}).get("action_repeat", 1)
    return ends if ends and task.get("episode_length") == math.ceil(length / repeat) else None


def _with_answer_match(stored: Mapping[str, Any], current: Mapping[str, Any]) -> dict[str, Any]:
    """A run's task. One that never compared texts with its file's answers takes either value."""
    task, algorithm, now = dict(stored["env"]), stored["algorithm"], current.get("env", {})
    options = task.get("options", {}) if task.get("family") == "text" else {}
    if "path" not in options or _ANSWER_MATCH in options:
        return task
    compared_tokens = (
        (algorithm.get("model"), options.get("exact")) in ((None, None), (None, True))
        and not (options.get("packs") or stored.get(SECTION, {}).get("algorithm"))
        and not {"bcr", "tsrl"} & set(algorithm["name"].split("+"))
    )
    had_code = options.get("reward_function") or options.get("environment")
    is_swept = any(name in str(stored["sweep"]) for name in ("model", "env."))
    if (now and _ANSWER_MATCH not in now) or ((compared_tokens or had_code) and not is_swept):
        match = now.get("options", {}).get(_ANSWER_MATCH, "final")
        task["options"] = options | {_ANSWER_MATCH: match}
    return task


def _are_messages(value: Any) -> TypeGuard[list[dict[str, Any]]]:
    return bool(value and isinstance(value, list)) and all(
        isinstance(x, dict) and isinstance(x.get("role"), str) and isinstance(x.get("content"), str)
        for x in value
    )


def _legacy_text(value: Any) -> str | None:
    if _are_messages(value) and value[-1]["role"] == "assistant":
        return str(value[-1]["content"])
    if isinstance(value, str | None):
        return value
    if not isinstance(value, int | float):
        raise ConfigError(f"version 0.1.0 could not read this row, so set {_LEGACY_ROWS}=false.")
    return json.dumps(value)


def _with_wrapped(fingerprint: dict[str, Any]) -> dict[str, Any]:
    wraps = {name: completed_task(x) for name, x in fingerprint.get("wraps", {}).items()}
    own = {"wraps": wraps, "swept": as_stored(fingerprint.get("swept"))}
    return fingerprint | {name: x for name, x in own.items() if x}


def _with_constants(task: dict[str, Any], kind: Any) -> dict[str, Any]:
    """For a problem that is a config itself, whose constants may have become options."""
    names = {field.name for field in dataclasses.fields(kind)}
    promoted = {name: x for name, x in task["constants"].items() if name in names}
    constants = as_stored(public_data(kind)) | task["constants"]
    return task | {
        "options": _with_options(promoted | task["options"], kind),
        "constants": {name: x for name, x in constants.items() if name not in names},
    }


def _config_class(name: Any) -> Any:
    return _if_config(find_type(name)) if isinstance(name, str) else None


def _if_config(kind: Any) -> Any:
    return kind if isinstance(kind, type) and issubclass(kind, Config) else None


def _with_options(stored: dict[str, Any], kind: Any) -> dict[str, Any]:
    values = earlier_values(kind) if kind else {}
    return stored | dict(as_stored(describe({x: values[x] for x in values if x not in stored})))
