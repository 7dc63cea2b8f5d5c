"""The tables and the figure of `jaxrl reproduce cvar`."""

import collections
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxrl.experiments.comparison import cells, panels, scores
from jaxrl.experiments.comparison.results import Described
from jaxrl.experiments.comparison.tables import heading, markdown_table
from jaxrl.reporting.figures import draw_curve, line_style, style_step_axis
from jaxrl.reporting.statistics import Estimate, mean
from jaxrl.reporting.tables import format_estimate, format_number

CRATER, ICE = "CraterWalk", "ThinIce"
CURVES = {
    CRATER: ("eval/largest_q_error", "eval/mean_q_error", "eval/predicted_cvar"),
    ICE: ("eval/cvar",),
}
SHOWN_ALPHAS = (0.05, 0.2, 1.0)
_TABULATED_ALPHAS, _ICE_ALPHA = (0.01, 0.05, 0.1, 0.2, 0.5, 1.0), 0.1
_DASHED = 7


def tables(results: dict[str, Any]) -> str:
    """Means over seeds, with 95% intervals."""
    groups, parts = scores.by_task(results["conditions"]), []
    if crater := groups.get(CRATER):
        exact = results["exact"]
        parts += [heading(crater), _convergence_table(crater[0])]
        parts += [_bracket_table(exact), _trade_off_table(crater[0], exact)]
    if ice := groups.get(ICE):
        parts += [heading(ice), _ice_table(ice)]
    return "\n\n".join(parts)


def figure(results: dict[str, Any]) -> Figure:
    """Four panels of the crater, and two of the ice."""
    groups = scores.by_task(results["conditions"])
    count = 4 * (CRATER in groups) + 2 * (ICE in groups)
    made, axes = panels.grid(count, 3 if count == 6 else 2, (4.8, 3.8))
    if crater := groups.get(CRATER):
        exact = results["exact"]
        policies = {f"α = {alpha:g}": _played(exact, alpha) for alpha in SHOWN_ALPHAS}
        _draw_convergence(crater[0], axes[0])
        _draw_brackets(exact, axes[1])
        _draw_returns(f"{CRATER}: value iteration's policies", policies, axes[2])
        _draw_trade_off(crater[0], exact, axes[3])
    if ice := groups.get(ICE):
        policies = {cells.label(one): _played(one, _ICE_ALPHA) for one in ice}
        ylabel = f"CVaR at α = {_ICE_ALPHA:g}"
        panels.draw_means(axes[-2], ice, "eval/cvar", title=f"{ICE}: learning", ylabel=ylabel)
        _draw_returns(f"{ICE}: the final policies", policies, axes[-1])
    return made


def _played(source: Described, alpha: float) -> list[dict[str, Any]]:
    """Each seed's episodes with the policy for `alpha`."""
    return [x for seed in source["seeds"] for x in seed.get("played", ()) if x["alpha"] == alpha]


def _scores(source: Described, policy_alpha: float, pick: Callable[[Any], float]) -> list[float]:
    """For each seed. A diverged one has played nothing, and no discounted return is the lowest."""
    diverged = sum(seed.get("status") == "diverged" for seed in source["seeds"])
    return [*map(pick, _played(source, policy_alpha)), *[-math.inf] * diverged]


def _cvar(source: Described, policy_alpha: float, alpha: float) -> Estimate:
    return mean(_scores(source, policy_alpha, lambda one: one["cvars"][f"{alpha:g}"]))


def _mean(source: Described, policy_alpha: float) -> Estimate:
    return mean(_scores(source, policy_alpha, lambda one: one["mean"]))


def _interval(bounds: list[float]) -> str:
    """Rounded outward, so that it still holds the optimum."""
    return f"{np.floor(1000 * bounds[0]) / 1000:.3f} to {np.ceil(1000 * bounds[1]) / 1000:.3f}"


def _convergence_table(condition: Described) -> str:
    curves = [scores.mean_curve(condition, name) for name in CURVES[CRATER]]
    steps = list(curves[0])
    shown = sorted({steps[round(x * (len(steps) - 1))] for x in (0, 0.05, 0.25, 1) if steps})
    header = ["Learner", "Steps", "Largest error of Q", "Mean error"]
    header.append(f"Predicted CVaR at α = {condition['algorithm']['alpha']:g}")
    rows = [
        [cells.label(condition), f"{step:,}", *(format_estimate(x[step]) for x in curves)]
        for step in shown
    ]
    return markdown_table([header, *rows])


def _bracket_table(exact: Described) -> str:
    header = ["Budgets", *(f"Bracket at α = {alpha:g}" for alpha in SHOWN_ALPHAS)]
    rows = [[f"{x['grid_size']:,}", *map(_interval, x["bounds"])] for x in exact["brackets"]]
    return markdown_table([header, *rows])


def _trade_off_table(condition: Described, exact: Described) -> str:
    header = ["α", "Bracket", "CVaR: value iteration", "Q-learning", "Risk-neutral"]
    rows = [[*header, "Mean: value iteration", "Q-learning"]]
    for alpha, bounds in zip(exact["alphas"], exact["bounds"], strict=True):
        if alpha in _TABULATED_ALPHAS:
            tails = (_cvar(source, alpha, alpha) for source in (exact, condition))
            estimates = *tails, _cvar(exact, 1, alpha), _mean(exact, alpha), _mean(condition, alpha)
            rows.append([f"{alpha:g}", _interval(bounds), *map(format_estimate, estimates)])
    return markdown_table(rows)


def _ice_table(conditions: list[Described]) -> str:
    rows = [
        ["Learner", "Acting for α", f"CVaR at α = {_ICE_ALPHA:g}", "Worst seed", "Best", "Mean"]
    ]
    for condition in conditions:
        for alpha in (_ICE_ALPHA, 1) if condition["algorithm"]["grid_size"] > 1 else (1,):
            tails = _scores(condition, alpha, lambda one: one["cvars"][f"{_ICE_ALPHA:g}"])
            extremes = [format_number(pick(tails)) for pick in (min, max)]
            figures = cells.estimate(tails), *extremes, format_estimate(_mean(condition, alpha))
            rows.append([cells.label(condition), f"{alpha:g}", *figures])
    untrained = cells.estimate(scores.seed_values(conditions[0], lambda seed: seed["eval/cvar"][0]))
    return markdown_table([*rows, ["Untrained", f"{_ICE_ALPHA:g}", untrained, "", "", ""]])


def _draw_convergence(condition: Described, axes: Axes) -> None:
    curves = {x: scores.mean_curve(condition, f"eval/{x}_q_error") for x in ("largest", "mean")}
    panels.draw_curves(axes, curves, title=f"{CRATER}: Q-learning", yscale="log")
    axes.set_ylabel("distance from value iteration")
    style_step_axis(axes)


def _draw_brackets(exact: Described, axes: Axes) -> None:
    sizes = [one["grid_size"] for one in exact["brackets"]]
    bounds = np.array([one["bounds"] for one in exact["brackets"]])
    for index, alpha in enumerate(SHOWN_ALPHAS):
        color, (lower, upper) = line_style(index)[0], bounds[:, index].T
        axes.plot(sizes, bounds[:, index], ".-", color=color)
        axes.fill_between(sizes, lower, upper, color=color, alpha=0.15, label=f"α = {alpha:g}")
    axes.set(title=f"{CRATER}: the bracket", xlabel="budgets", ylabel="best CVaR", xscale="log")
    panels.finish(axes)


def _draw_returns(title: str, policies: dict[str, list[dict[str, Any]]], axes: Axes) -> None:
    for index, (label, played) in enumerate(policies.items()):
        if not played:
            continue
        width, counts = played[0]["bin_width"], collections.Counter[int]()
        for one in played:
            counts.update(dict(enumerate(one["counts"], start=one["first_bin"])))
        places = np.arange(min(counts), max(counts) + 2)
        shares = [counts[place] / counts.total() for place in places[:-1]]
        axes.stairs(shares, places * width, color=line_style(index)[0], label=label, lw=1.5)
    axes.set(title=title, xlabel="discounted return", ylabel="share of episodes", yscale="log")
    panels.finish(axes)


def _draw_trade_off(condition: Described, exact: Described, axes: Axes) -> None:
    alphas = exact["alphas"]
    curves = {
        "CVaR, value iteration": {x: _cvar(exact, x, x) for x in alphas},
        "CVaR, risk-neutral policy": {x: _cvar(exact, 1, x) for x in alphas},
        "CVaR, Q-learning": {x: _cvar(condition, x, x) for x in alphas},
        "mean, value iteration": {x: _mean(exact, x) for x in alphas},
        "mean, Q-learning": {x: _mean(condition, x) for x in alphas},
    }
    for index, (label, curve) in enumerate(curves.items()):
        style = index + _DASHED * label.endswith("Q-learning")  # It lies on value iteration's.
        draw_curve(axes, style, curve, band_opacity=panels.BAND_OPACITY, label=label)
    panels.finish(axes, title=f"{CRATER}: mean against CVaR", xlabel="α", xscale="log")
    axes.set_ylabel("discounted return")
