"""Each plain rule beside its preconditioned form, at equal parameters and on the same seeds."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxrl.experiments.comparison import cells
from jaxrl.kernels.delta.layers import Rule

PLAIN_FORMS: dict[Rule, Rule] = {"pdn": "dn", "pgdn": "gdn", "pkda": "kda"}
RULES: tuple[Rule, ...] = ("dn", "pdn", "gdn", "pgdn", "kda", "pkda")


def matched_mlp_size(rule: Rule, size: int, count: Callable[[Rule, int], int]) -> int:
    """The widest SwiGLU with which a rule has no more parameters than its plain form at `size`."""
    budget = count(PLAIN_FORMS.get(rule, rule), size)
    return next(x for x in range(size, 0, -1) if count(rule, x) <= budget)


def change(rule: Any, values: Mapping[Any, Sequence[float]]) -> str:
    """What preconditioning adds to a score. A seed gives both forms the same batches."""
    if rule not in PLAIN_FORMS:
        return ""
    both = zip(values[rule], values[PLAIN_FORMS[rule]], strict=True)
    return cells.estimate([own - plain for own, plain in both])
