from .dqn import CVaRDQN as CVaRDQN
from .objective import cvar as cvar, redistributed_reward as redistributed_reward
from .policies import CVaRPolicy as CVaRPolicy
from .q_learning import CVaRQ as CVaRQ
from .value_iteration import (
    CVaRSolution as CVaRSolution,
    cvar_value_iteration as cvar_value_iteration,
)
