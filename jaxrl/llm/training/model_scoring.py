"""Scores a checkpoint or a policy on a text task, and keeps every reply."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

import jaxrl
from jaxrl.core import ConfigError, Mean, activity, checked, describe
from jaxrl.core.files import PathLike
from jaxrl.core.metrics import as_tallies, to_numbers
from jaxrl.core.problem import as_stored
from jaxrl.core.random_streams import MAX_SEED, Stream, stream_key
from jaxrl.llm.generation.text import checked_unmasking, reply_limit
from jaxrl.llm.generation.token_distribution import Sampling
from jaxrl.llm.generation.unmasking import Unmasking
from jaxrl.llm.models.decoder import Decoder
from jaxrl.llm.tasks.conversations import with_default_system
from jaxrl.llm.tasks.examples import Example
from jaxrl.llm.tasks.task import TextTask
from jaxrl.llm.training import evaluation, packing, sizing
from jaxrl.llm.training.dataset import SHOWN, Targets, TokenizedDataset, fair_sample
from jaxrl.llm.training.denoising import held_out_loss
from jaxrl.llm.training.policy import LanguagePolicy
from jaxrl.llm.training.replies import Replies, describe_reward, describe_task, were_trained_on
from jaxrl.llm.training.rows import Rows, token_mean
from jaxrl.llm.training.subject import Subject, read_task

if TYPE_CHECKING:
    from jaxrl.reporting.model_scores import ModelScores

MAX_SAMPLES, MAX_REPLIES = 1024, 1_000_000
_logger = logging.getLogger("jaxrl")


def score_model(
    model: LanguagePolicy | PathLike,
    task: TextTask,
    *,
    whole: bool = False,
    examples: int | None = None,
    num_samples: int = 1,
    sampling: Sampling | None = None,
    max_new_tokens: int | Literal["training"] | None = None,
    seed: int = 0,
    trained_on: TextTask | None = None,
    loss: bool | None = None,
    chat: bool | None = None,
    chat_template_kwargs: Mapping[str, Any] | str | None = None,
    system: str | None = None,
    unmasking: Unmasking | None = None,
    max_length: int | None = None,
    skip_long: bool = False,
    dtype: str | None = None,
    revision: str | None = None,
    progress: bool = True,
) -> "ModelScores":
    """A model's replies to a task's held-out prompts, with their scores, pass@k and intervals.

    Args:
      model: A policy, or a checkpoint's folder or name on the hub.
      task: Such as `envs.make("Arithmetic")` or `envs.make("Data", path="test.csv")`.
      whole: Whether to score every example of the task, as a file of test examples asks for.
      examples: Scores only a fixed random sample of so many. By default it scores them all.
      num_samples: The replies to each prompt. Several give pass@k.
      sampling: By default one reply is greedy, and several are drawn at temperature 1.
      max_new_tokens: By default 256 or what the model has room for, unless an exact answer, an
        environment or a diffusion model has a length of its own. `"training"` is the default
        that training has.
      seed: Seeds the draws.
      trained_on: The task that the model trained on, to count the prompts that it has seen.
      loss: Whether to compute the loss on the examples' completions too, if they have them. By
        default it does so only if replies cannot be scored.
      chat: Whether a prompt is a message. By default, as the policy was trained, or if there is a
        chat template.
      chat_template_kwargs: The chat template's options.
      system: A system message, for the prompts that have none.
      unmasking: How a diffusion model is decoded.
      max_length: The most tokens of a prompt and its reply. By default, the model's.
      skip_long: Whether longer examples count at the worst score, and are not refused.
      dtype: `float32` or `bfloat16`. By default the policy's, or float32.
      revision: A checkpoint's branch, tag or commit on the hub.
      progress: Whether to show long work on standard error.
    """
    from jaxrl.reporting.model_scores import ModelScores  # Late, because it imports SciPy.

    if not isinstance(task, TextTask):
        raise ConfigError(f"A language model is scored on a text task, not on {task!r:.100}.")
    key = stream_key(checked("seed", seed, int, minimum=0, maximum=MAX_SEED), Stream.TEST)
    sampling = _checked_sampling(sampling, num_samples)
    trained_on = checked("trained_on", trained_on, TextTask | None)
    task.refresh()
    rows = [*task.train, *task.dropped] * checked("whole", whole, bool) + task.held_out
    count = checked("examples", examples, int | None, minimum=1) or len(rows)
    if min(count, len(rows)) * num_samples > MAX_REPLIES:
        raise ConfigError(f"That is over {MAX_REPLIES:,} replies. Lower num_samples or examples.")

    with activity.shown(checked("progress", progress, bool)):
        legacy = (task.options or {}).get("legacy_rows")  # Such rows had that version's tokens.
        subject = Subject(model, dtype, revision, chat, chat_template_kwargs, legacy)
        unmasking = checked_unmasking(subject.architecture, unmasking)
        has_loss = _has_loss(task, rows, loss, system)
        # The longest exact answer of either side sets the limit, as it does in training.
        keeps_train = not whole and (task.exact or subject.tokenizer.reads_bytes)
        keeps_train = keeps_train and all(x.answers and x.has_completion for x in task.train)
        asked = task.with_examples(task.train if keeps_train else [], _told(rows, system, chat))
        given = None if max_new_tokens == "training" else max_new_tokens
        targets: Targets = "completion" if has_loss else None
        dataset = read_task(subject, asked, targets, given, max_length, skip_long)
        limit = dataset.max_new_tokens if max_new_tokens else _usual_limit(subject, dataset)
        reward, metrics = describe_reward(task, dataset), dict[str, Any]()
        kept = Replies(dataset)
        if has_loss:
            metrics |= _loss(subject.model, dataset, count)
        if dataset.can_score:
            options: Any = {"sampling": sampling, "unmasking": unmasking, "keep": kept.add}
            options |= {"count": count, "max_new_tokens": limit, "num_samples": num_samples}
            metrics |= evaluation.score_completions(key, subject.model, dataset, **options)
        identity = subject.identity()

    places = fair_sample(asked, len(rows), count, dataset._held_out[:SHOWN])
    seen = were_trained_on(task, [rows[place] for place in places], trained_on)
    numbers = to_numbers(as_tallies(metrics))
    numbers.pop("eval/trained_on", None)
    numbers |= {"eval/trained_on": float(seen.count(True))} if any(seen) else {}
    if dataset.can_score and "eval/reward" not in numbers:
        _logger.warning(
            "There is no eval/reward: %d completions could not be scored, and no score_range says "
            "what the lowest score is.",
            numbers["eval/nonfinite_episodes"],
        )
    settings = {"num_samples": num_samples, **vars(sampling), "max_new_tokens": limit, "seed": seed}
    settings |= {"system": system, "chat_template_kwargs": subject.tokenizer.template_kwargs}
    settings |= {"chat": subject.is_chat, "dtype": subject.dtype, "jaxrl": jaxrl.__version__}
    return ModelScores(
        model=identity,
        task=describe_task(task, len(rows), whole),
        reward=reward,
        settings=as_stored(settings | (describe(unmasking) if unmasking else {})),
        ranges=kept.ranges(),
        metrics=numbers,
        prompts=[
            kept.of(place, rows[place], is_seen, num_samples)
            for place, is_seen in zip(places, seen, strict=True)
        ],
    )


def _checked_sampling(sampling: Sampling | None, samples: int) -> Sampling:
    samples = checked("num_samples", samples, int, minimum=1, maximum=MAX_SAMPLES)
    usual = Sampling(temperature=float(samples > 1))
    chosen: Sampling = checked("sampling", usual if sampling is None else sampling, Sampling)
    if samples > 1 and (chosen.temperature == 0 or chosen.top_k == 1):
        raise ConfigError(
            f"With temperature=0 or top_k=1, all num_samples={samples} replies would be the same."
        )
    return chosen


def _has_loss(task: TextTask, rows: list[Example], loss: bool | None, system: str | None) -> bool:
    has_completions = all(x.has_completion for x in rows)
    unanswered = [] if task.reward or task.environment else [x for x in rows if not x.answers]
    is_all_there_is = checked("loss", loss, bool | None) is None and len(unanswered) == len(rows)
    wanted = has_completions and bool(loss or is_all_there_is)
    if unanswered and not wanted:
        if len(unanswered) < len(rows):
            raise ConfigError(f"In {unanswered[0].origin}: there is no answer to score by.")
        raise ConfigError(
            "This task has no completions, answers or reward function to score by. If a file has "
            "its answers under another name, set answer_column."
        )
    if wanted and system is not None:
        raise ConfigError("system is for sampled replies, so it cannot go with the loss.")
    return wanted


def _told(rows: list[Example], system: str | None, chat: bool | None) -> list[Example]:
    """With a system message in each prompt that has none."""
    if (system := checked("system", system, str | None)) is None:
        return rows
    if chat is False:
        raise ConfigError("system is a part of a chat, so it cannot go with chat turned off.")

    return [
        dataclasses.replace(
            x,
            prompt=with_default_system(x.prompt, system),
            terse_prompt=None,
            # An environment's later turns start from this field.
            fields=x.fields
            if x.fields["prompt"] == x.prompt
            else {**x.fields, "prompt": with_default_system(x.fields["prompt"], system)},
        )
        for x in rows
    ]


def _usual_limit(subject: Subject, dataset: TokenizedDataset) -> int:
    if dataset.is_exact or dataset.task.environment or not subject.architecture.causal:
        return dataset.max_new_tokens
    room = dataset.max_length - dataset.prompt_length
    return min(reply_limit(subject.architecture, subject.tokenizer, None), room)


def _loss(model: Decoder, dataset: TokenizedDataset, count: int) -> dict[str, Any]:
    longest = dataset.prompt_length + max(dataset.target_length, dataset.max_new_tokens)
    room = packing.Room(*sizing.scored_at_once(model, longest + dataset.suffix_length))
    if not model.architecture.causal:
        return dict(held_out_loss(model, dataset, count, room))

    def measure(rows: Rows) -> dict[str, Mean]:
        log_probs = packing.log_probs(model, dataset, rows, room)
        return {"loss": token_mean(-log_probs, rows.mask)}

    return evaluation.score_targets(measure, dataset, count)
