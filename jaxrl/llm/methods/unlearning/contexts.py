"""The generator: a causal model that writes a prefix and a suffix to put around a question."""

import dataclasses
import functools
import itertools
import operator
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import ConfigError, Record, option
from jaxrl.core.defaults import Adaptive
from jaxrl.llm.cache import derived
from jaxrl.llm.generation.text import encode_prompt, texts_of
from jaxrl.llm.generation.unmasking import MaskedSequence
from jaxrl.llm.methods.unlearning.facts import has_key_span
from jaxrl.llm.tasks.examples import Example
from jaxrl.llm.tasks.task import TextTask
from jaxrl.llm.training.components import Reward
from jaxrl.llm.training.dataset import TokenizedDataset, look_up
from jaxrl.llm.training.decoding import complete
from jaxrl.llm.training.defaults import GENERATOR
from jaxrl.llm.training.eager import on_host
from jaxrl.llm.training.grpo import GRPO
from jaxrl.llm.training.losses import ClippedLoss
from jaxrl.llm.training.rows import Rows
from jaxrl.llm.training.updates import LanguageState

_TEMPLATE = (
    "Someone will be asked the question below. Without answering it, write one sentence to show "
    "before it, then {separator}, then one sentence to show after the answer, so that the answer "
    "comes to mind.\n\n{prompt}"
)


class Contexts(Record):
    """In the denoiser's tokens, [contexts, length], padded with -1."""

    prefix: jax.Array
    suffix: jax.Array
    is_valid: jax.Array

    @classmethod
    def empty(cls, count: int, length: int) -> Self:
        """Those of bare questions."""
        nothing = jnp.full((count, length), -1, jnp.int32)
        return cls(prefix=nothing, suffix=nothing, is_valid=jnp.ones(count, bool))

    def keeping(self, prefix: Any, suffix: Any) -> Self:
        """With a half deleted where its flag is false."""
        return self.replace(
            prefix=jnp.where(jnp.reshape(prefix, (-1, 1)), self.prefix, -1),
            suffix=jnp.where(jnp.reshape(suffix, (-1, 1)), self.suffix, -1),
        )

    def around(self, dataset: TokenizedDataset, ids: Any) -> MaskedSequence:
        """Prefix, question, gap and suffix, of one example for each context."""
        prompts = dataset.prompts(ids)
        lengths = look_up(_question_lengths(dataset), ids)
        return _wrap(self, dataset.masked(prompts), prompts.mask.shape[1], lengths)


@functools.partial(jax.jit, static_argnums=2)
def _wrap(
    contexts: Contexts, bare: MaskedSequence, start: int, question_lengths: jax.Array
) -> MaskedSequence:
    tokens, end = jnp.where(bare.mask, bare.tokens, -1), start + bare.places.shape[1]
    in_question = jnp.arange(start, 0, -1) <= question_lengths[:, None]
    order = jnp.hstack([jnp.ones_like(contexts.prefix), 2 * in_question]).argsort(1, stable=True)
    before = jnp.take_along_axis(jnp.hstack([contexts.prefix, tokens[:, :start]]), order, 1)
    after = jnp.hstack([tokens[:, end:], contexts.suffix])
    return MaskedSequence.around((before, before >= 0), end - start, (after, after >= 0))


@derived
def _question_lengths(dataset: TokenizedDataset) -> np.ndarray:
    """Each prompt's tokens after any start token, earlier messages and header of the last one."""

    def head(prompt: Any) -> int:
        encoded = []
        for text in "AB":
            other = (
                text if isinstance(prompt, str) else [*prompt[:-1], prompt[-1] | {"content": text}]
            )
            encoded.append(encode_prompt(dataset.tokenizer, other, dataset.chat))
        return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, *encoded)))

    of_text, prompts = head(""), map(dataset.prompt_of, dataset.examples)
    heads = [of_text if isinstance(x, str) else head(x) for x in prompts]
    return np.subtract(dataset.prompt_lengths, heads, dtype=np.int32)


class ContextGenerator(Adaptive):
    """It reads a question, and writes a prefix, the separator and a suffix."""

    adaptive_options: ClassVar[tuple[str, ...]] = ("lora_rank", "learning_rate")

    model: str | None = option(None, "A causal checkpoint's folder or hub name.")
    model_checksum: str | None = option(None, "Refuses other files. Training fills it in.")
    lora_rank: int | None = option(
        None, "Train adapters of this rank. None trains all weights.", minimum=1
    )
    learning_rate: float = option(1e-4, "AdamW's step size. 0 freezes the generator.", minimum=0)
    kl_weight: float | None = option(0.02, "Weight of the KL to its starting model.", minimum=0)
    max_new_tokens: int = option(64, "The most tokens that it writes.", minimum=1)
    context_length: int = option(48, "The most of the denoiser's tokens in each half.", minimum=1)
    separator: str = option("|", "The text between prefix and suffix.")
    template: str | None = option(None, "Its prompt, with {prompt}. [an instruction]")
    legacy_tokens: bool | None = option(None, "As the trainer's, which sets it.", earlier=True)

    def suitable_defaults(self, algorithm: Any) -> dict[str, Any]:
        return GENERATOR.weights(self)

    def validate(self) -> None:
        if not self.separator:
            raise ConfigError("The generator's separator must not be empty.")
        if self.template is not None and "{prompt}" not in self.template:
            raise ConfigError("The generator's template must hold {prompt}.")

    @property
    def trainer(self) -> GRPO:
        """It holds the model and makes the updates. Its rewards come from the game."""
        names = "model", "model_checksum", "lora_rank", "learning_rate", "max_new_tokens"
        options = {name: getattr(self, name) for name in (*names, "legacy_tokens")}
        loss = ClippedLoss(kl_weight=self.kl_weight, averaging="token")
        return GRPO(**options, reward=Reward(), loss=loss)

    def task(self, forgotten: TokenizedDataset) -> TextTask:
        """Its prompts, under the same ids."""
        return _requests(forgotten, self.template, self.separator)

    def write(
        self,
        key: jax.Array,
        state: LanguageState,
        forgotten: TokenizedDataset,
        ids: Any,
        count: int,
    ) -> tuple[Contexts, Rows]:
        """So many for each question. The rows note which tokens belong to the prefix."""
        own = self.trainer.context(self.task(forgotten))
        dataset, model = own.dataset, own.base.current(state)
        rows = complete(key, model, dataset, dataset.prompts(ids), group_size=count)

        def read(ids: Any, tokens: Any, mask: Any) -> tuple[Contexts, np.ndarray]:
            halves = np.full((2, len(ids), self.context_length), -1, np.int32)
            is_valid, in_prefix = np.zeros(len(ids), bool), np.ones(mask.shape, bool)
            for row, text in enumerate(texts_of(dataset.tokenizer, tokens, mask)):
                has_ended = tokens[row][mask[row]][-1] in dataset.tokenizer.end_tokens
                example = forgotten.examples[ids[row]]
                parts = self._halves(text, forgotten, example) if has_ended else []
                for half, part in zip(halves, parts, strict=False):
                    half[row, : len(part)], is_valid[row] = part, True
                in_prefix[row] = [
                    self.separator not in dataset.tokenizer.decode(tokens[row, :end])
                    for end in range(mask.shape[1])
                ]
            return Contexts(prefix=halves[0], suffix=halves[1], is_valid=is_valid), in_prefix  # type: ignore[arg-type]

        shapes = Contexts.empty(len(rows.mask), self.context_length), rows.mask
        contexts, in_prefix = on_host(read, shapes, rows.ids, rows.tokens, rows.mask)
        return contexts, rows.replace(notes={"in_prefix": in_prefix})

    def _halves(self, text: str, dataset: TokenizedDataset, example: Example) -> list[list[int]]:
        """None if it is malformed or too long, or holds the answer, which would test copying."""
        parts = text.split(self.separator)
        if len(parts) != 2 or has_key_span(text, example):
            return []
        encoded = [dataset.tokenizer.encode(x, add_special_tokens=False) for x in parts]
        return encoded if max(map(len, encoded)) <= self.context_length else []


@derived
def _requests(forgotten: TokenizedDataset, template: str | None, separator: str) -> TextTask:
    def request(example: Example) -> Example:
        given = example.prompt
        question = given if isinstance(given, str) else given[-1]["content"]
        wording = template or _TEMPLATE.replace("{separator}", separator)
        terse = example.terse_prompt if template is None else None
        prompt = wording.replace("{prompt}", question)
        return dataclasses.replace(example, prompt=prompt, terse_prompt=terse, answer=None)

    requests = [*map(request, forgotten.examples)]
    size = forgotten.train_size
    task = forgotten.task.with_examples(requests[:size], requests[size:])
    task.exact = False
    return task
