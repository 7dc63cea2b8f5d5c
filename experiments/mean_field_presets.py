"""Settings for the mean-field games, with budgets in iterations."""

from typing import Any

from jaxrl.core.config import planned
from jaxrl.mean_field import (
    IPPO,
    MOMD,
    RSPG,
    SPG,
    FictitiousPlay,
    OnlineMirrorDescent,
    RecurrentIPPO,
)
from jaxrl.mean_field.learner import GameAlgorithm, NetworkLearner

ALGORITHMS: dict[str, Any] = {
    kind.name: kind
    for kind in (RSPG, SPG, IPPO, RecurrentIPPO, MOMD, FictitiousPlay, OnlineMirrorDescent)
}

_ITERATIONS = 200
_BY_GAME: dict[str, dict[str, Any]] = {"Macroeconomy": {"eval_paths": 8}}
# The authors' sizes. The defaults are smaller, which suits a CPU.
_PATHS_ON_ACCELERATOR = {"BeachBar": 128}
_IPPO_ON_ACCELERATOR = {"num_agents": 8192, "unroll_length": 64, "num_rollouts": 25}
_ON_ACCELERATOR: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("ippo", "rippo"), _IPPO_ON_ACCELERATOR | {"batch_size": 65_536}),
    "momd": {"num_agents": 1024, "unroll_length": 8, "num_updates": 50, "batch_size": 2048}
    | {"warmup_steps": 10_000, "target_period": 25},
}
_OWN: dict[tuple[str, str], dict[str, Any]] = {
    ("rspg", "BeachBar"): {"learning_rate": 1e-3, "iterations": 1000},
    ("spg", "BeachBar"): {"learning_rate": 1e-3, "iterations": 1000},
    ("spg", "LinearQuadratic"): {"learning_rate": 1e-3},
    ("ippo", "LinearQuadratic"): {"entropy_weight": 0.001},
    ("momd", "LinearQuadratic"): {"reward_scale": 0.01, "num_agents": 64},
    ("momd", "BeachBar"): {"reward_scale": 0.05, "num_agents": 64},
    ("momd", "Macroeconomy"): {"reward_scale": 0.05},
    ("omd", "SusceptibleInfected"): {"learning_rate": 0.5},
}


def for_game(name: str, game: str, on_accelerator: bool) -> tuple[GameAlgorithm, int]:
    """An algorithm and its iterations."""
    kind, options = ALGORITHMS[name], dict(_OWN.get((name, game), {}))
    iterations = options.pop("iterations", _ITERATIONS)
    if not issubclass(kind, NetworkLearner):
        return kind(**options), iterations
    options |= _BY_GAME.get(game, {})
    if on_accelerator:
        options |= _ON_ACCELERATOR.get(name, {}) | {"num_envs": _PATHS_ON_ACCELERATOR.get(game, 8)}
    return with_schedules(kind(**options), iterations), iterations


def with_schedules(learner: NetworkLearner, iterations: int) -> NetworkLearner:
    """The rate falls over the whole run, and M-OMD's random actions over its first half."""
    if isinstance(learner, MOMD):
        learner = learner.replace(
            exploration_iterations=planned(iterations / 2, iterations=iterations)
        )
    return learner.replace(decay_iterations=planned(iterations, iterations=iterations))
