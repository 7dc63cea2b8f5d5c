"""What it takes to write an algorithm. The manual's page on your own algorithms has an example."""

from jaxrl.core.algorithm import Algorithm
from jaxrl.core.config import Config, option
from jaxrl.core.environment import check_environment
from jaxrl.core.metrics import Faults, Mean
from jaxrl.core.policy import Decision
from jaxrl.core.record import Record, static
from jaxrl.rl.collector import Transition, collect, init_slots
from jaxrl.rl.evaluation import episode_metrics

__all__ = [
    "Algorithm",
    "Config",
    "Decision",
    "Faults",
    "Mean",
    "Record",
    "Transition",
    "check_environment",
    "collect",
    "episode_metrics",
    "init_slots",
    "option",
    "static",
]
