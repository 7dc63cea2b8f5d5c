"""The programs of the reproductions' `paper` scales, and the manual's tables of their results."""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from pathlib import Path

import jax

from jaxrl.core.files import format_bytes
from jaxrl.experiments.comparison.conditions import Condition
from jaxrl.experiments.comparison.tables import markdown_table
from jaxrl.experiments.papers import REPRODUCTIONS
from jaxrl.experiments.papers.delta_rule import mqar, recall
from jaxrl.experiments.papers.pamd import diagnostic, reproduction as pamd
from tests.gpu_compile import results
from tests.helpers import ROOT

STORED = ROOT / "tests/gpu_compile/papers.json"
# GRPO's is checked with the language models. No other reproduction has a `paper` scale.
PAPERS = ("cvar", "delta_rule", "gorl", "mfpo", "pamd", "pave", "rfo", "rspg")
# The runner plans to fill four fifths of the three quarters that JAX takes of the card.
USABLE_BYTES = 48 * 2**30


@dataclasses.dataclass(frozen=True)
class ConditionCase:
    """A condition, with the engine that `jaxrl reproduce` chooses on the card."""

    paper: str
    condition: Condition
    physics: str

    @property
    def name(self):
        return "-".join(("paper", self.paper, *self.condition.directory(Path()).parts))


@dataclasses.dataclass(frozen=True)
class FunctionCase:
    """An experiment that a reproduction runs without the runner."""

    name: str
    build: Callable
    """Returns its function, and the shapes of the arguments."""


def _conditions(paper):
    module = importlib.import_module(REPRODUCTIONS[paper])
    physics = "mjx" if getattr(module, "DIFFERENTIATES", False) else "warp"
    return [ConditionCase(paper, condition, physics) for condition in module.conditions("paper")]


def _mqar(rule):
    sizes = max(recall.GRIDS["paper"].sizes, key=lambda x: (x.length, x.pairs))
    model, key = mqar._Model(sizes, rule), jax.eval_shape(jax.random.key, 0)
    state = mqar._init.eval_shape(model, key)
    return functools.partial(mqar._descend, model), (key, state, 0.0, 0, 1)


def _diagnostic():
    """Filming and fitting as one program, which holds the frames while it fits."""
    sizes = pamd.DIAGNOSTICS["paper"]
    pendulum = diagnostic._pendulum(sizes.pixels.replace(renderer="warp"), "warp")

    def film_and_fit(seed, encoder_share):
        buffer, held_out = diagnostic._buffers(sizes, pendulum)
        distance = diagnostic.distances(sizes.latent_size)["PAMD"]
        return held_out, diagnostic._fit(sizes, distance, buffer, seed, encoder_share)

    return film_and_fit, (0, 0.0)


CONDITIONS = [case for paper in PAPERS for case in _conditions(paper)]
CASES = [
    *CONDITIONS,
    *(
        FunctionCase(f"paper-delta_rule-MQAR-{rule}", functools.partial(_mqar, rule))
        for rule in recall.GRIDS["paper"].rules
    ),
    FunctionCase("paper-pamd-diagnostic", _diagnostic),
]


def faults(result):
    """Why it fails the check. A condition that was not compiled has only the size of a run."""
    found = results.faults(result) if "planned_bytes" in result else []
    if (needed := result.get("device_bytes") or result["run_bytes"]) > USABLE_BYTES:
        found.append(f"It needs {format_bytes(needed)} of {format_bytes(USABLE_BYTES)}.")
    return found


def row(name, result):
    if "planned_bytes" in result:
        return results.row(name, result)
    if "device_bytes" in result:
        return f"| `{name}` | 1 | {format_bytes(result['device_bytes'])} |" + "  |" * 5
    return f"{name} has a state of {format_bytes(result['run_bytes'])} for each run."


def table(stored):
    """Of the programs that were compiled."""
    rows = (row(name, x) for name, x in stored.items() if "device_bytes" in x)
    return "\n".join([results.HEADER, *rows])


def summary(stored):
    """Of all conditions."""
    rows = [["Reproduction", "Conditions", "Compiled", "Largest state of a run"]]
    for paper in PAPERS:
        own = [stored[case.name] for case in CONDITIONS if case.paper == paper]
        compiled, largest = sum("device_bytes" in x for x in own), max(x["run_bytes"] for x in own)
        rows.append([f"`{paper}`", str(len(own)), str(compiled), format_bytes(largest)])
    return markdown_table(rows)
