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
from jaxrl.experiments.arm_scores import final_values, seed_values
from jaxrl.experiments.arms import Arm, describe_arm
from jaxrl.experiments.benchmarks import markdown_table
from jaxrl.experiments.mean_field_presets import for_game, with_schedules
from jaxrl.experiments.reproductions import Options, presentation, train_chosen
from jaxrl.experiments.reproductions.presentation import Described
from jaxrl.mean_field.arguments import as_policy
from jaxrl.mean_field.flow import exact_flow
from jaxrl.mean_field.noise import evaluation_paths
from jaxrl.mean_field.values import non_anticipating_return
from jaxrl.reporting.figures import draw_curve, line_style, scale_logarithmically, tidy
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


def tasks(scale: str) -> tuple[str, ...]:
    """The games of a scale."""
    return tuple(dict.fromkeys(arm.task for arm in arms(scale)))


def arms(scale: str) -> list[Arm]:
    """Every sweep of a scale."""
    if scale == "paper":
        return [
            _arm(name, task, 10, iterations if "spg" in name else None, on_accelerator=True)
            for task, iterations in _PAPER_ITERATIONS.items()
            for name in _LABELS
        ]
    if scale == "cpu":
        timed = [
            _arm(name, task, 4, iterations, game=_SMALL_BEACH if task == _BAR_GAME else {})
            for task, budgets in _CPU_ITERATIONS.items()
            for name, iterations in budgets.items()
        ]
        return [*timed, _arm("rspg", "LinearQuadratic", 8).replace(label="RSPG, its preset")]
    game = {"num_states": 5, "horizon": 10}
    return [_arm("spg", _BAR_GAME, 2, 2, game=game, options={"hidden_sizes": (4,)})]


def measure(options: Options) -> dict[str, Any]:
    """Trains the arms. On the beach, it also finds the best policy that cannot see the future."""
    described, optima, uniform_scores = [], {}, {}
    for arm, result in train_chosen(arms(options.scale), options):
        game: Any = envs.make(arm.task, **arm.task_options)
        stored = describe_arm(arm, result)
        stored["iterations"] = arm.steps // arm.algorithm.steps_on(game)
        stored["training_steps_per_second"] = result.timing["training_steps_per_second"]
        for run, seed in zip(result.runs, stored["seeds"], strict=True):
            if run.status == "ok":
                seed["exploitabilities"] = result.curve(_SCORE, run.run)[1].tolist()
                if arm.task == _BAR_GAME:
                    seed["shares_by_the_bar"] = _shares_by_the_bar(result, run.run, game)
        if arm.task not in uniform_scores:
            uniform = mean_field.evaluate(
                _uniform(game), game, paths=stored["algorithm"]["eval_paths"]
            )
            uniform_scores[arm.task] = float(uniform.exploitability)
            if arm.task == _BAR_GAME:
                optima = _optima(game, float(uniform.best_response_return))
        described.append(stored)
    return {"arms": described, "uniform_exploitabilities": uniform_scores, "beach": optima}


def tables(results: dict[str, Any]) -> str:
    """One table for each game."""
    parts = []
    for task, group in presentation.by_task(results["arms"]).items():
        uniform = results["uniform_exploitabilities"][task]
        rows = [_row(arm, uniform) for arm in group]
        heading = f"**{task}**. The uniform policy's exploitability is {format_number(uniform)}."
        if task == _BAR_GAME:
            beach = results["beach"]
            rows = [row | _bar_cells(arm, beach) for row, arm in zip(rows, group, strict=True)]
            heading += (
                f" Without seeing the future, the least is {format_number(beach['floor'])}, with "
                f"a return of {beach['best_return']:.2f}."
            )
        parts += [heading, markdown_table([list(rows[0]), *(list(row.values()) for row in rows)])]
    return "\n\n".join(parts)


def figure(results: dict[str, Any]) -> Figure:
    """Exploitability against time in each game, and who stands by the bar when."""
    groups = presentation.by_task(results["arms"])
    count = len(groups) + (_BAR_GAME in groups)
    drawing = Figure(figsize=(5.2 * count, 4.2), layout="constrained")
    panels = drawing.subplots(1, count, squeeze=False)[0]
    for axes, (task, group) in zip(panels, groups.items(), strict=False):
        _draw_against_time(axes, group)
        axes.set_title(task)
        if task == _BAR_GAME:
            axes.axhline(results["beach"]["floor"], color="grey", linestyle="dotted")
            axes.set_ylim(bottom=max(results["beach"]["floor"], 1e-3) / 1.5)
            _draw_shares(panels[-1], group, results["beach"]["closes_at"])
    if panels[0].lines:
        panels[0].legend(fontsize="small", frameon=False)
    return drawing


def _arm(
    name: str,
    task: str,
    seeds: int,
    iterations: int | None = None,
    *,
    on_accelerator: bool = False,
    game: dict[str, Any] | None = None,
    options: dict[str, Any] | None = None,
) -> Arm:
    algorithm: Any
    algorithm, own_iterations = for_game(name, task, on_accelerator)
    iterations = iterations or own_iterations
    algorithm = with_schedules(algorithm.replace(**options or {}), iterations)
    return Arm(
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


def _shares_by_the_bar(result: jaxrl.Result, run: int, game: Any) -> list[float]:
    """By time, the share of agents next to the bar, in the episodes in which it stays open."""
    scored = mean_field.evaluate(result.policy(run), game)
    noise, shares = jax.device_get((scored.aggregates.noise, scored.aggregates.distribution))
    is_next = abs(np.arange(game.num_states) - noise["bar"][..., None]) == 1
    weights = np.asarray(scored.weights) * noise["open"][:, -1]
    return [float(x) for x in np.average((shares * is_next).sum(-1), axis=0, weights=weights)]


def _seconds(arm: Described, steps: float) -> float:
    return float(steps / (arm["training_steps_per_second"] or math.nan))


def _row(arm: Described, uniform_score: float) -> dict[str, str]:
    scores = final_values(arm, _SCORE)
    row = {
        "Learner": presentation.label_cell(arm),
        "Seeds": str(len(arm["seeds"])),
        "Iterations": f"{arm['iterations']:,}",
        "Seconds a seed": format_number(_seconds(arm, arm["steps"])),
        "Exploitability": presentation.metric_cell(arm, _SCORE),
        "Median": format_number(statistics.median(scores)) if scores else "-",
    }
    for share in _SHARES_OF_UNIFORM:
        steps = seed_values(arm, functools.partial(_steps_to, share * uniform_score), math.inf)
        median = _seconds(arm, statistics.median(steps))
        row[f"Seconds to {share:.0%}"] = (
            format_number(median) if median < math.inf else "not reached"
        )
    return row


def _steps_to(target: float, seed: dict[str, Any]) -> float:
    """Those of the first evaluation at or below a target."""
    curve = zip(seed["steps"], seed["exploitabilities"], strict=True)
    return next((x for x, score in curve if score <= target), math.inf)


def _bar_cells(arm: Described, beach: dict[str, Any]) -> dict[str, str]:
    last_open = beach["closes_at"] - 1
    cells = {"Return": presentation.metric_cell(arm, "eval/return")}
    for time in (last_open - _EARLIER_STEPS, last_open):
        shares = [seed["shares_by_the_bar"][time] for seed in presentation.finished_seeds(arm)]
        cells[f"% by the bar at t = {time}"] = ", ".join(f"{100 * x:.0f}" for x in shares)
    return cells


def _draw_against_time(axes: Axes, group: list[Described]) -> None:
    values = []
    for index, arm in enumerate(group):
        curve = presentation.mean_curve(arm, "exploitabilities")
        if timed := {_seconds(arm, steps): point for steps, point in curve.items() if steps}:
            draw_curve(axes, index, timed, band_opacity=0.1, label=presentation.label_cell(arm))
            values += [point.value for point in timed.values()]
    axes.set(xlabel="seconds of training for each seed", ylabel="exploitability", xscale="log")
    scale_logarithmically(axes, values)
    tidy(axes)


def _draw_shares(axes: Axes, group: list[Described], closes_at: int) -> None:
    for index, arm in enumerate(group):
        for seed in presentation.finished_seeds(arm):
            axes.plot(seed["shares_by_the_bar"][:-1], color=line_style(index)[0], lw=1, alpha=0.7)
    axes.axvline(closes_at - 1, color="grey", linestyle="dotted")
    axes.set(xlabel="time in the episode", ylabel="share next to the bar", ylim=(0, 1))
    axes.set_title("Each seed, when the bar stays open")
    tidy(axes)
