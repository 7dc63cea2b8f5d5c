"""`jaxrl reproduce rspg`: five learners against time, and whether memory anticipates a closure."""

import functools
import math
import statistics
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import jaxrl
from jaxrl import envs, mean_field
from jaxrl.experiments.comparison import cells, panels, scores
from jaxrl.experiments.comparison.conditions import Condition, Options
from jaxrl.experiments.comparison.results import Described, describe
from jaxrl.experiments.comparison.tables import table_of
from jaxrl.experiments.comparison.training import train
from jaxrl.experiments.papers.rspg.presets import with_schedules
from jaxrl.experiments.presets import preset
from jaxrl.mean_field.arguments import as_policy
from jaxrl.mean_field.flow import exact_flow
from jaxrl.mean_field.noise import evaluation_paths
from jaxrl.mean_field.values import non_anticipating_return
from jaxrl.reporting.figures import line_style, scale_logarithmically
from jaxrl.reporting.tables import format_number

_LABELS = {"rspg": "RSPG", "spg": "SPG", "ippo": "IPPO", "rippo": "Recurrent IPPO", "momd": "M-OMD"}
_SCORE, _BAR_GAME = "eval/exploitability", "BeachBar"
_EARLIER_STEPS, _SHARES_OF_UNIFORM = 4, (0.1, 0.03)

# Chosen to take similar times on one core.
_CPU_ITERATIONS = {
    "LinearQuadratic": {"rspg": 1000, "spg": 1200, "ippo": 150, "rippo": 100, "momd": 150},
    _BAR_GAME: {"rspg": 2500, "spg": 4000, "ippo": 150, "rippo": 100, "momd": 150},
}
_SMALL_BEACH = {"num_states": 21, "bar": 10}
_PAPER_ITERATIONS = {"LinearQuadratic": 2000, _BAR_GAME: 20_000, "Macroeconomy": 500}


def conditions(scale: str) -> list[Condition]:
    """Every sweep of a scale."""
    if scale == "paper":
        return [
            _condition(
                name, task, 10, iterations if "spg" in name else None, hardware="accelerator"
            )
            for task, iterations in _PAPER_ITERATIONS.items()
            for name in _LABELS
        ]
    if scale == "cpu":
        timed = [
            _condition(name, task, 4, iterations, game=_SMALL_BEACH if task == _BAR_GAME else {})
            for task, budgets in _CPU_ITERATIONS.items()
            for name, iterations in budgets.items()
        ]
        return [*timed, _condition("rspg", "LinearQuadratic", 8).replace(label="RSPG, its preset")]
    game = {"num_states": 5, "horizon": 10}
    return [_condition("spg", _BAR_GAME, 2, 2, game=game, options={"hidden_sizes": (4,)})]


def measure(options: Options) -> dict[str, Any]:
    """On the beach, it also finds the best policy that cannot see the future."""
    described, optima, uniform_scores = [], {}, {}
    for condition, result in train(conditions(options.scale), options):
        game, task = envs.make(condition.task, **condition.task_options), condition.task
        examine = functools.partial(_shares_by_the_bar, game) if task == _BAR_GAME else None
        stored = describe(condition, result, _SCORE, finals=["eval/return"], examine=examine)
        stored["iterations"] = condition.steps // condition.algorithm.steps_on(game)
        stored["training_steps_per_second"] = result.timing["training_steps_per_second"]
        described.append(stored)
        if task not in uniform_scores:
            paths = stored["algorithm"]["eval_paths"]
            uniform = mean_field.evaluate(_uniform(game), game, paths=paths)
            uniform_scores[task] = float(uniform.exploitability)
            if task == _BAR_GAME:
                optima = _optima(game, float(uniform.best_response_return))
    return {"conditions": described, "uniform_exploitabilities": uniform_scores, "beach": optima}


def tables(results: dict[str, Any]) -> str:
    """One table for each game."""
    parts = []
    for task, group in scores.by_task(results["conditions"]).items():
        uniform = results["uniform_exploitabilities"][task]
        rows = [_row(condition, uniform) for condition in group]
        title = f"**{task}**. The uniform policy's exploitability is {format_number(uniform)}."
        if task == _BAR_GAME:
            beach = results["beach"]
            rows = [row | _bar_cells(one, beach) for row, one in zip(rows, group, strict=True)]
            title += (
                f" Without seeing the future, the least is {format_number(beach['floor'])}, with "
                f"a return of {beach['best_return']:.2f}."
            )
        parts += [title, table_of(rows)]
    return "\n\n".join(parts)


def figure(results: dict[str, Any]) -> Figure:
    """Exploitability against time in each game, and who stands by the bar when."""
    groups = scores.by_task(results["conditions"])
    count = len(groups) + (_BAR_GAME in groups)
    made, places = panels.grid(count, count, (5.2, 4.2))
    for axes, (task, group) in zip(places, groups.items(), strict=False):
        panels.draw_against_time(axes, group, 1, title=task, ylabel="exploitability", xscale="log")
        scale_logarithmically(axes, np.hstack([line.get_ydata() for line in axes.lines]).tolist())
        if task == _BAR_GAME:
            axes.axhline(results["beach"]["floor"], color="grey", linestyle="dotted")
            axes.set_ylim(bottom=max(results["beach"]["floor"], 1e-3) / 1.5)
            _draw_shares(places[-1], group, results["beach"]["closes_at"])
    panels.finish(places[0])
    return made


def _condition(
    name: str,
    task: str,
    seeds: int,
    iterations: int | None = None,
    *,
    hardware: str = "cpu",
    game: dict[str, Any] | None = None,
    options: dict[str, Any] | None = None,
) -> Condition:
    found: Any = preset(name, task, hardware=hardware)
    iterations = iterations or int(found.iterations)
    algorithm = with_schedules(found.algorithm.replace(**options or {}), iterations)
    return Condition(
        task=task,
        task_options=game or {},
        label=_LABELS[name],
        algorithm=algorithm,
        steps=iterations * algorithm.steps_on(envs.make(task, **game or {})),
        num_seeds=seeds,
        evaluations=min(iterations, 50),
    )


def _uniform(game: Any) -> np.ndarray:
    return np.full((game.num_states, game.num_actions), 1 / game.num_actions)


def _optima(game: Any, clairvoyant_return: float) -> dict[str, float]:
    """Nobody affects anybody on this beach, so the population's policy does not matter."""
    policy, paths = as_policy(_uniform(game), game), evaluation_paths(game, 1)
    flows = jax.vmap(lambda noise: exact_flow(policy, game, noise))(paths.noise)
    best = float(non_anticipating_return(game, flows, paths.weights))
    return {"closes_at": game.closes_at, "best_return": best, "floor": clairvoyant_return - best}


def _shares_by_the_bar(game: Any, policy: jaxrl.Policy, seed: int) -> dict[str, Any]:
    """By time, the share of agents next to the bar, in the episodes in which it stays open."""
    scored = mean_field.evaluate(policy, game)
    noise, shares = jax.device_get((scored.aggregates.noise, scored.aggregates.distribution))
    is_next = abs(np.arange(game.num_states) - noise["bar"][..., None]) == 1
    weights = np.asarray(scored.weights) * noise["open"][:, -1]
    return {"shares_by_the_bar": np.average((shares * is_next).sum(-1), 0, weights).tolist()}


def _row(condition: Described, uniform_score: float) -> dict[str, str]:
    row = {
        "Learner": cells.label(condition),
        "Seeds": str(len(condition["seeds"])),
        "Iterations": f"{condition['iterations']:,}",
        "Seconds a seed": format_number(scores.seconds(condition, condition["steps"])),
        "Exploitability": cells.final(condition, _SCORE),
        "Median": cells.median(condition, _SCORE),
    }
    for share in _SHARES_OF_UNIFORM:
        steps_to = functools.partial(_steps_to, share * uniform_score)
        steps = statistics.median(scores.seed_values(condition, steps_to, math.inf))
        seconds = scores.seconds(condition, steps)
        cell = format_number(seconds) if seconds < math.inf else "not reached"
        row[f"Seconds to {share:.0%}"] = cell
    return row


def _steps_to(target: float, seed: dict[str, Any]) -> float:
    """Those of the first evaluation whose exploitability is at or below a target."""
    curve = zip(seed["steps"], seed["returns"], strict=True)
    return next((x for x, score in curve if score <= target), math.inf)


def _bar_cells(condition: Described, beach: dict[str, Any]) -> dict[str, str]:
    last_open = beach["closes_at"] - 1
    row = {"Return": cells.final(condition)}
    for time in (last_open - _EARLIER_STEPS, last_open):
        shares = [seed["shares_by_the_bar"][time] for seed in scores.finished_seeds(condition)]
        row[f"% by the bar at t = {time}"] = ", ".join(f"{100 * x:.0f}" for x in shares)
    return row


def _draw_shares(axes: Axes, group: list[Described], closes_at: int) -> None:
    for index, condition in enumerate(group):
        for seed in scores.finished_seeds(condition):
            axes.plot(seed["shares_by_the_bar"][:-1], color=line_style(index)[0], lw=1, alpha=0.7)
    axes.axvline(closes_at - 1, color="grey", linestyle="dotted")
    axes.set(xlabel="time in the episode", ylabel="share next to the bar", ylim=(0, 1))
    panels.finish(axes, title="Each seed, when the bar stays open")
