"""`jaxrl reproduce gorl`: GoRL beside its ablations and the PPO that it wraps."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxrl.control import PPO, ActionDecoder, GoRL
from jaxrl.core.algorithm import Algorithm
from jaxrl.core.config import override
from jaxrl.core.policy import Policy
from jaxrl.core.random_streams import Stream, stream_key
from jaxrl.experiments import gorl_presets, ppo_presets
from jaxrl.experiments.arm_scores import seed_values
from jaxrl.experiments.arms import Arm, describe_arm
from jaxrl.experiments.benchmarks import markdown_table
from jaxrl.experiments.reproductions import Options, presentation, train_chosen
from jaxrl.experiments.reproductions.presentation import Described
from jaxrl.nn.networks import MLP
from jaxrl.reporting.figures import line_style, tidy
from jaxrl.reporting.statistics import mean
from jaxrl.reporting.tables import format_estimate, format_number

_SYMMETRIC_TASK, _CPU_TASK, _CPU_STEPS = "Detour", "CheetahRun", 3_000_000
_PAPER_SEEDS = {
    **dict.fromkeys(("HumanoidStand", "HumanoidRun"), 3),
    **dict.fromkeys(("HopperStand", "WalkerWalk", "CheetahRun"), 5),
    **dict.fromkeys(("FingerSpin", "FingerTurnHard", "FishSwim"), 5),
}
_PAPER_ABLATION_TASKS = ("HopperStand", "FingerSpin")
_VARIANTS: dict[str, dict[str, Any]] = {
    "GoRL, flow": {},
    "GoRL, diffusion": {"decoder.kind": "diffusion"},
    "No reset": {"reset_encoder": False},
    "Refit on own latents": {"fixed_prior": False},
    "Gaussian decoder": {"decoder.kind": "gaussian"},
    "Stage 0 continued": {"stage_starts": ()},
}
_MAIN_VARIANTS = ("GoRL, flow", "GoRL, diffusion", "Stage 0 continued")
_HISTOGRAM_SAMPLES, _HISTOGRAM_EDGES = 10_000, np.linspace(-1, 1, 21)


def tasks(scale: str) -> tuple[str, ...]:
    """The tasks of a scale."""
    return tuple(dict.fromkeys(arm.task for arm in arms(scale)))


def arms(scale: str) -> list[Arm]:
    """Every sweep of a scale."""
    if scale == "paper":
        return [arm for task in _PAPER_SEEDS for arm in _paper_arms(task)]
    if scale == "cpu":
        return _cpu_arms(_CPU_TASK, _CPU_STEPS, 3, 4) + _cpu_arms(_SYMMETRIC_TASK, None, 8, 1)
    layers = MLP(hidden_sizes=(4,))
    ppo = PPO(num_envs=2, unroll_length=4, batch_size=8, actor=layers, critic=layers)
    decoder = ActionDecoder(network=layers, batch_size=4, num_epochs=1)
    gorl = GoRL(learner=ppo, decoder=decoder, stage_starts=(8,), refit_steps=8)
    return _arms(_SYMMETRIC_TASK, gorl, 32, ["GoRL, flow"], 2)


def measure(options: Options) -> dict[str, Any]:
    """Trains the arms, and samples their policies at the symmetric state."""
    described = []
    for arm, result in train_chosen(arms(options.scale), options):
        described.append(describe_arm(arm, result))
        for run, seed in zip(result.runs, described[-1]["seeds"], strict=True):
            if arm.task == _SYMMETRIC_TASK and run.status == "ok":
                seed["sideways_counts"] = _sideways_counts(result.policy(run.run))
    return {"arms": described}


def tables(results: dict[str, Any]) -> str:
    """One table for each task."""
    parts = []
    for group in presentation.by_task(results["arms"]).values():
        rows = [_row(arm, _refits(group)) for arm in group]
        table = markdown_table([list(rows[0]), *(list(row.values()) for row in rows)])
        parts += [presentation.heading(group), table]
    return "\n\n".join(parts)


def figure(results: dict[str, Any]) -> Figure:
    """Learning curves with the refits marked, and each seed's actions at the symmetric state."""
    groups = presentation.by_task(results["arms"])
    symmetric, curve_rows = groups.get(_SYMMETRIC_TASK, []), -(-len(groups) // 2)
    heights = [4.2 * curve_rows, 2.2] if symmetric else [4.2 * curve_rows]
    drawing = Figure(figsize=(14, sum(heights)), layout="constrained")
    panels = drawing.subfigures(len(heights), 1, height_ratios=heights, squeeze=False)[:, 0]
    for index, (task, group) in enumerate(groups.items()):
        axes = panels[0].add_subplot(curve_rows, min(2, len(groups)), index + 1, title=task)
        presentation.draw_returns(axes, group)
        for span in _refits(group):
            axes.axvspan(*span, color="black", alpha=0.08, lw=0)
    for index, arm in enumerate(symmetric):
        axes = panels[1].add_subplot(1, len(symmetric), index + 1)
        _draw_histograms(axes, arm, line_style(index)[0])
    return drawing


def _arms(task: str, gorl: GoRL, steps: int, labels: Iterable[str], seeds: int) -> list[Arm]:
    """They are evaluated once in each `refit_steps`, and so on both sides of every refit."""
    algorithms: dict[str, Algorithm] = {label: override(gorl, _VARIANTS[label]) for label in labels}
    evaluations = steps // gorl.refit_steps
    return [
        Arm(
            task=task,
            label=label,
            algorithm=one,
            steps=steps,
            num_seeds=seeds,
            evaluations=evaluations,
        )
        for label, one in {**algorithms, "PPO": gorl.learner}.items()
    ]


def _cpu_arms(task: str, steps: int | None, seeds: int, eval_episodes: int) -> list[Arm]:
    ppo, own_steps = ppo_presets.for_task(task, on_accelerator=False)
    ppo = ppo.replace(decay_steps=0, eval_episodes=eval_episodes)
    return _arms(task, *gorl_presets.staged(ppo, steps or own_steps, False), _VARIANTS, seeds)


def _paper_arms(task: str) -> list[Arm]:
    ppo = PPO(
        num_envs=2048,
        unroll_length=480,
        batch_size=30_720,
        num_epochs=16,
        gamma=0.95 if task == "FingerSpin" else 0.995,
        entropy_weight=0.01,
        value_weight=0.25,
        state_dependent_std=True,
        actor=MLP(hidden_sizes=(32,) * 4, activation="silu"),
        critic=MLP(hidden_sizes=(256,) * 5, activation="silu"),
        eval_episodes=128,
    )
    iteration = ppo.steps_per_iteration
    gorl = GoRL(
        learner=ppo,
        decoder=ActionDecoder(batch_size=8192),
        stage_starts=tuple(iteration * count for count in (61, 122, 153)),
        refit_steps=iteration,
    )
    labels = _VARIANTS if task in _PAPER_ABLATION_TASKS else _MAIN_VARIANTS
    return _arms(task, gorl, 183 * iteration, labels, _PAPER_SEEDS[task])


def _sideways_counts(policy: Policy) -> list[int]:
    actions = policy(jnp.zeros((_HISTOGRAM_SAMPLES, 2)), stream_key(0, Stream.TEST))
    counts: list[int] = np.histogram(jax.device_get(actions)[:, 0], _HISTOGRAM_EDGES)[0].tolist()
    return counts


def _refits(group: list[Described]) -> list[tuple[int, int]]:
    """The steps at which each refit's collecting begins and ends, by the first arm's schedule."""
    options = group[0]["algorithm"]
    return [(start, start + options["refit_steps"]) for start in options["stage_starts"]]


def _row(arm: Described, refits: list[tuple[int, int]]) -> dict[str, str]:
    curve = presentation.mean_curve(arm, "returns")
    row = {"Arm": presentation.label_cell(arm), "Untrained": presentation.untrained_cell(arm)}
    for number, span in enumerate(refits, start=1):
        sides = (format_number(curve[step].value) if step in curve else "-" for step in span)
        row[f"Refit {number}"] = " → ".join(sides)
    row["Final"] = presentation.metric_cell(arm, "eval/return")
    if arm["task"] == _SYMMETRIC_TASK:
        shares = seed_values(arm, _share_of_the_rarer_side, worst=0)
        row["First steps to the rarer side"] = format_estimate(mean(shares))
    return row


def _share_of_the_rarer_side(seed: dict[str, Any]) -> float:
    halves = np.reshape(seed["sideways_counts"], (2, -1)).sum(axis=1)
    return float(halves.min() / halves.sum())


def _draw_histograms(axes: Axes, arm: Described, color: str) -> None:
    for seed in presentation.finished_seeds(arm):
        shares = np.divide(seed["sideways_counts"], _HISTOGRAM_SAMPLES)
        axes.stairs(shares, _HISTOGRAM_EDGES, color=color, alpha=0.6)
    axes.set(xlabel="first sideways action", ylim=(0, 1.05))
    axes.set_title(arm["label"], fontsize="small")
    tidy(axes)
