"""Mean-field games with common noise: their definition, exact scores, and algorithms."""

from jaxrl.mean_field.agent_view import AgentView
from jaxrl.mean_field.flow import Flow
from jaxrl.mean_field.game import Aggregate, MeanFieldGame
from jaxrl.mean_field.ippo import IPPO, RecurrentIPPO
from jaxrl.mean_field.momd import MOMD
from jaxrl.mean_field.policies import PopulationPolicy
from jaxrl.mean_field.rspg import RSPG, SPG
from jaxrl.mean_field.scoring import GameScore, evaluate, roll_out
from jaxrl.mean_field.tabular import FictitiousPlay, OnlineMirrorDescent
from jaxrl.mean_field.values import best_response_values, logit_gradient, policy_values

__all__ = [
    "IPPO",
    "MOMD",
    "RSPG",
    "SPG",
    "AgentView",
    "Aggregate",
    "FictitiousPlay",
    "Flow",
    "GameScore",
    "MeanFieldGame",
    "OnlineMirrorDescent",
    "PopulationPolicy",
    "RecurrentIPPO",
    "best_response_values",
    "evaluate",
    "logit_gradient",
    "policy_values",
    "roll_out",
]
