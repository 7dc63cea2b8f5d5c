"""Reinforcement learning as pure JAX functions, with fast and resumable seed sweeps."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxrl import control, extend, kernels, llm, mappings, mean_field, risk
from jaxrl.control import (
    CAPS,
    DBC,
    GRU,
    MFPO,
    PAMD,
    PAVE,
    PPO,
    RFO,
    SAC,
    SHAC,
    TD3,
    ActionDecoder,
    DeltaMemory,
    GoRL,
    MICo,
    PixelSAC,
    RecurrentPPO,
    SimSR,
)
from jaxrl.convolutions import ConvNet
from jaxrl.environment import Box, Discrete, Environment, TimeStep
from jaxrl.errors import ConfigError, DivergedError, JaxrlError, StorageError
from jaxrl.evaluation import Evaluation, evaluate
from jaxrl.exporting import export_policy
from jaxrl.llm import DPO, GRPO, SFT
from jaxrl.mean_field import RSPG, SPG
from jaxrl.networks import MLP, LayerNormMLP, Network
from jaxrl.policy import Policy, load_policy
from jaxrl.reporting import report
from jaxrl.risk import CVaRDQN, CVaRQ
from jaxrl.runner.result import Result, Run, load_result
from jaxrl.runner.training import train
from jaxrl.video import play

if TYPE_CHECKING:
    from jaxrl import envs, experiments, testing

__version__ = "0.1.0"

mappings.guard()

__all__ = [
    "CAPS",
    "DBC",
    "DPO",
    "GRPO",
    "GRU",
    "MFPO",
    "MLP",
    "PAMD",
    "PAVE",
    "PPO",
    "RFO",
    "RSPG",
    "SAC",
    "SFT",
    "SHAC",
    "SPG",
    "TD3",
    "ActionDecoder",
    "Box",
    "CVaRDQN",
    "CVaRQ",
    "ConfigError",
    "ConvNet",
    "DeltaMemory",
    "Discrete",
    "DivergedError",
    "Environment",
    "Evaluation",
    "GoRL",
    "JaxrlError",
    "LayerNormMLP",
    "MICo",
    "Network",
    "PixelSAC",
    "Policy",
    "RecurrentPPO",
    "Result",
    "Run",
    "SimSR",
    "StorageError",
    "TimeStep",
    "control",
    "envs",
    "evaluate",
    "experiments",
    "export_policy",
    "extend",
    "kernels",
    "llm",
    "load_policy",
    "load_result",
    "mean_field",
    "play",
    "report",
    "risk",
    "testing",
    "train",
]


def __getattr__(name: str) -> Any:
    # These build on the core, and may bring MuJoCo with them, so they load on first use.
    if name in ("envs", "experiments", "testing"):
        return importlib.import_module(f"jaxrl.{name}")
    raise AttributeError(f"module 'jaxrl' has no attribute {name!r}")
