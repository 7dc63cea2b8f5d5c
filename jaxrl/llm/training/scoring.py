"""Scores a finished policy, for `llm.evaluate` and `jaxrl eval`."""

from collections.abc import Callable
from typing import Any

from jaxrl.core import ConfigError, Policy, checked
from jaxrl.core.family import EvalRequest, Scores
from jaxrl.core.files import PathLike
from jaxrl.llm.generation.token_distribution import Sampling
from jaxrl.llm.generation.unmasking import Unmasking
from jaxrl.llm.tasks.task import TextTask
from jaxrl.llm.training.model_scoring import score_model
from jaxrl.llm.training.policy import LanguagePolicy


def evaluate(
    policy: LanguagePolicy | PathLike,
    task: TextTask,
    *,
    examples: int = 500,
    max_new_tokens: int | None = None,
    temperature: float = 0.0,
    seed: int = 0,
    max_length: int | None = None,
    skip_long: bool = False,
    unmasking: Unmasking | None = None,
    progress: bool = True,
) -> dict[str, float]:
    """What training logs of held-out examples, for a policy or a checkpoint's folder or name.

    It scores completions, if the task can, and the loss on the examples' own. `score_model` gives
    intervals, pass@k and the replies too.
    """
    return score_model(
        policy,
        task,
        examples=checked("examples", examples, int, minimum=1),
        sampling=Sampling(temperature=temperature),
        max_new_tokens="training" if max_new_tokens is None else max_new_tokens,
        seed=seed,
        trained_on=task,
        loss=True,
        unmasking=unmasking,
        max_length=max_length,
        skip_long=skip_long,
        progress=progress,
    ).metrics


def score_saved(
    policy: Policy, task: TextTask, request: EvalRequest, measure: Callable[..., Any] | None = None
) -> Scores:
    """By `measure(policy, task, examples=...)`, or else by `score_model` with the run's options."""
    if not isinstance(policy, LanguagePolicy):
        raise ConfigError(f"{task.name} is a text task, and this policy is no language model.")
    options, count = request.options, checked("episodes", request.episodes, int, minimum=1)
    settings = dict(request.settings)
    if measure:
        if settings.keys() - {"progress", "trained_on"}:
            raise ConfigError(
                f"{request.metric} needs no replies, so it takes neither --out nor sampling flags. "
                "To score the model's replies, use --model=WORKDIR/models/run_N."
            )
        heading = f"{request.metric} on up to {count:,} held-out examples"
        return Scores(metrics=measure(policy, task, examples=count), heading=heading)
    unmasking = settings.pop("unmasking", {})
    if stored := options.get("decoding"):
        own = {x: options.get(f"decoding.{x}", stored[x]) for x in vars(Unmasking())}
        unmasking = own | unmasking
    usual = "training" if task.train else None  # A file is scored as `--model` would score it.
    defaults: dict[str, Any] = {
        "examples": count,
        "max_new_tokens": options["eval_max_new_tokens"] or options["max_new_tokens"] or usual,
        "sampling": Sampling(temperature=0.0 if request.deterministic else 1.0),
        "seed": request.seed,
        "trained_on": task,
        "loss": (request.metric == "eval/loss" and "system" not in settings) or None,
        "max_length": options["max_length"],
        "skip_long": options["skip_long"],
        "unmasking": Unmasking(**unmasking) if unmasking else None,
    }
    scored = score_model(policy, task, **defaults | settings)
    heading = f"{request.metric} on {scored.extent()}"
    return Scores(metrics=scored.numbers(), heading=heading, replies=scored)
