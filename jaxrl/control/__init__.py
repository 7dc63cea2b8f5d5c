"""Control from states and pixels: algorithms, and their equations as functions of arrays."""

from jaxrl.control.bisimulation import DBC, MICo, SimSR
from jaxrl.control.boltzmann import blended_velocity, gaussian_proposal, policy_log_weights
from jaxrl.control.caps import CAPS, caps_losses
from jaxrl.control.categorical_values import project_distribution
from jaxrl.control.decoders import ActionDecoder
from jaxrl.control.distances import PAMD, MLPDistance
from jaxrl.control.flows import mean_flow_residual, sample_flow
from jaxrl.control.gorl import GoRL
from jaxrl.control.memory import GRU, DeltaMemory
from jaxrl.control.mfpo import MFPO
from jaxrl.control.pave import PAVE, pave_losses
from jaxrl.control.pixel_sac import PixelSAC
from jaxrl.control.ppo import PPO
from jaxrl.control.recurrent_ppo import RecurrentPPO
from jaxrl.control.rfo import RFO
from jaxrl.control.sac import SAC
from jaxrl.control.shac import SHAC
from jaxrl.control.td3 import TD3
from jaxrl.policy_gradient import clipped_surrogate_loss, generalized_advantages
from jaxrl.smoothness import smoothness_score

__all__ = [
    "CAPS",
    "DBC",
    "GRU",
    "MFPO",
    "PAMD",
    "PAVE",
    "PPO",
    "RFO",
    "SAC",
    "SHAC",
    "TD3",
    "ActionDecoder",
    "DeltaMemory",
    "GoRL",
    "MICo",
    "MLPDistance",
    "PixelSAC",
    "RecurrentPPO",
    "SimSR",
    "blended_velocity",
    "caps_losses",
    "clipped_surrogate_loss",
    "gaussian_proposal",
    "generalized_advantages",
    "mean_flow_residual",
    "pave_losses",
    "policy_log_weights",
    "project_distribution",
    "sample_flow",
    "smoothness_score",
]
