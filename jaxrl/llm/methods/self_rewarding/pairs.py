"""Which of a prompt's scored completions are chosen and rejected."""

from typing import Self

import jax
import jax.numpy as jnp

from jaxrl.core import Record, trees


class Scored(Record):
    """Completions [prompts, ..., length], padded with -1. A score of NaN leaves one out."""

    tokens: jax.Array
    scores: jax.Array

    def best(self) -> Self:
        """Of each prompt's. Ties go to the first."""
        return self._at(jnp.nan_to_num(self.scores, nan=-jnp.inf).argmax(1))

    def worst(self) -> Self:
        """Likewise."""
        return self._at(jnp.nan_to_num(self.scores, nan=jnp.inf).argmin(1))

    def _at(self, columns: jax.Array) -> Self:
        return jax.tree.map(lambda x: x[jnp.arange(len(x)), columns], self)


class Pairs(Record):
    """One for each prompt."""

    chosen: Scored
    rejected: Scored

    @classmethod
    def of(cls, current: Scored) -> Self:
        """Plain self-rewarding's."""
        return cls(chosen=current.best(), rejected=current.worst())

    def anchored(self, past: Scored) -> Self:
        """Rejects the first model's worst completion, where that is worse."""
        worst, scores = past.worst(), self.rejected.scores
        is_worse = (worst.scores < scores) | jnp.isnan(scores)
        return self.replace(rejected=trees.select(is_worse, worst, self.rejected))

    def guided(self, future: Scored, wins_ties: bool) -> Self:
        """Chooses the look-ahead model's best completion, where that is better."""
        best, scores = future.best(), self.chosen.scores
        is_better = (best.scores > scores) | (wins_ties & (best.scores == scores))
        return self.replace(chosen=trees.select(is_better | jnp.isnan(scores), best, self.chosen))

    @property
    def gaps(self) -> jax.Array:
        """By how much the chosen completion scores higher."""
        return self.chosen.scores - self.rejected.scores

    def usable(self, keeps_ties: bool) -> jax.Array:
        """Never a pair of the same text, nor one without a score."""
        differ = (self.chosen.tokens != self.rejected.tokens).any(1)
        return differ & ((self.gaps > 0) | (keeps_ties & (self.gaps == 0)))
