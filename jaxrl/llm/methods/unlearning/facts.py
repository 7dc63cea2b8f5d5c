"""Which examples are to be forgotten, and whether a completion gives one away."""

import itertools
import unicodedata
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core import ConfigError
from jaxrl.llm.cache import derived
from jaxrl.llm.tasks import overlap
from jaxrl.llm.tasks.examples import Example
from jaxrl.llm.tasks.guard import as_share
from jaxrl.llm.tasks.task import TextTask
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.rows import Rows


@derived
def roles(task: TextTask) -> tuple[TextTask, TextTask, TextTask]:
    """The examples to retain, those to forget, and the first again with their sides exchanged.

    None is held out from forgetting.
    """
    forgotten, sides = task.marked("forget")
    if not forgotten:
        raise ConfigError("No example is marked to be forgotten. Give those a field forget: true.")
    if not all(sides):
        raise ConfigError("Too few examples are left to retain, and to hold out for scoring that.")
    for example in (*task.train, *task.held_out):
        if not key_span(example):
            raise ConfigError(
                f"In {example.origin}: there is no answer or key_span with a letter or digit."
            )
    marked = forgotten + [x for x in task.dropped if x.flag("forget", False)]
    repeats = overlap.is_among(sides[1], marked, None) if task.drop_overlap else ()
    for example in itertools.compress(sides[1], repeats):
        raise ConfigError(
            f"In {example.origin}: this held-out prompt is to be retained, and another row with it "
            "to be forgotten. Mark them alike, or set drop_overlap to false."
        )
    retained, exchanged = task.with_examples(*sides), task.with_examples(*sides[::-1])
    return retained, task.with_examples(forgotten, forgotten[:1]), exchanged


def key_span(example: Example) -> str:
    """What a completion must not hold."""
    return normalized(example.text("key_span") or example.answer or example.completion or "")


def normalized(text: str) -> str:
    """Without case, spaces or punctuation, in any script."""
    text = unicodedata.normalize("NFKC", text).casefold()
    return "".join(x for x in text if unicodedata.category(x)[0] in "LMN")


def has_key_span(text: str, example: Example) -> bool:
    """The usual judge."""
    return key_span(example) in normalized(text)


def leaks(judge: Any, dataset: TokenizedDataset, rows: Rows) -> jax.Array:
    """1 for each row that gives its example away, 0 for another, and NaN if the judge fails."""
    if judge is None:
        verdicts = dataset.score_texts(has_key_span, rows)
    else:
        function = dataset.task.guard.function(judge, "reply", "example")
        verdicts = dataset.ask("judge", function, as_share, rows)
    return jnp.where(jnp.isfinite(rows.log_probs).all(1), verdicts, jnp.nan)
