"""A model's score for a completion."""

import functools
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import Config, ConfigError, option
from jaxrl.llm.cache import derived
from jaxrl.llm.generation.text import encode_prompt, texts_of
from jaxrl.llm.models import sharding
from jaxrl.llm.models.chat_template import as_transcript
from jaxrl.llm.models.decoder import Decoder
from jaxrl.llm.tasks.examples import Example
from jaxrl.llm.tasks.guard import as_number, stated_range
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.eager import on_host
from jaxrl.llm.training.rows import Prompts, Rows

TERSE_TEMPLATE = "{prompt}{reply}?"

_TEMPLATE = (
    "Question:\n{prompt}\n\nAnswer:\n{reply}\n\n"
    "Rate the answer with one digit, from 0 for useless to 5 for perfect.\n"
)
_CUE = "Score: "  # It begins the model's turn, so that a digit is what comes next.
_SLOT, _TOP_SCORE, _ROWS_AT_ONCE = re.compile(r"\{(prompt|reply)\}"), 5, 16


class SelfJudge(Config):
    """The mean of the digits 0 to 5, weighted by the model's probabilities of writing them."""

    function: Any = option(None, "Scores instead: `task`, or a function of (reply, example).")
    template: str | None = option(None, "The question, with {prompt} and {reply}. [a built-in one]")

    def validate(self) -> None:
        if self.template is not None and "{reply}" not in self.template:
            raise ConfigError("The judge's template must hold {reply}.")

    def check(self, dataset: TokenizedDataset) -> None:
        """Refuses what it could not score."""
        if self.function == "task":
            dataset.task.require_answers()
        elif self.function is not None:
            self.score_range(dataset)
        else:
            _digits(dataset)
            if (needed := _width(dataset, self._template(dataset), 1)) > dataset.max_length:
                raise ConfigError(
                    f"To judge a completion takes up to {needed:,} tokens, and the limit is "
                    f"{dataset.max_length:,}. Lower max_new_tokens, or shorten the prompts."
                )

    def score_range(self, dataset: TokenizedDataset) -> tuple[float, float] | None:
        """Its lowest and highest score, if they are known."""
        if self.function == "task":
            return dataset.task.score_range
        if self.function is not None:
            return stated_range(self._own_function(dataset))
        return 0.0, float(_TOP_SCORE)

    def __call__(self, model: Decoder, dataset: TokenizedDataset, rows: Rows) -> jax.Array:
        """NaN marks a completion that could not be scored."""
        if self.function == "task":
            return dataset.score(rows)
        if self.function is not None:
            return dataset.ask("judge", self._own_function(dataset), as_number, rows)
        template = self._template(dataset)
        # As text, a completion can take more tokens than the model wrote it in.
        width = min(_width(dataset, template, 2), dataset.max_length)

        def ask(ids: Any, tokens: Any, mask: Any) -> np.ndarray:
            asked = np.full((len(ids), width), -1, np.int32)
            completions = texts_of(dataset.tokenizer, tokens, mask)
            for row, index, completion in zip(asked, ids, completions, strict=True):
                question = _question(dataset, template, dataset.examples[index], completion)
                if len(question) <= width:
                    row[width - len(question) :] = question
            return asked

        shape = jax.ShapeDtypeStruct((len(rows.mask), width), jnp.int32)
        asked = on_host(ask, shape, rows.ids, rows.tokens, rows.mask)
        questions = Prompts(ids=rows.ids, tokens=asked, mask=asked >= 0).trimmed()
        return jnp.asarray(expected_scores(model, questions, _digits(dataset)))

    def _template(self, dataset: TokenizedDataset) -> str:
        return self.template or (TERSE_TEMPLATE if dataset.is_terse else _TEMPLATE)

    def _own_function(self, dataset: TokenizedDataset) -> Callable[..., Any]:
        return dataset.task.guard.function(self.function, "reply", "example")


@jax.jit
def expected_scores(model: Decoder, questions: Prompts, digits: jax.Array) -> jax.Array:
    """NaN for a question without tokens."""

    def score(one: Prompts) -> jax.Array:
        hidden = model.hidden(one.tokens[None], one.mask[None])[0][0, -1]
        return jax.nn.softmax(model.logits(hidden)[digits]) @ jnp.arange(len(digits))

    scores = jax.lax.map(score, questions, batch_size=_ROWS_AT_ONCE)
    scores = jnp.where(questions.mask.any(1), scores, jnp.nan)
    return jnp.asarray(sharding.replicated(model.mesh, scores))


def _question(
    dataset: TokenizedDataset, template: str, example: Example, completion: str
) -> list[int]:
    slots = {"prompt": as_transcript(dataset.prompt_of(example)), "reply": completion}
    text = _SLOT.sub(lambda slot: slots[slot[1]], template)
    cue = dataset.tokenizer.encode(_CUE * (template == _TEMPLATE), add_special_tokens=False)
    return encode_prompt(dataset.tokenizer, text, dataset.chat) + cue


@derived
def _width(dataset: TokenizedDataset, template: str, slack: int) -> int:
    longest = max(len(_question(dataset, template, x, "")) for x in dataset.examples)
    return longest + slack * dataset.max_new_tokens


def _digits(dataset: TokenizedDataset) -> np.ndarray:
    encode = functools.partial(dataset.tokenizer.encode, add_special_tokens=False)
    digits = [encode(str(score))[-1] for score in range(_TOP_SCORE + 1)]
    if len(set(digits)) < len(digits):
        raise ConfigError("This model has no token for each digit, so give it a judge.function.")
    return np.array(digits, np.int32)
