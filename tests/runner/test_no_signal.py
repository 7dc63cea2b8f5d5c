"""The runner stops a run that has nothing to learn from, and can go on with it."""

from typing import ClassVar

import jax.numpy as jnp
import pytest

import jaxrl
from jaxrl.core import option
from jaxrl.core.evidence import NoSignal
from tests.helpers import assert_trees_equal
from tests.runner.watched import rows_of, train
from tests.toys import Walk


class Starved(Walk):
    """It has a signal from iteration `fed_from` until `fed_until`."""

    signal_metrics: ClassVar[tuple[str, ...]] = ("food",)

    fed_from: float = option(99.0, "")
    fed_until: float = option(99.0, "")

    def step(self, key, problem, state, iteration):
        state, metrics = super().step(key, problem, state, iteration)
        is_fed = (self.fed_from <= iteration) & (iteration < self.fed_until)
        return state, {**metrics, "food": jnp.float32(is_fed)}

    def no_signal(self, problem, evidence):
        if evidence.whole["food"] == 0:
            return NoSignal("Never fed.", is_certain=evidence.counts["food"] >= 3)
        return NoSignal("No longer fed.", True) if evidence.recent.get("food") == 0 else None


class StarvedOnHost(Starved):
    def is_compiled(self, problem):
        return False


def outcomes(result):
    return [
        (run.status, run.error, rows_of(result, run.run)[-1]["iteration"]) for run in result.runs
    ]


@pytest.mark.parametrize("algorithm", [Starved(), StarvedOnHost()])
def test_it_stops_with_its_policy_and_goes_on_as_if_it_had_not(algorithm, tmp_path):
    for _ in range(2):
        with pytest.raises(jaxrl.NoSignalError, match=r"Never fed.*allow_no_signal"):
            train(tmp_path, 10, algorithm=algorithm, eval_every=5)
    stopped, short = (
        jaxrl.load_result(tmp_path),
        train(None, 4, algorithm=algorithm, allow_no_signal=True),
    )
    assert outcomes(stopped) == [("no_signal", "Never fed.", 4)] * 2
    assert_trees_equal(stopped.policy(1), short.policy(1))
    assert stopped.runs[1].final["eval/return"] == short.runs[1].final["eval/return"]

    train(tmp_path, 6, algorithm=algorithm, allow_no_signal=True)
    train(tmp_path, 10, algorithm=algorithm)
    resumed, whole = (
        jaxrl.load_result(tmp_path),
        train(None, 10, algorithm=algorithm, allow_no_signal=True),
    )
    assert (
        outcomes(resumed) == [("ok", None, 10)] * 2 and "Never fed" in resumed.runs[0].warnings[0]
    )
    assert_trees_equal(resumed.policy(1), whole.policy(1))


def test_each_run_of_a_batch_is_judged_alone_wherever_it_was_resumed_or_logged(tmp_path):
    sweep = [{}, {"fed_from": 3}, {"fed_from": 0, "fed_until": 3}]
    options = {"algorithm": Starved(), "seeds": [0], "sweep": sweep, "runs_at_once": 3}
    short = train(tmp_path, 3, **options)
    assert [len(run.warnings) for run in short.runs] == [1, 1, 0]
    for iterations in (6, 12):
        train(tmp_path, iterations, **options)
    unbroken, allowed = (
        train(None, 12, **options, eval_every=6, allow_no_signal=x) for x in (False, True)
    )
    expected = [
        ("no_signal", "Never fed.", 4),
        ("ok", None, 12),
        ("no_signal", "No longer fed.", 8),
    ]
    assert outcomes(jaxrl.load_result(tmp_path)) == outcomes(unbroken) == expected
    assert not jaxrl.load_result(tmp_path).runs[1].warnings
    assert rows_of(unbroken, 1) == rows_of(allowed, 1)
    # Their places in the batch have gone to the other run.
    assert outcomes(train(tmp_path, 12, **options, allow_no_signal=True)) == expected
