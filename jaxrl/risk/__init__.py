"""Risk-averse control: the best mean of the worst share α of whole episodes."""

from jaxrl.risk.dqn import CVaRDQN
from jaxrl.risk.objective import cvar, redistributed_reward
from jaxrl.risk.policies import CVaRPolicy
from jaxrl.risk.q_learning import CVaRQ
from jaxrl.risk.value_iteration import CVaRSolution, cvar_value_iteration

__all__ = [
    "CVaRDQN",
    "CVaRPolicy",
    "CVaRQ",
    "CVaRSolution",
    "cvar",
    "cvar_value_iteration",
    "redistributed_reward",
]
