"""`jaxrl reproduce mfpo`: MFPO beside SAC and its own ablations."""

import statistics
import textwrap
import time
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import jaxrl
from jaxrl import envs
from jaxrl.control import MFPO, SAC, TD3
from jaxrl.core.config import override
from jaxrl.core.policy import Policy
from jaxrl.core.random_streams import Stream, fast_keys, stream_key
from jaxrl.envs.tasks.points import GOALS
from jaxrl.experiments.arm_scores import seed_values, worst_value
from jaxrl.experiments.arms import Arm, describe_arm
from jaxrl.experiments.benchmarks import markdown_table
from jaxrl.experiments.off_policy_presets import value_support
from jaxrl.experiments.presets import preset
from jaxrl.experiments.reproductions import Options, presentation, train_chosen
from jaxrl.experiments.reproductions.presentation import Described
from jaxrl.nn.networks import MLP
from jaxrl.reporting.figures import line_style
from jaxrl.reporting.statistics import mean
from jaxrl.reporting.tables import format_estimate
from jaxrl.rl import evaluation
from jaxrl.runner.compile.xla_options import compiled, compiler_options

_GOALS_TASK, _CPU_TASK, _PAPER_ABLATION_TASK = "FourGoals", "CartpoleSwingup", "HalfCheetah-v5"
_PAPER_TASKS = (
    *("Humanoid-v5", "HalfCheetah-v5", "Ant-v5", "Walker2d-v5", "Hopper-v5"),
    *("HumanoidStand", "HumanoidRun"),
)
_ITSELF: dict[str, dict[str, Any]] = {"MFPO": {}}
_VARIANTS: dict[str, dict[str, Any]] = {
    **_ITSELF,
    "Flow matching, 2 steps": {"average_velocity": False},
    "Flow matching, 16 steps": {"average_velocity": False, "sampling_steps": 16},
    "Gaussian proposal only": {"proposal": "gaussian"},
    "Policy proposal only": {"proposal": "policy"},
    "No divergence network": {"learn_divergence": False},
    "Temperature fixed at 0.01": {"learn_temperature": False, "initial_temperature": 0.01},
}
# A goal is covered if a tenth of the episodes end this close to it.
_GOAL_RADIUS, _COVERING_SHARE = 0.25, 0.1
_DRAWN_EPISODES, _DRAWN_STEPS = 40, 8
_TIMED_ACTIONS, _TIMED_ROUNDS = 1000, 9


def tasks(scale: str) -> tuple[str, ...]:
    """The tasks of a scale."""
    return tuple(dict.fromkeys(arm.task for arm in arms(scale)))


def arms(scale: str) -> list[Arm]:
    """Every sweep of a scale."""
    if scale == "paper":
        return [arm for task in _PAPER_TASKS for arm in _paper_arms(task)]
    if scale == "cpu":
        entropy = {"target_entropy_per_dim": MFPO().target_entropy_per_dim}
        variants = {**_VARIANTS, "The paper's entropy": entropy}
        return _small_arms(_CPU_TASK, _ITSELF, 4) + _small_arms(_GOALS_TASK, variants, 4)
    tiny: dict[str, Any] = {"warmup_steps": 8, "batch_size": 4, "eval_episodes": 1}
    tiny |= dict.fromkeys(("actor", "critic"), MLP(hidden_sizes=(4,)))
    return [
        arm.replace(algorithm=override(arm.algorithm, tiny), steps=32, evaluations=2)
        for arm in _small_arms(_GOALS_TASK, _ITSELF, 2)
    ]


def measure(options: Options) -> dict[str, Any]:
    """Trains the arms, and then plays and times their policies."""
    described, timers = [], []
    for arm, result in train_chosen(arms(options.scale), options):
        env = envs.make(arm.task, physics=options.physics)
        policies = {run.run: result.policy(run.run) for run in result.runs if run.status == "ok"}
        described.append(describe_arm(arm, result))
        play = _sampler(env)
        for run, policy in policies.items():
            described[-1]["seeds"][run] |= play(policy, with_paths=run == min(policies))
        if policies:
            timers.append((described[-1], _action_timer(policies[min(policies)], env)))
    rounds = [[timer() for _, timer in timers] for _ in range(_TIMED_ROUNDS)]
    for index, (stored, _) in enumerate(timers):
        stored["action_seconds"] = [seconds[index] for seconds in rounds]
    return {"arms": described}


def tables(results: dict[str, Any]) -> str:
    """One table for each task."""
    parts = []
    for group in presentation.by_task(results["arms"]).values():
        rows = [_row(arm) for arm in group]
        table = markdown_table([list(rows[0]), *(list(row.values()) for row in rows)])
        parts += [presentation.heading(group), table]
    return "\n\n".join(parts)


def figure(results: dict[str, Any]) -> Figure:
    """Learning curves, and where each arm's first seed goes on the four-goal task."""
    groups = presentation.by_task(results["arms"])
    goal_arms, curve_rows = groups.get(_GOALS_TASK, []), -(-len(groups) // 2)
    heights = [3.8 * curve_rows, 2.1] if goal_arms else [3.8 * curve_rows]
    drawing = Figure(figsize=(13, sum(heights)), layout="constrained")
    panels = drawing.subfigures(len(heights), 1, height_ratios=heights, squeeze=False)[:, 0]
    for index, (task, group) in enumerate(groups.items()):
        axes = panels[0].add_subplot(curve_rows, min(2, len(groups)), index + 1, title=task)
        presentation.draw_returns(axes, group)
    for index, arm in enumerate(goal_arms):
        _draw_paths(panels[1].add_subplot(1, len(goal_arms), index + 1), arm, line_style(index)[0])
    return drawing


def _small_arms(task: str, variants: Mapping[str, dict[str, Any]], seeds: int) -> list[Arm]:
    """The CPU presets, which have the same steps for each update, at MFPO's budget."""
    mfpo, sac = (preset(name, task, hardware="cpu") for name in ("mfpo", "sac"))
    algorithms = {label: mfpo.algorithm.replace(**changes) for label, changes in variants.items()}
    return [
        Arm(
            task=task,
            label=label,
            algorithm=algorithm.replace(eval_diagnostics=False),
            steps=mfpo.steps,
            num_seeds=seeds,
        )
        for label, algorithm in {**algorithms, "SAC": sac.algorithm}.items()
    ]


def _paper_arms(task: str) -> list[Arm]:
    authors: dict[str, Any] = {"min_value": -1600, "max_value": 1600}
    support = authors if task.endswith("-v5") else value_support(task)
    mfpo = MFPO(**support, clipped_double_q=task != "HalfCheetah-v5")
    variants = _VARIANTS if task == _PAPER_ABLATION_TASK else _ITSELF
    algorithms = {label: mfpo.replace(**changes) for label, changes in variants.items()}
    return [
        Arm(task=task, label=label, algorithm=one, steps=1_000_000, num_seeds=5, evaluations=100)
        for label, one in {**algorithms, "SAC": SAC(), "TD3": TD3()}.items()
    ]


def _sampler(env: jaxrl.Environment) -> Any:
    """A function from a policy to what its plain samples earn, and where they go."""
    has_goals = env.name == _GOALS_TASK
    keys = jax.random.split(stream_key(0, Stream.TEST), 1000 if has_goals else 10)

    @jax.jit
    def play(policy: Policy) -> evaluation.EpisodeResult:
        return evaluation.play(
            keys,
            env,
            policy,
            deterministic=False,
            record=lambda step: step.next_observation if has_goals else (),
        )

    def measure_policy(policy: Policy, with_paths: bool) -> dict[str, Any]:
        played = jax.device_get(play(policy))
        measured: dict[str, Any] = {"sampled_return": float(played.returns.mean())}
        if has_goals:
            measured["goal_shares"] = goal_shares(played.trace[:, -1]).tolist()
        if has_goals and with_paths:
            paths = played.trace[:_DRAWN_EPISODES, :_DRAWN_STEPS]
            measured["paths"] = paths.astype(float).round(2).tolist()
        return measured

    return measure_policy


def goal_shares(end_positions: np.ndarray) -> np.ndarray:
    """The share of episodes that ended at each goal."""
    distances = np.linalg.norm(end_positions[:, None] - GOALS, axis=2)
    return np.asarray((distances < _GOAL_RADIUS).mean(axis=0))


def _action_timer(policy: Policy, env: jaxrl.Environment) -> Any:
    """A function that gives the seconds for one sampled action, inside a compiled loop."""
    key = jax.random.key(0)
    shape = jax.eval_shape(env.reset, key)[1].shape
    inputs = fast_keys(key, (_TIMED_ACTIONS,)), jax.random.normal(key, (_TIMED_ACTIONS, *shape))

    def act_in_turn(policy: Policy, inputs: Any) -> Any:
        return jax.lax.map(lambda one: policy.act(one[0], (), one[1], jnp.zeros(())).action, inputs)

    program = compiled(
        jax.jit(act_in_turn).lower(policy, inputs), compiler_options(runs_once=False)
    )

    def seconds() -> float:
        began = time.perf_counter()
        program(policy, inputs).block_until_ready()
        return (time.perf_counter() - began) / _TIMED_ACTIONS

    return seconds


def _row(arm: Described) -> dict[str, str]:
    seeds, timings = presentation.finished_seeds(arm), arm.get("action_seconds")
    sampled = seed_values(arm, lambda x: x["sampled_return"], worst_value(arm, "eval/return"))
    row = {
        "Arm": presentation.label_cell(arm),
        "Untrained": presentation.untrained_cell(arm),
        "Evaluation return": presentation.metric_cell(arm, "eval/return"),
        "Return of plain samples": format_estimate(mean(sampled)),
    }
    if arm["task"] == _GOALS_TASK:
        shares = np.reshape([seed["goal_shares"] for seed in seeds], (-1, len(GOALS)))
        arrivals = seed_values(arm, lambda seed: sum(seed["goal_shares"]), worst=0)
        row["Episodes that end at a goal"] = format_estimate(mean(arrivals))
        row["Goals covered, by seed"] = ", ".join(map(str, (shares >= _COVERING_SHARE).sum(axis=1)))
    row["µs a plain sample"] = f"{1e6 * statistics.median(timings):.1f}" if timings else "-"
    return row


def _draw_paths(axes: Axes, arm: Described, color: str) -> None:
    for seed in presentation.finished_seeds(arm)[:1]:
        for path in seed["paths"]:
            axes.plot(*np.array([[0, 0], *path]).T, color=color, alpha=0.3, lw=0.8)
    axes.plot(*GOALS.T, "k*")
    axes.set(xlim=(-1.5, 1.5), ylim=(-1.5, 1.5), xticks=[], yticks=[], aspect="equal")
    axes.set_title(textwrap.fill(arm["label"], 16), fontsize="small")
