"""Scores a finished policy, for `llm.evaluate` and `jaxrl eval`."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from jaxrl.core import ConfigError, Mean, Policy, checked
from jaxrl.core.family import EvalRequest, Scores
from jaxrl.core.metrics import as_tallies, to_numbers
from jaxrl.core.random_streams import MAX_SEED, Stream, stream_key
from jaxrl.llm.generation.text import checked_unmasking, reply_limit
from jaxrl.llm.generation.token_distribution import Sampling
from jaxrl.llm.generation.unmasking import Unmasking
from jaxrl.llm.tasks.task import TextTask
from jaxrl.llm.training import evaluation
from jaxrl.llm.training.dataset import Encoding, Targets, TokenizedDataset
from jaxrl.llm.training.denoising import held_out_loss
from jaxrl.llm.training.policy import LanguagePolicy
from jaxrl.llm.training.rows import Rows, token_mean
from jaxrl.llm.training.updates import log_probs_of

_BATCH_SIZE = 32
_logger = logging.getLogger("jaxrl")


def evaluate(
    policy: LanguagePolicy,
    task: TextTask,
    *,
    examples: int = 500,
    max_new_tokens: int | None = None,
    temperature: float = 0.0,
    seed: int = 0,
    max_length: int | None = None,
    skip_long: bool = False,
    unmasking: Unmasking | None = None,
) -> dict[str, float]:
    """Scores completions of held-out prompts, if the task can, and the loss on their labels."""
    count = checked("examples", examples, int, minimum=1)
    key = stream_key(checked("seed", seed, int, minimum=0, maximum=MAX_SEED), Stream.TEST)
    unmasking = checked_unmasking(policy.architecture, unmasking)
    has_completions = all(x.completion for x in (*task.train, *task.held_out))
    targets: Targets = "completion" if has_completions else None
    dataset = read_task(policy, task, targets, max_new_tokens, max_length, skip_long)
    if not (has_completions or dataset.can_score):
        raise ConfigError("This task has no completions, answers or reward function to score by.")
    model, metrics = policy.model, dict[str, Any]()

    def loss(rows: Rows) -> dict[str, Mean]:
        return {"loss": token_mean(-log_probs_of(model, rows, Sampling(), 1), rows.mask)}

    if has_completions and unmasking:
        metrics |= held_out_loss(model, dataset, count, 1)
    elif has_completions:
        metrics |= evaluation.score_targets(loss, dataset, count, _BATCH_SIZE)
    if dataset.can_score:
        metrics |= evaluation.score_completions(
            key,
            model,
            dataset,
            count=count,
            batch_size=_BATCH_SIZE,
            max_new_tokens=dataset.max_new_tokens,
            temperature=temperature,
            unmasking=unmasking,
        )
    scores = to_numbers(as_tallies(metrics))
    if dataset.can_score and "eval/reward" not in scores:
        _logger.warning(
            "There is no eval/reward: %d completions could not be scored, and no score_range says "
            "what the lowest score is.",
            scores["eval/nonfinite_episodes"],
        )
    return scores


def score_saved(
    policy: Policy, task: TextTask, request: EvalRequest, measure: Callable[..., Any] | None = None
) -> Scores:
    """By `measure(policy, task, examples=...)`, or else by `evaluate` with the run's options."""
    if not isinstance(policy, LanguagePolicy):
        raise ConfigError(f"{task.name} is a text task, and this policy is no language model.")
    options, count = request.options, checked("episodes", request.episodes, int, minimum=1)
    unmasking = None
    if stored := options.get("decoding"):
        chosen = {x: options.get(f"decoding.{x}", stored[x]) for x in vars(Unmasking())}
        unmasking = Unmasking(**chosen)
    measure = measure or functools.partial(
        evaluate,
        max_new_tokens=options["eval_max_new_tokens"] or options["max_new_tokens"],
        temperature=0.0 if request.deterministic else 1.0,
        seed=request.seed,
        max_length=options["max_length"],
        skip_long=options["skip_long"],
        unmasking=unmasking,
    )
    heading = f"{request.metric} on up to {count} held-out examples"
    return Scores(metrics=measure(policy, task, examples=count), heading=heading)


def read_task(
    policy: LanguagePolicy,
    task: TextTask,
    targets: Targets,
    max_new_tokens: int | None,
    max_length: int | None = None,
    skip_long: bool = False,
) -> TokenizedDataset:
    """A task in a policy's tokens."""
    task.refresh()
    most, has_gap = policy.architecture.max_length, not policy.architecture.causal
    limit = checked("max_new_tokens", max_new_tokens, int | None, minimum=1)
    if has_gap:
        limit = reply_limit(policy.architecture, policy.tokenizer, limit)
    encoding = Encoding(
        tokenizer=policy.tokenizer,
        targets=targets,
        chat=policy.chat,
        max_length=min(checked("max_length", max_length, int | None, minimum=2) or most, most),
        max_new_tokens=limit,
        skip_long=skip_long,
        has_gap=has_gap,
    )
    return TokenizedDataset(task, encoding)
