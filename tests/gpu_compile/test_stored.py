"""The stored results of `.ci/check-gpu-compile`, and their tables in the manual."""

import pytest

from jaxrl.experiments.presets import ALGORITHMS
from tests.gpu_compile import results
from tests.gpu_compile.programs import CASES, EXCEPTIONS, exception_for
from tests.helpers import ROOT, read_json

STORED = read_json(results.STORED)["programs"]


def test_every_algorithm_has_a_result():
    assert {result["algorithm"] for result in STORED.values()} == set(ALGORITHMS)
    assert list(STORED) == [case.name for case in CASES if case.name in STORED]


@pytest.mark.parametrize("name", STORED)
def test_a_result_passes(name):
    assert results.faults(STORED[name]) == []


def test_every_exception_is_needed():
    parts = [x[part] for x in STORED.values() for part in ("training", "evaluation") if part in x]
    assert {exception_for(x) for part in parts for x in part["waits"]} == {None, *EXCEPTIONS}


def test_the_manual_has_their_tables():
    page = (ROOT / "docs/guides/accelerators.md").read_text(encoding="utf-8")
    assert results.table(STORED) in page
    assert results.table_of_exceptions() in page
