"""Mean flow policy optimisation (Dong et al., 2026)."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxrl.control.mfpo import updates, value_support
from jaxrl.control.mfpo.flow_policy import BestOfPolicy, DivergenceNetwork, FlowActor, init_field
from jaxrl.control.mfpo.options import MFPOOptions
from jaxrl.control.mfpo.updates import MFPOLearner
from jaxrl.core import Box, Environment, Metrics, Policy
from jaxrl.rl import evaluation, return_range
from jaxrl.rl.collector import Transition
from jaxrl.rl.experience import Minibatch
from jaxrl.rl.off_policy import OffPolicyState
from jaxrl.rl.return_range import ReturnRange, clipping_advice
from jaxrl.rl.temperature import Temperature
from jaxrl.rl.updates import UpdateReport


class MFPO(MFPOOptions):
    """Maximum-entropy control with a flow policy that needs two network calls for an action."""

    name: ClassVar[str] = "mfpo"

    def init_learner(self, key: jax.Array, observation: Any, action_space: Box) -> MFPOLearner:
        actor_key, divergence_key, critic_key = jax.random.split(key, 3)
        normalizer, size = self.normalizer(observation, self.actor_keys), action_space.size

        def init_params(key: jax.Array, outputs: int) -> Any:
            sizes = {"x_size": size, "outputs": outputs, "time_features": self.time_features}
            return init_field(key, self.actor, normalizer(observation), **sizes)

        actor = FlowActor(
            network=self.actor,
            params=init_params(actor_key, size),
            normalizer=normalizer,
            action_space=action_space,
            sampling_steps=self.sampling_steps,
            average_velocity=self.average_velocity,
        )
        divergence = None
        if self.learn_divergence:
            divergence = DivergenceNetwork(
                network=self.actor, params=init_params(divergence_key, 1)
            )
        optimizer = self.make_optimizer()
        learner = MFPOLearner(
            actor=actor,
            actor_optimizer_state=optimizer.init(actor.params),
            divergence=divergence,
            divergence_optimizer_state=divergence and optimizer.init(divergence.params),
            critics=self.init_critics(critic_key, observation, size, outputs=self.num_atoms),
            temperature=Temperature.create(self.initial_temperature, optimizer),
        )
        if not self.follows_returns:
            return learner
        returns = ReturnRange.create(self.num_envs)
        support = value_support.support_for(self, returns, learner.temperature.value)
        return learner.replace(returns=returns, support=support)

    def remember(
        self, problem: Environment, state: OffPolicyState, rollout: Transition, iteration: jax.Array
    ) -> Any:
        learner = value_support.follow_returns(self, problem, state.learner, rollout, iteration)
        return super().remember(problem, state.with_learner(learner), rollout, iteration)

    def update(
        self, key: jax.Array, learner: MFPOLearner, batch: Minibatch, count: jax.Array
    ) -> tuple[MFPOLearner, UpdateReport]:
        critic_key, sample_key, target_key, divergence_key = jax.random.split(key, 4)
        learner, critic_report = updates.update_critics(self, critic_key, learner, batch)
        actions, log_probs = updates.sample_actions(
            sample_key, learner, batch.actor_inputs, self.policy_samples
        )
        targets = updates.velocity_targets(self, target_key, learner, batch, actions, log_probs)
        learner, actor_report = updates.update_actor(self, learner, batch, targets)
        learner, divergence_report = updates.update_divergence(
            self, divergence_key, learner, batch, actions[:, 0]
        )
        temperature, temperature_report = learner.temperature.update(
            self, -log_probs.mean(), batch.action.shape[1]
        )
        report = critic_report | actor_report | divergence_report | temperature_report
        return learner.replace(temperature=temperature), report

    def evaluate(self, key: jax.Array, problem: Environment, state: OffPolicyState) -> Metrics:
        return {**super().evaluate(key, problem, state), **value_support.metrics(self, key, state)}

    def diagnose(
        self,
        keys: jax.Array,
        problem: Environment,
        learner: Any,
        episodes: evaluation.EpisodeResult,
    ) -> Metrics:
        sampled = evaluation.play(keys, problem, learner.actor, deterministic=False)
        return {"eval/sampled_return": jnp.mean(sampled.returns)}

    def evaluation_cost(self, problem: Any) -> float:
        return (1 + self.eval_diagnostics) * super().evaluation_cost(problem)

    def policy(self, state: OffPolicyState) -> Policy:
        learner: MFPOLearner = state.learner
        if self.eval_candidates == 1:
            return super().policy(state)
        return BestOfPolicy(
            actor=learner.actor,
            values=updates.values_of(self, learner, learner.critics.target),
            num_candidates=self.eval_candidates,
        )

    def value_range(self, policy: Policy) -> jax.Array | None:
        return policy.values.atoms[jnp.array([0, -1])] if isinstance(policy, BestOfPolicy) else None

    def with_policy(self, state: OffPolicyState, policy: Policy) -> OffPolicyState:
        learner, ends = state.learner, self.value_range(policy)
        if ends is None or learner.returns is None:
            return state
        return state.with_learner(
            learner.replace(support=ends, returns=learner.returns.covering(ends))
        )

    def failure(self, logged: Mapping[str, float]) -> str | None:
        width = logged["eval/max_value"] - logged["eval/min_value"]
        for name, side in zip(return_range.ENDS, ("below", "above"), strict=True):
            end, bias = getattr(self, name), logged[f"eval/clipped_{side}"]
            if end is not None and bias > return_range.TOLERATED_CLIPPING * width:
                return clipping_advice(
                    name, end, f"the critics' values are off by about {bias:.3g}"
                )
        return None
