"""The fourth part: what a row is worth."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from jaxrl.core import trees
from jaxrl.core.errors import ConfigError
from jaxrl.core.metrics import Faults, Metrics
from jaxrl.llm.tasks.task import TextTask
from jaxrl.llm.training.advantages import total_rewards
from jaxrl.llm.training.components import Component
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.rows import Rows

if TYPE_CHECKING:
    from jaxrl.llm.training.step_context import StepContext


class Reward(Component):
    """Scores rows. Define `__call__`, or `assess` if it needs a state or a model.

    One that reads text does so through `corpus.score_texts`.
    """

    def __call__(self, key: jax.Array, corpus: TokenizedDataset, rows: Rows) -> jax.Array:
        """[rows], or [rows, objectives]. NaN marks a row that could not be scored."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__ or assess.")

    def init(self, key: jax.Array, workshop: "StepContext") -> Any:
        """Its first state: a pytree of arrays, which checkpoints hold."""

    def assess(self, key: jax.Array, workshop: "StepContext", rows: Rows) -> Rows:
        """The rows with their rewards, and any notes. Its state is `workshop.reward_state`."""
        return rows.replace(rewards=self(key, workshop.corpus, rows))

    def observe(self, state: Any, rows: Rows) -> Any:
        """The state after an iteration that learnt from these rows."""
        return state

    def score_range(self, corpus: TokenizedDataset) -> tuple[float, float] | None:
        """Its lowest and highest. Without them, no mean is logged over rows that failed."""
        return None

    def reported(self, rows: Rows) -> jax.Array:
        """[rows]: what the means that are logged take of the rows that it has assessed."""
        return total_rewards(rows)

    def means(self, corpus: TokenizedDataset, rows: Rows) -> Metrics:
        """Like `describe`, for those that need the task's `score_range`."""
        return {}


class TaskReward(Reward):
    """The task's own score."""

    def check(self, corpus: TokenizedDataset, grpo: Any) -> None:
        require_answers(corpus.task)

    def needs_host(self, corpus: TokenizedDataset) -> bool:
        return not corpus.is_exact

    def score_range(self, corpus: TokenizedDataset) -> tuple[float, float] | None:
        return corpus.task.score_range

    def __call__(self, key: jax.Array, corpus: TokenizedDataset, rows: Rows) -> jax.Array:
        return corpus.score(rows)


def require_answers(task: TextTask) -> None:
    """Refuses a task that cannot score replies."""
    for example in () if task.reward or task.environment else (*task.train, *task.held_out):
        if example.answer is None:
            raise ConfigError(
                f"In {example.origin}: there is no answer, and no reward function either."
            )


def require_single_turn(grpo: Any, reason: str) -> None:
    """On behalf of a reward that would replace an environment's."""
    if not grpo.rollout.shares_prompts:
        raise ConfigError(f"{reason}, so it does not combine with several turns.")


@jax.jit
def reward_faults(rows: Rows) -> Faults:
    """The rows that could not be scored."""
    failed = rows.has_failed.sum()
    return Faults(count=failed, attempts=failed + rows.is_live.sum())


@jax.jit
def with_rewards(rows: Rows, rewards: jax.Array) -> Rows:
    """Masks a row whose reward is not finite. It keeps a reward of NaN, to be counted."""
    is_sound = jnp.isfinite(rewards).reshape(len(rewards), -1).all(1)
    is_sound &= jnp.isfinite(rows.log_probs).all(1)
    rewards = trees.select(is_sound, rewards.astype(jnp.float32), jnp.full(rewards.shape, jnp.nan))
    return rows.replace(mask=rows.mask & is_sound[:, None], rewards=rewards)
