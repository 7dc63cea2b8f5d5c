"""`jaxrl reproduce mfpo`: MFPO beside SAC and its own ablations."""

import statistics
import textwrap
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import jaxrl
from jaxrl import envs
from jaxrl.control import MFPO, SAC, TD3
from jaxrl.core import Policy, override
from jaxrl.core.random_streams import Stream, fast_keys, stream_key
from jaxrl.envs.tasks.points import GOALS
from jaxrl.experiments.comparison import cells, panels, scores
from jaxrl.experiments.comparison.conditions import Condition, Options, compare
from jaxrl.experiments.comparison.results import Described, describe
from jaxrl.experiments.comparison.tables import Row, task_tables
from jaxrl.experiments.comparison.training import train
from jaxrl.experiments.presets import preset
from jaxrl.experiments.presets.accelerator import replaying
from jaxrl.experiments.presets.off_policy import value_support
from jaxrl.nn.networks import MLP
from jaxrl.reporting.figures import line_style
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


def conditions(scale: str) -> list[Condition]:
    """Every sweep of a scale."""
    if scale == "paper":
        return [condition for task in _PAPER_TASKS for condition in _as_in_the_paper(task)]
    if scale == "cpu":
        entropy = {"target_entropy_per_dim": MFPO().target_entropy_per_dim}
        variants = {**_VARIANTS, "The paper's entropy": entropy}
        return _on_cpu(_CPU_TASK, _ITSELF, 4) + _on_cpu(_GOALS_TASK, variants, 4)
    tiny: dict[str, Any] = {"warmup_steps": 8, "batch_size": 4, "eval_episodes": 1}
    tiny |= dict.fromkeys(("actor", "critic"), MLP(hidden_sizes=(4,)))
    return [
        one.replace(algorithm=override(one.algorithm, tiny), steps=32, evaluations=2)
        for one in _on_cpu(_GOALS_TASK, _ITSELF, 2)
    ]


def measure(options: Options) -> dict[str, Any]:
    """Trains the conditions, and then plays and times their policies."""
    described, timers = [], []
    for condition, result in train(conditions(options.scale), options):
        env = envs.make(condition.task, physics=options.physics)
        first = next((run for run in result.runs if run.status == "ok"), None)
        described.append(describe(condition, result, examine=_sampler(env, first)))
        if first:
            timers.append((described[-1], _action_timer(result.policy(first.run), env)))
    rounds = [[timer() for _, timer in timers] for _ in range(_TIMED_ROUNDS)]
    for index, (stored, _) in enumerate(timers):
        stored["action_seconds"] = [seconds[index] for seconds in rounds]
    return {"conditions": described}


def tables(results: dict[str, Any]) -> str:
    """One table for each task."""
    return task_tables(results["conditions"], _row)


def figure(results: dict[str, Any]) -> Figure:
    """Learning curves, and where each condition's first seed goes on the four-goal task."""
    groups = scores.by_task(results["conditions"])
    at_goals = groups.get(_GOALS_TASK, [])
    made, _, strip = panels.returns_above_a_strip(groups, len(at_goals), 13, (3.8, 2.1))
    for index, condition in enumerate(at_goals):
        _draw_paths(strip[index], condition, line_style(index)[0])
    return made


def _on_cpu(task: str, variants: dict[str, dict[str, Any]], seeds: int) -> list[Condition]:
    """The CPU presets, which have the same steps for each update, at MFPO's budget."""
    mfpo, sac = (preset(name, task, hardware="cpu") for name in ("mfpo", "sac"))
    algorithms = {label: mfpo.algorithm.replace(**changes) for label, changes in variants.items()}
    algorithms["SAC"] = sac.algorithm
    quiet = {label: one.replace(eval_diagnostics=False) for label, one in algorithms.items()}
    return compare(task, quiet, mfpo.steps, seeds)


def _as_in_the_paper(task: str) -> list[Condition]:
    authors: dict[str, Any] = {"min_value": -1600, "max_value": 1600}
    support = authors if task.endswith("-v5") else value_support(task)
    mfpo = MFPO(**support, clipped_double_q=task != "HalfCheetah-v5")
    variants = _VARIANTS if task == _PAPER_ABLATION_TASK else _ITSELF
    algorithms: dict[str, Any] = {label: mfpo.replace(**x) for label, x in variants.items()}
    algorithms |= {"SAC": SAC(), "TD3": TD3()}
    sizes = replaying(num_envs=1, updates_a_step=1)
    algorithms = {label: one.replace(**sizes) for label, one in algorithms.items()}
    return compare(task, algorithms, 1_000_000, 5, evaluations=100)


def _sampler(env: jaxrl.Environment, drawn: jaxrl.Run | None) -> Any:
    """A function from a policy to what its plain samples earn, and where those of `drawn` go."""
    has_goals = env.name == _GOALS_TASK
    keys = jax.random.split(stream_key(0, Stream.TEST), 1000 if has_goals else 10)

    def record(step: Any) -> Any:
        return step.next_observation if has_goals else ()

    play = jax.jit(lambda x: evaluation.play(keys, env, x, deterministic=False, record=record))

    def measure_policy(policy: Policy, seed: int) -> dict[str, Any]:
        played = jax.device_get(play(policy))
        measured: dict[str, Any] = {"sampled_return": float(played.returns.mean())}
        if has_goals:
            measured["goal_shares"] = goal_shares(played.trace[:, -1]).tolist()
        if has_goals and drawn and seed == drawn.seed:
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


def _row(condition: Described) -> Row:
    seeds, timings = scores.finished_seeds(condition), condition.get("action_seconds")
    worst = scores.worst_value(condition, "eval/return")
    sampled = scores.seed_values(condition, lambda seed: seed["sampled_return"], worst)
    row = {
        "Condition": cells.label(condition),
        "Untrained": cells.untrained(condition),
        "Evaluation return": cells.final(condition),
        "Return of plain samples": cells.estimate(sampled),
    }
    if condition["task"] == _GOALS_TASK:
        shares = np.reshape([seed["goal_shares"] for seed in seeds], (-1, len(GOALS)))
        arrivals = scores.seed_values(condition, lambda seed: sum(seed["goal_shares"]), worst=0)
        row["Episodes that end at a goal"] = cells.estimate(arrivals)
        row["Goals covered, by seed"] = ", ".join(map(str, (shares >= _COVERING_SHARE).sum(axis=1)))
    row["µs a plain sample"] = f"{1e6 * statistics.median(timings):.1f}" if timings else "-"
    return row


def _draw_paths(axes: Axes, condition: Described, color: str) -> None:
    for seed in scores.finished_seeds(condition)[:1]:
        for path in seed["paths"]:
            axes.plot(*np.array([[0, 0], *path]).T, color=color, alpha=0.3, lw=0.8)
    axes.plot(*GOALS.T, "k*")
    axes.set(xlim=(-1.5, 1.5), ylim=(-1.5, 1.5), xticks=[], yticks=[], aspect="equal")
    axes.set_title(textwrap.fill(condition["label"], 16), fontsize="small")
