"""`jaxrl reproduce rfo`: RFO beside SHAC, PPO and its own ablations."""

from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

import jaxrl
from jaxrl import envs
from jaxrl.core import Box, Decision, Policy
from jaxrl.envs.tasks.points import FAR_HILL
from jaxrl.experiments.comparison import cells, panels, scores
from jaxrl.experiments.comparison.conditions import Condition, Options, compare
from jaxrl.experiments.comparison.results import Described, describe
from jaxrl.experiments.comparison.tables import Row, heading, table_of
from jaxrl.experiments.comparison.training import train
from jaxrl.experiments.presets import preset
from jaxrl.nn.networks import MLP
from jaxrl.reporting.tables import format_number
from jaxrl.rl import evaluation

DIFFERENTIATES = True

_HILLS_TASK = "TwoHills"
_PAPER_TASKS = ("HumanoidRun", "Ant-v5", "CheetahRun", "Hopper-v5", "CartpoleSwingup")
_ITSELF: dict[str, dict[str, Any]] = {"RFO": {}}
_VARIANTS: dict[str, dict[str, Any]] = {
    **_ITSELF,
    "RFO without L_past": {"past_weight": 0},
    "RFO without L_uni": {"uniform_weight": 0},
    "RFO without either": {"past_weight": 0, "uniform_weight": 0},
    "RFO, chunks of 4": {"chunk_length": 4},
}
_SPREAD = "eval/action_spread"
_FINALS = "eval/sampled_return", _SPREAD
_FAR_HILL_RADIUS, _RANDOM_EPISODES = 0.3, 100


class _UniformPolicy(Policy):
    action_space: Box

    def act(self, key: Any, carry: Any, observation: Any, reward: Any) -> Decision:
        unit_action = jax.random.uniform(key, (self.action_space.size,), minval=-1)
        return Decision(action=self.action_space.from_unit(unit_action))

    def batch_shape(self, observation: Any) -> tuple[int, ...]:
        return ()


def conditions(scale: str) -> list[Condition]:
    """Every sweep of a scale."""
    if scale == "paper":
        return [x for task in _PAPER_TASKS for x in _on_task(task, _VARIANTS, 5, "accelerator")]
    if scale == "cpu":
        return [
            *_on_task("CheetahRun", _ITSELF, 3, "cpu"),
            *_on_task("CartpoleSwingup", _VARIANTS, 4, "cpu"),
            *_on_task(_HILLS_TASK, _VARIANTS, 16, "cpu"),
        ]
    tiny: dict[str, Any] = {"num_envs": 2, "unroll_length": 4, "batch_size": 8, "eval_episodes": 1}
    tiny |= dict.fromkeys(("actor", "critic"), MLP(hidden_sizes=(4,)))
    return [
        one.replace(algorithm=one.algorithm.replace(**tiny), steps=16, evaluations=2)
        for one in _on_task(_HILLS_TASK, _ITSELF, 2, "cpu")[::2]
    ]


def measure(options: Options) -> dict[str, Any]:
    """Trains the conditions, and plays random actions for comparison."""
    described = []
    for condition, result in train(conditions(options.scale), options):
        examine = _end_position if condition.task == _HILLS_TASK else None
        stored = describe(condition, result, finals=_FINALS, series=[_SPREAD], examine=examine)
        rate = result.timing["training_steps_per_second"]
        described.append(stored | {"training_steps_per_second": rate})
    random_returns = {task: _random_return(task, options.physics) for task in options.tasks}
    return {"conditions": described, "random_returns": random_returns}


def tables(results: dict[str, Any]) -> str:
    """One table for each task."""
    parts = []
    for task, group in scores.by_task(results["conditions"]).items():
        earned = format_number(results["random_returns"][task])
        parts += [f"{heading(group)}. Random actions earn {earned}.", table_of(map(_row, group))]
    return "\n\n".join(parts)


def figure(results: dict[str, Any]) -> Figure:
    """For each task, returns against steps and against time, and the spread of the actions."""
    groups = scores.by_task(results["conditions"])
    made, axes = panels.grid(3 * len(groups), 3, (16 / 3, 3.9))
    for row, (task, group) in enumerate(groups.items()):
        by_steps, by_time, spreads = axes[3 * row : 3 * row + 3]
        at_equal_steps = [one for one in group if one["steps"] == group[0]["steps"]]
        panels.draw_means(by_steps, at_equal_steps, title=task, legend=None)
        panels.draw_against_time(by_time, group, ylabel="return")
        panels.draw_means(spreads, group, _SPREAD, ylabel="action spread", legend=None)
        names = by_time.get_legend_handles_labels()
        spreads.legend(*names, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return made


def _on_task(
    task: str, variants: dict[str, dict[str, Any]], seeds: int, hardware: str
) -> list[Condition]:
    rfo, shac, ppo = (preset(name, task, hardware=hardware) for name in ("rfo", "shac", "ppo"))
    algorithms = {label: rfo.algorithm.replace(**changes) for label, changes in variants.items()}
    algorithms |= {"SHAC": shac.algorithm, "PPO": ppo.algorithm.replace(decay_steps=rfo.steps)}
    longer = compare(task, {"PPO, its own budget": ppo.algorithm}, ppo.steps, seeds)
    return compare(task, algorithms, rfo.steps, seeds) + longer


def _random_return(task: str, physics: str) -> float:
    env: Any = envs.make(task, physics=physics)
    policy = _UniformPolicy(action_space=env.action_space)
    played = jaxrl.evaluate(policy, env, episodes=_RANDOM_EPISODES, deterministic=False)
    return float(played.returns.mean())


def _end_position(policy: Policy, seed: int) -> dict[str, Any]:
    return {"end_position": _end_on_hills(policy).tolist()}


@jax.jit
def _end_on_hills(policy: Policy) -> jax.Array:
    keys, env = jax.random.split(jax.random.key(0), 1), envs.make(_HILLS_TASK)
    played = evaluation.play(keys, env, policy, record=lambda step: step.next_observation)
    return jax.numpy.asarray(played.trace[0, -1])


def _row(condition: Described) -> Row:
    rate = condition["training_steps_per_second"]
    row = {
        "Condition": cells.label(condition),
        "Steps": f"{condition['steps']:,}",
        "Return": cells.final(condition),
        "Median": cells.median(condition),
        "Worst seed": format_number(min(scores.final_values(condition))),
        "Sampled return": cells.final(condition, "eval/sampled_return"),
        "Action spread": cells.final(condition, _SPREAD),
        "Seconds a seed": f"{condition['steps'] / rate:.1f}" if rate else "-",
    }
    if condition["task"] == _HILLS_TASK:
        ends = [seed["end_position"] for seed in scores.finished_seeds(condition)]
        distances = np.linalg.norm(np.reshape(ends, (-1, 2)) - FAR_HILL, axis=1)
        row["Seeds on the far hill"] = str(np.sum(distances < _FAR_HILL_RADIUS))
    return row
