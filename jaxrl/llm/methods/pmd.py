"""Policy mirror descent by regression: PMD-mean (arXiv 2602.05933), and its partition baseline."""

from collections.abc import Mapping
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp

from jaxrl.core import ConfigError, Mean, option
from jaxrl.llm.training.components import Advantage, GRPOConfig, Loss
from jaxrl.llm.training.rows import Rows, token_mean, total_rewards
from jaxrl.llm.training.updates import Terms, Totals

_TAU = "The strength of the pull towards the sampling policy, in units of reward."


class PMDLoss(Loss):
    """(A - τD)² / (2τn), where D sums the log-ratios of a row's n tokens to the sampler's."""

    method: ClassVar[str] = "pmd_mean"
    follows_rewards_alone: ClassVar[bool] = True
    sums_over: ClassVar[Terms] = "rows"

    tau: float = option(0.01, _TAU, above=0)
    length: Literal["own", "limit"] = option(
        "own", "Divide by a completion's own length, or by the limit."
    )

    def check_within(self, grpo: GRPOConfig) -> None:
        if getattr(grpo.advantage, "standardize", False):
            raise ConfigError(
                "PMD's tau is in units of reward, which advantage.standardize would take away. "
                "Use GroupAdvantage(standardize=False, leave_one_out=True)."
            )

    def __call__(
        self, log_probs: jax.Array, entropies: jax.Array, rows: Rows, totals: Totals
    ) -> tuple[jax.Array, dict[str, Mean]]:
        live = rows.is_live
        log_ratios = jnp.where(rows.mask, log_probs - rows.log_probs, 0).sum(1)
        residuals = jnp.where(live, rows.advantages, 0) - self.tau * log_ratios
        lengths = jnp.maximum(rows.mask.sum(1), 1) if self.length == "own" else totals.length_limit
        loss = (residuals**2 / (2 * self.tau * lengths)).sum() / totals.rows
        return loss, {"residual": token_mean(abs(residuals), live)}


class PartitionAdvantage(Advantage):
    """PMD-part's: r - τ log mean exp(r'/τ), over the other rewards r' of a group."""

    method: ClassVar[str] = "pmd_part"
    compounds: ClassVar[Mapping[str, tuple[str, ...]]] = {"pmd_part": ("pmd_part", "pmd_mean")}
    follows_rewards_alone: ClassVar[bool] = True

    tau: float = option(0.01, _TAU, above=0)

    def check_within(self, grpo: GRPOConfig) -> None:
        if not isinstance(grpo.loss, PMDLoss) or grpo.loss.tau != self.tau:
            raise ConfigError(
                f"The partition baseline belongs to PMD's loss: advantage.tau={self.tau} needs a "
                "PMDLoss with the same loss.tau."
            )

    def __call__(self, rows: Rows) -> jax.Array:
        rewards, count = total_rewards(rows), len(rows.group)
        # Taking a row's own term out of its group's sum would lose all the others to rounding.
        others = (rows.group[:, None] == rows.group) & rows.is_live & ~jnp.eye(count, dtype=bool)
        gaps = jnp.where(others, (rewards - rewards[:, None]) / self.tau, -jnp.inf)
        advantages = -self.tau * (jax.nn.logsumexp(gaps, axis=1) - jnp.log(others.sum(1)))
        return jnp.where(rows.is_live & others.any(1), advantages, 0)
