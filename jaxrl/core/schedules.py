"""Fits the options that follow a run's budget, such as the span of a falling rate."""

import contextlib
from typing import Any

from jaxrl.core.config import ConfigT, plain, plans_of
from jaxrl.core.errors import ConfigError


def fitted(algorithm: ConfigT, *, steps: int, iterations: int) -> ConfigT:
    """With those options in proportion to a budget, which is given in both units."""
    budgets = {"steps": steps, "iterations": iterations}
    changes = {name: _scaled(x, budgets[x.unit]) for name, x in plans_of(algorithm).items()}
    # A budget may be too short for any stages, which `budget_warning` then says.
    with contextlib.suppress(ConfigError):
        return algorithm.replace(**changes)
    return fixed(algorithm)


def fixed(algorithm: ConfigT) -> ConfigT:
    """With those options as they are, whatever the budget."""
    return algorithm.replace(**{name: plain(x) for name, x in plans_of(algorithm).items()})


def _scaled(plan: Any, budget: int) -> Any:
    def scale(value: float) -> float:
        scaled = value * (budget if plan.grows else min(budget, plan.budget)) / plan.budget
        return max(round(scaled), 1) if isinstance(value, int) else scaled

    return tuple(map(scale, plan)) if isinstance(plan, tuple) else scale(plan)
