"""SAMPO (arXiv 2602.21534): group filtering, step advantages and sequence clipping."""

import logging
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxrl.core import ConfigError, Faults, Mean, Metrics, Record, option
from jaxrl.llm.training.components import (
    REWARD_FAULTS,
    Advantage,
    GRPOConfig,
    Loss,
    Scheduler,
    StepContext,
)
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.eager import repeat_while
from jaxrl.llm.training.grpo import GroupAdvantage
from jaxrl.llm.training.rollouts import MultiTurn
from jaxrl.llm.training.rows import Rows, centered_rewards, reward_faults, token_mean
from jaxrl.llm.training.updates import Terms, Totals

_LARGEST_EXPONENT = _LARGEST_DIVERGENCE = 10.0
_ROUNDING_OF_A_RATIO = 0.01
_logger = logging.getLogger("jaxrl")


class _Filtering(Record):
    sampler: Any
    groups: Rows
    faults: Faults
    rounds: jax.Array


class GroupFilter(Scheduler):
    """Rolls out again until `batch_size` groups have rewards that differ."""

    method: ClassVar[str] = "group_filter"
    compounds: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "sampo": ("group_filter", "multi_turn", "step_advantage", "sequence_clip")
    }

    max_rounds: int = option(
        3, "Rounds of resampling, before equal groups fill the batch.", minimum=1
    )
    warmup_iterations: int = option(15, "So many first iterations keep every group.", minimum=0)

    def collect(
        self, key: jax.Array, state: Any, context: StepContext
    ) -> tuple[Any, Rows, Metrics]:
        sampler = context.trainer.prompts

        def play(state: Any, rounds: jax.Array) -> _Filtering:
            draw_key, play_key = jax.random.split(jax.random.fold_in(key, rounds))
            state, prompts = context.draw(draw_key, state)
            groups = context.play_groups(play_key, prompts.ids)
            state, faults = sampler.observe(state, rows := groups.joined()), reward_faults(rows)
            return _Filtering(sampler=state, groups=groups, faults=faults, rounds=rounds + 1)

        def lacks_groups(now: _Filtering) -> Any:
            may_go_on = (now.rounds < self.max_rounds) & ~_varies(now.groups).all()
            return may_go_on & (context.iteration >= self.warmup_iterations)

        def refill(now: _Filtering) -> _Filtering:
            return _merged(now, play(now.sampler, now.rounds))

        end = repeat_while(lacks_groups, refill, play(state, jnp.int32(0)))
        return end.sampler, end.groups.joined(), {REWARD_FAULTS: end.faults, "rounds": end.rounds}


@jax.jit
def _varies(groups: Rows) -> jax.Array:
    return (centered_rewards(groups.joined()) != 0).reshape(groups.group.shape).any(1)


@jax.jit
def _merged(old: _Filtering, new: _Filtering) -> _Filtering:
    """The groups that vary, oldest first, and then the newest that do not."""
    ranks = jnp.hstack([jnp.where(_varies(old.groups), 0, 2), ~_varies(new.groups)])
    kept = jnp.argsort(ranks, stable=True)[: len(ranks) // 2]
    return new.replace(
        groups=jax.tree.map(lambda *x: jnp.concatenate(x)[kept], old.groups, new.groups),
        faults=jax.tree.map(jnp.add, old.faults, new.faults),
    )


class StepAdvantage(Advantage):
    """GiGPO's: an episode's return among all turns of a task, plus a turn's among those alike."""

    method: ClassVar[str] = "step_advantage"

    discount: float = option(0.95, "Discount of the return from a turn on.", minimum=0, maximum=1)
    step_weight: float = option(1.0, "Weight of the turn's own advantage. 0 is GRPO.", minimum=0)
    invalid_penalty: float = option(0.1, "Penalty for a completion that is no action.", minimum=0)
    standardize: bool = option(True, "Whether each term is divided by its standard deviation.")

    def check_within(self, grpo: GRPOConfig) -> None:
        if not isinstance(grpo.rollout, MultiTurn):
            raise ConfigError("Step advantages compare turns, so they need multi_turn rollouts.")

    def __call__(self, rows: Rows) -> jax.Array:
        relative = GroupAdvantage(standardize=self.standardize)
        penalty = self.invalid_penalty * rows.notes["is_invalid"]
        of_episode = relative(rows.replace(rewards=rows.rewards - penalty))
        alike = rows.replace(rewards=self._returns_to_go(rows) - penalty, group=_same_view(rows))
        return jnp.asarray(of_episode + self.step_weight * relative(alike))

    def _returns_to_go(self, rows: Rows) -> jax.Array:
        def step_back(later: jax.Array, now: tuple[jax.Array, jax.Array]) -> Any:
            total = now[0] + self.discount * later
            return jnp.where(now[1] == 0, 0, total), total

        rewards = jnp.where(rows.is_live, rows.notes["turn_reward"], 0)
        zero = jnp.zeros((), rewards.dtype)
        return jnp.asarray(jax.lax.scan(step_back, zero, (rewards, rows.turn), reverse=True)[1])


def _same_view(rows: Rows) -> jax.Array:
    """A group for each observation of each task."""
    seen = rows.notes["observation"]
    order = jnp.lexsort((seen, rows.group))
    is_new = (jnp.diff(seen[order]) != 0) | (jnp.diff(rows.group[order]) != 0)
    return jnp.zeros_like(rows.group).at[order[1:]].set(is_new.cumsum(dtype=rows.group.dtype))


class SequenceClippedLoss(Loss):
    """GSPO's: one ratio for a whole completion, the geometric mean of its tokens'."""

    method: ClassVar[str] = "sequence_clip"
    sums_over: ClassVar[Terms] = "rows"

    clip_low: float = option(0.003, "The ratio is clipped at 1 minus this.", minimum=0, maximum=1)
    clip_high: float = option(0.004, "The ratio is clipped at 1 plus this.", minimum=0)
    kl_weight: float | None = option(0.01, "Weight of the KL to the starting model.", minimum=0)
    entropy_weight: float = option(0.001, "Weight of the entropy bonus.", minimum=0)

    @property
    def needs_reference(self) -> bool:
        return self.kl_weight is not None

    def check(self, dataset: TokenizedDataset, grpo: GRPOConfig) -> None:
        if grpo.dtype != "float32" and min(self.clip_low, self.clip_high) < _ROUNDING_OF_A_RATIO:
            _logger.warning(
                "In %s, rounding alone may carry a ratio out of so narrow a range. Watch "
                "clip_fraction, and widen loss.clip_low and loss.clip_high.",
                grpo.dtype,
            )

    def __call__(
        self, log_probs: jax.Array, entropies: jax.Array, rows: Rows, totals: Totals
    ) -> tuple[jax.Array, dict[str, Mean]]:
        log_ratios = jnp.where(rows.mask, log_probs - rows.log_probs, 0)
        exponent = log_ratios.sum(1) / jnp.maximum(rows.mask.sum(1), 1)
        ratio = jnp.exp(jnp.minimum(exponent, _LARGEST_EXPONENT))
        advantages = jnp.where(rows.is_live, rows.advantages, 0)
        plain = ratio * advantages
        clipped = jnp.clip(ratio, 1 - self.clip_low, 1 + self.clip_high) * advantages
        losses = -jnp.where(clipped < plain, clipped, plain)[:, None]
        losses -= self.entropy_weight * entropies
        metrics = {"clip_fraction": token_mean(clipped < plain, rows.is_live)}
        if self.kl_weight is not None and rows.reference_log_probs is not None:
            gap = jnp.where(rows.mask, rows.reference_log_probs - log_probs, 0)
            gap = jnp.minimum(gap, _LARGEST_EXPONENT)
            divergence = jnp.minimum(jnp.expm1(gap) - gap, _LARGEST_DIVERGENCE)
            losses += self.kl_weight * divergence
            metrics["kl"] = token_mean(divergence, rows.mask)
        return totals.average(losses, rows.mask, "sequence"), metrics
