"""The stored results of `.ci/check-gpu-compile`, and their tables in the manual."""

import importlib

import pytest

from jaxrl.core import ConfigError
from jaxrl.experiments.papers import REPRODUCTIONS
from jaxrl.experiments.presets import ALGORITHMS
from tests.gpu_compile import papers, results
from tests.gpu_compile.programs import CASES, EXCEPTIONS, exception_for
from tests.helpers import ROOT, read_json

STORED = read_json(results.STORED)["programs"]
OF_PAPERS = read_json(papers.STORED)["programs"]


def test_every_algorithm_has_a_result():
    assert {result["algorithm"] for result in STORED.values()} == set(ALGORITHMS)
    assert list(STORED) == [case.name for case in CASES if case.name in STORED]


@pytest.mark.parametrize("name", STORED)
def test_a_result_passes(name):
    assert results.faults(STORED[name]) == []


def test_every_condition_of_a_paper_scale_passes_and_every_paper_was_compiled():
    assert {case.name for case in papers.CONDITIONS} <= OF_PAPERS.keys()
    assert {name: found for name, x in OF_PAPERS.items() if (found := papers.faults(x))} == {}
    compiled = {x.paper for x in papers.CONDITIONS if "training" in OF_PAPERS[x.name]}
    assert compiled == set(papers.PAPERS)


@pytest.mark.parametrize("name", sorted(REPRODUCTIONS.keys() - {"grpo", *papers.PAPERS}))
def test_no_paper_scale_is_left_out(name):
    with pytest.raises(ConfigError, match="no paper scale"):
        importlib.import_module(REPRODUCTIONS[name]).conditions("paper")


def test_every_exception_is_needed():
    parts = [x[part] for x in STORED.values() for part in ("training", "evaluation") if part in x]
    assert {exception_for(x) for part in parts for x in part["waits"]} == {None, *EXCEPTIONS}


def test_the_manual_has_their_tables():
    page = (ROOT / "docs/guides/accelerators.md").read_text(encoding="utf-8")
    assert results.table(STORED) in page
    assert results.table_of_exceptions() in page
    assert papers.summary(OF_PAPERS) in page and papers.table(OF_PAPERS) in page
