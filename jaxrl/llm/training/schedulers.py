"""The second part: what is rolled out when, and which rows an iteration learns from."""

import abc
from typing import Any

import jax

from jaxrl.core.metrics import Metrics
from jaxrl.llm.training.components import Component
from jaxrl.llm.training.rewards import reward_faults
from jaxrl.llm.training.rows import Rows
from jaxrl.llm.training.step_context import StepContext

REWARD_FAULTS = "nonfinite/rewards"
"""Every scheduler reports this of all that it rolled out, used or not."""


class Scheduler(Component, abc.ABC):
    """It drives the prompt sampler, so its state includes the sampler's."""

    def init(self, key: jax.Array, workshop: StepContext) -> Any:
        """The first state."""
        return workshop.grpo.prompts.init(key, workshop.corpus)

    def rollouts(self, batch_size: int, group_size: int) -> int:
        """The completions that an iteration draws, which the budget counts."""
        return batch_size * group_size

    @abc.abstractmethod
    def collect(
        self, key: jax.Array, state: Any, workshop: StepContext
    ) -> tuple[Any, Rows, Metrics]:
        """The next state, the rows to learn from, and metrics of all that it rolled out."""

    def release(self) -> None:
        """Stops anything that it has left running."""


class Synchronous(Scheduler):
    """A fresh group for each of `batch_size` prompts."""

    def collect(
        self, key: jax.Array, state: Any, workshop: StepContext
    ) -> tuple[Any, Rows, Metrics]:
        (draw_key, play_key), grpo = jax.random.split(key), workshop.grpo
        state, prompts = grpo.prompts.draw(draw_key, state, workshop.corpus, grpo.batch_size)
        rows = workshop.play(play_key, prompts, grpo.group_size)
        return grpo.prompts.observe(state, rows), rows, {REWARD_FAULTS: reward_faults(rows)}
