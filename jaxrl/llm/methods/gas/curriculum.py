"""A bandit that draws the levels of difficulty at which rewards still vary."""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import ConfigError, Record, option
from jaxrl.llm.cache import derived
from jaxrl.llm.training.components import GRPOConfig, PromptSampler
from jaxrl.llm.training.dataset import TokenizedDataset, look_up
from jaxrl.llm.training.rows import Prompts, Rows, centered_rewards, group_sum

MAX_LEVELS = 64


class Bandit(Record):
    """Discounted sums for each level."""

    groups: jax.Array
    signal: jax.Array
    draws: jax.Array
    """How many prompts have been drawn, up to the number of levels."""
    levels: jax.Array
    """Of each training example."""


def count_levels(dataset: TokenizedDataset) -> int:
    """Refuses too many."""
    if (count := int(dataset.levels.max()) + 1) > MAX_LEVELS:
        raise ConfigError(f"There are {count:,} levels, and the limit is {MAX_LEVELS}. Round them.")
    return count


class Curriculum(PromptSampler):
    """A group's signal is twice the standard deviation of its rewards, up to 1."""

    method: ClassVar[str] = "curriculum"
    follows_rewards: ClassVar[bool] = True

    discount: float = option(
        0.98, "Discount of the bandit's sums at each update.", above=0, maximum=1
    )
    exploration_weight: float = option(0.3, "Weight of the bonus for rare levels.", minimum=0)
    temperature: float = option(0.2, "Temperature of the softmax over levels.", above=0)
    uniform_share: float = option(
        0.1, "Share of draws that ignore the scores.", minimum=0, maximum=1
    )

    def check(self, dataset: TokenizedDataset, grpo: GRPOConfig) -> None:
        if count_levels(dataset) < 2:
            raise ConfigError(
                "A curriculum needs two or more levels of difficulty. Set the task's levels, or "
                "give your examples a field `level`."
            )

    def init(self, key: jax.Array, dataset: TokenizedDataset) -> Bandit:
        groups, signal = jnp.zeros((2, count_levels(dataset)), jnp.float32)
        levels = jnp.asarray(dataset.levels)
        return Bandit(groups=groups, signal=signal, draws=jnp.int32(0), levels=levels)

    def probabilities(self, bandit: Bandit) -> jax.Array:
        """Of each level. One with no result yet counts as one group with the highest signal."""
        groups = jnp.where(bandit.groups > 0, bandit.groups, 1)
        signal = jnp.where(bandit.groups > 0, bandit.signal, 1)
        bonus = jnp.sqrt(jnp.log1p(bandit.groups.sum()) / groups)
        scores = signal / groups + self.exploration_weight * bonus
        greedy = jax.nn.softmax(scores / self.temperature)
        return (1 - self.uniform_share) * greedy + self.uniform_share / len(scores)

    def draw(
        self, key: jax.Array, state: Bandit, dataset: TokenizedDataset, count: int
    ) -> tuple[Bandit, Prompts]:
        state, levels, fractions = _draw_levels(self, key, state, count)
        order, starts, sizes = _by_level(dataset)
        places = jnp.asarray(starts)[levels] + fractions % jnp.asarray(sizes)[levels]
        return state, dataset.prompts(jnp.asarray(look_up(order, places)))

    @jax.jit
    def observe(self, state: Bandit, rows: Rows) -> Bandit:
        share = rows.is_live / jnp.maximum(group_sum(rows, jnp.ones(len(rows.mask))), 1)
        spread = jnp.sqrt(group_sum(rows, share * centered_rewards(rows) ** 2))
        levels = state.levels[rows.ids]

        def add(old: jax.Array, new: jax.Array) -> jax.Array:
            return (self.discount * old).at[levels].add(new.astype(old.dtype))

        signal = add(state.signal, share * (2 * spread).clip(max=1))
        return state.replace(groups=add(state.groups, share), signal=signal)


@functools.partial(jax.jit, static_argnums=3)
def _draw_levels(curriculum: Curriculum, key: jax.Array, bandit: Bandit, count: int) -> Any:
    """Also a large random number for each, to choose among the level's examples."""
    (level_key, place_key), most = jax.random.split(key), len(bandit.groups)
    drawn = jax.random.choice(level_key, most, (count,), p=curriculum.probabilities(bandit))
    turns = bandit.draws + jnp.arange(count)
    bandit = bandit.replace(draws=jnp.minimum(bandit.draws + count, most))
    places = jax.random.randint(place_key, (count,), 0, np.iinfo(np.int32).max, jnp.int32)
    return bandit, jnp.where(turns < most, turns, drawn), places


@derived
def _by_level(dataset: TokenizedDataset) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The training examples in the order of their levels, and each level's start and size."""
    sizes = np.bincount(dataset.levels)
    return np.argsort(dataset.levels, kind="stable").astype(np.int32), sizes.cumsum() - sizes, sizes
