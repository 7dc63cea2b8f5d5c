"""The sixth part: losses of per-token arrays, which work with anyone's model."""

import abc
from typing import Literal, Self

import jax
import jax.numpy as jnp
import optax

from jaxrl.core.config import option
from jaxrl.core.metrics import Mean
from jaxrl.core.record import Record
from jaxrl.llm.training.components import Component
from jaxrl.llm.training.rows import Rows

Averaging = Literal["sequence", "token", "constant"]
AVERAGING = "Over each sequence and then rows, over all tokens, or by rows × the length limit."


class Totals(Record):
    """The denominators of a whole minibatch, so that its micro-batches' losses add up."""

    rows: jax.Array
    tokens: jax.Array
    length_limit: jax.Array | int

    @classmethod
    def of(cls, mask: jax.Array, length_limit: jax.Array | int) -> Self:
        """They are at least 1, so that a batch with nothing in it has a loss of 0."""
        rows, tokens = (jnp.maximum(x.sum(), 1) for x in (mask.any(1), mask))
        return cls(rows=rows, tokens=tokens, length_limit=length_limit)

    def average(self, values: jax.Array, mask: jax.Array, averaging: Averaging) -> jax.Array:
        """These rows' share of the minibatch's average of per-token values."""
        divisor = {
            "sequence": self.rows * jnp.maximum(mask.sum(1, keepdims=True), 1),
            "token": self.tokens,
            "constant": self.rows * self.length_limit,
        }[averaging]
        return jnp.where(mask, values / divisor, 0).sum()


class Loss(Component, abc.ABC):
    """From the model's scores of some rows to their share of a minibatch's loss."""

    @abc.abstractmethod
    def __call__(
        self, log_probs: jax.Array, entropies: jax.Array, rows: Rows, totals: Totals
    ) -> tuple[jax.Array, dict[str, Mean]]:
        """The loss and what to log. Only `log_probs` and `entropies`, [rows, L], have gradients."""


class ClippedLoss(Loss):
    """GRPO's: -min(ρA, clip(ρ)A) for each token, and a penalty for leaving the starting model."""

    clip_low: float = option(0.2, "The ratio is clipped at 1 minus this.", minimum=0, maximum=1)
    clip_high: float = option(0.2, "And at 1 plus this.", minimum=0)
    kl_weight: float | None = option(None, "Of the KL to the starting model.", minimum=0)
    averaging: Averaging = option("sequence", AVERAGING)

    @property
    def needs_reference(self) -> bool:
        return self.kl_weight is not None

    def __call__(
        self, log_probs: jax.Array, entropies: jax.Array, rows: Rows, totals: Totals
    ) -> tuple[jax.Array, dict[str, Mean]]:
        losses, _, metrics = surrogate(log_probs, rows, self.clip_low, self.clip_high)
        if self.kl_weight is not None and rows.reference_log_probs is not None:
            estimates = divergence(log_probs, rows)
            losses += self.kl_weight * estimates
            metrics["kl"] = token_mean(estimates, rows.mask)
        return totals.average(losses, rows.mask, self.averaging), metrics


def surrogate(
    log_probs: jax.Array, rows: Rows, low: float, high: float
) -> tuple[jax.Array, jax.Array, dict[str, Mean]]:
    """Each token's -min(ρA, clip(ρ)A), its ρ, and what to log."""
    ratio = jnp.exp(jnp.where(rows.mask, log_probs - rows.log_probs, 0))
    advantages = jnp.where(rows.mask, rows.advantages.reshape(len(ratio), -1), 0)
    plain, clipped = ratio * advantages, jnp.clip(ratio, 1 - low, 1 + high) * advantages
    metrics = {"clip_fraction": token_mean(clipped < plain, rows.mask)}
    return -jnp.where(clipped < plain, clipped, plain), ratio, metrics


def divergence(log_probs: jax.Array, rows: Rows) -> jax.Array:
    """Each token's estimate of the KL to the starting model."""
    assert rows.reference_log_probs is not None
    gap = jnp.where(rows.mask, rows.reference_log_probs - log_probs, 0)
    return jnp.expm1(gap) - gap


class WeightedSum(Loss):
    """The negative log-probability of each token times its advantage, with no averaging."""

    def __call__(
        self, log_probs: jax.Array, entropies: jax.Array, rows: Rows, totals: Totals
    ) -> tuple[jax.Array, dict[str, Mean]]:
        weights = rows.advantages.reshape(len(log_probs), -1)
        return -jnp.where(rows.mask, weights * log_probs, 0).sum(), {}


class LikelihoodLoss(Loss):
    """SFT's: the negative log-probability of each token."""

    averaging: Averaging = option("token", AVERAGING)

    def __call__(
        self, log_probs: jax.Array, entropies: jax.Array, rows: Rows, totals: Totals
    ) -> tuple[jax.Array, dict[str, Mean]]:
        return totals.average(-log_probs, rows.mask, self.averaging), {}


class PreferenceLoss(Loss):
    """DPO's: -log σ(β(h⁺ - h⁻)), where h sums a reply's log-ratios to the starting model."""

    beta: float = option(0.1, "Scales the log-ratios. Higher stays nearer the start.", above=0)

    @property
    def needs_reference(self) -> bool:
        return True

    def __call__(
        self, log_probs: jax.Array, entropies: jax.Array, rows: Rows, totals: Totals
    ) -> tuple[jax.Array, dict[str, Mean]]:
        assert rows.reference_log_probs is not None
        log_ratios = jnp.where(rows.mask, log_probs - rows.reference_log_probs, 0).sum(1)
        chosen, rejected = self.beta * log_ratios.reshape(-1, 2).T
        margins, is_live = chosen - rejected, rows.is_live[::2]
        losses = optax.sigmoid_binary_cross_entropy(margins, jnp.ones_like(margins))
        metrics = {
            "margin": token_mean(margins, is_live),
            "chosen_reward": token_mean(chosen, is_live),
            "preference_accuracy": token_mean(jnp.heaviside(margins, 0.5), is_live),
        }
        return jnp.where(is_live, losses, 0).sum() * 2 / totals.rows, metrics


def token_mean(values: jax.Array, mask: jax.Array) -> Mean:
    """To log the mean where the mask holds."""
    return Mean(total=jnp.where(mask, values, 0.0).sum(), weight=mask.sum(dtype=jnp.float32))
