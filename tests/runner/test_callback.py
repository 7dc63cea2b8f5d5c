"""A callback sees every row, and stops only what it means to."""

import io
import sys
import time

import numpy as np
import pytest

import jaxrl
from jaxrl.core import hardware
from jaxrl.runner.run.callback import STOP
from tests.helpers import assert_trees_equal, saved_arrays
from tests.runner.test_devices import finish, start_pair
from tests.runner.watched import PROBLEM, Noisy, NoisyOnHost, rows_of, train
from tests.storage.test_integrity import Talk, exported
from tests.toys import Walk


def stopping(run, iteration):
    return lambda row: (
        STOP if run in (row["run"], "all") and row["iteration"] == iteration else None
    )


def test_each_row_comes_once_as_a_copy_and_from_one_thread_at_a_time(monkeypatch):
    monkeypatch.setattr(hardware, "cpu_count", lambda: 4)
    seen, active, overlaps = [], [], []

    def callback(row):
        active.append(None)
        time.sleep(0.002)
        overlaps.append(len(active))
        seen.append(row | {"overrides": dict(row["overrides"])})
        row["overrides"].clear()
        row.clear()
        active.pop()

    sweep = {"learning_rate": [1.0, 2.0]}
    result = train(None, 6, seeds=range(4), sweep=sweep, callback=callback)
    assert result.metrics == train(None, 6, seeds=range(4), sweep=sweep).metrics
    expected = [x | {"overrides": {"learning_rate": 1.0 + x["run"] % 2}} for x in result.metrics]
    assert sorted(seen, key=str) == sorted(expected, key=str)
    assert set(overlaps) == {1} and len(result.config["batches"]) == 4


@pytest.mark.parametrize(
    "callback",
    [[].append, print, lambda row: io.StringIO().write("x"), lambda row: "stop", lambda row: row],
)
def test_what_a_callback_happens_to_return_stops_nothing(callback):
    assert [run.status for run in train(None, 4, callback=callback).runs] == ["ok", "ok"]


@pytest.mark.parametrize("answer", [True, False])
def test_a_boolean_stops_nothing_and_is_pointed_out_once(answer, caplog):
    assert train(None, 4, callback=lambda row: answer).runs[0].steps == 40
    assert caplog.text.count("Only jaxrl.STOP stops a run") == 1


@pytest.mark.parametrize("algorithm", [Noisy(), NoisyOnHost()], ids=["compiled", "on host"])
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_stopped_run_keeps_that_moment_and_the_other_goes_on(algorithm, on_disk, tmp_path):
    whole, short = (train(None, x, algorithm=algorithm) for x in (8, 4))
    result = train(tmp_path if on_disk else None, 8, algorithm=algorithm, callback=stopping(0, 4))
    result = jaxrl.load_result(tmp_path) if on_disk else result
    stopped, other = result.runs
    assert (stopped.status, stopped.steps, stopped.final["eval/steps"]) == ("stopped", 40, 40)
    assert stopped.final["index"] == short.runs[0].final["index"]
    assert rows_of(result, 0) == rows_of(short, 0)
    assert_trees_equal(result.policy(0), short.policy(0))
    np.testing.assert_array_equal(result.snapshot("eval/position"), short.policy(0).action)
    assert other == whole.runs[1] and rows_of(result, 1) == rows_of(whole, 1)
    assert_trees_equal(result.policy(1), whole.policy(1))


def test_stopping_on_a_lucky_score_does_not_flatter_the_final_one():
    def lucky(row):
        return STOP if row["eval/return"] > 1 else None

    runs = train(None, 60, seeds=range(200), runs_at_once=200, callback=lucky).runs
    scores = [run.final["eval/return"] for run in runs if run.status == "stopped"]
    assert len(scores) > 190 and abs(np.mean(scores)) < 3 / np.sqrt(len(scores))


@pytest.mark.parametrize("iteration", [0, 2])
def test_a_batch_whose_runs_have_all_stopped_ends(iteration, tmp_path):
    result = train(tmp_path, 10**9, callback=stopping("all", iteration))
    assert {(run.status, run.steps) for run in result.runs} == {("stopped", 10 * iteration)}
    assert saved_arrays(tmp_path)["state.steps"].max() == 10 * iteration
    assert train(tmp_path, 10**9).runs == result.runs == jaxrl.load_result(tmp_path).runs


def test_a_run_that_has_used_its_budget_is_not_stopped():
    assert train(None, 4, callback=stopping(0, 4)).runs == train(None, 4).runs


def test_a_stopped_run_stays_stopped_and_gets_back_its_files(tmp_path):
    first = train(tmp_path, 4, algorithm=Talk(), callback=stopping(0, 2))
    policy, seen = first.policy(0), []
    (tmp_path / "policies/run_0.npz").unlink()
    with pytest.raises(jaxrl.StorageError, match="is missing"):
        first.policy(0)
    result = train(tmp_path, 8, algorithm=Talk(), callback=seen.append)
    assert [(row["run"], row["iteration"]) for row in seen] == [(1, 6), (1, 8)]
    assert result.runs[0] == first.runs[0] and result.runs[1].steps == 80
    assert_trees_equal(result.policy(0), policy)
    assert exported(tmp_path) == float(policy.action.sum())
    assert '"step": 20' in (tmp_path / "models/run_0/jaxrl_run.json").read_text()


@pytest.mark.parametrize("cores", [1, 2])
@pytest.mark.parametrize("kind", [KeyError, SystemExit, KeyboardInterrupt])
def test_an_error_in_it_saves_training_and_is_raised(kind, cores, monkeypatch, tmp_path):
    monkeypatch.setattr(hardware, "cpu_count", lambda: cores)
    seen, options = [], {"seeds": range(4), "runs_at_once": 2}

    def fragile(row):
        seen.append((row["run"], row["iteration"]))
        if seen[-1] == (0, 4):
            raise kind

    with pytest.raises(kind) as caught:
        train(tmp_path, 8, callback=fragile, **options)
    assert "run 0 at step 40" in caught.value.__notes__[0]
    assert jaxrl.load_result(tmp_path).runs[0].steps == 40
    result = train(tmp_path, 8, callback=fragile, **options)
    assert result.metrics == train(None, 8, **options).metrics
    assert sorted(seen) == [(run, x) for run in range(4) for x in (0, 2, 4, 6, 8)]


def test_without_a_directory_the_error_carries_the_runs():
    with pytest.raises(SystemExit) as caught:
        train(None, 8, callback=lambda row: row["iteration"] == 4 and sys.exit())
    assert_trees_equal(caught.value.jaxrl_result.policy(1), train(None, 4).policy(1))


def stop_the_last(row):
    print("row", row["run"], row["iteration"])
    return STOP if (row["run"], row["iteration"]) == (3, 2) else None


@pytest.mark.slow
def test_each_of_two_processes_calls_back_for_its_own_runs(tmp_path):
    flags = (
        f"--algo={Noisy.__module__}:Noisy --env=tests.toys:Nothing --num_seeds=4 --iterations=4 "
        f"--eval_every=2 --runs_at_once=2 --keep_best --callback={__name__}:stop_the_last"
    )
    outputs = finish(*start_pair(flags, tmp_path))
    alone = train(None, 4, seeds=range(4), keep_best=True, callback=stop_the_last)
    for (printed, _), own in zip(outputs, [(0, 1), (2, 3)], strict=True):
        expected = [f"row {x['run']} {x['iteration']}" for x in alone.metrics if x["run"] in own]
        assert [line for line in printed.splitlines() if line.startswith("row")] == expected
    result = jaxrl.load_result(tmp_path)
    assert result.runs == alone.runs and result.runs[3].status == "stopped"
    assert_trees_equal(result.policy(3, best=True), alone.policy(3, best=True))


async def _waits(row):
    pass


@pytest.mark.parametrize("callback", ["print", [print], lambda step, row: None, _waits, dict])
def test_what_cannot_take_a_row_is_refused(callback, tmp_path):
    with pytest.raises(jaxrl.ConfigError, match="takes one row"):
        jaxrl.train(Walk(), PROBLEM, steps=10, workdir=tmp_path / "run", callback=callback)
    assert not list(tmp_path.iterdir())
