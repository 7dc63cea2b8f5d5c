"""Dynamic one-shot policy refinement (Zhang et al., arXiv 2602.00815). The formulas are ours."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxrl.core import ConfigError, Metrics, Record, option
from jaxrl.core.extrema import is_largest
from jaxrl.core.metrics import add_tallies, as_tallies
from jaxrl.llm.training.components import REWARD_FAULTS, GRPOConfig, Scheduler, StepContext
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.prompt_samplers import PromptHistory
from jaxrl.llm.training.rows import Rows, lowest, mean_of_all, reward_faults, total_rewards
from jaxrl.rl.policy_gradient import masked_mean

_EPSILON = 1e-6


class _Probing(Record):
    sampler: Any
    history: PromptHistory


class DoPR(Scheduler):
    """Probes `batch_size` prompts once each, and learns from a full group of the most telling."""

    method: ClassVar[str] = "dopr"

    moving_rate: float = option(0.3, "A new reward's weight in the moments.", above=0, maximum=1)
    exploration_weight: float = option(
        0.3, "c, the weight of the bonus for rare prompts.", minimum=0
    )
    reuse_probe: bool = option(True, "Whether the chosen probe is one of its group.")

    def check_within(self, grpo: GRPOConfig) -> None:
        if grpo.num_minibatches > 1:
            raise ConfigError(
                f"DoPR learns from one prompt, which cannot make {grpo.num_minibatches} "
                "minibatches. Set num_minibatches=1, and use num_epochs for more updates."
            )
        if not grpo.rollout.shares_prompts:
            raise ConfigError(
                "DoPR's probe is a single completion, so it cannot play several turns."
            )
        if grpo.prompts.follows_rewards:
            other = grpo.prompts.method or "prompt sampler"
            raise ConfigError(f"DoPR and the {other} both choose prompts by their rewards.")

    def check(self, dataset: TokenizedDataset, grpo: GRPOConfig) -> None:
        if grpo.batch_size > dataset.train_size:
            raise ConfigError(
                f"DoPR probes batch_size={grpo.batch_size} distinct prompts, and there are only "
                f"{dataset.train_size}."
            )

    def rollouts(self, batch_size: int, group_size: int) -> int:
        return batch_size + group_size - self.reuse_probe

    def init(self, key: jax.Array, context: StepContext) -> _Probing:
        history = PromptHistory.create(context.dataset.train_size)
        return _Probing(sampler=super().init(key, context), history=history)

    def collect(
        self, key: jax.Array, state: _Probing, context: StepContext
    ) -> tuple[_Probing, Rows, Metrics]:
        draw_key, probe_key, choice_key, group_key = jax.random.split(key, 4)
        grpo, sampler, step = context.trainer, context.trainer.prompts, context.iteration + 1
        drawn, prompts = context.draw(draw_key, state.sampler)
        probes = context.play(probe_key, prompts, 1)
        history = state.history.observe(probes.ids, total_rewards(probes), self.moving_rate)

        chosen = probes.take(_choose(choice_key, self, history, probes, step)[None])
        rest = context.play(group_key, chosen.prompts, grpo.group_size - self.reuse_probe)
        history = history.observe(rest.ids, total_rewards(rest), self.moving_rate)
        history = history.replace(choices=history.choices.at[chosen.ids].add(1))

        worst = lowest(grpo.reward.score_range(context.dataset))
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
