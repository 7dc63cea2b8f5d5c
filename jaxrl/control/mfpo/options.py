"""MFPO's options, which its updates read."""

from typing import Literal

import jax

from jaxrl.core import ConfigError, Environment, option
from jaxrl.core.environment import check_environment
from jaxrl.nn.networks import LayerNormMLP, Network
from jaxrl.nn.normalizer import select_keys
from jaxrl.rl.actor_critic import OffPolicyActorCritic
from jaxrl.rl.return_range import BoundedValues
from jaxrl.rl.temperature import TemperatureOptions


class MFPOOptions(OffPolicyActorCritic, BoundedValues, TemperatureOptions):
    """The options of `MFPO`, with their checks."""

    actor: Network = option(LayerNormMLP(), "Hidden layers of the velocity, and of the divergence.")
    critic: Network = LayerNormMLP()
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
    clipped_double_q: bool = option(True, "Take the lower of the critics; false averages them.")
    initial_temperature: float = 0.01
    target_entropy_per_dim: float = -0.5
    eval_candidates: int = option(10, "Evaluation plays the best of this many samples.", minimum=1)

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

    @property
    def acting_options(self) -> tuple[str, ...]:
        return ("actor_keys", "critic_keys") if self.eval_candidates > 1 else ("actor_keys",)

    def check(self, problem: Environment) -> None:
        super().check(problem)
        observation, own = check_environment(problem), self.hiding_privileged(problem)
        for_actor, for_critics = (
            select_keys(observation, keys).keys() for keys in (own.actor_keys, own.critic_keys)
        )
        if self.eval_candidates > 1 and (hidden := sorted(for_critics - for_actor)):
            raise ConfigError(
                f"The critics choose among eval_candidates={self.eval_candidates} actions, so the "
                f"policy would see {', '.join(hidden)}, which the actor does not. Set "
                "eval_candidates=1, or give critic_keys no other entries than actor_keys."
            )
