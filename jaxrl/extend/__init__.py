"""What our algorithms are built from, so that yours can be. `llm` has that for language models."""

import lazy_loader

from jaxrl.core import Algorithm, Config, Decision, Faults, Mean, Record, option, planned, static
from jaxrl.core.environment import check_continuous, check_environment
from jaxrl.core.family import EvalRequest, Family, Scores, SnapshotFigure, register_family
from jaxrl.core.metrics import Snapshot
from jaxrl.nn.distributions import Categorical, Gaussian
from jaxrl.nn.networks import apply_with_output, init_with_output
from jaxrl.nn.normalizer import Moments, ObservationNormalizer
from jaxrl.nn.optimizer import Optimizer
from jaxrl.nn.optimizer_options import OptimizerOptions, ScheduleOptions
from jaxrl.rl.actor_critic import ActorCritic, OffPolicyActorCritic
from jaxrl.rl.actors import Actor, DeterministicActor, NetworkPolicy
from jaxrl.rl.algorithm import RolloutAlgorithm, blank_observation, unprivileged_keys
from jaxrl.rl.collector import Transition, collect, init_slots
from jaxrl.rl.critics import Critic, Critics
from jaxrl.rl.evaluation import episode_metrics
from jaxrl.rl.experience import Experience, Minibatch
from jaxrl.rl.off_policy import OffPolicy, OffPolicyLoop, OffPolicyState
from jaxrl.rl.on_policy import OnPolicy, estimate_advantages, run_epochs
from jaxrl.rl.policy_gradient import masked_mean, standardize
from jaxrl.rl.q_learning import EpsilonGreedy, QLearning, QNetworks
from jaxrl.rl.replay import Replay
from jaxrl.rl.temperature import Temperature, TemperatureOptions
from jaxrl.rl.updates import UpdateReport, update_if

__getattr__ = lazy_loader.attach(__name__, ["llm"])[0]

__all__ = [
    "Actor",
    "ActorCritic",
    "Algorithm",
    "Categorical",
    "Config",
    "Critic",
    "Critics",
    "Decision",
    "DeterministicActor",
    "EpsilonGreedy",
    "EvalRequest",
    "Experience",
    "Family",
    "Faults",
    "Gaussian",
    "Mean",
    "Minibatch",
    "Moments",
    "NetworkPolicy",
    "ObservationNormalizer",
    "OffPolicy",
    "OffPolicyActorCritic",
    "OffPolicyLoop",
    "OffPolicyState",
    "OnPolicy",
    "Optimizer",
    "OptimizerOptions",
    "QLearning",
    "QNetworks",
    "Record",
    "Replay",
    "RolloutAlgorithm",
    "ScheduleOptions",
    "Scores",
    "Snapshot",
    "SnapshotFigure",
    "Temperature",
    "TemperatureOptions",
    "Transition",
    "UpdateReport",
    "apply_with_output",
    "blank_observation",
    "check_continuous",
    "check_environment",
    "collect",
    "episode_metrics",
    "estimate_advantages",
    "init_slots",
    "init_with_output",
    "masked_mean",
    "option",
    "planned",
    "register_family",
    "run_epochs",
    "standardize",
    "static",
    "unprivileged_keys",
    "update_if",
]
