"""Judges the measurements of a compiled program, and makes the manual's table of them."""

from jaxrl.core.files import format_bytes
from tests.gpu_compile.programs import CASES, EXCEPTIONS, exception_for
from tests.helpers import ROOT

STORED = ROOT / "tests/gpu_compile/h100.json"
# The plan leaves out seeds, options, scores and constants, which are usually small.
UNPLANNED_BYTES = 1_000_000


def count_waits(part):
    """Those under no exception."""
    return sum(wait["times"] for wait in part["waits"] if not exception_for(wait))


def waits_a_step(part):
    """For each step that an environment takes, if their number is fixed."""
    return part["steps"] and count_waits(part) / part["steps"]


def faults(result):
    """Why a program fails the check."""
    if not result["is_compiled"]:
        return []
    found = []
    if result["device_bytes"] > result["planned_bytes"] + UNPLANNED_BYTES:
        needed, planned = (format_bytes(result[x]) for x in ("device_bytes", "planned_bytes"))
        found.append(f"It needs {needed}, and the plan is {planned}.")
    for name in ("training", "evaluation") if "training" in result else ():
        found += [
            f"Its {name} waits at every turn of a loop, for a {wait['kind']} in {wait['source']}."
            for wait in result[name]["waits"]
            if wait["is_at_every_turn"] and not exception_for(wait)
        ]
        if (rate := waits_a_step(result[name])) and rate >= 1:
            found.append(f"Its {name} waits {rate:.3g} times for each step.")
    return found


def row(name, result):
    cells = [
        f"`{name}`",
        result["seeds"],
        *(format_bytes(result[x]) for x in ("device_bytes", "planned_bytes")),
    ]
    return f"| {' | '.join(map(str, [*cells, *_cells_of_waits(result)]))} |"


def _cells_of_waits(result):
    if "training" not in result:
        return [""] * 4
    parts = result["training"], result["evaluation"]
    return [
        count_waits(parts[0]),
        *(f"{waits_a_step(part):.2f}" if part["steps"] else "" for part in parts),
        ", ".join(sorted({exception_for(x) for part in parts for x in part["waits"]} - {None})),
    ]


HEADER = (
    "| Program | Seeds | Memory | Plan | Waits an iteration | Waits a training step "
    "| Waits an evaluation step | Exceptions |\n" + "| --- " * 8 + "|"
)


def table(results):
    rows = [row(name, x) for name, x in results.items() if x["is_compiled"]]
    others = ", ".join(f"`{x['algorithm']}`" for x in results.values() if not x["is_compiled"])
    lines = [HEADER, *rows, "", f"These are stepped from Python, and so not compiled: {others}."]
    if missing := ", ".join(f"`{case.name}`" for case in CASES if case.name not in results):
        lines += ["", f"These have no stored result: {missing}."]
    return "\n".join(lines)


def table_of_exceptions():
    rows = (f"| {name} | {reason} |" for name, (_, reason) in EXCEPTIONS.items())
    return "\n".join(["| Exception | Why the wait stays |", "| --- | --- |", *rows])
