"""What `config.json` says of a sweep."""

import json
from typing import Any

from jaxrl.core import Algorithm, describe, hardware
from jaxrl.core.behaviour import comparison, edits, fingerprints
from jaxrl.core.config import plain, plans_of
from jaxrl.core.problem import Problem, as_stored, is_built_in, task_options
from jaxrl.core.score_ranges import common_range
from jaxrl.runner.plan import sources
from jaxrl.runner.plan.budget import Budget
from jaxrl.runner.plan.sweep import Sweep


def describe_sweep(
    algorithm: Algorithm, problem: Problem, sweep: Sweep, budget: Budget, schedule: Budget
) -> dict[str, Any]:
    """`schedule` is the budget to which the options that follow one are fitted."""
    variants = sweep.variants()
    tasks = {spec.problem: task_options(spec.overrides) for spec in variants}
    problems = [x.problem for x in tasks]
    plans = _describe_plans(algorithm, problems[0], sweep, schedule)
    algorithm = schedule.fit(algorithm, problems[0]).pinned()
    config: dict[str, Any] = {
        "algorithm": as_stored({"name": algorithm.label, **describe(algorithm)}),
        "env": as_stored(problem.describe()),
        **sweep.describe(),
        **algorithm.describe_score(),
        "score_range": common_range(problems),
        "built_in_task": is_built_in(problem),
        "steps": budget.steps,
        "iterations": budget.iterations,
        "eval_every": budget.eval_every,
        "schedule": plans,
        "machines": [hardware.describe_machine()],
        "sources": sources.describe(spec.algorithm for spec in variants),
        comparison.SECTION: {
            "algorithm": fingerprints.of_algorithms([x.algorithm for x in variants], problems[0]),
            "tasks": [fingerprints.of_task(x.problem, swept) for x, swept in tasks.items()],
        },
    }
    edits.notice((sources, one["name"], one["files"]) for one in config["sources"])
    # As it will read back, for comparing with a stored one.
    return dict(json.loads(json.dumps(config), parse_constant=str))


def _describe_plans(
    algorithm: Algorithm, problem: Problem, sweep: Sweep, schedule: Budget
) -> dict[str, Any] | None:
    """The options that follow the budget in any configuration, and how they do."""
    plans, varied, fitted = {}, [], schedule.fit(algorithm, problem)
    for name, plan in plans_of(algorithm).items():
        if followers := [x.algorithm for x in sweep.configurations if name not in x.overrides]:
            plans[name] = {"value": describe(plain(plan)), **vars(plan)}
            # Under a budget in iterations, a sweep over sizes has a schedule in steps for each.
            varied += [name] * any(getattr(x, name) != getattr(fitted, name) for x in followers)
    budget = {"steps": schedule.steps, "iterations": schedule.iterations}
    return budget | {"options": list(plans), "varied": varied, "plans": plans} if plans else None
