"""Control from states: algorithms, and their equations as functions of arrays."""

from jaxrl.control.policy_gradient import clipped_surrogate_loss, generalized_advantages
from jaxrl.control.ppo import PPO

__all__ = ["PPO", "clipped_surrogate_loss", "generalized_advantages"]
