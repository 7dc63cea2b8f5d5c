"""The equations of `rl/` that are public under `jaxrl.control`."""

from jaxrl.rl.policy_gradient import clipped_surrogate_loss, generalized_advantages
from jaxrl.rl.smoothness import smoothness_score

__all__ = ["clipped_surrogate_loss", "generalized_advantages", "smoothness_score"]
