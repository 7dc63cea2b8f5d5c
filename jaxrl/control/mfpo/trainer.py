"""Mean flow policy optimisation (Dong et al., 2026)."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp

from jaxrl.control.actor_critic.critics import Critics
from jaxrl.control.actor_critic.off_policy import Minibatch, OffPolicy, OffPolicyState
from jaxrl.control.actor_critic.temperature import Temperature
from jaxrl.control.mfpo import updates, value_support
from jaxrl.control.mfpo.flow_policy import BestOfPolicy, DivergenceNetwork, FlowActor, init_field
from jaxrl.control.mfpo.updates import MFPOLearner
from jaxrl.core.config import option
from jaxrl.core.environment import Box, Environment, check_environment
from jaxrl.core.errors import ConfigError
from jaxrl.core.metrics import Metrics
from jaxrl.core.policy import Policy
from jaxrl.nn.networks import LayerNormMLP, Network
from jaxrl.nn.normalizer import select_keys
from jaxrl.rl import evaluation, return_range
from jaxrl.rl.collector import Transition
from jaxrl.rl.return_range import ReturnRange, clipping_advice
from jaxrl.rl.update_loop import UpdateReport


class MFPO(OffPolicy):
    """Maximum-entropy control with a flow policy that needs two network calls for an action."""

    name: ClassVar[str] = "mfpo"
    derived_options: ClassVar[tuple[str, ...]] = return_range.ENDS

    actor: Network = option(LayerNormMLP(), "Hidden layers of the velocity, and of the divergence.")
    critic: Network = option(LayerNormMLP(), "The hidden layers of each of the two critics.")
    time_features: int = option(64, "Frequencies and width of each time embedding.", minimum=1)
    sampling_steps: int = option(2, "T, the jumps from noise to an action.", minimum=1)
    average_velocity: bool = option(True, "MeanFlow; false is flow matching with Euler steps.")
    instantaneous_share: float = option(
        0.75, "Share of a minibatch that trains jumps of length 0.", minimum=0, maximum=1
    )
    proposal: Literal["both", "policy", "gaussian"] = option(
        "both", "The estimates of the target velocity: both, policy or gaussian."
    )
    policy_samples: int = option(16, "K1, the policy's actions for each row.", minimum=1)
    gaussian_samples: int = option(32, "K2, the Gaussian proposal's for each row.", minimum=1)
    learn_divergence: bool = option(True, "False leaves each action its noise's log-density.")
    divergence_probes: int = option(2, "M, the probes of each divergence estimate.", minimum=1)
    num_atoms: int = option(101, "Atoms of the critics' distributions.", minimum=2)
    min_value: float | None = option(None, "The lowest atom; or it follows the returns.")
    max_value: float | None = option(None, "The highest atom; or it follows the returns.")
    clipped_double_q: bool = option(True, "Take the lower of the critics; false averages them.")
    initial_temperature: float = option(0.01, "The first weight of entropy.", above=0)
    learn_temperature: bool = option(True, "Tune that weight to meet the target entropy.")
    target_entropy_per_dim: float = option(
        -0.5, "Of actions scaled to [-1, 1], for each dimension.", maximum=math.log(2)
    )
    eval_candidates: int = option(10, "Evaluation plays the best of this many samples.", minimum=1)

    @classmethod
    def _is_static(cls, field: dataclasses.Field[Any]) -> bool:
        return field.name not in return_range.ENDS and super()._is_static(field)

    def validate(self) -> None:
        super().validate()
        low, high, share = self.min_value, self.max_value, self.instantaneous_share
        if any(isinstance(value, jax.core.Tracer) for value in (low, high, share)):
            return
        if low is not None and high is not None and low >= high:
            raise ConfigError(f"min_value={low} must be below max_value={high}.")
        if share == 1 and self.average_velocity:
            raise ConfigError(
                "instantaneous_share=1 trains no jump, but sampling takes them. For plain flow "
                "matching, set average_velocity=False."
            )

    def check(self, problem: Environment) -> None:
        super().check(problem)
        observation = check_environment(problem)
        for_actor, for_critics = (
            select_keys(observation, keys).keys() for keys in (self.actor_keys, self.critic_keys)
        )
        if self.eval_candidates > 1 and (hidden := sorted(for_critics - for_actor)):
            raise ConfigError(
                f"The critics choose among eval_candidates={self.eval_candidates} actions, so the "
                f"policy would see {', '.join(hidden)}, which actor_keys leaves out. Set "
                "eval_candidates=1, or give critic_keys no other entries than actor_keys."
            )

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
        for_critics = self.normalizer(observation, self.critic_keys)
        optimizer = self.make_optimizer()
        learner = MFPOLearner(
            actor=actor,
            actor_optimizer_state=optimizer.init(actor.params),
            divergence=divergence,
            divergence_optimizer_state=divergence and optimizer.init(divergence.params),
            critics=Critics.create(
                critic_key, self.critic, for_critics, observation, size, optimizer, self.num_atoms
            ),
            temperature=Temperature.create(self.initial_temperature, optimizer),
        )
        if self.min_value is not None and self.max_value is not None:
            return learner
        returns = ReturnRange.create(self.num_envs)
        support = value_support.support_for(self, returns, learner.temperature.value)
        return learner.replace(returns=returns, support=support)

    def adapt(
        self, problem: Environment, learner: MFPOLearner, rollout: Transition, iteration: jax.Array
    ) -> MFPOLearner:
        return value_support.follow_returns(self, problem, learner, rollout, iteration)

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
        self, keys: jax.Array, problem: Environment, learner: Any, played: evaluation.EpisodeResult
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

    def failure(self, logged: Mapping[str, float]) -> str | None:
        width = logged["eval/max_value"] - logged["eval/min_value"]
        for name, side in zip(return_range.ENDS, ("below", "above"), strict=True):
            end, bias = getattr(self, name), logged[f"eval/clipped_{side}"]
            if end is not None and bias > return_range.TOLERATED_CLIPPING * width:
                return clipping_advice(
                    name, end, f"the critics' values are off by about {bias:.3g}"
                )
        return None
