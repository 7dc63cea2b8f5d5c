"""What `config.json` says of a sweep."""

import json
from typing import Any

from jaxrl.core import Algorithm, describe, hardware
from jaxrl.core.behaviour import comparison, edits, fingerprints
from jaxrl.core.config import plans_of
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
    fitted: dict[str, Any] = {"steps": schedule.steps, "iterations": schedule.iterations}
    options = list(plans_of(algorithm))
    # Under a budget in iterations, a sweep over sizes has a schedule in steps for each.
    varied = [
        x for x in options if len({getattr(one.algorithm, x) for one in sweep.configurations}) > 1
    ]
    fitted |= {"options": options, "varied": [x for x in varied if x not in sweep.grid]}
    algorithm = schedule.fit(algorithm, problems[0]).pinned()
    config: dict[str, Any] = {
        "algorithm": as_stored({"name": algorithm.label, **describe(algorithm)}),
        "env": as_stored(problem.describe()),
        "seeds": sweep.seeds,
        "sweep": as_stored(sweep.grid),
        **algorithm.describe_score(),
        "score_range": common_range(problems),
        "built_in_task": is_built_in(problem),
        "steps": budget.steps,
        "iterations": budget.iterations,
        "schedule": fitted if options else None,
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
