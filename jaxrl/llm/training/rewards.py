"""The fourth part: what a row is worth."""

import abc

import jax
import jax.numpy as jnp

from jaxrl import trees
from jaxrl.errors import ConfigError
from jaxrl.llm.training.corpus import Corpus
from jaxrl.llm.training.parts import Part
from jaxrl.llm.training.rows import Rows
from jaxrl.metrics import Faults


class Reward(Part, abc.ABC):
    """Scores rows. One that reads text does so through `corpus.score_texts`."""

    def check(self, corpus: Corpus) -> None:
        """Raises `ConfigError` if it cannot score this task."""

    def needs_host(self, corpus: Corpus) -> bool:
        """Whether it runs Python, so that the trainer cannot be compiled whole."""
        return False

    @abc.abstractmethod
    def __call__(self, key: jax.Array, corpus: Corpus, rows: Rows) -> jax.Array:
        """[rows], or [rows, objectives]. NaN marks a row that could not be scored."""


class TaskReward(Reward):
    """The task's own score."""

    def check(self, corpus: Corpus) -> None:
        if not corpus.can_score:
            task = corpus.task
            origin = next(x.origin for x in (*task.train, *task.held_out) if x.answer is None)
            raise ConfigError(f"In {origin}: there is no answer, and no reward function either.")

    def needs_host(self, corpus: Corpus) -> bool:
        return not corpus.is_exact

    def __call__(self, key: jax.Array, corpus: Corpus, rows: Rows) -> jax.Array:
        return corpus.score(rows)


@jax.jit
def reward_faults(rows: Rows) -> Faults:
    """The rows that could not be scored."""
    failed = jnp.isnan(rows.rewards).reshape(len(rows.rewards), -1).any(1).sum()
    return Faults(count=failed, attempts=failed + rows.is_live.sum())


@jax.jit
def with_rewards(rows: Rows, rewards: jax.Array) -> Rows:
    """Masks a row whose reward is not finite. It keeps a reward of NaN, to be counted."""
    is_sound = jnp.isfinite(rewards).reshape(len(rewards), -1).all(1)
    is_sound &= jnp.isfinite(rows.log_probs).all(1)
    rewards = trees.select(is_sound, rewards.astype(jnp.float32), jnp.full(rewards.shape, jnp.nan))
    return rows.replace(mask=rows.mask & is_sound[:, None], rewards=rewards)
