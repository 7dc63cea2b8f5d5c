"""Settings for the mean-field games, with budgets in iterations."""

from typing import Any

from jaxrl import envs, mean_field
from jaxrl.core import ConfigError, planned
from jaxrl.experiments.presets.method import Method, Preset, Target
from jaxrl.mean_field.learner import GameAlgorithm, NetworkLearner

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


def with_schedules(learner: NetworkLearner, iterations: int) -> NetworkLearner:
    """The rate falls over the whole run, and M-OMD's random actions over its first half."""
    if isinstance(learner, mean_field.MOMD):
        learner = learner.replace(
            exploration_iterations=planned(iterations / 2, iterations=iterations)
        )
    return learner.replace(decay_iterations=planned(iterations, iterations=iterations))


def _preset(kind: type[GameAlgorithm], target: Target) -> Preset:
    name, game = kind.name, envs.make(target.source)
    if not isinstance(game, mean_field.MeanFieldGame):
        raise ConfigError(f"{name} trains on a mean-field game, and {game.name} is none.")
    options = dict(_OWN.get((name, target.task), {}))
    iterations = options.pop("iterations", _ITERATIONS)
    algorithm = kind(**options)
    if isinstance(algorithm, NetworkLearner):
        options = _BY_GAME.get(target.task, {})
        if not target.on_cpu:
            paths = _PATHS_ON_ACCELERATOR.get(target.task, 8)
            options = options | _ON_ACCELERATOR.get(name, {}) | {"num_envs": paths}
        algorithm = with_schedules(algorithm.replace(**options), iterations)
    steps = iterations * algorithm.steps_on(game)
    return Preset(algorithm=algorithm, steps=steps, iterations=iterations)


def _method(kind: type[GameAlgorithm]) -> Method:
    return Method(defaults=kind, preset=lambda target: _preset(kind, target))


rspg, spg = _method(mean_field.RSPG), _method(mean_field.SPG)
ippo, rippo = _method(mean_field.IPPO), _method(mean_field.RecurrentIPPO)
momd, omd = _method(mean_field.MOMD), _method(mean_field.OnlineMirrorDescent)
fictitious_play = _method(mean_field.FictitiousPlay)
