from .agent_view import AgentView as AgentView
from .flow import Flow as Flow
from .game import Aggregate as Aggregate, MeanFieldGame as MeanFieldGame
from .ippo import IPPO as IPPO, RecurrentIPPO as RecurrentIPPO
from .momd import MOMD as MOMD
from .pictures import plot_population as plot_population
from .policies import PopulationPolicy as PopulationPolicy
from .rspg import RSPG as RSPG, SPG as SPG
from .scoring import GameScore as GameScore, evaluate as evaluate, roll_out as roll_out
from .tabular import FictitiousPlay as FictitiousPlay, OnlineMirrorDescent as OnlineMirrorDescent
from .values import (
    best_response_values as best_response_values,
    logit_gradient as logit_gradient,
    policy_values as policy_values,
)
