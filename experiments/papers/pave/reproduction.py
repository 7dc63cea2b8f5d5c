"""`jaxrl reproduce pave`: TD3 and SAC alone, with CAPS and with PAVE, and PAVE's ablations."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxrl.control import SAC, TD3
from jaxrl.core import override
from jaxrl.experiments.comparison import cells, panels, scores
from jaxrl.experiments.comparison.conditions import Condition, Options, compare
from jaxrl.experiments.comparison.results import Described, describe
from jaxrl.experiments.comparison.tables import Row, task_tables
from jaxrl.experiments.comparison.training import train
from jaxrl.experiments.papers.pave.presets import with_caps, with_pave
from jaxrl.experiments.presets.accelerator import replaying
from jaxrl.nn.networks import MLP
from jaxrl.reporting.figures import line_style
from jaxrl.reporting.statistics import mean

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
_FINALS = {
    "Smoothness": "eval/smoothness",
    "Action change": "eval/action_change",
    "Largest mixed partial": "eval/max_mixed_partial",
    "Concave share": "eval/concave_share",
    "Flip rate": "eval/flip_rate",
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


def conditions(scale: str) -> list[Condition]:
    """Every sweep of a scale."""
    if scale == "paper":
        return [condition for task in _PAPER_STEPS for condition in _as_in_the_paper(task)]
    if scale == "cpu":
        hosts = (x.replace(**_layers(64, 64), **_CPU_SIZES) for x in _paper_hosts(_SMALL_TASK))
        return [one for x in hosts for one in _variants(x, _SMALL_TASK, _CPU_STEPS, _SEEDS)]
    tiny = TD3(**_layers(8), num_envs=8, warmup_steps=8, replay_size=64, eval_episodes=2)
    return _variants(tiny, _SMALL_TASK, 64, 2)


def measure(options: Options) -> dict[str, Any]:
    """Trains the conditions."""
    longest_first = train(conditions(options.scale)[::-1], options)
    return {"conditions": [describe(*x, finals=_FINALS.values()) for x in longest_first[::-1]]}


def tables(results: dict[str, Any]) -> str:
    """For each task, what the policies do and what their critics look like."""
    by_name = {(one["task"], one["label"]): one for one in results["conditions"]}

    def finals(condition: Described, *titles: str) -> Row:
        return {title: cells.final(condition, _FINALS[title]) for title in titles}

    def policy(condition: Described) -> Row:
        host = by_name[condition["task"], condition["label"].partition(" + ")[0]]
        return {
            "Condition": cells.label(condition),
            "Untrained": cells.untrained(condition),
            "Return": cells.final(condition),
            **finals(condition, "Smoothness"),
            "Against the host": "" if condition is host else _paired_difference(condition, host),
            **finals(condition, "Action change"),
        }

    def critic(condition: Described) -> Row:
        return {"Condition": cells.label(condition), **finals(condition, *list(_FINALS)[2:])}

    return task_tables(results["conditions"], policy, critic)


def figure(results: dict[str, Any]) -> Figure:
    """A row for each task: learning curves, final returns and smoothness."""
    groups = scores.by_task(results["conditions"])
    made, axes = panels.grid(3 * len(groups), 3, (13 / 3, 3.8))
    for row, (task, group) in enumerate(groups.items()):
        curves, returns, smoothness = axes[3 * row : 3 * row + 3]
        panels.draw_means(curves, group, title=task)
        _draw_finals(returns, group, "eval/return", "final return")
        _draw_finals(smoothness, group, "eval/smoothness", "smoothness score (lower is smoother)")
        smoothness.set_yticklabels([])
    return made


def _layers(*sizes: int) -> dict[str, Any]:
    return dict.fromkeys(("actor", "critic"), MLP(hidden_sizes=sizes, activation="silu"))


def _as_in_the_paper(task: str) -> list[Condition]:
    td3, sac = _paper_hosts(task)
    hosts = td3.replace(**replaying(num_envs=1, updates_a_step=1)), sac
    steps, ablates = _PAPER_STEPS[task], task == _PAPER_ABLATION_TASK
    return [one for host in hosts for one in _variants(host, task, steps, _SEEDS, ablates)]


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


def _variants(
    host: TD3 | SAC, task: str, steps: int, seeds: int, ablate: bool = True
) -> list[Condition]:
    name, regularized = host.name.upper(), with_pave(host, task)
    variants = {name: host, f"{name} + CAPS": with_caps(host, task), f"{name} + PAVE": regularized}
    if ablate and isinstance(host, TD3):
        for suffix, terms in _ABLATIONS.items():
            zeros = {f"critic_regularizer.{term}_weight": 0 for term in terms}
            variants[name + suffix] = override(regularized, zeros)
    return compare(task, variants, steps, seeds)


def _paired_difference(condition: Described, host: Described) -> str:
    """In smoothness. Runs with one seed share their first weights and evaluation episodes."""
    own, hosts = (scores.final_values(x, "eval/smoothness") for x in (condition, host))
    return cells.estimate([a - b for a, b in zip(own, hosts, strict=True)])


def _draw_finals(axes: Axes, group: list[Described], metric: str, xlabel: str) -> None:
    """Each seed's final value as a dot, beside the mean and its interval."""
    for index, condition in enumerate(group):
        values, color = scores.final_values(condition, metric), line_style(index)[0]
        estimate = mean(values).within(scores.range_of(condition, metric))
        arms = [[estimate.value - estimate.low], [estimate.high - estimate.value]]
        axes.plot(values, [index + 0.22] * len(values), ".", color=color, alpha=0.5)
        axes.errorbar(estimate.value, index, xerr=arms, fmt="o", color=color, capsize=3)
    axes.set_yticks(range(len(group)), list(map(cells.label, group)))
    panels.finish(axes, xlabel=xlabel, ylim=(len(group) - 0.4, -0.6))
