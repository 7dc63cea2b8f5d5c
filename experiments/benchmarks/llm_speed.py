"""`jaxrl bench llm`: sampling beside transformers and GRPO beside TRL, at equal settings."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxrl.core import JaxrlError
from jaxrl.experiments.benchmarks import Options
from jaxrl.experiments.benchmarks.peers import peer_command, refuse_tpu
from jaxrl.experiments.benchmarks.rates import ratio_cell
from jaxrl.experiments.benchmarks.workers import own_command, take_turns
from jaxrl.experiments.comparison.tables import markdown_table
from jaxrl.reporting.tables import format_number

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_USUAL = {"prompts": 32, "group_size": 1, "prompt_tokens": 32, "new_tokens": 32, "top_p": 1.0}
_GRPO = {"prompts": 4, "group_size": 8, "new_tokens": 32, "learning_rate": 1e-6, "remat": False}
# These take minutes, and their peak needs no second step.
_LONG = {"prompts": 1, "lora_rank": 16, "learning_rate": 1e-6, "remat": True, "rounds": 0}
_WORKLOADS: dict[str, dict[str, Any]] = {
    "batch": _USUAL | {"rounds": 5},
    "nucleus": _USUAL | {"top_p": 0.9, "rounds": 2},
    "groups": _USUAL | {"prompts": 4, "group_size": 8, "rounds": 2},
    "single": _USUAL | {"prompts": 1, "rounds": 3},
    "uneven": {"prompts": 128, "slots": 32, "new_tokens": 256, "rounds": 1},
    "grpo_lora": _GRPO | {"lora_rank": 16, "rounds": 3},
    "grpo_full": _GRPO | {"lora_rank": None, "rounds": 2},
    "grpo_long": _LONG | {"group_size": 4, "new_tokens": 2048},
    "sft_long": _LONG | {"group_size": 1, "new_tokens": 4000},
}
TASKS = ALLOWED_TASKS = tuple(_WORKLOADS)

_SUBJECTS = (
    *("the Moon", "bread", "chess", "the Nile", "vaccines", "jazz", "volcanoes", "the bicycle"),
    *(
        "honey bees",
        "the printing press",
        "glaciers",
        "tea",
        "the internet",
        "owls",
        "Rome",
        "salt",
    ),
)
_REQUESTS = (
    "Tell me one fact about {}.",
    "Write a short poem about {}.",
    "Give me a title for a book about {}.",
    "How would you explain {} to a child?",
    "Describe {} in one sentence.",
    "List three things that people get wrong about {}.",
    "Write a quiz question about {}.",
    "Why should I care about {}?",
)


def measure(options: Options) -> dict[str, Any]:
    """Each workload gets a new process for each library."""
    refuse_tpu()
    workloads = []
    for task in options.tasks:
        settings: dict[str, Any] = {"task": task, "model": _MODEL, **_WORKLOADS[task]}
        if options.quick:
            most = {"prompts": 4, "slots": 2, "prompt_tokens": 4, "new_tokens": 2, "rounds": 1}
            settings |= {x: min(settings[x], most[x]) for x in most if x in settings}
        sides = (_uneven_sides if task == "uneven" else _sides)(settings, options)
        workloads.append({**settings, "sides": sides})
    return {"workloads": workloads}


def merge(stored: dict[str, Any], results: dict[str, Any]) -> dict[str, Any]:
    """The results, with the stored workloads that they lack."""
    found = {x["task"]: x for x in (*stored["workloads"], *results["workloads"])}
    return results | {"workloads": [found[task] for task in TASKS if task in found]}


def tables(results: dict[str, Any]) -> str:
    """Times are medians over rounds, and rates count only the new tokens."""
    kinds: dict[str, list[dict[str, Any]]] = {}
    for workload in results["workloads"]:
        kinds.setdefault(_kind(workload), []).append(workload)
    makers = {"uneven": _uneven_table, "long": _long_table}
    return "\n\n".join(makers.get(kind, _table)(x) for kind, x in kinds.items())


def _sides(settings: dict[str, Any], options: Options) -> dict[str, Any]:
    commands = {"jaxrl": own_command("llm_worker")}
    if options.peers and settings["task"] != "sft_long":
        commands["trl" if _trains(settings) else "transformers"] = _peer(options)
    sides = take_turns(commands, settings | _inputs(settings), warm_up_rounds=0)
    if {side["score"]["tokens"] for side in sides.values()} != {_new_tokens(settings)}:
        raise JaxrlError(f"In {settings['task']}, a library had other than the tokens asked for.")
    return sides


def _uneven_sides(settings: dict[str, Any], options: Options) -> dict[str, Any]:
    """The even replies get the mean length of the uneven ones, so that prompts weigh the same."""
    chats = [request.format(subject) for subject in _SUBJECTS for request in _REQUESTS]
    settings = settings | {"chats": chats[: settings["prompts"]], "ends": True}

    def side(role: str, command: Sequence[str], **changes: Any) -> dict[str, Any]:
        return take_turns({role: command}, settings | changes, warm_up_rounds=0)

    sides = side("uneven", own := own_command("llm_worker"))
    mean = round(statistics.mean(sides["uneven"]["score"]["lengths"]))
    sides |= side("even", own, new_tokens=mean, ends=False)
    if options.peers:  # Its rate is the same for each batch, and it has nothing to compile.
        sides |= side("transformers", _peer(options), chats=chats[: settings["slots"]], rounds=0)
    return sides


def _peer(options: Options) -> tuple[str, ...]:
    return peer_command("transformers", "transformers_worker.py", options.peer_python)


def _table(workloads: list[dict[str, Any]]) -> str:
    roles, trains = " / ".join(workloads[0]["sides"]), _trains(workloads[0])
    own = ("Trained", "Seconds a GRPO step") if trains else ("Top-p", "Tokens a second")
    header = ["Prompts × completions", own[0], f"{own[1]}, {roles}"]
    rows = [[*header, "Ratio (range over rounds)", "Seconds to the first", "Peak GB"]]
    for workload in workloads:
        sides = workload["sides"].values()
        seconds = [side["round_seconds"] for side in sides]
        medians = np.array([statistics.median(x) for x in seconds])
        if trains:
            setting = f"LoRA, rank {rank}" if (rank := workload["lora_rank"]) else "All weights"
        else:
            setting, medians = f"{workload['top_p']:g}", _new_tokens(workload) / medians
        rows.append(
            [
                f"{workload['prompts']} × {workload['group_size']}",
                setting,
                " / ".join(map(format_number, medians)),
                ratio_cell(seconds[1], seconds[0], 2) if seconds[1:] else "-",
                " / ".join(f"{side['first_update_seconds']:.0f}" for side in sides),
                _peaks_cell(sides),
            ]
        )
    return markdown_table(rows)


def _uneven_table(workloads: list[dict[str, Any]]) -> str:
    (workload,) = workloads
    sides, rates = workload["sides"], {}
    for role, side in sides.items():
        seconds = side["round_seconds"] or [side["score"]["seconds"]]
        rates[role] = sum(side["score"]["lengths"]) / statistics.median(seconds)
    labels = {
        "even": "jaxrl, even",
        "uneven": "jaxrl, uneven",
        "transformers": "transformers, uneven",
    }
    header = [f"Replies, {workload['slots']} at once", "Count", "Mean tokens (range)"]
    rows = [[*header, "Useful tokens a second", "Share of jaxrl's even rate"]]
    for role in filter(sides.get, labels):
        lengths = sides[role]["score"]["lengths"]
        spread = f"{statistics.mean(lengths):.0f} ({min(lengths)} to {max(lengths)})"
        rate, share = format_number(rates[role]), f"{rates[role] / rates['even']:.0%}"
        rows.append([labels[role], str(len(lengths)), spread, rate, share])
    return markdown_table(rows)


def _long_table(workloads: list[dict[str, Any]]) -> str:
    header = ["One step", "Replies × tokens", "Peak GB, jaxrl / trl", "Share of trl's peak"]
    rows = [[*header, "Seconds to its end"]]
    for workload in workloads:
        sides = workload["sides"].values()
        own, *peer = (side["score"]["peak_bytes"] for side in sides)
        rows.append(
            [
                workload["task"].removesuffix("_long").upper(),
                f"{workload['group_size']} × {workload['new_tokens']:,}",
                _peaks_cell(sides),
                f"{own / peer[0]:.0%}" if peer else "-",
                " / ".join(f"{side['first_update_seconds']:.0f}" for side in sides),
            ]
        )
    return markdown_table(rows)


def _peaks_cell(sides: Iterable[dict[str, Any]]) -> str:
    return " / ".join(f"{side['score']['peak_bytes'] / 1e9:.2f}" for side in sides)


def _kind(workload: dict[str, Any]) -> str:
    if "slots" in workload:
        return "uneven"
    if workload.get("remat"):
        return "long"
    return "training" if _trains(workload) else "sampling"


def _inputs(settings: dict[str, Any]) -> dict[str, Any]:
    if _trains(settings):
        return {"questions": [f"What is {x} + {109 - x}?" for x in range(10, 100)]}
    shape = settings["prompts"], settings["prompt_tokens"]
    return {"tokens": np.random.default_rng(0).integers(100, 40_000, shape).tolist()}


def _trains(workload: dict[str, Any]) -> bool:
    return "learning_rate" in workload


def _new_tokens(workload: dict[str, Any]) -> int:
    return int(workload["prompts"] * workload["group_size"] * workload["new_tokens"])
