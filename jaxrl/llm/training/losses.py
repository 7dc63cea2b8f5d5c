"""Losses of per-token arrays, which work with anyone's model."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import optax

from jaxrl.core import Mean, option
from jaxrl.llm.training.components import Loss
from jaxrl.llm.training.rows import Rows, token_mean
from jaxrl.llm.training.updates import Averaging, Terms, Totals

AVERAGING = "Over each sequence and then rows, over all tokens, or by rows × the length limit."


class ClippedLoss(Loss):
    """GRPO's: -min(ρA, clip(ρ)A) for each token, and a penalty for leaving the starting model."""

    follows_rewards_alone: ClassVar[bool] = True
    sums_over: ClassVar[Terms] = "rows"
    scales_with_advantages: ClassVar[bool] = True

    clip_low: float = option(0.2, "The ratio is clipped at 1 minus this.", minimum=0, maximum=1)
    clip_high: float = option(0.2, "The ratio is clipped at 1 plus this.", minimum=0)
    kl_weight: float | None = option(None, "Weight of the KL to the starting model.", minimum=0)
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

    sums_over: ClassVar[Terms] = "rows"
    scales_with_advantages: ClassVar[bool] = True

    def __call__(
        self, log_probs: jax.Array, entropies: jax.Array, rows: Rows, totals: Totals
    ) -> tuple[jax.Array, dict[str, Mean]]:
        weights = rows.advantages.reshape(len(log_probs), -1)
        return -jnp.where(rows.mask, weights * log_probs, 0).sum(), {}


class LikelihoodLoss(Loss):
    """SFT's: the negative log-probability of each token."""

    sums_over: ClassVar[Terms] = "rows"

    averaging: Averaging = option("token", AVERAGING)

    def __call__(
        self, log_probs: jax.Array, entropies: jax.Array, rows: Rows, totals: Totals
    ) -> tuple[jax.Array, dict[str, Mean]]:
        return totals.average(-log_probs, rows.mask, self.averaging), {}


class PreferenceLoss(Loss):
    """DPO's: -log σ(β(h⁺ - h⁻)), where h sums a completion's log-ratios to the starting model."""

    needs_reference: ClassVar[bool] = True
    sums_over: ClassVar[Terms] = "prompts"

    beta: float = option(0.1, "Scales the log-ratios. Higher stays nearer the start.", above=0)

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
