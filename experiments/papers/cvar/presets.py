"""Settings for the CVaR learners. docs/methods/cvar.md says how far each was tuned."""

from typing import Any

from jaxrl.core import planned
from jaxrl.experiments.presets.accelerator import least_steps, replaying
from jaxrl.experiments.presets.method import OTHER_TASK, Method, Preset, Target
from jaxrl.experiments.presets.off_policy import value_support
from jaxrl.nn.networks import MLP
from jaxrl.risk import CVaRDQN, CVaRQ

# With costs, an untried action looks best, so greedy steps explore. On the lakes they do not.
_GREEDIER = {"epsilon": 0.5}
_TABLES: dict[str, tuple[int, dict[str, Any]]] = {
    "CraterWalk": (2_048_000, {}),
    "FrozenLake-v1": (2_048_000, {}),
    "FrozenLake8x8-v1": (4_096_000, {}),
    "CliffWalking-v1": (512_000, _GREEDIER),
    "CliffWalkingSlippery-v1": (1_024_000, _GREEDIER),
    "Taxi-v4": (2_048_000, _GREEDIER),
    OTHER_TASK: (2_048_000, {}),
}

_STEPS = 1_000_000
_ICE = {"gamma": 0.95, "min_value": -30, "max_value": 0, "grid_size": 31}
_TASKS: dict[str, tuple[int, dict[str, Any]]] = {
    "ThinIce": (160_000, _ICE | {"action_bins": 5, "action_layout": "axes"}),
    "CartPole-v1": (200_000, {"min_value": 0, "max_value": 100, "num_updates": 4}),
    "CueRecall": (200_000, {"min_value": 0, "max_value": 1}),
    "Pendulum-v1": (200_000, {"gamma": 0.95, "min_value": -330, "max_value": 0}),
    **dict.fromkeys(("FourGoals", "Detour", "TwoHills"), (200_000, {"gamma": 0.9})),
}
# Their combinations of levels would be too many.
_MANY_ACTUATORS = (
    *("Ant", "Cheetah", "Fish", "HalfCheetah", "Hopper", "Humanoid", "Quadruped", "Walker"),
)
_ACCELERATOR = {
    **replaying(num_envs=128, updates_a_step=8),
    "batch_size": 512,
    "critic": MLP(hidden_sizes=(256, 256), activation="relu"),
    "eval_episodes": 1000,
}


def _tabular(target: Target) -> Preset:
    steps, options = _TABLES[target.task]
    return Preset(algorithm=CVaRQ(**options), steps=steps)


def _neural(target: Target) -> Preset:
    """Its schedules run over the budget."""
    task = target.task
    steps, changes = _TASKS.get(task, (_STEPS, {}))
    options = value_support(task) | changes
    if task != "ThinIce":  # Long episodes, in which only the start is random.
        options["eval_episodes"] = 100
    if task.startswith(_MANY_ACTUATORS):
        options["action_layout"] = "axes"
    if not target.on_cpu:
        options |= _ACCELERATOR
        steps = max(steps, least_steps(task, options["num_envs"]))
    options |= {
        "decay_steps": planned(steps, steps=steps),
        "exploration_steps": planned(steps / 4, steps=steps),
        "replay_size": steps,
    }
    return Preset(algorithm=CVaRDQN(**options), steps=steps)


cvar_q = Method(defaults=CVaRQ, preset=_tabular)
cvar_dqn = Method(defaults=CVaRDQN, preset=_neural)
