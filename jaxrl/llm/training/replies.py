"""What a scoring keeps of each reply, and what identifies its prompts and its reward."""

import collections
import json
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl.core.behaviour.hashing import digest
from jaxrl.core.behaviour.reach import digest_of_value, reach
from jaxrl.core.problem import as_stored
from jaxrl.llm.generation.text import texts_of
from jaxrl.llm.models.tokenizer import Tokenizer
from jaxrl.llm.tasks import overlap
from jaxrl.llm.tasks.examples import Example
from jaxrl.llm.tasks.packs import PackedTask
from jaxrl.llm.tasks.task import TextTask
from jaxrl.llm.training import evaluation
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.rows import Rows

if TYPE_CHECKING:
    from jaxrl.reporting.model_scores import ScoredPrompt


class Replies:
    """Gathers the batches of an evaluation by example."""

    def __init__(self, dataset: TokenizedDataset) -> None:
        self._dataset, self._names = dataset, dict[str, None]()
        self._samples = collections.defaultdict[int, list[tuple[str, dict[str, float]]]](list)

    def add(self, ids: np.ndarray, counts: np.ndarray, rows: Rows, scores: Any) -> None:
        """The `keep` of `evaluation.score_completions`. An episode's turns make one reply."""
        texts = texts_of(self._dataset.tokenizer, rows.tokens, rows.mask)
        turns, is_played = len(texts) // len(ids), np.asarray(rows.mask).sum(1) > 0
        columns = {name: np.asarray(x, float).tolist() for name, x in scores.items()}
        self._names |= dict.fromkeys(columns)
        for k in np.flatnonzero(counts):
            reply = "\n".join(texts[x] for x in range(k * turns, (k + 1) * turns) if is_played[x])
            place = self._dataset._held_out[ids[k] - self._dataset.train_size]
            self._samples[place].append((reply, {name: x[k] for name, x in columns.items()}))

    def ranges(self) -> dict[str, list[float] | None]:
        """The lowest and the highest value of each score that the replies have."""
        known = evaluation.score_ranges(self._dataset.task)
        return {name: x and sorted(x) for name, x in known.items() if name in self._names}

    def of(self, place: int, example: Example, is_seen: bool | None, count: int) -> "ScoredPrompt":
        """The record of a held-out example. A skipped one has `count` of the worst scores."""
        from jaxrl.reporting.model_scores import ScoredPrompt

        task, samples, scores = self._dataset.task, self._samples[place], {}
        for name, ends in evaluation.score_ranges(task).items():
            if name in self._names:
                values = [own[name] for _, own in samples] or [math.nan] * count
                scores[name] = [x if math.isfinite(x) else ends and ends[0] for x in values]
        essence = overlap.essence(example, task.environment)
        return ScoredPrompt(
            id=_digest_of(example, bool(task.reward or task.environment), self._dataset.tokenizer),
            group=digest(essence if example.question == example.key else example.question),
            origin=example.origin,
            prompt=as_stored(self._dataset.prompt_of(example)),
            answers=list(example.answers),
            is_trained_on=is_seen,
            replies=[reply for reply, _ in samples],
            scores=scores,
        )


def were_trained_on(
    task: TextTask, rows: list[Example], other: TextTask | None
) -> list[bool | None]:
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


def describe_task(task: TextTask, size: int, whole: bool) -> dict[str, Any]:
    """For people to read. Prompts are matched by their own content."""
    options = task.options or {}
    source = options.get("held_out_path") or options.get("path") or task.name
    is_whole = whole or not task.train or options.get("held_out_path")
    name = f"{'' if is_whole else 'held-out '}examples of {source}"
    return {"name": name, "examples": size - task._passed_over, "options": as_stored(options)}


def describe_reward(task: TextTask, dataset: TokenizedDataset) -> dict[str, Any]:
    """Where a user's code is kept does not count. What it does, and the values it reads, do."""
    found, described = reach({"": task}), task.describe()
    code = sorted(portable for _, portable in found.code.values())
    of_the_data = ("name", "family", "train", "held_out", "options")
    reward = {name: x for name, x in described.items() if name not in of_the_data}
    reward |= {"exact": dataset.is_exact, "score_range": task.score_range}
    reward |= {"code": digest(code, sorted(found.values.items()))}
    return dict(as_stored(reward))


def _digest_of(example: Example, reads_fields: bool, tokenizer: Tokenizer) -> str:
    def as_data(value: Any) -> str:
        return (
            _digest_of(value, True, tokenizer)
            if isinstance(value, Example)
            else digest_of_value(value)
        )

    fields = sorted((str(k), x) for k, x in example.fields.items()) if reads_fields else None
    content = [
        example.key,
        example.text("suffix"),
        {} if tokenizer.is_legacy else example.template_kwargs,
        example.answers,
        fields,
    ]
    return digest(json.dumps(content, default=as_data, skipkeys=True))
