"""Several replies to each of many rows, in an order that can be taken up at any reply."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from jaxrl.core import Config, ConfigError, activity, describe, files, option
from jaxrl.core.behaviour.hashing import digest
from jaxrl.llm.generation.layout import count_slots
from jaxrl.llm.generation.sampler import check_lengths
from jaxrl.llm.generation.text import (
    DIFFUSION_BATCH_SIZE,
    checked_unmasking,
    complete,
    encode_example,
    reply_limit,
)
from jaxrl.llm.generation.token_distribution import Sampling
from jaxrl.llm.generation.unmasking import Unmasking
from jaxrl.llm.models import checkpoint
from jaxrl.llm.models.decoder import Decoder, checked_precision
from jaxrl.llm.models.source import Source
from jaxrl.llm.models.tokenizer import read_tokenizer
from jaxrl.llm.tasks.conversations import with_default_system
from jaxrl.llm.tasks.examples import Example, naming, read_example

MAX_SAMPLES = 65_536

# Replies are sampled in spans of so many batches. Rounding depends on the shape of a batch, so only
# a span that is sampled again from its start is sure to give the same bytes.
_BATCHES_IN_A_SPAN = 4
# It changes whenever a seed gives other replies, so that no file mixes the two.
_DRAWS_VERSION = 2
_BAD_ROWS_SHOWN = 5


class Reply(NamedTuple):
    """One sample."""

    text: str
    is_cut_off: bool
    """Whether it reached the most tokens without an end token."""


class JobOptions(Config):
    """What decides the replies, besides the model and the rows."""

    num_samples: int = option(1, "Replies to each prompt.", minimum=1, maximum=MAX_SAMPLES)
    max_new_tokens: int | None = option(None, "The most tokens in a reply.", minimum=1)
    sampling: Sampling = option(Sampling(), "How tokens are drawn.")
    unmasking: Unmasking | None = option(None, "A diffusion model's order.")
    seed: int = option(0, "Seeds the draws.", minimum=0)
    batch_size: int | None = option(None, "Replies written at once. [by memory]", minimum=1)
    chat: bool | None = option(None, "Whether a prompt is a message.")
    system: str | None = option(None, "The system message of rows that have none.")
    suffix: str | None = option(None, "What follows a diffusion model's reply in such rows.")

    def validate(self) -> None:
        if self.system is not None and self.chat is False:
            raise ConfigError("--system is a part of a chat, so it cannot go with --nochat.")


class Job:
    """Making one reads only a checkpoint's small files, and refuses every row that cannot work.

    Args:
      rows: By their origins. Each is an example, or has the fields of one.
    """

    def __init__(
        self,
        model: files.PathLike,
        rows: Mapping[str, Mapping[str, Any] | Example],
        options: JobOptions,
        *,
        chat_template_kwargs: Mapping[str, Any] | str | None = None,
        dtype: Any = "float32",
        revision: str | None = None,
        mesh: Mesh | None = None,
    ) -> None:
        if not isinstance(model, str) and not hasattr(model, "__fspath__"):
            raise ConfigError(
                f"model must be a checkpoint's folder or name, not a {type(model).__name__}. "
                "llm.generate takes a model that is loaded."
            )
        self._mesh = mesh
        self._dtype, self.source = checked_precision(dtype), Source(model, revision)
        self._architecture = architecture = checkpoint.read_architecture(self.source)
        self._tokenizer = read_tokenizer(self.source).with_template_kwargs(chat_template_kwargs)
        self.limit = reply_limit(architecture, self._tokenizer, options.max_new_tokens)
        unmasking = checked_unmasking(architecture, options.unmasking)
        if options.suffix is not None and architecture.causal:
            raise ConfigError("Only a diffusion model can read a suffix. This one is causal.")
        self._plan = unmasking.plan(self.limit) if unmasking else None
        self.options = options
        self._tokens = self._encode_all(rows)
        self.size = len(rows) * options.num_samples
        """The number of replies."""
        self._is_batch_size_free = options.batch_size is None
        batch_size = options.batch_size or DIFFUSION_BATCH_SIZE
        if architecture.causal:
            shapes = Decoder(params={}, architecture=architecture, dtype=self._dtype, mesh=mesh)
            sizes = self.size, self.size, max(len(x) for x, _ in self._tokens), self.limit
            batch_size = count_slots(shapes, *sizes, options.batch_size)
        self.options = options.replace(max_new_tokens=self.limit, batch_size=batch_size)

    def prefer_batch_size(self, size: int | None) -> None:
        """Unless one was given, takes that of an earlier start, which may have had other memory."""
        if size and self._is_batch_size_free:
            self.options = self.options.replace(batch_size=size)

    def describe(self) -> dict[str, Any]:
        """JSON data that is equal for jobs with equal replies. It reads the weights' files."""
        return {
            **{name: x for name, x in describe(self.options).items() if name != "type"},
            "draws": _DRAWS_VERSION,
            "dtype": self._dtype,
            "model": checkpoint.checksum(self.source),
            "tokenizer": digest(self._tokenizer.checksum, self._tokenizer.end_tokens),
            "prompts": digest(*(digest(x) for x in self._tokens)),
        }

    def replies(self, done: int = 0) -> Iterator[list[Reply]]:
        """Those after the first so many, some at a time and in order: a row's, then the next's."""
        if done == self.size:
            return
        with activity.working(f"Loading {self.source.name}"):
            model = checkpoint.read_model(self.source, self._dtype, self._mesh)
        self.source.check_unchanged()
        options = self.options
        assert options.batch_size
        span = options.batch_size * _BATCHES_IN_A_SPAN
        key, first = jax.random.key(options.seed), done // span * span
        with activity.working("Sampling", self.size, "replies", done=first) as advance:
            for start in range(first, self.size, span):
                rows = (x // options.num_samples for x in range(start, self.size)[:span])
                before, after = zip(*(self._tokens[row] for row in rows), strict=True)
                how = self._plan, self.limit, options.sampling, options.batch_size, start, advance
                drawn = complete(key, model, self._tokenizer, before, after, *how)
                yield list(map(Reply, *drawn))[max(done - start, 0) :]

    def _encode_all(
        self, rows: Mapping[str, Mapping[str, Any] | Example]
    ) -> list[tuple[list[int], list[int]]]:
        tokens, faults = [], []
        with activity.working("Checking", len(rows), "prompts") as advance:
            for origin, row in rows.items():
                try:
                    tokens.append(self._encode(row, origin))
                except ConfigError as error:
                    faults.append(str(error))
                advance(1)
        if faults:
            count = [f"{len(faults):,} of {len(rows):,} rows cannot be sampled."] * (
                len(faults) > 1
            )
            raise ConfigError("\n".join([*count, *faults[:_BAD_ROWS_SHOWN]]))
        return tokens

    def _encode(self, row: Mapping[str, Any] | Example, origin: str) -> tuple[list[int], list[int]]:
        """The tokens before a reply, and those after it."""
        options = self.options
        example = row if isinstance(row, Example) else read_example({**row, "answer": None}, origin)
        if options.system is not None:
            prompt = with_default_system(example.prompt, options.system)
            example = dataclasses.replace(example, prompt=prompt)
        suffix = "" if self._architecture.causal else example.text("suffix") or options.suffix or ""
        before = encode_example(self._tokenizer, example, options.chat)
        with naming(origin):
            after = self._tokenizer.encode(suffix, add_special_tokens=False)
            length = len(before) and len(before) + len(after)
            check_lengths(self._architecture, [length], self.limit, "the prompt")
        return before, after
