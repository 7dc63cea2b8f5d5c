import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

ROOT = Path(__file__).resolve().parent.parent

cpu_only = pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="Only a CPU promises equal bits."
)


def start_python(*arguments, env=None, **options):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path, **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def run_python(*arguments, **options):
    """Runs a new interpreter, which must succeed; returns what it printed."""
    process = start_python(*arguments, **options)
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    return output


def checkpoints(workdir, batch=0):
    folder = workdir / "checkpoints" / f"batch_{batch}"
    return sorted((path for path in folder.glob("*") if path.name.isdigit()), key=_iteration)


def _iteration(path):
    return int(path.name)


def saved_arrays(workdir, batch=0):
    """The newest checkpoint, as Orbax alone reads it."""
    return ocp.PyTreeCheckpointer().restore(checkpoints(workdir, batch)[-1] / "state")


def snapshot(workdir):
    files = (path for path in workdir.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in files}


def read_json(path):
    return json.loads(path.read_text())


def assert_trees_equal(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def assert_trees_close(actual, expected, atol):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 0, atol), actual, expected)
