"""The part of `jaxrl eval` that is for language models."""

import dataclasses
import functools
import json
import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from absl import flags

import jaxrl
from jaxrl import envs, llm
from jaxrl.core import ConfigError, JaxrlError
from jaxrl.core.family import EvalRequest, family_of
from jaxrl.core.problem import task_options
from jaxrl.experiments.cli import eval_data
from jaxrl.experiments.cli.tasks import find_task, reward_option
from jaxrl.llm.family import FAMILY
from jaxrl.llm.tasks import overlap
from jaxrl.reporting.model_scores import ModelScores, checked_target, write_scores
from jaxrl.storage.paths import ADAPTER_FOLDER, CONFIG_FILE

_AS_THEY_ARE = (
    *("num_samples", "max_new_tokens", "chat", "chat_template_kwargs", "system", "loss"),
    *("max_length", "skip_long", "dtype", "revision"),
)
_SAMPLING, _UNMASKING = ("temperature", "top_k", "top_p"), ("steps", "block_length", "order")
FLAGS = ("data", "out", "overwrite", *_AS_THEY_ARE, *_SAMPLING, *_UNMASKING)
"""Those that only a language model takes."""

_WEIGHTS = "reward_weights"
_OF_RUNS = ("algo", "physics", "alpha", "best")
_logger = logging.getLogger("jaxrl")


def define_flags(values: flags.FlagValues) -> None:
    """Adds those flags."""
    string, integer, number, boolean = (
        functools.partial(define, default=None, flag_values=values)
        for define in (
            flags.DEFINE_string,
            flags.DEFINE_integer,
            flags.DEFINE_float,
            flags.DEFINE_bool,
        )
    )
    string("model", help="A language model's folder or hub name, in place of a run directory.")
    string("data", help="A file of examples, or a corpus, to score it on. All of it is scored.")
    string("out", help="A .json file for its replies and scores, which `jaxrl report` compares.")
    boolean("overwrite", help="Replace that file, if it holds scores already.")
    integer("num_samples", help="Its replies to each prompt. Several give pass@k. [1]")
    number("temperature", help="Divides its logits. [0 for one sample with no other cut, else 1]")
    integer("top_k", help="Draw from so many of the likeliest tokens.")
    number("top_p", help="Draw from the fewest tokens that have this probability. [1]")
    integer("max_new_tokens", help="The most tokens in a reply. [the run's, or 256]")
    string("system", help="A system message, for prompts that have none. [the chat template's]")
    boolean("chat", help="Use the chat template. [as the run did, or if there is one]")
    string("chat_template_kwargs", help="The chat template's options, as a JSON object.")
    integer("steps", help="The passes of a diffusion model. [the run's, or one for each token]")
    integer("block_length", help="It fills blocks of so many tokens left to right. [one block]")
    string("order", help="What it reveals first: confidence, entropy or random. [confidence]")
    boolean("loss", help="Give the loss on the examples' completions. [if nothing else is scored]")
    integer("max_length", help="The most tokens of a prompt and its reply. [the model's]")
    boolean("skip_long", help="Count longer examples at the worst score, and do not refuse them.")
    string("dtype", help="The language model's: float32 or bfloat16. [the run's, or float32]")
    string("revision", help="A branch, tag or commit of --model on the hub. [main]")


def score_checkpoint(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    """Prints the scores of `--model`."""
    if given := [*arguments, *(f"--{name}" for name in _OF_RUNS if values[name].present)]:
        raise ConfigError(f"--model takes the place of a run directory, so leave {given[0]} out.")
    if not (values.env or values.data):
        raise ConfigError("Name what to score --model on: --data=FILE, or a text task with --env.")
    task = file_task(values, {}) if values.data else _named_task(values)
    options = settings(values, task)
    if unmasking := options.get("unmasking"):
        options["unmasking"] = llm.Unmasking(**unmasking)
    scores = llm.score_model(
        values.model,
        task,
        examples=values.episodes if values["episodes"].present else None,
        seed=values.seed,
        trained_on=_training_of_folder(Path(values.model).expanduser()),
        **options,
    )
    saved = save([scores], values)
    if values.json:
        numbers = {name: x if math.isfinite(x) else None for name, x in scores.numbers().items()}
        print(json.dumps({"model": values.model, **numbers, **details(scores)}))
    else:
        print(f"{scores}{saved}")
    replies = sum(len(prompt.replies) for prompt in scores.prompts)
    if 2 * (failed := scores.metrics.get("eval/nonfinite_episodes", 0)) > replies:
        raise JaxrlError(f"{failed:,} of {replies:,} replies failed, so these scores mean little.")


def settings(values: flags.FlagValues, task: llm.TextTask) -> dict[str, Any]:
    """The keywords of `llm.score_model` that flags give. It checks `--out` before any work."""
    if values.out is not None:
        checked_target(values.out, overwrite=bool(values.overwrite))
    elif values.overwrite:
        raise ConfigError("--overwrite replaces the file that --out names, so it needs --out.")
    for example in (x for x in task.held_out if values.loss and not x.has_completion):
        raise ConfigError(f"In {example.origin}: there is no completion, which --loss needs.")
    found, sampling, unmasking = (
        {name: values[name].value for name in names if values[name].value is not None}
        for names in (_AS_THEY_ARE, _SAMPLING, _UNMASKING)
    )
    is_sampled = sampling or (values.num_samples or 1) > 1 or not values.deterministic
    if values["deterministic"].present and values.deterministic and is_sampled:
        sampling["temperature"] = sampling.get("temperature", 0.0)
    if is_sampled or values.out:  # So a measure that draws no replies refuses --out too.
        found["sampling"] = llm.Sampling(temperature=float(bool(is_sampled))).replace(**sampling)
    return found | {"progress": values.progress} | ({"unmasking": unmasking} if unmasking else {})


def file_task(values: flags.FlagValues, inherited: Mapping[str, Any]) -> llm.TextTask:
    """Every row of `--data`, held out. A run that trained on a file says how to read this one."""
    task: llm.TextTask = eval_data.data_problem(FAMILY, values, inherited, FLAGS)
    return task.with_examples([], task.held_out)


def is_for(result: jaxrl.Result) -> bool:
    """Whether a sweep trained language models."""
    return family_of(result.config["env"]) is FAMILY


def completed(
    requests: list[EvalRequest], tasks: list[Any], result: jaxrl.Result, values: flags.FlagValues
) -> list[EvalRequest]:
    """With what these flags add to each run's request."""
    found, trained = [], dict[str, llm.TextTask | None]()
    for request, task, run in zip(requests, tasks, result.runs, strict=True):
        if not isinstance(task, llm.TextTask):
            raise ConfigError(f"These are language models, and {values.env} is no text task.")
        own = settings(values, task)
        if (swept := repr(task_options(run.overrides))) not in trained:
            is_own = not values.data and task.describe()["train"] == result.config["env"]["train"]
            trained[swept] = origin = task if is_own else training_task(result, run)
            if result.is_best and values.data and origin:
                _warn_if_they_chose(task, origin)
        count = request.episodes if values["episodes"].present else len(task.held_out)
        own["trained_on"], metric = trained[swept], request.metric
        if values.data:
            can_score = task.reward or task.environment or all(x.answers for x in task.held_out)
            metric = "eval/reward" if can_score else "eval/loss"
        found.append(dataclasses.replace(request, episodes=count, metric=metric, settings=own))
    return found


def training_task(result: jaxrl.Result, run: jaxrl.Run) -> llm.TextTask | None:
    """The examples that a run trained on, if they can be had again without the user's code."""
    recorded = result.config["env"]
    if not result.config["built_in_task"]:
        return None
    code, options = FAMILY.code_options, eval_data.options_of(result, run)
    options = {k: x for k, x in options.items() if k not in code and not k.startswith("reward")}
    try:
        task: llm.TextTask = envs.make(recorded["name"], **options)
    except JaxrlError as error:
        _logger.warning("The run's training examples cannot be read. %s", error)
        return None
    is_swept = task_options(run.overrides) and ("environment" in recorded) == bool(task.environment)
    if is_swept or task.describe()["train"] == recorded["train"]:
        return task
    _logger.warning("The run's training examples cannot be made again as they were.")
    return None


def _warn_if_they_chose(task: llm.TextTask, trained: llm.TextTask) -> None:
    """The prompts that chose a best policy flatter it."""
    if count := sum(overlap.is_among(task.held_out, trained.held_out, None)):
        _logger.warning(
            "The run held out %d of these prompts, and may have chosen its best policy on them.",
            count,
        )


def named(scores: ModelScores, result: jaxrl.Result, run: jaxrl.Run) -> ModelScores:
    """With the run that its policy comes from."""
    steps = run.best_step if result.is_best else run.steps
    own = {"run": run.run, "seed": run.seed, "overrides": run.overrides, "steps": steps}
    name = f"{'The best policy of run' if result.is_best else 'Run'} {run.run} of {result.workdir}"
    return dataclasses.replace(scores, model=scores.model | own | {"name": name})


def details(scores: ModelScores) -> dict[str, Any]:
    """What `--json` adds to the means."""
    intervals = {
        f"eval/{name}": [x.low, x.high] if x.high > x.low else None
        for name, x in scores.estimates().items()
    }
    seen = [prompt.is_trained_on for prompt in scores.prompts]
    trained_on = None if None in seen else seen.count(True)
    return {"examples": len(seen), "trained_on": trained_on, "intervals_over_prompts": intervals}


def save(models: Sequence[ModelScores], values: flags.FlagValues) -> str:
    """Writes any `--out`, and returns the line that says so."""
    if values.out is None:
        return ""
    return f"\nWrote {write_scores(models, values.out, overwrite=bool(values.overwrite))}"


def _named_task(values: flags.FlagValues) -> llm.TextTask:
    name = find_task(values.env)
    changes, takes_reward = _task_changes(name, values), name == "Data"
    weights = None if takes_reward else changes.pop(_WEIGHTS, None)
    changes |= reward_option(values.reward) if takes_reward else {}
    if not isinstance(task := envs.make(name, **changes), llm.TextTask):
        raise ConfigError(f"--model is a language model, and {values.env} is no text task.")
    if values.reward and not takes_reward:
        if task.environment:
            raise ConfigError(f"{task.name} gives its own rewards, so leave --reward out.")
        task.reward = values.reward
    if weights is not None:
        task.reward_weights = weights
    return task


def _task_changes(task: Any, values: flags.FlagValues) -> dict[str, Any]:
    return eval_data.task_changes(task, values, FLAGS, {_WEIGHTS: tuple[float, ...] | None})


def _training_of_folder(folder: Path) -> llm.TextTask | None:
    """That of the run whose model, best model or adapter this is, if it is one."""
    folder = folder.resolve()
    folder = folder.parent if folder.name == ADAPTER_FOLDER else folder
    for workdir in folder.parents[1:3] if folder.is_dir() else ():
        if folder.parent.name == "models" and (workdir / CONFIG_FILE).is_file():
            try:
                result = jaxrl.load_result(workdir)
            except JaxrlError:  # Another program's config.json.
                return None
            runs = (run for run in result.runs if folder.name == f"run_{run.run}")
            return next((training_task(result, run) for run in runs), None)
    return None
