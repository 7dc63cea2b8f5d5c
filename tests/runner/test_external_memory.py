import dataclasses
import re
import time

import pytest

import jaxrl
from tests.toys import Nothing, Walk


@dataclasses.dataclass
class Library:
    """It takes a megabyte for each run."""

    limit: int | None = None
    seconds: float = 0.0

    def needed(self, programs, device):
        return 10**6 * int(re.search(r"u32\[(\d+)\]", programs[0])[1])  # The seeds.

    def available(self, device):
        return self.limit

    def prepare(self, programs, device):
        time.sleep(self.seconds)


def train(library, **arguments):
    problem = Nothing()
    problem.external_memory = library
    return jaxrl.train(Walk(), problem, steps=1, seeds=range(4), **arguments)


@pytest.fixture(autouse=True)
def _one_worker(monkeypatch):
    monkeypatch.setattr(jaxrl.core.hardware, "cpu_count", lambda: 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "max_memory_gb", "width"), [(4_000_000, 1, 4), (2_500_000, 1, 2), (None, 0.0025, 2)]
)
def test_batches_fit_both_the_plan_and_what_xla_leaves(limit, max_memory_gb, width):
    result = train(Library(limit), max_memory_gb=max_memory_gb)
    assert {batch["width"] for batch in result.config["batches"]} == {width}


@pytest.mark.parametrize(
    ("runs_at_once", "message"),
    [
        (2, "2 MB outside .* 500 kB is left.*runs_at_once"),
        pytest.param(None, "1 MB outside .*environments", marks=pytest.mark.slow),
    ],
)
def test_what_cannot_fit_beside_xla_is_refused(runs_at_once, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        train(Library(500_000), runs_at_once=runs_at_once)


@pytest.mark.slow
def test_preparing_counts_as_compiling():
    timing = train(Library(seconds=3)).timing
    assert timing["compile_seconds"] > 3 > timing["run_seconds"]
