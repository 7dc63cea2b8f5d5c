"""Benchmarks. Each is a module with `TASKS`, `measure(options)` and `tables(results)`."""

import dataclasses
from collections.abc import Sequence

BENCHMARKS = {"ppo": f"{__name__}.ppo_speed", "ppo_scores": f"{__name__}.ppo_scores"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The flags of `jaxrl bench`."""

    tasks: tuple[str, ...]
    physics: str
    peers: bool
    peer_python: str | None
    quick: bool


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """A table whose first row is its header, as the manual shows it."""
    header, *body = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *body))
