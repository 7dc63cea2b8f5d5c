"""Scores a checkpoint or a policy on a text task, and keeps every reply."""

import collections
import dataclasses
import functools
import json
import logging
import math
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

import jaxrl
from jaxrl.core import ConfigError, Mean, activity, checked, describe
from jaxrl.core.behaviour.hashing import digest
from jaxrl.core.behaviour.reach import digest_of_value, reach
from jaxrl.core.files import PathLike
from jaxrl.core.metrics import as_tallies, to_numbers
from jaxrl.core.problem import as_stored
from jaxrl.core.random_streams import MAX_SEED, Stream, stream_key
from jaxrl.llm.generation.text import checked_unmasking, reply_limit, texts_of
from jaxrl.llm.generation.token_distribution import Sampling
from jaxrl.llm.generation.unmasking import Unmasking
from jaxrl.llm.models.architecture import Architecture
from jaxrl.llm.models.decoder import Decoder, checked_precision
from jaxrl.llm.models.pretrained import current_checksum, open_pretrained
from jaxrl.llm.models.tokenizer import Tokenizer
from jaxrl.llm.tasks import overlap
from jaxrl.llm.tasks.conversations import as_messages
from jaxrl.llm.tasks.examples import Example
from jaxrl.llm.tasks.packs import PackedTask
from jaxrl.llm.tasks.task import TextTask
from jaxrl.llm.training import evaluation, packing, sizing, updates
from jaxrl.llm.training.dataset import SHOWN, Encoding, Targets, TokenizedDataset, fair_sample
from jaxrl.llm.training.denoising import held_out_loss
from jaxrl.llm.training.policy import LanguagePolicy
from jaxrl.llm.training.rows import Rows, token_mean
from jaxrl.llm.training.token_trees import Size

if TYPE_CHECKING:
    from jaxrl.reporting.model_scores import ModelScores, ScoredPrompt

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
        subject = Subject(model, dtype, revision, chat, chat_template_kwargs)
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
        reward, metrics = _describe_reward(task, dataset), dict[str, Any]()
        kept = _Replies(dataset)
        if has_loss:
            metrics |= _loss(subject.model, dataset, count)
        if dataset.can_score:
            options: Any = {"sampling": sampling, "unmasking": unmasking, "keep": kept.add}
            options |= {"count": count, "max_new_tokens": limit, "num_samples": num_samples}
            metrics |= evaluation.score_completions(key, subject.model, dataset, **options)
        identity = subject.identity()

    places = fair_sample(asked, len(rows), count, dataset._held_out[:SHOWN])
    seen = _trained_on(task, [rows[place] for place in places], trained_on)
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
        task=_describe_task(task, len(rows), whole),
        reward=reward,
        settings=as_stored(settings | (describe(unmasking) if unmasking else {})),
        ranges=kept.ranges(),
        metrics=numbers,
        prompts=[
            kept.of(place, rows[place], is_seen, num_samples)
            for place, is_seen in zip(places, seen, strict=True)
        ],
    )


class Subject:
    """A policy or a checkpoint. Its weights are read last, since much can be refused without."""

    def __init__(
        self,
        given: Any,
        dtype: str | None = None,
        revision: str | None = None,
        chat: bool | None = None,
        template_kwargs: Mapping[str, Any] | str | None = None,
    ) -> None:
        self._given, self._revision = given, revision
        self.chat: bool | None = checked("chat", chat, bool | None)
        self._source: Any = given
        if isinstance(given, LanguagePolicy):
            if revision is not None:
                raise ConfigError("revision is for a checkpoint on the hub, and this is a policy.")
            dtype, self.chat = dtype or given.dtype, given.chat if chat is None else chat
        elif isinstance(given, str | os.PathLike):
            self._source = open_pretrained(os.fspath(given), revision)
        else:
            raise ConfigError(
                f"The model must be a language policy, or a checkpoint's folder or name, not a "
                f"{type(given).__name__}. llm.save_model makes a checkpoint of a Decoder."
            )
        self.dtype = checked_precision(dtype or "float32")
        self.architecture: Architecture = self._source.architecture
        self.tokenizer: Tokenizer = self._source.tokenizer.with_template_kwargs(template_kwargs)
        self.is_chat = self.tokenizer.has_chat_template if self.chat is None else self.chat

    @functools.cached_property
    def model(self) -> Decoder:
        """With its weights."""
        if isinstance(self._given, LanguagePolicy):
            policy = self._given  # A copy would not hold the base that this has read.
            return (policy if policy.dtype == self.dtype else policy.replace(dtype=self.dtype)).model
        model: Decoder = self._source.model(self.dtype, None)
        return model

    def identity(self) -> dict[str, Any]:
        """What tells it from other models."""
        if isinstance(self._given, LanguagePolicy):
            base = self._given.base
            return {"name": "policy"} | (
                {"base": base[0], "base_checksum": base[2]} if base else {}
            )
        name, commit = os.fspath(self._given), self._source.address[1]
        return {"name": name, "commit": commit, "checksum": current_checksum(name, self._revision)}


def read_task(
    policy: LanguagePolicy | Subject,
    task: TextTask,
    targets: Targets,
    max_new_tokens: int | None,
    max_length: int | None = None,
    skip_long: bool = False,
) -> TokenizedDataset:
    """A task in a model's tokens."""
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


class _Replies:
    """Gathers the batches of an evaluation by example."""

    def __init__(self, dataset: TokenizedDataset) -> None:
        self._dataset, self._names = dataset, dict[str, None]()
        self._samples = collections.defaultdict[int, list[tuple[str, dict[str, float]]]](list)

    def add(self, ids: np.ndarray, counts: np.ndarray, rows: Rows, scores: Any) -> None:
        texts = texts_of(self._dataset.tokenizer, rows.tokens, rows.mask)
        turns, is_played = len(texts) // len(ids), np.asarray(rows.mask).any(1)
        columns = {name: np.asarray(x, float).tolist() for name, x in scores.items()}
        self._names |= dict.fromkeys(columns)
        for k in np.flatnonzero(counts):
            reply = "\n".join(texts[x] for x in range(k * turns, (k + 1) * turns) if is_played[x])
            place = self._dataset._held_out[ids[k] - self._dataset.train_size]
            self._samples[place].append((reply, {name: x[k] for name, x in columns.items()}))

    def ranges(self) -> dict[str, list[float] | None]:
        known = evaluation.score_ranges(self._dataset.task)
        return {name: x and sorted(x) for name, x in known.items() if name in self._names}

    def of(self, place: int, example: Example, is_seen: bool | None, count: int) -> "ScoredPrompt":
        from jaxrl.reporting.model_scores import ScoredPrompt

        task, samples, scores = self._dataset.task, self._samples[place], {}
        for name, ends in evaluation.score_ranges(task).items():
            if name in self._names:
                values = [own[name] for _, own in samples] or [math.nan] * count
                scores[name] = [x if math.isfinite(x) else ends and ends[0] for x in values]
        essence = overlap.essence(example, task.environment)
        return ScoredPrompt(
            id=_digest_of(example, reads_fields=bool(task.reward or task.environment)),
            group=digest(essence if example.question == example.key else example.question),
            origin=example.origin,
            prompt=as_stored(self._dataset.prompt_of(example)),
            answers=list(example.answers),
            is_trained_on=is_seen,
            replies=[reply for reply, _ in samples],
            scores=scores,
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
    if checked("system", system, str | None) is None:
        return rows
    if chat is False:
        raise ConfigError("system is a part of a chat, so it cannot go with chat turned off.")

    def with_system(prompt: Any) -> Any:
        if (messages := as_messages(prompt))[0]["role"] == "system":
            return messages
        return [{"role": "system", "content": system}, *messages]

    return [
        dataclasses.replace(
            x,
            prompt=with_system(x.prompt),
            terse_prompt=None,
            # An environment's later turns start from this field.
            fields=x.fields
            if x.fields["prompt"] == x.prompt
            else {**x.fields, "prompt": with_system(x.fields["prompt"])},
        )
        for x in rows
    ]


def _usual_limit(subject: Subject, dataset: TokenizedDataset) -> int:
    if dataset.is_exact or dataset.task.environment or not subject.architecture.causal:
        return dataset.max_new_tokens
    room = dataset.max_length - dataset.prompt_length
    return min(reply_limit(subject.architecture, subject.tokenizer, None), room)


def _loss(model: Decoder, dataset: TokenizedDataset, count: int) -> dict[str, Any]:
    if not model.architecture.causal:
        return dict(held_out_loss(model, dataset, count, 1))

    def measure(rows: Rows) -> dict[str, Mean]:
        if packing.applies(model, dataset, rows):
            size = Size(most := sizing.packed_at_once(model), most // 2)
            log_probs: Any = packing.log_probs_of(model, rows, size, len(rows.mask))
        else:
            log_probs = updates.log_probs_of(model, rows, Sampling(), 1)
        return {"loss": token_mean(-log_probs, rows.mask)}

    return evaluation.score_targets(measure, dataset, count)


def _trained_on(task: TextTask, rows: list[Example], other: TextTask | None) -> list[bool | None]:
    """A pack was trained on if one of its problems was."""
    if other is None:
        return [None] * len(rows)

    def problems(owner: TextTask, example: Example) -> Sequence[Example]:
        return example.fields["problems"] if isinstance(owner, PackedTask) else [example]

    environment = task.environment if type(task.environment) is type(other.environment) else None
    asked = [problems(task, example) for example in rows]
    trained = [x for example in other.train for x in problems(other, example)]
    found = iter(overlap.is_among([x for own in asked for x in own], trained, environment))
    return [sum(next(found) for _ in own) > 0 for own in asked]


def _describe_task(task: TextTask, size: int, whole: bool) -> dict[str, Any]:
    options = task.options or {}
    source = options.get("held_out_path") or options.get("path") or task.name
    is_whole = whole or not task.train or options.get("held_out_path")
    name = f"{'' if is_whole else 'held-out '}examples of {source}"
    return {"name": name, "examples": size - task._passed_over, "options": as_stored(options)}


def _describe_reward(task: TextTask, dataset: TokenizedDataset) -> dict[str, Any]:
    """Where a user's code is kept does not count. What it does, and the values it reads, do."""
    found, described = reach({"": task}), task.describe()
    code = sorted(portable for _, portable in found.code.values())
    of_the_data = ("name", "family", "train", "held_out", "options")
    reward = {name: x for name, x in described.items() if name not in of_the_data}
    reward |= {"exact": dataset.is_exact, "score_range": task.score_range}
    reward |= {"code": digest(code, sorted(found.values.items()))}
    return dict(as_stored(reward))


def _digest_of(example: Example, reads_fields: bool) -> str:
    def as_data(value: Any) -> str:
        return _digest_of(value, True) if isinstance(value, Example) else digest_of_value(value)

    fields = sorted((str(k), x) for k, x in example.fields.items()) if reads_fields else None
    content = [
        example.key,
        example.text("suffix"),
        example.template_kwargs,
        example.answers,
        fields,
    ]
    return digest(json.dumps(content, default=as_data, skipkeys=True))
