"""What is rolled out when, and which rows an iteration learns from."""

from typing import Any

import jax

from jaxrl.core.metrics import Metrics
from jaxrl.llm.training.components import REWARD_FAULTS, Scheduler, StepContext
from jaxrl.llm.training.rows import Rows, reward_faults


class Synchronous(Scheduler):
    """A fresh group for each of `batch_size` prompts."""

    def collect(
        self, key: jax.Array, state: Any, context: StepContext
    ) -> tuple[Any, Rows, Metrics]:
        (draw_key, play_key), grpo = jax.random.split(key), context.trainer
        state, prompts = grpo.prompts.draw(draw_key, state, context.dataset, grpo.batch_size)
        rows = context.play(play_key, prompts, grpo.group_size)
        return grpo.prompts.observe(state, rows), rows, {REWARD_FAULTS: reward_faults(rows)}
