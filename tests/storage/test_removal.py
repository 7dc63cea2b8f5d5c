"""`overwrite` removes jaxrl's own files, as late as it can, and nothing else."""

import os
import shutil
import threading
from pathlib import Path

import pytest

import jaxrl
from jaxrl.storage.directory import RunDirectory
from jaxrl.storage.removal import Removal
from tests.helpers import snapshot
from tests.promises import stored
from tests.toys import Nothing, Walk

PROBLEM = Nothing()


def train(workdir, algorithm=None, **options):
    options = {"iterations": 2, "eval_every": 2, "runs_at_once": 1, "progress": False} | options
    return jaxrl.train(algorithm or Walk(), PROBLEM, workdir=workdir, **options)


def overwrite(workdir, algorithm=None, **options):
    return train(workdir, algorithm or Walk(learning_rate=2), overwrite=True, **options)


def names(workdir):
    return {path.relative_to(workdir) for path in workdir.rglob("*")}


def write(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("mine")
    return path


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return train(tmp_path_factory.mktemp("old"), seeds=[0, 1], iterations=4, keep_best=True).workdir


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    return overwrite(tmp_path_factory.mktemp("fresh") / "new")


@pytest.fixture
def old(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def test_it_leaves_a_fresh_run_and_says_what_it_removed(old, fresh, caplog):
    for name in ("models/run_1/model.safetensors", "diverged/policies/run_3.npz", "wandb.json"):
        write(old / name)
    (old / "config.json").write_text((old / "config.json").read_text().replace("1.0", "7.0"))
    result = overwrite(old)
    assert result.runs == fresh.runs and names(old) == names(fresh.workdir) and not result.warnings
    assert "removing 2 runs of walk on Nothing" in caplog.text
    assert "config.json, best/, checkpoints/, diverged/, metrics.jsonl, models/" in caplog.text


@pytest.mark.parametrize("name", ["sft", "sft_lora", "rspg", "sac_stopped"])
def test_nothing_is_left_of_any_familys_files(name, tmp_path):
    stored.unpack(stored.archives()[f"format_1/{name}"], tmp_path)
    Removal(RunDirectory(tmp_path / "run")).replace_by({})
    assert {path.name for path in names(tmp_path / "run")} == {".lock", "config.json"}


def test_the_users_files_stay(old):
    own = ["notes.txt", "report.html", "policies/run_0_good.npz", "policies/run_0.onnx"]
    own += ["checkpoints/batch_1/why.txt", "models/base/config.json", "tensorboard/run_0/mine"]
    paths = [write(old / name) for name in (*own, "wandb/offline/log", "other/summary.json")]
    overwrite(old)
    assert [path.read_text() for path in paths] == ["mine"] * len(paths)
    assert not (old / "policies/run_1.npz").exists()


def test_a_link_is_removed_or_left_but_never_followed(old, tmp_path):
    outside = write(tmp_path / "outside/4/data").parents[1]
    (old / "checkpoints/batch_1/9").symlink_to(outside)
    (old / "checkpoints/batch_1/4/state/more").symlink_to(outside)
    (old / "policies/run_5.npz").symlink_to(outside / "4/data")
    (old / "tensorboard").symlink_to(outside)
    overwrite(old)
    assert (outside / "4/data").read_text() == "mine" and (old / "tensorboard").is_symlink()
    assert not (old / "checkpoints/batch_1").exists()


def _link_checkpoints(old):
    (old / "checkpoints").symlink_to((old / "checkpoints").rename(old.parent / "scratch"))


class Reading(Walk):
    data: str = ""


class Untraceable(Walk):
    def evaluate(self, key, problem, state):
        raise jaxrl.ConfigError("It cannot be evaluated.")


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (_link_checkpoints, "checkpoints is a link"),
        (lambda old: write(old / "models/run_0/README.md"), "did not write .*README.md"),
        (lambda old: (old / "config.json").write_text('{"a": 1}'), "not written by jaxrl"),
        (lambda old: (old / "config.json").unlink(), "no config.json"),
        (lambda old: {"sweep": {"size": [0]}}, "size=0"),
        (lambda old: {"max_memory_gb": 1e-9}, "max_memory_gb"),
        (lambda old: {"algorithm": Untraceable()}, "cannot be evaluated"),
        (lambda old: {"algorithm": Reading(data=str(old / "metrics.jsonl"))}, "would remove"),
        (lambda old: {"init_from": old}, "must lie outside"),
        (lambda old: {"init_from": old / "best/policies/run_0.npz"}, "must lie outside"),
    ],
)
def test_a_refusal_removes_nothing(prepare, message, old):
    options = found if isinstance(found := prepare(old), dict) else {}
    before = snapshot(old.parent)
    with pytest.raises(jaxrl.JaxrlError, match=message):
        overwrite(old, **options)
    assert snapshot(old.parent) == before


def test_it_respects_the_lock(old):
    before = snapshot(old)
    with RunDirectory.locked(old), pytest.raises(jaxrl.StorageError, match="Another process"):
        overwrite(old)
    assert snapshot(old) == before


def test_it_needs_a_workdir():
    with pytest.raises(jaxrl.ConfigError, match="overwrite=True needs a workdir"):
        overwrite(None)


def test_a_kill_at_any_point_leaves_the_old_run_or_none_of_it(old, fresh, tmp_path, monkeypatch):
    """Copies the directory before every rename and removal, up to the new run's first log."""
    copies, runs = [], jaxrl.load_result(old).runs

    def copy_first(function):
        def wrapped(path, *arguments, **options):
            is_ours = threading.current_thread() is threading.main_thread() and not options
            if is_ours and Path(path).is_relative_to(old) and not is_over:
                copies.append(shutil.copytree(old, tmp_path / f"copy{len(copies)}"))
            is_over.extend(x for x in arguments if x == old / "metrics.jsonl")
            return function(path, *arguments, **options)

        return wrapped

    with monkeypatch.context() as patch:
        is_over = []
        for module, name in ((os, "replace"), (os, "unlink"), (shutil, "rmtree")):
            patch.setattr(module, name, copy_first(getattr(module, name)))
        overwrite(old)
    assert jaxrl.load_result(copies[0]).runs == runs
    halfway = [copy for copy in copies if not (copy / "config.json").exists()]
    assert len(halfway) > 8
    for copy in halfway:
        with pytest.raises(jaxrl.StorageError, match="give --overwrite"):
            train(copy, seeds=[0, 1], iterations=4)
    for copy in copies[::3]:
        assert overwrite(copy).runs == fresh.runs and names(copy) == names(fresh.workdir)
    assert train(copies[-1], Walk(learning_rate=2)).runs == fresh.runs
