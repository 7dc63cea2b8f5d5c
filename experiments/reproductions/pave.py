"""`jaxrl reproduce pave`: TD3 and SAC alone, with CAPS and with PAVE, and PAVE's ablations."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from jaxrl.control import SAC, TD3
from jaxrl.core.config import override
from jaxrl.experiments import smoothing_presets
from jaxrl.experiments.arm_scores import final_values
from jaxrl.experiments.arms import Arm, describe_arm
from jaxrl.experiments.benchmarks import markdown_table
from jaxrl.experiments.reproductions import Options, presentation, train_chosen
from jaxrl.experiments.reproductions.presentation import Described, metric_cell
from jaxrl.nn.networks import MLP
from jaxrl.reporting.statistics import mean
from jaxrl.reporting.tables import format_estimate

_PAPER_STEPS = {
    "Pendulum-v1": 100_000,
    "Reacher-v5": 500_000,
    "Ant-v5": 1_000_000,
    "Hopper-v5": 1_000_000,
    "Walker2d-v5": 1_000_000,
}
_PAPER_ABLATION_TASK = "Walker2d-v5"
_ABLATIONS = {
    " + PAVE, no curvature": ("curvature",),
    " + PAVE, curvature only": ("mixed_partial", "consistency"),
}
_SMALL_TASK = "Pendulum-v1"
_SEEDS = 10
_CPU_STEPS = 20_000
_CPU_SIZES = {
    "num_envs": 8,
    "unroll_length": 1,
    "num_updates": 8,
    "batch_size": 100,
    "warmup_steps": 1000,
    "replay_size": 20_000,
    "eval_episodes": 20,
}


def tasks(scale: str) -> tuple[str, ...]:
    """The tasks of a scale."""
    return tuple(_PAPER_STEPS) if scale == "paper" else (_SMALL_TASK,)


def arms(scale: str) -> list[Arm]:
    """Every sweep of a scale."""
    if scale == "paper":
        return [
            arm
            for task, steps in _PAPER_STEPS.items()
            for host in _paper_hosts(task)
            for arm in _variants(host, task, steps, _SEEDS, ablate=task == _PAPER_ABLATION_TASK)
        ]
    if scale == "cpu":
        hosts = [
            host.replace(**_layers(64, 64), **_CPU_SIZES) for host in _paper_hosts(_SMALL_TASK)
        ]
        return [
            arm
            for host in hosts
            for arm in _variants(host, _SMALL_TASK, _CPU_STEPS, _SEEDS, ablate=True)
        ]
    tiny = TD3(**_layers(8), num_envs=8, warmup_steps=8, replay_size=64, eval_episodes=2)
    return _variants(tiny, _SMALL_TASK, 64, 2, ablate=True)


def measure(options: Options) -> dict[str, Any]:
    """Trains the arms."""
    longest_first = train_chosen(arms(options.scale)[::-1], options)
    return {"arms": [describe_arm(*pair) for pair in reversed(longest_first)]}


def tables(results: dict[str, Any]) -> str:
    """For each task, what the policies do and what their critics look like."""
    parts = []
    for group in presentation.by_task(results["arms"]).values():
        policies = [
            ["Arm", "Untrained", "Return", "Smoothness", "Against the host", "Action change"]
        ]
        critics = [["Arm", "Largest mixed partial", "Concave share", "Flip rate"]]
        for arm in group:
            label = presentation.label_cell(arm)
            host = next(one for one in group if one["label"] == _host_label(arm))
            policies.append(
                [
                    label,
                    presentation.untrained_cell(arm),
                    metric_cell(arm, "eval/return"),
                    metric_cell(arm, "eval/smoothness"),
                    "" if arm is host else _paired_difference(arm, host, "eval/smoothness"),
                    metric_cell(arm, "eval/action_change"),
                ]
            )
            names = ("max_mixed_partial", "concave_share", "flip_rate")
            critics.append([label, *(metric_cell(arm, f"eval/{name}") for name in names)])
        parts += [presentation.heading(group), markdown_table(policies), markdown_table(critics)]
    return "\n\n".join(parts)


def figure(results: dict[str, Any]) -> Figure:
    """A row for each task: learning curves, final returns and smoothness."""
    groups = presentation.by_task(results["arms"])
    drawing = Figure(figsize=(13, 3.8 * len(groups)), layout="constrained")
    rows = drawing.subplots(len(groups), 3, squeeze=False)
    for (curves, returns, smoothness), (task, group) in zip(rows, groups.items(), strict=True):
        presentation.draw_returns(curves, group)
        curves.set_title(task)
        presentation.draw_finals(returns, group, "eval/return")
        returns.set_xlabel("final return")
        presentation.draw_finals(smoothness, group, "eval/smoothness")
        smoothness.set(xlabel="smoothness score (lower is smoother)", yticklabels=[])
    return drawing


def _layers(*sizes: int) -> dict[str, Any]:
    return dict.fromkeys(("actor", "critic"), MLP(hidden_sizes=sizes, activation="silu"))


def _paper_hosts(task: str) -> tuple[TD3, SAC]:
    td3 = TD3(**_layers(400, 300), learning_rate=1e-3)
    if task == "Pendulum-v1":
        td3 = td3.replace(gamma=0.98, replay_size=200_000)
    sac = SAC(
        **_layers(256, 256),
        learning_rate=1e-3,
        batch_size=100,
        unroll_length=50,
        num_updates=50,
        initial_temperature=0.2,
        learn_temperature=False,
    )
    return td3, sac


def _variants(host: TD3 | SAC, task: str, steps: int, seeds: int, *, ablate: bool) -> list[Arm]:
    regularized = smoothing_presets.with_pave(host, task)
    variants = {
        "": host,
        " + CAPS": smoothing_presets.with_caps(host, task),
        " + PAVE": regularized,
    }
    if ablate and isinstance(host, TD3):
        for suffix, terms in _ABLATIONS.items():
            zeros = {f"critic_regularizer.{term}_weight": 0 for term in terms}
            variants[suffix] = override(regularized, zeros)
    name = host.name.upper()
    return [
        Arm(task=task, label=name + suffix, algorithm=algorithm, steps=steps, num_seeds=seeds)
        for suffix, algorithm in variants.items()
    ]


def _host_label(arm: Described) -> str:
    return str(arm["label"].partition(" + ")[0])


def _paired_difference(arm: Described, host: Described, metric: str) -> str:
    """Arms with one seed share their first weights and their evaluation episodes."""
    return format_estimate(mean(np.subtract(final_values(arm, metric), final_values(host, metric))))
