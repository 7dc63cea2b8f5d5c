"""Warnings that bear on a run's numbers are stored with it, once."""

import dataclasses
import logging
import threading
from typing import ClassVar

import jax
import pytest

import jaxrl
from jaxrl.core import warning_log
from jaxrl.runner.run.loop import Loop
from tests.helpers import read_json
from tests.runner.test_devices import finish, start_pair
from tests.toys import Nothing, Walk

LOGGER, PROBLEM = logging.getLogger("jaxrl"), Nothing()


class Wary(Walk):
    name: ClassVar[str] = "wary"

    @property
    def warmup_iterations(self):
        return 3

    def warnings(self, logged):
        is_fast = self.learning_rate > 1
        return {"learning_rate": f"Too fast at {logged['eval/steps']:.0f}."} if is_fast else {}

    def failure(self, logged):
        return "Far too fast." if self.learning_rate > 5 else None


@warning_log.cached(maxsize=4)
def read_data(problem):
    LOGGER.warning("%d examples are left out.", 3)


class OnHost(Walk):
    name: ClassVar[str] = "on_host"

    def is_compiled(self, problem):
        return False

    def check(self, problem):
        read_data(problem)

    def step(self, key, problem, state, iteration):
        read_data(problem)
        if not isinstance(iteration, jax.core.Tracer) and self.learning_rate > 1:
            LOGGER.warning("The reward raised in %d.", iteration, extra={"topic": "reward"})
            worker = threading.Thread(target=LOGGER.warning, args=["A worker is unhappy."])
            worker.start()
            worker.join()
        return super().step(key, problem, state, iteration)


@dataclasses.dataclass(eq=False)
class Leaky(Nothing):
    name: str = "Leaky"

    @warning_log.remembered
    def __post_init__(self):
        LOGGER.warning("Held-out prompts leak.")


def train(algorithm, workdir, iterations, problem=PROBLEM, **options):
    options |= {"sweep": {"learning_rate": [1, 2]}, "eval_every": 2, "workdir": workdir}
    result = jaxrl.train(algorithm, problem, iterations=iterations, **options)
    assert workdir is None or jaxrl.load_result(workdir) == result
    return result


@pytest.mark.parametrize("runs_at_once", [1, 4])
def test_each_run_keeps_its_own_once_and_that_of_a_budget_ends_with_it(runs_at_once, tmp_path):
    options = {"seeds": [0, 1], "runs_at_once": runs_at_once}
    short = train(Wary(), tmp_path, 2, **options)
    budget = Wary().budget_warning(2)
    assert [run.warnings for run in short.runs] == [[budget], [budget, "Too fast at 20."]] * 2
    train(Wary(), tmp_path, 6, **options)
    (tmp_path / "summary.json").unlink()
    longer = train(Wary(), tmp_path, 6, **options | {"runs_at_once": 1})
    assert [run.warnings for run in longer.runs] == [[], ["Too fast at 20."]] * 2
    assert short.warnings == longer.warnings == []


def test_what_is_logged_goes_to_its_run_or_to_the_sweep_in_every_call(tmp_path):
    for workdir, iterations in ((None, 2), (tmp_path, 2), (tmp_path, 4), (tmp_path, 4)):
        result = train(OnHost(), workdir, iterations)
        assert [run.warnings for run in result.runs] == [[], ["The reward raised in 0."]]
        assert result.warnings == ["3 examples are left out.", "A worker is unhappy."]


def test_those_of_making_a_task_follow_it_into_wrappers_and_nowhere_else():
    wrapper = Nothing()
    wrapper.inner = Leaky()
    assert train(Walk(), None, 2, wrapper).warnings == ["Held-out prompts leak."]
    assert train(Walk(), None, 2).warnings == []

    def task():
        LOGGER.warning("Mine.")
        return Leaky()

    assert train(Walk(), None, 2, jaxrl.envs.make(task)).warnings == [
        "Mine.",
        "Held-out prompts leak.",
    ]


def test_a_silenced_logger_stays_silent_and_loses_nothing(caplog):
    with caplog.at_level(logging.ERROR, "jaxrl"):
        caplog.handler.setLevel(logging.NOTSET)
        result = train(OnHost(), None, 2, Leaky())
        assert LOGGER.level == logging.ERROR
    assert len(result.warnings) == 3 and result.runs[1].warnings and not caplog.records


def test_two_sweeps_in_two_threads_keep_theirs_apart(monkeypatch):
    meeting, run, results = threading.Barrier(2), Loop.run, {}
    turn = threading.Lock()

    def warn_and_run(loop, *arguments):
        turn.release()
        meeting.wait(60)
        LOGGER.warning(threading.current_thread().name)
        with turn:
            run(loop, *arguments)

    def work():
        assert turn.acquire(timeout=60)
        results[threading.current_thread().name] = train(Walk(), None, 2).warnings

    monkeypatch.setattr(Loop, "run", warn_and_run)
    threads = [threading.Thread(target=work, name=name) for name in "ab"]
    with jaxrl.runner.compile.disk_cache.compilation_cache("none"):
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
    assert results == {"a": ["a"], "b": ["b"]}


def test_values_that_were_not_finite_are_a_warning_of_their_run():
    result = jaxrl.train(Walk(broken_for=1), PROBLEM, iterations=4, sweep={"break_at": [1, 9]})
    assert [x.warnings for x in result.runs] == [
        ["NaN or infinite values came up in: updates."],
        [],
    ]


def test_a_run_that_its_algorithm_rejects_is_no_result(capsys):
    options = {"iterations": 4, "runs_at_once": 2, "sweep": {"learning_rate": [1, 6]}}
    good, bad = jaxrl.train(Wary(), PROBLEM, **options).runs
    assert (good.status, bad.status, bad.error, bad.final) == (
        "ok",
        "diverged",
        "Far too fast.",
        {},
    )
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert f"eval/return {good.final['eval/return']:.5g} (learning_rate=1.0, seed 0)" in last_line


@pytest.mark.slow
def test_those_of_another_process_are_stored_too(tmp_path):
    flags = f"--algo={__name__}:OnHost --env={__name__}:Leaky --sweep=learning_rate=1,2"
    finish(*start_pair(f"{flags} --iterations=2", tmp_path))
    summary = read_json(tmp_path / "summary.json")
    assert [run["warnings"] for run in summary["runs"]] == [[], ["The reward raised in 0."]]
    assert summary["warnings"] == [
        "Held-out prompts leak.",
        "3 examples are left out.",
        "A worker is unhappy.",
    ]
