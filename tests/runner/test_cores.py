"""On a CPU, each core trains a batch of its own."""

import os
import signal
import threading
import time
from unittest import mock

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.core import hardware
from jaxrl.runner.compile import program
from jaxrl.runner.run import batch_trainer
from jaxrl.runner.run.batch_trainer import BatchTrainer
from jaxrl.runner.run.loop import Loop
from tests.helpers import cpu_only, saved_arrays
from tests.runner.test_devices import assert_same_sweep
from tests.toys import Nothing, Walk

pytestmark = cpu_only
PROBLEM = Nothing()


@pytest.fixture
def cores(monkeypatch):
    return lambda count: monkeypatch.setattr(hardware, "cpu_count", lambda: count)


@pytest.fixture
def overlaps(monkeypatch):
    """How many batches were training whenever one more began."""
    active, counts, train = [], [], Loop._train

    def counted(*arguments):
        active.append(None)
        counts.append(len(active))
        time.sleep(0.1)
        train(*arguments)
        active.pop()

    monkeypatch.setattr(Loop, "_train", counted)
    return counts


def widths(result):
    return [batch["width"] for batch in result.config["batches"]]


def test_64_cores_train_at_once_with_one_compiled_program(cores, monkeypatch, capsys):
    cores(64)
    meeting, advance, threads = threading.Barrier(64), BatchTrainer.advance, set()

    def advance_together(self, limit):
        meeting.wait(60)
        threads.add(hardware.cores_for_a_job())
        meeting.wait(60)
        advance(self, limit)

    monkeypatch.setattr(BatchTrainer, "advance", advance_together)
    before = program.compile_program.cache_info().misses
    result = jaxrl.train(Walk(size=5), PROBLEM, iterations=1, seeds=range(128))
    assert program.compile_program.cache_info().misses == before + 1
    assert widths(result) == [2] * 64 and threads == {1} and hardware.cores_for_a_job() == 64
    assert "Training 2 at a time on each of 64 cores" in capsys.readouterr().err
    assert len({run.final["eval/return"] for run in result.runs}) == 128


@pytest.mark.parametrize(
    ("count", "seeds", "expected"), [(2, 8, [4, 4]), (2, 12, [3] * 4), (4, 3, [1] * 3)]
)
def test_every_core_gets_as_many_batches_of_at_most_four(count, seeds, expected, cores):
    cores(count)
    assert widths(jaxrl.train(Walk(), PROBLEM, iterations=1, seeds=range(seeds))) == expected


def test_a_sweep_continues_on_other_cores_to_the_same_bits(cores, tmp_path):
    def train(name, iterations, **options):
        arguments = {"iterations": iterations, "seeds": range(8), "eval_every": 2, **options}
        return jaxrl.train(Walk(), PROBLEM, workdir=tmp_path / name, **arguments).workdir

    cores(4)
    train("a", 2)
    cores(3)
    resumed = train("a", 4)
    cores(1)
    assert_same_sweep(resumed, train("b", 4, runs_at_once=2))


def test_no_more_batches_train_at_once_than_fit_in_memory(cores, overlaps, capsys):
    cores(64)
    walk = Walk(size=250_000)
    one = program.compile_program(
        jax.tree.structure(walk), jaxrl.core.problem.StaticProblem(PROBLEM), 1, jax.devices()[0]
    )
    limit = 3.5 * (10**6 + one.working_bytes()) / 1e9
    result = jaxrl.train(walk, PROBLEM, iterations=1, seeds=range(8), max_memory_gb=limit)
    assert widths(result) == [1] * 8 and max(overlaps) == 3
    assert "on each of 3 cores" in capsys.readouterr().err


def test_a_users_callback_is_never_called_from_two_threads(cores, overlaps):
    cores(2)
    jaxrl.train(Walk(pause=1), PROBLEM, iterations=1, seeds=range(2))
    assert overlaps == [1, 1]


class Solving(Walk):
    """Solves `systems` linear systems of 16 equations at each step."""

    systems: int = 1

    def step(self, key, problem, state, iteration):
        matrices = jax.random.normal(key, (self.systems, 16, 16))
        solved = jax.lax.linalg.lu(matrices)[0].sum()
        return state, {"solved": solved}


@pytest.mark.parametrize(("systems", "at_once"), [(48, 2), (49, 1)])
def test_batches_take_turns_if_their_lapack_calls_could_fill_the_thread_pool(
    systems, at_once, cores, overlaps, monkeypatch
):
    """jaxlib splits a stack of 200,000 operations. No step runs, so a failure cannot hang."""
    cores(2)
    monkeypatch.setattr(BatchTrainer, "advance", _only_count)
    jaxrl.train(Solving(systems=systems), PROBLEM, iterations=1, seeds=range(2))
    assert max(overlaps) == at_once


def _only_count(trainer, limit):
    trainer.progress.iteration = limit


def test_batches_draw_their_first_weights_in_turn_and_restore_without_waiting(
    cores, monkeypatch, tmp_path
):
    cores(2)
    active, counts, init = [], [], program.Program.init.fget

    def counted(compiled):
        def call(*inputs):
            active.append(None)
            time.sleep(0.2)
            counts.append(len(active))
            active.pop()
            return init(compiled)(*inputs)

        return mock.Mock(wraps=init(compiled), side_effect=call)

    monkeypatch.setattr(program.Program, "init", property(counted))
    jaxrl.train(Walk(), PROBLEM, iterations=1, seeds=range(2), workdir=tmp_path)
    monkeypatch.setattr(batch_trainer, "_initializing", None)  # Taking it would fail.
    jaxrl.train(Walk(), PROBLEM, iterations=2, seeds=range(2), workdir=tmp_path)
    assert counts == [1, 1]


def test_a_with_blocks_precision_reaches_every_core(cores, tmp_path):
    cores(2)
    with jax.enable_x64(True):
        for iterations in (1, 2):
            jaxrl.train(Walk(), Nothing(), iterations=iterations, seeds=[0, 1], workdir=tmp_path)
    assert saved_arrays(tmp_path, 1)["state.position"].dtype == np.float64


@pytest.mark.usefixtures("ctrl_c_enabled")
def test_ctrl_c_saves_every_cores_batch(cores, monkeypatch, tmp_path):
    cores(3)

    def train(name):
        arguments = {"iterations": 50, "eval_every": 50, "seeds": range(3)}
        return jaxrl.train(Walk(), PROBLEM, workdir=tmp_path / name, **arguments).workdir

    def press_ctrl_c():
        os.kill(os.getpid(), signal.SIGINT)

    meeting, advance = threading.Barrier(3, press_ctrl_c), Loop._advance

    def advance_until_stopped(loop, *arguments):
        meeting.wait(60)
        assert loop._stop.wait(60)
        return advance(loop, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Loop, "_advance", advance_until_stopped)
        train("a")
    stopped = jaxrl.load_result(tmp_path / "a").runs
    assert [(run.status, run.steps) for run in stopped] == [("unfinished", 10)] * 3
    assert_same_sweep(train("a"), train("b"))


@pytest.mark.parametrize(("text", "expected"), [("150000 100000\n", 2), ("max 100000\n", 64)])
def test_a_containers_quota_limits_the_cores(text, expected, monkeypatch, tmp_path):
    (tmp_path / "cpu.max").write_text(text)
    monkeypatch.setattr(hardware, "_CONTAINER_CPU_LIMIT", tmp_path / "cpu.max")
    monkeypatch.setattr(hardware, "_container_cores", hardware._container_cores.__wrapped__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    assert hardware.cpu_count() == expected
