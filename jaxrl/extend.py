"""What it takes to write an algorithm. The manual's page on your own algorithms has an example."""

from jaxrl.algorithm import Algorithm
from jaxrl.collector import Transition, collect, init_slots
from jaxrl.config import Config, option
from jaxrl.environment import check_environment
from jaxrl.evaluation import episode_metrics
from jaxrl.metrics import Faults, Mean
from jaxrl.policy import Decision
from jaxrl.record import Record, static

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
