"""The E-step, which weighs a group's completions, and the M-step, which imitates them."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxrl.core import ConfigError, Mean, Metrics, Record, option
from jaxrl.llm.methods.copro.fronts import exclusive_shares, is_undominated
from jaxrl.llm.methods.copro.reward import VectorReward
from jaxrl.llm.training.components import Advantage, GRPOConfig, Loss
from jaxrl.llm.training.rows import Rows, token_mean
from jaxrl.llm.training.updates import Terms, Totals
from jaxrl.rl.policy_gradient import masked_mean

_SWEEPS, _BISECTIONS, _LARGEST_MULTIPLIER = 30, 40, 1000.0
_ROOM_ABOVE_THE_ANCHORS = 0.01


class Features(Record):
    """Of each completion in a group."""

    progress: jax.Array
    is_anchor: jax.Array
    ambiguity: jax.Array
    is_live: jax.Array


def compare(
    objectives: jax.Array, violations: jax.Array, live: jax.Array, tolerance: Any
) -> Features:
    """From [completions, objectives] and [completions, constraints]."""
    low, high = (
        pick(objectives, 0, where=live[:, None], initial=x)
        for pick, x in ((jnp.min, jnp.inf), (jnp.max, -jnp.inf))
    )
    scaled = jnp.where(live[:, None] & (high > low), (objectives - low) / (high - low), 0)
    violations = jnp.where(live[:, None], violations, 0)
    relative = jnp.where(violations > 0, violations / violations.max(0), 0)
    violation, is_feasible = relative.sum(1) / max(relative.shape[1], 1), (violations <= 0).all(1)

    gaps, worse = scaled[:, None] - scaled, violation[:, None] - violation
    is_alike = is_feasible[:, None] == is_feasible
    dominates = (gaps >= -tolerance).all(-1) & (gaps > tolerance).any(-1)
    beats = jnp.where(is_feasible[:, None], dominates | ~is_alike, is_alike & (worse < -tolerance))
    is_near = is_alike & (abs(gaps) <= tolerance).all(-1) & (abs(worse) <= tolerance)
    others, over_others = live & ~jnp.eye(len(live), dtype=bool), jax.vmap(masked_mean)

    is_anchor = is_undominated(scaled, is_feasible & live)
    leads = over_others(beats.astype(scaled.dtype) - beats.T, others)
    return Features(
        progress=leads + exclusive_shares(scaled, is_anchor),
        is_anchor=is_anchor,
        ambiguity=over_others(is_near.astype(scaled.dtype), others),
        is_live=live,
    )


def project(x: Features, temperature: Any, floor: Any, cap: Any) -> tuple[jax.Array, jax.Array]:
    """The weights with at least `floor` on anchors and at most `cap` of ambiguity, and (λa, λt)."""

    def weights(for_anchors: Any, against_ambiguity: Any) -> jax.Array:
        # Less 1, so that a large multiplier does not round the anchors' differences away.
        merits = x.progress + for_anchors * (x.is_anchor - 1.0) - against_ambiguity * x.ambiguity
        return jax.nn.softmax(merits / temperature, where=x.is_live)

    def sweep(_: Any, multipliers: jax.Array) -> jax.Array:
        against = _least(lambda m: (weights(multipliers[0], m) * x.ambiguity).sum() <= cap)
        pull = _least(lambda m: (weights(m, against) * ~x.is_anchor).sum() <= 1 - floor + 1e-6)
        return jnp.stack([pull, against])

    multipliers = jax.lax.fori_loop(0, _SWEEPS, sweep, jnp.zeros(2, jnp.float32))
    return weights(*multipliers), multipliers


def _least(suffices: Any) -> jax.Array:
    """The least multiplier that does."""

    def bisect(_: Any, bounds: jax.Array) -> jax.Array:
        return bounds.at[suffices(bounds.mean()).astype(int)].set(bounds.mean())

    start = jnp.array([0, _LARGEST_MULTIPLIER], jnp.float32)
    return jnp.where(suffices(start[0]), 0, jax.lax.fori_loop(0, _BISECTIONS, bisect, start)[1])


class ProjectedWeights(Advantage):
    """Weights of at least 0 that average 1 in a group, from comparisons alone."""

    method: ClassVar[str] = "copro"

    tolerance: float = option(0.02, "Closer values tie, as a share of a group's range.", minimum=0)
    temperature: float = option(0.5, "Higher keeps the weights more even.", above=0)
    anchor_floor: float = option(0.5, "The least weight of a group's front.", minimum=0, maximum=1)
    ambiguity_cap: float = option(0.2, "The most weighted share of ties.", minimum=0, maximum=1)

    def check_within(self, grpo: GRPOConfig) -> None:
        if not isinstance(grpo.reward, VectorReward):
            raise ConfigError(
                "CoPro compares objectives and violations: use reward=VectorReward()."
            )
        if not isinstance(grpo.loss, WeightedLikelihoodLoss):
            raise ConfigError(
                "CoPro's weights are no advantages: use loss=WeightedLikelihoodLoss()."
            )
        if not grpo.scheduler.shares_prompts:
            raise ConfigError("CoPro needs groups of one size, which this scheduler does not give.")

    def __call__(self, rows: Rows) -> jax.Array:
        features = self._features(rows)
        weights = jax.vmap(lambda x: project(x, self.temperature, *self._bounds(x))[0])(features)
        return jnp.ravel(weights * features.is_live.sum(1, keepdims=True))

    def describe(self, rows: Rows) -> Metrics:
        features = self._features(rows)
        count = features.is_live.sum(1)
        weights = rows.advantages.reshape(len(count), -1) / count.clip(1)[:, None]
        floor, cap = jax.vmap(self._bounds)(features)
        on_anchors, ties = ((weights * x).sum(1) for x in (features.is_anchor, features.ambiguity))
        return {
            "anchor_weight": token_mean(on_anchors, count > 0),
            "residual": token_mean(jnp.maximum(floor - on_anchors, ties - cap).clip(0), count > 0),
        }

    def _features(self, rows: Rows) -> Features:
        groups = rows.split(len(rows.prompts.ids))
        violations = groups.notes["violations"]
        objectives = groups.rewards[..., : groups.rewards.shape[-1] - violations.shape[-1]]
        arrays = objectives, violations, groups.mask.any(-1)
        return jax.vmap(compare, (0, 0, 0, None))(*arrays, self.tolerance)

    def _bounds(self, x: Features) -> tuple[jax.Array, jax.Array]:
        """Even weights on the anchors meet both, so a solution exists."""
        has_anchor = x.is_anchor.any()
        usual = masked_mean(x.ambiguity, jnp.where(has_anchor, x.is_anchor, x.is_live))
        cap = jnp.maximum(self.ambiguity_cap, usual + _ROOM_ABOVE_THE_ANCHORS)
        return jnp.where(has_anchor, self.anchor_floor, 0), cap


class WeightedLikelihoodLoss(Loss):
    """The weighted negative log-likelihood, and a penalty for leaving the sampling policy."""

    method: ClassVar[str] = "copro"
    sums_over: ClassVar[Terms] = "rows"

    trust_weight: float = option(1.0, "Weight of the KL from the sampling policy.", minimum=0)

    def check_within(self, grpo: GRPOConfig) -> None:
        if not isinstance(grpo.advantage, ProjectedWeights):
            raise ConfigError(
                "A likelihood needs weights of 0 or more: use advantage=ProjectedWeights()."
            )

    def __call__(
        self, log_probs: jax.Array, entropies: jax.Array, rows: Rows, totals: Totals
    ) -> tuple[jax.Array, dict[str, Mean]]:
        gap = jnp.where(rows.mask, log_probs - rows.log_probs, 0)
        divergence = jnp.expm1(gap) - gap
        losses = self.trust_weight * divergence - rows.advantages[:, None] * log_probs
        metrics = {"kl": token_mean(divergence, rows.mask)}
        return totals.average(losses, rows.mask, "constant"), metrics
