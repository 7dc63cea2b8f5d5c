"""A full disk gives one line and harms nothing. The subprocesses show all of standard error."""

import contextlib
import itertools
import os
import re
import resource
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import pytest

import jaxrl
from jaxrl.core import files
from jaxrl.experiments import cli
from jaxrl.runner.compile import disk_cache
from tests.helpers import ROOT, checkpoints, cpu_only, snapshot, start_python
from tests.llm.helpers import CHECKPOINTS
from tests.storage.test_integrity import Talk

pytestmark = cpu_only

WALK = (
    f"train --algo={Talk.__module__}:Talk --env=tests.toys:Nothing --num_seeds=2 "
    "--set=size=3000 --eval_every=2 --noprogress --tensorboard"
)
LANGUAGE = "train --algo=sft --env=Sorting --set=eval_examples=2 --eval_every=2 --noprogress"
ONE_LINE = re.compile(r"jaxrl: Could not write (\S+): .*(No space left|File too large).*")


def train(flags, workdir, iterations):
    return cli.run([*flags.split(), f"--workdir={workdir}", f"--iterations={iterations}"])


def results_of(workdir):
    kept = ("metrics.jsonl", "samples.jsonl", "policies", "snapshots", "models", "tensorboard")
    found = {path.relative_to(workdir): x for path, x in snapshot(workdir).items()}
    return {path: content for path, content in found.items() if path.parts[0] in kept}


def extend_on_ever_larger_disks(flags, scratch, workdir, limited, sizes):
    """Until one is large enough. Each failure must leave a run that reads and continues."""
    first, unbroken = Path(scratch, "first"), Path(scratch, "unbroken")
    for folder, iterations in ((first, 2), (unbroken, 2), (unbroken, 4)):
        assert train(flags, folder, iterations) == 0
    for size in sizes:
        shutil.rmtree(workdir, ignore_errors=True)
        shutil.copytree(first, workdir)
        with limited(size):
            status = train(flags, workdir, 4)
        result = jaxrl.load_result(workdir)
        assert snapshot(checkpoints(workdir)[0]).values() and (workdir / "models/run_0").is_dir()
        if int(checkpoints(workdir)[-1].name) == 2:
            assert result.runs[0].steps == jaxrl.load_result(first).runs[0].steps
            old, new = (x / "policies/run_0.npz" for x in (first, workdir))
            assert old.read_bytes() == new.read_bytes()
        assert train(flags, workdir, 4) == 0 and results_of(workdir) == results_of(unbroken)
        if status == 0:
            return
    raise AssertionError("No disk was large enough.")


@contextlib.contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def with_a_size_limit(scratch):
    sizes = [0, 17_000, 10**6]
    flags = f"{WALK} --runs_at_once=2"
    extend_on_ever_larger_disks(flags, scratch, Path(scratch, "run"), files_of_at_most, sizes)


def on_a_small_disk(scratch, kind):
    """In a mount namespace of its own."""
    (disk := Path(scratch, "disk")).mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200m,nr_inodes=2k", "x", disk], check=True)

    @contextlib.contextmanager
    def leaving(free):
        (filler := disk / "filler").mkdir()
        if kind == "files":
            for index in range(os.statvfs(disk).f_ffree - free):
                (filler / str(index)).touch()
        else:
            (filler / "all").write_bytes(bytes(shutil.disk_usage(disk).free - 4096 * free))
        yield
        shutil.rmtree(filler)

    flags, sizes = WALK, range(0, 200, 1 if kind == "bytes" else 3)
    if kind == "language":
        flags, sizes = LANGUAGE, (2**x for x in itertools.count(5))
    extend_on_ever_larger_disks(flags, scratch, disk / "run", leaving, sizes)


def failed_files(process):
    errors = process.communicate()[1]
    assert process.returncode == 0, errors
    lines = [ONE_LINE.fullmatch(line) for line in errors.splitlines()]
    assert lines and all(lines), errors
    return " ".join(line[1] for line in lines)


def test_a_limit_on_the_size_of_files_gives_one_line(tmp_path):
    script = f"import {__name__} as tests; tests.with_a_size_limit({str(tmp_path)!r})"
    failed = failed_files(start_python("-c", script))
    assert "config.json" in failed and "checkpoints" in failed


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bytes", "files", "language"])
def test_a_disk_that_fills_at_any_point_gives_one_line(kind, tmp_path):
    private = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"]).returncode:
        pytest.skip("It needs a mount namespace.")
    script = f"import {__name__} as tests; tests.on_a_small_disk({str(tmp_path)!r}, {kind!r})"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = subprocess.Popen([*private, sys.executable, "-c", script], cwd=ROOT, **pipes)
    failed = failed_files(process)
    reached = {"bytes": ["config.json", "policies"], "files": [], "language": ["policies"]}
    assert all(name in failed for name in ("checkpoints", *reached[kind])), failed


def test_a_model_that_does_not_fit_leaves_nothing(tmp_path):
    model = jaxrl.llm.load_model(CHECKPOINTS / "llama")
    with pytest.raises(jaxrl.StorageError, match="File too large"), files_of_at_most(5_000):
        jaxrl.llm.save_model(tmp_path / "model", model)
    assert not list(tmp_path.iterdir())


def test_a_line_that_does_not_fit_is_not_left_in_a_log(tmp_path):
    files.append(path := tmp_path / "log", b"first\n")
    with pytest.raises(jaxrl.StorageError, match="File too large"), files_of_at_most(10):
        files.append(path, b"the second\n")
    assert path.read_bytes() == b"first\n"


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="It needs /dev/full.")
def test_output_that_does_not_fit_gives_one_line(monkeypatch, capsys):
    with Path("/dev/full").open("w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert cli.run(["--version"]) == 1
    assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.filterwarnings("error")
def test_the_cache_keeps_no_half_program_and_leaves_the_end_of_a_disk_free(tmp_path, monkeypatch):
    def compile_anew():
        with disk_cache.compilation_cache(tmp_path):
            assert jax.jit(lambda x: x * 3 + 1)(2) == 7
        return list(tmp_path.glob("*lambda*"))

    monkeypatch.setattr(disk_cache, "_SHORTEST_COMPILATION_SECONDS", 0.0)
    with files_of_at_most(100):
        assert compile_anew() == []
    with mock.patch.object(shutil, "disk_usage", return_value=mock.Mock(free=10**8)):
        assert compile_anew() == []
    (entry,) = compile_anew()
    os.truncate(entry, 100)
    assert compile_anew() == [entry] and entry.stat().st_size > 100
