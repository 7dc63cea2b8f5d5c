"""`jaxrl reproduce gorl`: GoRL beside its ablations and the PPO that it wraps."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxrl.control import PPO, ActionDecoder, GoRL
from jaxrl.core import Policy, override
from jaxrl.core.random_streams import Stream, stream_key
from jaxrl.experiments.comparison import cells, panels, scores
from jaxrl.experiments.comparison.conditions import Condition, Options, compare
from jaxrl.experiments.comparison.results import Described, describe
from jaxrl.experiments.comparison.tables import Row, task_tables
from jaxrl.experiments.comparison.training import train
from jaxrl.experiments.papers.gorl.presets import staged
from jaxrl.experiments.presets import preset
from jaxrl.nn.networks import MLP
from jaxrl.reporting.figures import line_style, tidy
from jaxrl.reporting.tables import format_number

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


def conditions(scale: str) -> list[Condition]:
    """Every sweep of a scale."""
    if scale == "paper":
        return [condition for task in _PAPER_SEEDS for condition in _as_in_the_paper(task)]
    if scale == "cpu":
        return _on_cpu(_CPU_TASK, _CPU_STEPS, 3, 4) + _on_cpu(_SYMMETRIC_TASK, None, 8, 1)
    layers = MLP(hidden_sizes=(4,))
    ppo = PPO(num_envs=2, unroll_length=4, batch_size=8, actor=layers, critic=layers)
    decoder = ActionDecoder(network=layers, batch_size=4, num_epochs=1)
    gorl = GoRL(learner=ppo, decoder=decoder, stage_starts=(8,), refit_steps=8)
    return _variants(_SYMMETRIC_TASK, gorl, 32, ["GoRL, flow"], 2)


def measure(options: Options) -> dict[str, Any]:
    """Trains the conditions, and samples their policies at the symmetric state."""
    described = [
        describe(one, result, examine=_sideways_counts if one.task == _SYMMETRIC_TASK else None)
        for one, result in train(conditions(options.scale), options)
    ]
    return {"conditions": described}


def tables(results: dict[str, Any]) -> str:
    """One table for each task."""
    groups = scores.by_task(results["conditions"])
    return task_tables(results["conditions"], lambda one: _row(one, _refits(groups[one["task"]])))


def figure(results: dict[str, Any]) -> Figure:
    """Learning curves with the refits marked, and each seed's actions at the symmetric state."""
    groups = scores.by_task(results["conditions"])
    symmetric = groups.get(_SYMMETRIC_TASK, [])
    made, curves, strip = panels.returns_above_a_strip(groups, len(symmetric), 14, (4.2, 2.2))
    for axes, group in zip(curves, groups.values(), strict=True):
        for span in _refits(group):
            axes.axvspan(*span, color="black", alpha=0.08, lw=0)
    for index, condition in enumerate(symmetric):
        _draw_histograms(strip[index], condition, line_style(index)[0])
    return made


def _variants(
    task: str, gorl: Any, steps: int, labels: Iterable[str], seeds: int
) -> list[Condition]:
    """They are evaluated once in each `refit_steps`, and so on both sides of every refit."""
    algorithms = {label: override(gorl, _VARIANTS[label]) for label in labels}
    algorithms["PPO"] = gorl.learner
    return compare(task, algorithms, steps, seeds, evaluations=steps // gorl.refit_steps)


def _on_cpu(task: str, steps: int | None, seeds: int, eval_episodes: int) -> list[Condition]:
    found = preset("ppo", task, hardware="cpu")
    ppo = found.algorithm.replace(decay_steps=0, eval_episodes=eval_episodes)
    gorl = staged(ppo, steps or found.steps, on_cpu=True)
    return _variants(task, gorl.algorithm, gorl.steps, _VARIANTS, seeds)


def _as_in_the_paper(task: str) -> list[Condition]:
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
    return _variants(task, gorl, 183 * iteration, labels, _PAPER_SEEDS[task])


def _sideways_counts(policy: Policy, seed: int) -> dict[str, Any]:
    actions = jax.device_get(policy(jnp.zeros((_HISTOGRAM_SAMPLES, 2)), stream_key(0, Stream.TEST)))
    return {"sideways_counts": np.histogram(actions[:, 0], _HISTOGRAM_EDGES)[0].tolist()}


def _refits(group: list[Described]) -> list[tuple[int, int]]:
    """The steps at which each refit's collecting begins and ends, in the first condition."""
    options = group[0]["algorithm"]
    return [(start, start + options["refit_steps"]) for start in options["stage_starts"]]


def _row(condition: Described, refits: list[tuple[int, int]]) -> Row:
    curve = scores.mean_curve(condition)
    row = {"Condition": cells.label(condition), "Untrained": cells.untrained(condition)}
    for number, span in enumerate(refits, start=1):
        sides = (format_number(curve[step].value) if step in curve else "-" for step in span)
        row[f"Refit {number}"] = " → ".join(sides)
    row["Final"] = cells.final(condition)
    if condition["task"] == _SYMMETRIC_TASK:
        shares = scores.seed_values(condition, _share_of_the_rarer_side, worst=0)
        row["First steps to the rarer side"] = cells.estimate(shares)
    return row


def _share_of_the_rarer_side(seed: dict[str, Any]) -> float:
    halves = np.reshape(seed["sideways_counts"], (2, -1)).sum(axis=1)
    return float(halves.min() / halves.sum())


def _draw_histograms(axes: Axes, condition: Described, color: str) -> None:
    for seed in scores.finished_seeds(condition):
        shares = np.divide(seed["sideways_counts"], _HISTOGRAM_SAMPLES)
        axes.stairs(shares, _HISTOGRAM_EDGES, color=color, alpha=0.6)
    axes.set(xlabel="first sideways action", ylim=(0, 1.05))
    axes.set_title(condition["label"], fontsize="small")
    tidy(axes)
