"""`jaxrl reproduce rfo`: RFO beside SHAC, PPO and its own ablations."""

import statistics
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import jaxrl
from jaxrl import envs
from jaxrl.core.algorithm import Algorithm
from jaxrl.core.environment import Box
from jaxrl.core.policy import Decision, Policy
from jaxrl.envs.tasks.points import FAR_HILL
from jaxrl.experiments.arm_scores import final_values
from jaxrl.experiments.arms import Arm, describe_arm
from jaxrl.experiments.benchmarks import markdown_table
from jaxrl.experiments.presets import preset
from jaxrl.experiments.reproductions import Options, presentation, train_chosen
from jaxrl.experiments.reproductions.presentation import Described
from jaxrl.nn.networks import MLP
from jaxrl.reporting.figures import draw_curve, style_step_axis, tidy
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
_FAR_HILL_RADIUS, _RANDOM_EPISODES = 0.3, 100


class _UniformPolicy(Policy):
    action_space: Box

    def act(self, key: Any, carry: Any, observation: Any, reward: Any) -> Decision:
        unit_action = jax.random.uniform(key, (self.action_space.size,), minval=-1)
        return Decision(action=self.action_space.from_unit(unit_action))

    def batch_shape(self, observation: Any) -> tuple[int, ...]:
        return ()


def tasks(scale: str) -> tuple[str, ...]:
    """The tasks of a scale."""
    return tuple(dict.fromkeys(arm.task for arm in arms(scale)))


def arms(scale: str) -> list[Arm]:
    """Every sweep of a scale."""
    if scale == "paper":
        return [arm for task in _PAPER_TASKS for arm in _arms(task, _VARIANTS, 5, "accelerator")]
    if scale == "cpu":
        return [
            *_arms("CheetahRun", _ITSELF, 3, "cpu"),
            *_arms("CartpoleSwingup", _VARIANTS, 4, "cpu"),
            *_arms(_HILLS_TASK, _VARIANTS, 16, "cpu"),
        ]
    tiny: dict[str, Any] = {"num_envs": 2, "unroll_length": 4, "batch_size": 8, "eval_episodes": 1}
    tiny |= dict.fromkeys(("actor", "critic"), MLP(hidden_sizes=(4,)))
    return [
        arm.replace(algorithm=arm.algorithm.replace(**tiny), steps=16, evaluations=2)
        for arm in _arms(_HILLS_TASK, _ITSELF, 2, "cpu")[::2]
    ]


def measure(options: Options) -> dict[str, Any]:
    """Trains the arms, and plays random actions for comparison."""
    described = []
    for arm, result in train_chosen(arms(options.scale), options):
        stored = describe_arm(arm, result)
        stored["training_steps_per_second"] = result.timing["training_steps_per_second"]
        for run, seed in zip(result.runs, stored["seeds"], strict=True):
            if _SPREAD in run.final:
                seed["spreads"] = result.curve(_SPREAD, run.run)[1].tolist()
            if arm.task == _HILLS_TASK and run.status == "ok":
                seed["end_position"] = _end_on_hills(result.policy(run.run)).tolist()
        described.append(stored)
    random_returns = {task: _random_return(task, options.physics) for task in options.tasks}
    return {"arms": described, "random_returns": random_returns}


def tables(results: dict[str, Any]) -> str:
    """One table for each task."""
    parts = []
    for task, group in presentation.by_task(results["arms"]).items():
        rows = [_row(arm) for arm in group]
        random_return = format_number(results["random_returns"][task])
        parts += [
            f"{presentation.heading(group)}. Random actions earn {random_return}.",
            markdown_table([list(rows[0]), *(list(row.values()) for row in rows)]),
        ]
    return "\n\n".join(parts)


def figure(results: dict[str, Any]) -> Figure:
    """For each task, returns against steps and against time, and the spread of the actions."""
    groups = presentation.by_task(results["arms"])
    drawing = Figure(figsize=(16, 3.9 * len(groups)), layout="constrained")
    panels = drawing.subplots(len(groups), 3, squeeze=False)
    for (by_steps, by_time, spreads), (task, group) in zip(panels, groups.items(), strict=True):
        presentation.draw_returns(by_steps, [x for x in group if x["steps"] == group[0]["steps"]])
        by_steps.set_title(task)
        by_steps.legend([], [], frameon=False)
        _draw_against_time(by_time, group)
        _draw_spreads(spreads, group)
        names = by_time.get_legend_handles_labels()
        spreads.legend(*names, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return drawing


def _arms(task: str, variants: dict[str, dict[str, Any]], seeds: int, hardware: str) -> list[Arm]:
    rfo, shac, ppo = (preset(name, task, hardware=hardware) for name in ("rfo", "shac", "ppo"))
    algorithms = {label: rfo.algorithm.replace(**changes) for label, changes in variants.items()}
    algorithms |= {"SHAC": shac.algorithm, "PPO": ppo.algorithm.replace(decay_steps=rfo.steps)}

    def arm(label: str, algorithm: Algorithm, steps: int) -> Arm:
        return Arm(task=task, label=label, algorithm=algorithm, steps=steps, num_seeds=seeds)

    listed = [arm(label, algorithm, rfo.steps) for label, algorithm in algorithms.items()]
    return [*listed, arm("PPO, its own budget", ppo.algorithm, ppo.steps)]


def _random_return(task: str, physics: str) -> float:
    env: Any = envs.make(task, physics=physics)
    policy = _UniformPolicy(action_space=env.action_space)
    played = jaxrl.evaluate(policy, env, episodes=_RANDOM_EPISODES, deterministic=False)
    return float(played.returns.mean())


@jax.jit
def _end_on_hills(policy: Policy) -> jax.Array:
    keys, env = jax.random.split(jax.random.key(0), 1), envs.make(_HILLS_TASK)
    played = evaluation.play(keys, env, policy, record=lambda step: step.next_observation)
    return jax.numpy.asarray(played.trace[0, -1])


def _row(arm: Described) -> dict[str, str]:
    returns, rate = final_values(arm, "eval/return"), arm["training_steps_per_second"]
    row = {
        "Arm": presentation.label_cell(arm),
        "Steps": f"{arm['steps']:,}",
        "Return": presentation.metric_cell(arm, "eval/return"),
        "Median": format_number(statistics.median(returns)) if returns else "-",
        "Worst seed": format_number(min(returns)) if returns else "-",
        "Sampled return": presentation.metric_cell(arm, "eval/sampled_return"),
        "Action spread": presentation.metric_cell(arm, _SPREAD),
        "Seconds a seed": f"{arm['steps'] / rate:.1f}" if rate else "-",
    }
    if arm["task"] == _HILLS_TASK:
        ends = np.reshape([x["end_position"] for x in presentation.finished_seeds(arm)], (-1, 2))
        row["Seeds on the far hill"] = str(
            np.sum(np.linalg.norm(ends - FAR_HILL, axis=1) < _FAR_HILL_RADIUS)
        )
    return row


def _draw_against_time(axes: Axes, group: list[Described]) -> None:
    for index, arm in enumerate(group):
        if curve := presentation.mean_curve(arm, "returns"):
            rate = arm["training_steps_per_second"]
            timed = {steps / rate: point for steps, point in curve.items()}
            draw_curve(axes, index, timed, band_opacity=0.12, label=presentation.label_cell(arm))
    axes.set(xlabel="seconds of training for each seed", ylabel="return")
    tidy(axes)


def _draw_spreads(axes: Axes, group: list[Described]) -> None:
    for index, arm in enumerate(group):
        if curve := presentation.mean_curve(arm, "spreads"):
            draw_curve(axes, index, curve, band_opacity=0.12)
    axes.set_ylabel("action spread")
    style_step_axis(axes)
