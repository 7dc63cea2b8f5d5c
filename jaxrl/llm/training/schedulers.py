"""The second part: what is rolled out when, and which rows an iteration learns from."""

import abc
from collections.abc import Callable
from typing import Any

import jax

from jaxrl.llm.training.corpus import Corpus
from jaxrl.llm.training.parts import Part
from jaxrl.llm.training.prompt_samplers import PromptSampler
from jaxrl.llm.training.rewards import reward_faults
from jaxrl.llm.training.rows import Prompts, Rows
from jaxrl.metrics import Metrics
from jaxrl.record import Record, static


class Workshop(Record):
    """What a scheduler has to work with during one iteration."""

    sampler: PromptSampler
    corpus: Corpus = static()
    play: Callable[[jax.Array, Prompts, int], Rows] = static()
    """`(key, prompts, rows for each)` to rows from the current weights, with their rewards."""
    batch_size: int = static()
    group_size: int = static()


class Scheduler(Part, abc.ABC):
    """It drives the prompt sampler, so its state includes the sampler's."""

    def check(self, corpus: Corpus, batch_size: int) -> None:
        """Raises `ConfigError` if it cannot serve this task."""

    def init(self, key: jax.Array, sampler: PromptSampler, corpus: Corpus) -> Any:
        """The first state."""
        return sampler.init(key, corpus)

    def rollouts(self, batch_size: int, group_size: int) -> int:
        """The completions that an iteration draws, which the budget counts."""
        return batch_size * group_size

    @abc.abstractmethod
    def collect(self, key: jax.Array, state: Any, workshop: Workshop) -> tuple[Any, Rows, Metrics]:
        """The next state, the rows to learn from, and metrics of all that it rolled out."""


class Synchronous(Scheduler):
    """A fresh group for each of `batch_size` prompts."""

    def collect(self, key: jax.Array, state: Any, workshop: Workshop) -> tuple[Any, Rows, Metrics]:
        draw_key, play_key = jax.random.split(key)
        sampler = workshop.sampler
        state, prompts = sampler.draw(draw_key, state, workshop.corpus, workshop.batch_size)
        rows = workshop.play(play_key, prompts, workshop.group_size)
        return sampler.observe(state, rows), rows, {"nonfinite/rewards": reward_faults(rows)}
