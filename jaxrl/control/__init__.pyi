from .actor_critic.sac import SAC as SAC
from .actor_critic.td3 import TD3 as TD3
from .diffsim.rfo import RFO as RFO
from .diffsim.shac import SHAC as SHAC
from .dqn import DQN as DQN
from .equations import (
    clipped_surrogate_loss as clipped_surrogate_loss,
    generalized_advantages as generalized_advantages,
    smoothness_score as smoothness_score,
)
from .flows.paths import mean_flow_residual as mean_flow_residual, sample_flow as sample_flow
from .gorl.algorithm import GoRL as GoRL
from .gorl.decoders import ActionDecoder as ActionDecoder
from .mfpo.algorithm import MFPO as MFPO
from .mfpo.boltzmann import (
    blended_velocity as blended_velocity,
    gaussian_proposal as gaussian_proposal,
    policy_log_weights as policy_log_weights,
)
from .mfpo.categorical_values import project_distribution as project_distribution
from .pixels.bisimulation import DBC as DBC, MICo as MICo, SimSR as SimSR
from .pixels.distances import PAMD as PAMD, MLPDistance as MLPDistance
from .pixels.pixel_sac import PixelSAC as PixelSAC
from .ppo.algorithm import PPO as PPO
from .ppo.memory import GRU as GRU, DeltaMemory as DeltaMemory
from .ppo.recurrent import RecurrentPPO as RecurrentPPO
from .smoothing.caps import CAPS as CAPS, caps_losses as caps_losses
from .smoothing.pave import PAVE as PAVE, pave_losses as pave_losses
