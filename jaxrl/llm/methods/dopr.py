"""Dynamic one-shot policy refinement (Zhang et al., arXiv 2602.00815). The formulas are ours."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from jaxrl.core import trees
from jaxrl.core.config import option
from jaxrl.core.errors import ConfigError
from jaxrl.core.extrema import is_largest
from jaxrl.core.metrics import Metrics, add_tallies, as_tallies
from jaxrl.core.record import Record
from jaxrl.llm.training.advantages import total_rewards
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.means import lowest, mean_of_all
from jaxrl.llm.training.rewards import reward_faults
from jaxrl.llm.training.rows import Rows
from jaxrl.llm.training.schedulers import REWARD_FAULTS, Scheduler
from jaxrl.llm.training.step_context import StepContext
from jaxrl.rl.policy_gradient import masked_mean

_EPSILON = 1e-6


class PromptHistory(Record):
    """For each training prompt: its rewards' moving moments, and how often it was chosen."""

    mean: jax.Array
    variance: jax.Array
    choices: jax.Array
    is_visited: jax.Array

    @classmethod
    def create(cls, size: int) -> Self:
        """Of no visit."""
        mean, variance, choices = jnp.zeros((3, size), jnp.float32)
        return cls(mean=mean, variance=variance, choices=choices, is_visited=jnp.zeros(size, bool))

    @jax.jit
    def observe(self, ids: jax.Array, rewards: jax.Array, rate: Any) -> Self:
        """Takes in some rewards, one after another. NaN is passed over."""

        def add(history: Self, seen: tuple[jax.Array, jax.Array]) -> tuple[Self, None]:
            index, reward = seen
            old = jax.tree.map(lambda x: x[index], history)
            share, surprise = jnp.where(old.is_visited, rate, 1), reward - old.mean
            new = old.replace(
                mean=old.mean + share * surprise,
                variance=(1 - share) * (old.variance + share * surprise**2),
                is_visited=jnp.array(True),
            )
            new = trees.select(jnp.isfinite(reward), new, old)
            return jax.tree.map(lambda x, y: x.at[index].set(y), history, new), None

        return jax.lax.scan(add, self, (ids, rewards))[0]


class _Probing(Record):
    sampler: Any
    history: PromptHistory


class DoPR(Scheduler):
    """Probes `batch_size` prompts once each, and learns from a full group of the most telling."""

    method: ClassVar[str] = "dopr"

    moving_rate: float = option(0.3, "A new reward's weight in the moments.", above=0, maximum=1)
    exploration_weight: float = option(0.3, "Of the bonus for prompts seldom chosen.", minimum=0)
    reuse_probe: bool = option(True, "Whether the chosen probe is one of its group.")

    def check_within(self, grpo: Any) -> None:
        if grpo.num_minibatches > 1:
            raise ConfigError(
                f"DoPR learns from one prompt, which cannot make {grpo.num_minibatches} "
                "minibatches. Set num_minibatches=1, and use num_epochs for more updates."
            )
        if not grpo.rollout.shares_prompts:
            raise ConfigError("DoPR's probe is a single reply, so it cannot play several turns.")
        if grpo.prompts.method == "curriculum":
            raise ConfigError("DoPR and the curriculum both choose prompts by their rewards.")

    def check(self, corpus: TokenizedDataset, grpo: Any) -> None:
        if grpo.batch_size > corpus.train_size:
            raise ConfigError(
                f"DoPR probes batch_size={grpo.batch_size} distinct prompts, and there are only "
                f"{corpus.train_size}."
            )

    def rollouts(self, batch_size: int, group_size: int) -> int:
        return batch_size + group_size - self.reuse_probe

    def init(self, key: jax.Array, workshop: StepContext) -> _Probing:
        history = PromptHistory.create(workshop.corpus.train_size)
        return _Probing(sampler=super().init(key, workshop), history=history)

    def collect(
        self, key: jax.Array, state: _Probing, workshop: StepContext
    ) -> tuple[_Probing, Rows, Metrics]:
        draw_key, probe_key, choice_key, group_key = jax.random.split(key, 4)
        grpo, sampler, step = workshop.grpo, workshop.grpo.prompts, workshop.iteration + 1
        drawn, prompts = sampler.draw(draw_key, state.sampler, workshop.corpus, grpo.batch_size)
        probes = workshop.play(probe_key, prompts, 1)
        history = state.history.observe(probes.ids, total_rewards(probes), self.moving_rate)

        chosen = probes.take(_choose(choice_key, self, history, probes, step)[None])
        rest = workshop.play(group_key, chosen.prompts, grpo.group_size - self.reuse_probe)
        history = history.observe(rest.ids, total_rewards(rest), self.moving_rate)
        history = history.replace(choices=history.choices.at[chosen.ids].add(1))

        worst = lowest(grpo.reward.score_range(workshop.corpus))
        metrics = {
            "revisits": state.history.is_visited[probes.ids].mean(),
            "probe_reward": mean_of_all(grpo.reward.reported(probes), probes.was_played, worst),
            REWARD_FAULTS: reward_faults(probes),
        }
        faults = as_tallies({REWARD_FAULTS: reward_faults(rest)})
        drawn = sampler.observe(sampler.observe(drawn, probes), rest)
        return (
            _Probing(sampler=drawn, history=history),
            _one_group(chosen, rest) if self.reuse_probe else rest,
            add_tallies(as_tallies(metrics), faults),
        )

    def warnings(self, logged: Mapping[str, float]) -> dict[str, str]:
        if logged.get("revisits", 1):
            return {}
        return {
            "scheduler": "DoPR has probed no prompt twice yet, so entropy alone chooses. It needs "
            "a pool that is small beside the budget."
        }

    def scores(self, history: PromptHistory, probes: Rows, step: jax.Array) -> jax.Array:
        """Each probed prompt's volatility, plus a bonus that its probe's entropy gates."""
        ids, live = probes.ids, probes.is_live
        entropy = jax.vmap(masked_mean)(probes.entropies, probes.mask)
        centered = entropy - masked_mean(entropy, live)
        gate = jax.nn.sigmoid(centered / (jnp.sqrt(masked_mean(centered**2, live)) + _EPSILON))
        bonus = jnp.sqrt(jnp.log(step + 1) / (history.choices[ids] + 1))
        scores = jnp.sqrt(history.variance[ids]) + self.exploration_weight * gate * bonus
        return jnp.where(live, scores, -jnp.inf)


@jax.jit
def _choose(
    key: jax.Array, dopr: DoPR, history: PromptHistory, probes: Rows, step: jax.Array
) -> jax.Array:
    scores = dopr.scores(history, probes, step)
    return jnp.where(is_largest(scores), jax.random.uniform(key, scores.shape), -1).argmax()


@jax.jit
def _one_group(probe: Rows, rest: Rows) -> Rows:
    probe = probe.replace(prompts=rest.prompts)
    joined: Rows = jax.tree.map(lambda *parts: jnp.concatenate(parts), probe, rest)
    return joined.replace(prompts=rest.prompts, group=jnp.zeros_like(joined.group))
