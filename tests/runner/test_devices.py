"""A sweep over simulated devices and over processes on loopback, beside the same on one device."""

import shutil
import socket
import time

import numpy as np
import pytest

import jaxrl
from jaxrl.runner.run import clock
from tests import toys
from tests.helpers import assert_trees_equal, cpu_only, read_json, saved_arrays, start_python

pytestmark = cpu_only

WALK = f"--algo={toys.__name__}:Walk --env={toys.__name__}:Nothing --num_seeds=8 --set=break_at=1e9"
SLOW_WALK = f"{WALK} --set=pause=30 --iterations=120 --runs_at_once=2 --eval_every=30"
PPO = (
    "--algo=ppo --env=HopperStand --physics=c --iterations=3 --num_seeds=8 --set=mass=0.5,2 "
    "--set=num_envs=8 --set=batch_size=128 --set=eval_episodes=1 --eval_every=3"
)


def start(flags, workdir, devices=1, *more):
    arguments = "-m", "jaxrl", "train", *flags.split(), f"--workdir={workdir}", *more
    return start_python(*arguments, env={"JAX_NUM_CPU_DEVICES": str(devices)})


def start_pair(flags, workdir, devices=1, second=()):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        cluster = f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", "--num_processes=2"
    return [
        start(flags, workdir, devices, *cluster, f"--process_id={index}", *second * index)
        for index in (0, 1)
    ]


def finish(*processes, status=0):
    try:
        outputs = [process.communicate(timeout=300) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [x.returncode for x in processes] == [status] * len(processes), outputs
    return outputs


def assert_same_sweep(actual, expected):
    batches = read_json(expected / "config.json")["batches"]
    assert read_json(actual / "config.json")["batches"] == batches
    for index in range(len(batches)):
        assert_trees_equal(saved_arrays(actual, index), saved_arrays(expected, index))
    assert (actual / "metrics.jsonl").read_text() == (expected / "metrics.jsonl").read_text()
    results = jaxrl.load_result(actual), jaxrl.load_result(expected)
    assert results[0].runs == results[1].runs
    assert_trees_equal(*([one.policy(run.run) for run in one.runs] for one in results))


@pytest.mark.slow
def test_four_devices_share_a_sweep_and_another_count_continues_it(tmp_path):
    ((_, messages),) = finish(start(f"{WALK} --iterations=2 --eval_every=2", tmp_path / "a", 4))
    assert "Training 2 at a time on each of 4 devices" in messages
    resumed = start(f"{WALK} --iterations=4 --eval_every=2", tmp_path / "a", 3)
    alone = {"iterations": 4, "eval_every": 2, "seeds": range(8), "runs_at_once": 2}
    jaxrl.train(toys.Walk(), toys.Nothing(), workdir=tmp_path / "b", **alone)
    finish(resumed)
    assert_same_sweep(tmp_path / "a", tmp_path / "b")


@pytest.mark.slow
def test_batches_really_train_at_once_each_on_its_own_device(tmp_path):
    script = f"""
import jax, jaxrl, threading
from jaxrl.runner.run.batch_trainer import BatchTrainer
from tests.toys import Nothing, Walk
meeting, places, advance = threading.Barrier(4), set(), BatchTrainer.advance
def advance_together(self, limit):
    meeting.wait(60)
    advance(self, limit)
    places.update(*(x.devices() for x in jax.tree.leaves(self.run_state)))
BatchTrainer.advance = advance_together
for n in (1, 2):
    places.clear()
    jaxrl.train(Walk(), Nothing(), iterations=n, seeds=range(4), workdir={str(tmp_path)!r})
    assert places == set(jax.devices()), places
"""
    finish(start_python("-c", script, env={"JAX_NUM_CPU_DEVICES": "4"}))


@pytest.mark.slow
def test_ppo_on_the_c_engine_has_the_same_bits_on_four_devices_and_on_two_processes(tmp_path):
    finish(start(PPO, tmp_path / "four", 4), start(f"{PPO} --runs_at_once=2", tmp_path / "one"))
    (printed, _), (silent, _) = finish(*start_pair(PPO, tmp_path / "pair", devices=2))
    assert "Final eval/return" in printed and "Final" not in silent
    for name in ("four", "pair"):
        assert_same_sweep(tmp_path / name, tmp_path / "one")


@pytest.mark.slow
@pytest.mark.parametrize("task", ["CartpoleBalance", "playground/CartpoleBalance"])
def test_mjx_runs_on_devices_and_processes_other_than_the_first(task, tmp_path):
    flags = f"{PPO} --env={task} --physics=mjx --num_seeds=3".replace("--set=mass=0.5,2", "")
    finish(*start_pair(flags, tmp_path / "pair", devices=2))
    finish(start(f"{flags} --runs_at_once=1", tmp_path / "one"))
    assert_same_sweep(tmp_path / "pair", tmp_path / "one")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    finish(start(SLOW_WALK, workdir := tmp_path_factory.mktemp("unbroken"), 4))
    return workdir


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_after_a_process_is_killed_the_sweep_resumes_on_any_devices(victim, unbroken, tmp_path):
    workdir = tmp_path / "run"
    processes = start_pair(SLOW_WALK, workdir)
    while not all(any((workdir / f"checkpoints/batch_{x}").glob("[0-9]*")) for x in (0, 1)):
        assert all(process.poll() is None for process in processes)
        time.sleep(0.02)
    processes[victim].kill()
    for process in processes:
        process.communicate(timeout=120)
        assert process.returncode != 0
    assert "unfinished" in {run.status for run in jaxrl.load_result(workdir).runs}
    elsewhere = shutil.copytree(workdir, tmp_path / "copy")
    outputs = finish(*start_pair(SLOW_WALK, workdir, devices=2), start(SLOW_WALK, elsewhere, 3))
    assert "Continuing from" in outputs[0][1]
    for resumed in (workdir, elsewhere):
        assert_same_sweep(resumed, unbroken)


@pytest.mark.slow
def test_sigterm_to_one_process_makes_both_save(tmp_path):
    """There is no logging point, so nothing else would save."""
    processes = start_pair(f"{WALK} --set=pause=30 --iterations=1e6 --eval_every=1e6", tmp_path)
    while not (tmp_path / "metrics.jsonl").exists() or not (tmp_path / "metrics.jsonl").read_text():
        assert all(process.poll() is None for process in processes)
        time.sleep(0.1)
    processes[0].terminate()
    finish(processes[0], status=143)
    assert "Process 0 stopped" in finish(processes[1], status=1)[0][1]
    assert all(saved_arrays(tmp_path, batch)["state.steps"].min() > 0 for batch in (0, 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "message"),
    [("--seed=1", "different settings"), ("--eval_every=0", "eval_every=0 must be")],
)
def test_one_process_with_a_mistake_stops_both_with_its_reason(flag, message, tmp_path):
    for _, errors in finish(*start_pair(SLOW_WALK, tmp_path, second=(flag,)), status=2):
        assert message in errors


@pytest.mark.slow
def test_two_processes_overwrite_a_sweep_and_grow_it_from_its_directory(tmp_path):
    options = {"iterations": 2, "eval_every": 2, "runs_at_once": 2, "seeds": range(8)}
    jaxrl.train(toys.Walk(size=2), toys.Nothing(), workdir=tmp_path / "a", **options)
    flags = f"{WALK} --iterations=2 --eval_every=2 --runs_at_once=2 --overwrite"
    assert "removing 8 runs" in finish(*start_pair(flags, tmp_path / "a"))[0][1]
    names = " ".join(WALK.split()[:2])
    finish(*start_pair(f"{names} --sweep=learning_rate=3", tmp_path / "a"))
    for sweep in (None, {"learning_rate": [1, 3]}):
        jaxrl.train(toys.Walk(), toys.Nothing(), sweep=sweep, workdir=tmp_path / "b", **options)
    assert_same_sweep(tmp_path / "a", tmp_path / "b")


def stop_odd_seeds(row):
    return jaxrl.STOP if row["seed"] % 2 and row["iteration"] == 2 else None


@pytest.mark.slow
def test_two_processes_fine_tune_stop_runs_and_keep_the_best_as_one_does(tmp_path):
    walk = toys.Walk(), toys.Nothing()
    options = {"iterations": 4, "eval_every": 2, "runs_at_once": 2, "seeds": range(8)}
    options |= {"callback": stop_odd_seeds, "keep_best": True}
    old = jaxrl.train(*walk, workdir=tmp_path / "old", **options)
    alone = jaxrl.train(*walk, workdir=tmp_path / "b", init_from=old, **options)
    flags = f"{WALK} --iterations=4 --eval_every=2 --runs_at_once=2 --keep_best"
    flags += f" --init_from={old.workdir} --callback={__name__}:stop_odd_seeds"
    finish(*start_pair(flags, tmp_path / "a"))
    shared = jaxrl.load_result(tmp_path / "a")
    assert shared.runs == alone.runs and [x.status for x in shared.runs] == ["ok", "stopped"] * 4
    for run in old.runs:
        assert shared.curve(run=run.run)[1][0] == run.final["eval/return"]
        best = (x.policy(run.run, best=True).action for x in (shared, alone))
        np.testing.assert_array_equal(*best)


@pytest.mark.slow
def test_a_process_on_another_disk_is_refused_before_training(tmp_path):
    second = (f"--workdir={tmp_path / 'b'}",)
    for _, errors in finish(*start_pair(SLOW_WALK, tmp_path / "a", second=second), status=1):
        assert "a disk that all processes share" in errors
    assert not list(tmp_path.glob("*/checkpoints"))


def test_distributed_needs_a_cluster():
    with pytest.raises(jaxrl.ConfigError, match=r"jax\.distributed\.initialize"):
        jaxrl.train(jaxrl.PPO(), None, steps=1, distributed=True)


def test_the_times_of_overlapping_batches_add_up_to_the_time_that_passed(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(clock.time, "perf_counter", lambda: now[0])
    shared = clock.SharedClock()
    with shared.training():
        now[0] = 2
        with shared.training():
            began, now[0] = shared(), 8
            inner = shared() - began
        now[0] = 9
    np.testing.assert_allclose([inner, shared()], [3, 6])
