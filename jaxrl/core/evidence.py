"""How an algorithm tells the runner that a run has nothing to learn from."""

import dataclasses
from collections.abc import Mapping


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evidence:
    """The means of an algorithm's `signal_metrics`, whatever the period of logging."""

    iterations: int
    whole: Mapping[str, float]
    """Over all iterations. It is empty if a run began before they were kept."""
    counts: Mapping[str, float]
    """The weight of each of those means, such as the completions that it covers."""
    recent: Mapping[str, float]
    """Over the later half of the iterations, if their number is a power of two."""


@dataclasses.dataclass(frozen=True)
class NoSignal:
    """Why a run learns nothing, and what would mend that."""

    reason: str
    is_certain: bool
    """Whether chance is ruled out. If not, it is only a warning at the end of the budget."""
    may_stop: bool = True
    """If not, it is only a warning even when it is certain."""
