"""The stored results of `.ci/check-gpu-compile --language`, against today's planner."""

import pytest

from tests.docs.pages import page
from tests.gpu_compile import language_cases
from tests.gpu_compile.language_cases import CASES
from tests.helpers import read_json

STORED = read_json(language_cases.STORED)["jobs"]


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x == "grpo-paper")) for x in CASES]
)
def test_todays_plan_is_the_stored_one_and_bounds_the_compilers_figure(name, tmp_path, monkeypatch):
    language_cases.plan_for_a_card(monkeypatch)
    today = language_cases.planned(*CASES[name].build(tmp_path))
    assert today == {x: STORED[name][x] for x in today}
    assert not language_cases.faults(STORED[name])


@pytest.mark.parametrize(
    ("planned", "available", "count"), [(100, 200, 0), (99, 200, 1), (131, 200, 1), (100, 99, 1)]
)
def test_a_plan_that_is_too_low_or_too_high_fails(planned, available, count):
    result = {"planned": {"step": planned}, "compiled": {"step": 100}, "available": available}
    assert len(language_cases.faults(result)) == count


def test_the_manual_has_the_table():
    assert language_cases.table(STORED) in page("docs/guides/large_models.md")
