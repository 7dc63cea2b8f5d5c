"""What flows from one component of a trainer to the next, and sums and means over it."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import Faults, Mean, Record, trees
from jaxrl.llm.generation.sampler import Completions, is_cut_short
from jaxrl.llm.models.decoder import is_concrete

_SHORTEST_TRIMMED = 16


class Prompts(Record):
    """Tokens [prompts, T], padded on the left."""

    ids: jax.Array
    """Their examples' places in the dataset."""
    tokens: jax.Array
    mask: jax.Array

    def trimmed(self) -> Self:
        """With less padding, if that is known now."""
        if not is_concrete(self.mask) or (width := trimmed_length(self.mask)) >= self.mask.shape[1]:
            return self
        return self.replace(tokens=self.tokens[:, -width:], mask=self.mask[:, -width:])

    def widened(self, width: int) -> Self:
        """With more padding."""
        left = [(0, 0), (width - self.mask.shape[1], 0)]
        pad: Any = np.pad if isinstance(self.tokens, np.ndarray) else jnp.pad
        return self.replace(tokens=pad(self.tokens, left), mask=pad(self.mask, left))


class Rows(Record):
    """Completions, the same number for each of `prompts` and in their order.

    Arrays are [rows] or [rows, L]. Rows that share a prompt share its computation. A group is
    whatever has the same `group`, so groups may span prompts and differ in size.
    """

    prompts: Prompts
    tokens: jax.Array
    mask: jax.Array
    """The tokens that are learned. It governs every term and denominator.

    It is true up to and including the first end token, or on each of the assistant's turns.
    """
    log_probs: jax.Array
    """Under the policy that drew the tokens."""
    entropies: jax.Array
    group: jax.Array
    """Below the number of rows."""
    turn: jax.Array
    version: jax.Array
    """The iteration whose weights drew the row."""
    rewards: jax.Array
    """[rows], or [rows, objectives]."""
    advantages: jax.Array
    reference_log_probs: jax.Array | None = None
    """Under the starting model, if the loss asks for them."""
    notes: dict[str, jax.Array] = dataclasses.field(default_factory=dict)
    """Whatever else one component tells another of each row."""

    @classmethod
    def create(cls, prompts: Prompts, completions: Completions) -> Self:
        """One group for each prompt, with no reward yet."""
        count = len(completions.tokens)
        zeros = jnp.zeros(count, jnp.float32)
        return cls(
            prompts=prompts,
            tokens=completions.tokens,
            mask=completions.mask,
            log_probs=completions.log_probs,
            entropies=completions.entropies,
            group=jnp.arange(count, dtype=jnp.int32) // (count // len(prompts.ids)),
            turn=zeros.astype(jnp.int32),
            version=zeros.astype(jnp.int32),
            rewards=zeros,
            advantages=zeros,
        )

    @classmethod
    def given(cls, prompts: Prompts, tokens: Any) -> Self:
        """Of completions that no model drew now, padded with -1.

        A token t that is read and not learned, such as a user's between two turns, is -2 - t.
        """
        mask, zeros = tokens >= 0, jnp.zeros(tokens.shape, jnp.float32)
        tokens = tokens * mask + (-2 - tokens) * (tokens < -1)
        completions = Completions(tokens=tokens, mask=mask, log_probs=zeros, entropies=zeros)
        return cls.create(prompts, completions)

    @property
    def per_prompt(self) -> int:
        """The rows of each prompt."""
        return len(self.tokens) // len(self.prompts.ids)

    @property
    def ids(self) -> jax.Array:
        """The example of each row."""
        return self.prompts.ids.repeat(self.per_prompt)

    @property
    def padded(self) -> jax.Array:
        """The tokens, with -1 where they are masked, as `given` takes them."""
        return jnp.where(self.mask, self.tokens, -1)

    @property
    def is_live(self) -> jax.Array:
        """Which rows count."""
        return self.mask.any(1)

    @property
    def has_failed(self) -> jax.Array:
        """Which rows could not be scored."""
        return jnp.isnan(self.rewards).reshape(len(self.rewards), -1).any(1)

    @property
    def was_played(self) -> jax.Array:
        """Which rows a mean is over: those that count, and those that failed."""
        return self.is_live | self.has_failed

    def as_written(self, end_tokens: tuple[int, ...]) -> Self:
        """With the masks that the failed rows had."""
        is_end = jnp.isin(self.tokens, jnp.array(end_tokens, jnp.int32))
        written = is_end.cumsum(1) - is_end == 0
        return self.replace(mask=jnp.where(self.has_failed[:, None], written, self.mask))

    def is_cut_short(self, end_tokens: tuple[int, ...]) -> jax.Array:
        """Which rows reached the length limit without an end token."""
        return is_cut_short(self.tokens, self.mask, end_tokens)

    def take(self, prompts: Any) -> Self:
        """The rows of the prompts at these positions."""

        def pick(x: jax.Array) -> jax.Array:
            return x[prompts].reshape(len(prompts) * x.shape[1], *x.shape[2:])

        return jax.tree.map(pick, self.split(len(self.prompts.ids)))

    def split(self, parts: int) -> Self:
        """Equal parts along a new first axis, for a `scan`."""
        return jax.tree.map(lambda x: x.reshape(parts, len(x) // parts, *x.shape[1:]), self)

    @jax.jit
    def joined(self) -> Self:
        """Undoes `split`, with one group for each part."""
        rows = trees.merge_leading_axes(self)
        parts, size = self.group.shape
        return rows.replace(group=jnp.arange(parts, dtype=jnp.int32).repeat(size))

    def trimmed(self) -> Self:
        """Without the columns that only pad, if that is known now."""
        if not is_concrete(self.mask):
            return self
        length = trimmed_length(np.logical_or.accumulate(np.asarray(self.mask)[:, ::-1], axis=1))
        names = ["tokens", "mask", "log_probs", "entropies"]
        names += ["advantages"] * (self.advantages.ndim == 2)
        cut = {name: getattr(self, name)[:, :length] for name in names}
        return self.replace(prompts=self.prompts.trimmed(), **cut)


def trimmed_length(mask: Any) -> int:
    """A power of two that holds the longest row, so that few programs are compiled."""
    longest = int(np.asarray(mask).sum(1).max())
    return max(_SHORTEST_TRIMMED, 1 << (longest - 1).bit_length())


def total_rewards(rows: Rows) -> jax.Array:
    """[rows]: the sum over any objectives."""
    return rows.rewards.reshape(len(rows.rewards), -1).sum(1)


def centered_rewards(rows: Rows) -> jax.Array:
    """Exactly 0 in a group of equal rewards, where rounding would otherwise be standardised."""
    rewards = jnp.where(rows.is_live, total_rewards(rows), -jnp.inf)
    best = jax.ops.segment_max(rewards, rows.group, len(rewards))[rows.group]
    gaps = jnp.where(rows.is_live, rewards - best, 0)
    mean = group_sum(rows, gaps) / jnp.maximum(group_sum(rows, jnp.ones_like(gaps)), 1)
    return jnp.where(rows.is_live, gaps - mean, 0)


def group_sum(rows: Rows, values: jax.Array) -> jax.Array:
    """For each row, the sum over the live rows of its group."""
    live = jnp.where(rows.is_live, values, 0)
    return jax.ops.segment_sum(live, rows.group, len(live))[rows.group]


@jax.jit
def with_rewards(rows: Rows, rewards: jax.Array) -> Rows:
    """Masks a row whose reward is not finite. It keeps a reward of NaN, to be counted."""
    is_sound = jnp.isfinite(rewards).reshape(len(rewards), -1).all(1)
    is_sound &= jnp.isfinite(rows.log_probs).all(1)
    rewards = trees.select(is_sound, rewards.astype(jnp.float32), jnp.full(rewards.shape, jnp.nan))
    return rows.replace(mask=rows.mask & is_sound[:, None], rewards=rewards)


@jax.jit
def reward_faults(rows: Rows) -> Faults:
    """The rows that could not be scored."""
    failed = rows.has_failed.sum()
    return Faults(count=failed, attempts=failed + rows.is_live.sum())


def mean_of_all(values: jax.Array, counts: jax.Array, worst: float | None) -> Mean:
    """The mean where `counts` holds, with the worst score in place of each that is not finite.

    If the worst is unknown, one such value keeps the mean from being logged at all.
    """
    failed = counts & ~jnp.isfinite(values)
    total = jnp.where(counts, jnp.where(failed, worst or 0.0, values), 0.0).sum()
    weight = counts.sum(dtype=jnp.float32)
    # Whatever is added to this weight until the next logging point, it stays below 0.
    return Mean(total=total, weight=jnp.where(failed.any() & (worst is None), -jnp.inf, weight))


def lowest(score_range: tuple[float, float] | None) -> float | None:
    """The worst reward, if it is known."""
    return None if score_range is None else score_range[0]


def token_mean(values: jax.Array, mask: jax.Array | np.ndarray) -> Mean:
    """To log the mean where the mask holds."""
    return Mean(total=jnp.where(mask, values, 0.0).sum(), weight=mask.sum(dtype=jnp.float32))
