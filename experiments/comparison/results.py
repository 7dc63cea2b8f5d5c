"""What is stored of a comparison or a benchmark: what its tables and figures need, in few lines."""

import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import jaxrl
from jaxrl.core import files
from jaxrl.experiments.comparison.conditions import Condition

Described = dict[str, Any]

OF_A_SWEEP = "env", "algorithm", "steps", "score_range"
"""What is kept of its `config.json`."""

_DIGITS, _LINE_LENGTH = 8, 200
# What is under these names is stored exactly, since it is compared with the code's settings.
_SETTINGS = ("env", "algorithm", "options", "settings", "sizes")
_LIKE = "otherwise_as_condition"


def describe(
    condition: Condition,
    result: jaxrl.Result,
    metric: str = "eval/return",
    *,
    finals: Collection[str] = (),
    series: Collection[str] = (),
    examine: Callable[[Any, int], dict[str, Any]] | None = None,
) -> Described:
    """A condition's settings, and for each seed the curve of `metric` as its `returns`.

    A seed also keeps the final values of `finals` and the curves of `series`, if it logged them.
    One that did not diverge adds what `examine(policy, seed)` gives.
    """
    seeds = []
    for run in result.runs:
        rows = [row for row in result.metrics if row["run"] == run.run]
        curves = {name: [row[name] for row in rows if name in row] for name in series}
        seed: dict[str, Any] = {
            "seed": run.seed,
            "status": run.status,
            "steps": [row["step"] for row in rows if metric in row],
            "returns": [row[metric] for row in rows if metric in row],
            **{name: curve for name, curve in curves.items() if curve},
        }
        if finals:
            seed["final"] = {name: run.final[name] for name in finals if name in run.final}
        if examine and run.status == "ok":
            seed |= examine(result.policy(run.run), run.seed)
        seeds.append(seed)
    return {
        "task": condition.task,
        "label": condition.label,
        **{name: result.config.get(name) for name in OF_A_SWEEP},
        "metric": metric,
        "cpu_cores": result.config["machines"][-1]["cpu_cores"],
        "seconds": sum(result.timing[name] or 0 for name in ("compile_seconds", "run_seconds")),
        "seeds": seeds,
    }


def write(path: Path, results: dict[str, Any]) -> None:
    """Measurements get eight digits, and a condition's settings are changes to an earlier one's."""
    document = {"format_version": files.FORMAT_VERSION, **_rounded(results)}
    if conditions := document.get("conditions"):
        document["conditions"] = [
            one | {name: _changes(conditions[: index + 1], name) for name in ("env", "algorithm")}
            for index, one in enumerate(conditions)
        ]
    files.write_atomically(path, f"{_text(document)}\n".encode())


def read(path: Path) -> dict[str, Any]:
    """What `write` wrote, with each condition's settings in full."""
    results = files.read_document(path)
    for one in (conditions := results.get("conditions", [])):
        for name in ("env", "algorithm"):
            if _LIKE in one[name]:
                one[name] = conditions[one[name].pop(_LIKE)][name] | one[name]
    return results


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: x if name in _SETTINGS else _rounded(x) for name, x in value.items()}
    if isinstance(value, list | tuple):
        return [_rounded(x) for x in value]
    return float(f"{value:.{_DIGITS}g}") if isinstance(value, float) else value


def _changes(conditions: list[Described], name: str) -> dict[str, Any]:
    """The last one's settings, as the fewest changes to those of another."""
    *earlier, own = (one[name] for one in conditions)
    shorter = (
        {key: x for key, x in own.items() if x != other[key]} | {_LIKE: index}
        for index, other in enumerate(earlier)
        if other.keys() == own.keys()
    )
    return min([own, *shorter], key=lambda settings: len(json.dumps(settings)))


def _text(value: Any, indent: str = "") -> str:
    """JSON with a line for each list of numbers, and for anything else that is short."""
    line, inner = json.dumps(value, allow_nan=False), indent + " "
    if isinstance(value, dict) and len(line) > _LINE_LENGTH:
        items = (f"{inner}{json.dumps(name)}: {_text(x, inner)}" for name, x in value.items())
        return "{\n" + ",\n".join(items) + f"\n{indent}}}"
    if isinstance(value, list) and len(line) > _LINE_LENGTH and isinstance(value[0], dict):
        return "[\n" + ",\n".join(inner + _text(x, inner) for x in value) + f"\n{indent}]"
    return line
