import os
import shutil
import signal
import sys
import threading
import time
from unittest import mock

import numpy as np
import pytest

import jaxrl
from jaxrl.runner.run.loop import Loop
from jaxrl.storage.checkpoints import Checkpoints
from jaxrl.storage.directory import RunDirectory
from tests.helpers import (
    assert_trees_equal,
    checkpoints,
    cpu_only,
    run_python,
    saved_arrays,
    snapshot,
    start_python,
)
from tests.storage.test_full_disk import files_of_at_most
from tests.toys import Nothing, Walk

pytestmark = cpu_only
PROBLEM = Nothing()
DEFAULTS = {"algorithm": Walk(), "problem": PROBLEM, "seeds": [0, 1], "eval_every": 2}
DEFAULTS["runs_at_once"] = 4  # One batch on any machine. test_cores.py has several.
SCRIPT = """
import jaxrl
from tests.toys import Nothing, Walk
{setup}
jaxrl.train(Walk(), Nothing(), iterations={iterations}, seeds=[0, 1], eval_every=2, workdir="run",
            runs_at_once=4)
"""


def train(workdir, iterations, **changes):
    return jaxrl.train(**{**DEFAULTS, **changes}, iterations=iterations, workdir=workdir)


def script(iterations, setup=""):
    return SCRIPT.format(iterations=iterations, setup=setup)


def assert_same_run(workdir, reference):
    for batch, _ in enumerate(jaxrl.load_result(reference).config["batches"]):
        assert_trees_equal(saved_arrays(workdir, batch), saved_arrays(reference, batch))
    for name in ("metrics.jsonl", "policies/run_1.npz"):
        assert (workdir / name).read_bytes() == (reference / name).read_bytes()
    assert jaxrl.load_result(workdir).runs == jaxrl.load_result(reference).runs


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"), 8).workdir


@pytest.fixture
def halfway(tmp_path):
    """Has checkpoints at iterations 2 and 4."""
    return train(tmp_path / "run", 4).workdir


def test_repeating_a_finished_command_changes_nothing(halfway):
    before = snapshot(halfway)
    assert train(halfway, 4).runs[0].status == "ok"
    assert snapshot(halfway) == before


def test_a_moved_directory_continues_from_a_relative_path(halfway, unbroken, monkeypatch):
    monkeypatch.chdir(halfway.parent)
    moved = halfway.rename(halfway.with_name("moved [1] é"))
    train(moved.name, 8)
    assert_same_run(moved, unbroken)


def test_more_seeds_extend_a_sweep_and_leave_the_old_runs_alone(tmp_path):
    sweep = {"learning_rate": [1, 2]}
    first = train(tmp_path / "a", 4, sweep=sweep)
    old_checkpoints = snapshot(tmp_path / "a" / "checkpoints")
    extended = train(tmp_path / "a", 4, sweep=sweep, seeds=range(3))
    assert old_checkpoints.items() <= snapshot(tmp_path / "a" / "checkpoints").items()
    assert extended.runs[:4] == first.runs
    fresh = train(None, 4, sweep=sweep, seeds=range(3))
    for ours, theirs in zip(extended.runs, fresh.runs, strict=True):
        assert (ours.seed, ours.overrides) == (theirs.seed, theirs.overrides)
        assert ours.final == pytest.approx(theirs.final, abs=1e-5)


def test_seeds_that_never_started_can_be_taken_back(halfway, monkeypatch):
    before = snapshot(halfway)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Loop, "run", mock.Mock(side_effect=KeyboardInterrupt))
        train(halfway, 4, seeds=range(20))
    assert len(jaxrl.load_result(halfway).runs) == 20
    train(halfway, 4)
    assert snapshot(halfway) == before


@pytest.mark.parametrize(("limit", "widths"), [(None, [2, 2]), (1, [2, 1])])
def test_batches_that_never_started_keep_their_width_if_it_is_allowed(limit, widths, tmp_path):
    run_job = Loop._run_job

    def stop_at_the_second(loop, job, *arguments):
        return sys.exit() if job.index else run_job(loop, job, *arguments)

    with mock.patch.object(Loop, "_run_job", stop_at_the_second), pytest.raises(SystemExit):
        train(tmp_path, 4, seeds=range(3), runs_at_once=2)
    result = train(tmp_path, 4, seeds=range(3), runs_at_once=limit)
    assert [batch["width"] for batch in result.config["batches"]] == widths


def test_a_sweep_with_a_diverged_run_continues_exactly(tmp_path):
    sweep = {"break_at": [0, 1e9]}
    for iterations in (6, 12):
        train(tmp_path / "a", iterations, sweep=sweep)
    assert_same_run(tmp_path / "a", train(tmp_path / "b", 12, sweep=sweep).workdir)
    # A failed run's place goes to a copy of a live one, so that it cannot slow the batch.
    positions = saved_arrays(tmp_path / "a")["state.position"]
    np.testing.assert_array_equal(positions[[0, 2]], positions[[1, 1]])


def test_a_resumed_run_keeps_its_split(halfway, unbroken, caplog):
    assert train(halfway, 8, runs_at_once=1).config["batches"] == [{"runs": [0, 1], "width": 2}]
    assert "runs_at_once=1 does not apply" in caplog.text
    assert_same_run(halfway, unbroken)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"algorithm": Walk(learning_rate=2)}, "algorithm.learning_rate: 1.0 -> 2.0"),
        ({"problem": Nothing("Else")}, 'env.name: "Nothing" -> "Else"'),
        ({"sweep": {"size": [4, 5]}}, r"sweep.size: null -> \[4, 5\]"),
        ({"seeds": [0]}, r"seeds: \[0, 1\] -> \[0\]"),
        ({"seeds": [1, 2, 3]}, "only be added"),
        ({"iterations": 3}, "already taken 40 steps"),
    ],
)
def test_other_settings_are_refused_with_the_difference(halfway, changes, message):
    before = snapshot(halfway)
    with pytest.raises(jaxrl.ConfigError, match=message):
        train(halfway, **{"iterations": 8, **changes})
    assert snapshot(halfway) == before


def _largest_file(folder):
    return max((path for path in folder.rglob("*") if path.is_file()), key=os.path.getsize)


def _flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [
        lambda newest: (newest / "progress.json").unlink(),
        lambda newest: os.truncate(newest / "progress.json", 100),
        lambda newest: _flip_a_bit(_largest_file(newest / "state")),
        lambda newest: shutil.rmtree(newest / "state"),
    ],
)
def test_a_damaged_newest_checkpoint_falls_back(damage, halfway, unbroken, capsys):
    damage(checkpoints(halfway)[-1])
    train(halfway, 8)
    assert "Continuing from 40 steps" in capsys.readouterr().err
    assert_same_run(halfway, unbroken)


def test_lost_logs_and_policies_are_rebuilt(halfway):
    before = snapshot(halfway)
    shutil.rmtree(halfway / "policies")
    (halfway / "summary.json").unlink()
    os.truncate(halfway / "metrics.jsonl", 150)
    train(halfway, 4)
    assert snapshot(halfway) == before


@pytest.mark.parametrize("pattern", ["checkpoints", "checkpoints/*/*/state"])
def test_results_are_not_overwritten_when_their_checkpoints_are_gone(halfway, pattern):
    for folder in list(halfway.glob(pattern)):
        shutil.rmtree(folder)
    before = snapshot(halfway)
    with pytest.raises(jaxrl.StorageError, match="no whole checkpoint"):
        train(halfway, 8)
    assert snapshot(halfway) == before


@pytest.mark.parametrize("name", ["config.json", "summary.json"])
def test_someone_elses_files_are_not_overwritten(name, tmp_path):
    (tmp_path / name).write_text("{}")
    with pytest.raises(jaxrl.StorageError, match=name):
        train(tmp_path, 2)
    assert snapshot(tmp_path) == {tmp_path / name: b"{}"}


def test_a_second_process_is_turned_away(halfway):
    before = snapshot(halfway)
    with RunDirectory.locked(halfway):
        process = start_python("-c", script(8), cwd=halfway.parent)
        errors = process.communicate()[1]
    assert "StorageError: Another process is training" in errors
    assert snapshot(halfway) == before


@pytest.mark.slow
def test_a_checkpoint_travels_between_device_counts(tmp_path, unbroken):
    setup = """
import jax
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_default_device", jax.devices()[1])
"""
    run_python("-c", script(4, setup), cwd=tmp_path)
    run_python("-c", script(8), cwd=tmp_path)
    assert_same_run(tmp_path / "run", unbroken)


def test_a_full_disk_harms_nothing(tmp_path):
    big = {"algorithm": Walk(size=10_000)}
    workdir = train(tmp_path / "run", 4, **big).workdir
    before = snapshot(workdir / "checkpoints")
    # Policies fit under this limit on a file's size, and the checkpoint's arrays do not.
    refusal = pytest.raises(jaxrl.StorageError, match=r"Could not write \S+checkpoints")
    with refusal, files_of_at_most(60_000):
        train(workdir, 8, **big)
    assert snapshot(workdir / "checkpoints") == before
    shorter = train(workdir, 4, **big)
    assert shorter.policy().action.sum() == pytest.approx(
        shorter.runs[0].final["eval/return"], 1e-4
    )
    assert_same_run(train(workdir, 8, **big).workdir, train(tmp_path / "b", 8, **big).workdir)


def test_a_crash_at_any_file_operation_loses_nothing(unbroken, tmp_path, monkeypatch):
    """Copies the directory before every rename and removal, and continues from each copy."""
    workdir, copies = tmp_path / "run", []

    def copy_first(function):
        def wrapped(*arguments, **options):
            if threading.current_thread() is threading.main_thread() and workdir.exists():
                copies.append(shutil.copytree(workdir, tmp_path / f"copy{len(copies)}"))
            return function(*arguments, **options)

        return wrapped

    with monkeypatch.context() as patch:
        for module, name in ((os, "replace"), (os, "rename"), (shutil, "rmtree")):
            patch.setattr(module, name, copy_first(getattr(module, name)))
        train(workdir, 4)
    assert len(copies) > 15
    for copy in copies:
        assert_same_run(train(copy, 8).workdir, unbroken)


@pytest.mark.usefixtures("ctrl_c_enabled")
def test_ctrl_c_saves_between_logging_points_and_continues_exactly(tmp_path):
    slow = {"algorithm": Walk(pause=20), "eval_every": 100}
    reference = train(tmp_path / "reference", 100, **slow).workdir
    workdir = tmp_path / "run"

    def press_ctrl_c():
        while not (workdir / "metrics.jsonl").exists() or not os.path.getsize(
            workdir / "metrics.jsonl"
        ):
            time.sleep(0.005)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=press_ctrl_c, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        train(workdir, 100, **slow)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert 0 < Checkpoints(workdir / "checkpoints" / "batch_0").latest_progress().iteration < 100
    assert jaxrl.load_result(workdir).runs[0].status == "unfinished"
    assert_same_run(train(workdir, 100, **slow).workdir, reference)


@pytest.mark.usefixtures("ctrl_c_enabled")
@pytest.mark.slow
def test_the_real_command_survives_kill_and_ctrl_c(tmp_path):
    def start(name):
        flags = "--algo=ppo --env=Hopper-v5 --num_seeds=2 --iterations=60 --eval_every=7"
        sizes = "--set=num_envs=16 --set=batch_size=256 --set=eval_episodes=2"
        return start_python(
            *f"-m jaxrl train {flags} {sizes} --workdir={name}".split(),
            cwd=tmp_path,
        )

    workdir = tmp_path / "broken"
    for number, status in ((signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130)):
        process = start("broken")
        next(line for line in process.stderr if line.startswith("step") and checkpoints(workdir))
        process.send_signal(number)
        assert "Traceback" not in process.communicate()[1]
        assert process.returncode == status
    for process in (start("broken"), start("unbroken")):
        errors = process.communicate()[1]
        assert process.returncode == 0, errors
    assert_same_run(workdir, tmp_path / "unbroken")
    _, returns = jaxrl.load_result(workdir).curve("train/return")
    assert np.mean(returns[-3:]) > 3 * returns[0]
    assert {path.name for path in tmp_path.iterdir()} == {"broken", "unbroken"}
