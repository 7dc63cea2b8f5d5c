"""DQN's settings. docs/methods/dqn.md says how far they were tuned."""

from typing import Any

from jaxrl.control import DQN
from jaxrl.core import planned
from jaxrl.experiments.presets.accelerator import least_steps, replaying
from jaxrl.experiments.presets.method import Method, Preset, Target
from jaxrl.nn.networks import MLP

_STEPS = 1_000_000
_TASKS: dict[str, tuple[int, dict[str, Any]]] = {
    "CartPole-v1": (100_000, {"learning_rate": 2e-3, "polyak_rate": 0.005, "warmup_steps": 2000}),
    "CueRecall": (200_000, {"eval_episodes": 256}),
}
_ACCELERATOR = {
    **replaying(num_envs=128, updates_a_step=8),
    "batch_size": 512,
    "critic": MLP(hidden_sizes=(256, 256), activation="relu"),
}


def _preset(target: Target) -> Preset:
    """Its schedules run over the budget."""
    steps, changes = _TASKS.get(target.task, (_STEPS, {}))
    options: dict[str, Any] = {"num_updates": 4} | changes
    if not target.on_cpu:
        options |= _ACCELERATOR
        steps = max(steps, least_steps(target.task, options["num_envs"]))
    options |= {
        "decay_steps": planned(steps, steps=steps),
        "exploration_steps": planned(steps / 4, steps=steps),
        "replay_size": min(steps, _STEPS),
    }
    return Preset(algorithm=DQN(**options), steps=steps)


dqn = Method(defaults=DQN, preset=_preset)
