"""Pretraining on a mesh, in one process and across two, beside the same run on one device."""

import json

import pytest

import jaxrl
from tests.helpers import cpu_only, run_python
from tests.llm.pretraining.test_trainer import HYBRID, SMALL, train
from tests.llm.training.test_hosts import TAKE_PART, assert_close_runs, ends, start_both

pytestmark = [cpu_only, pytest.mark.slow(optimized=False)]


def trained(folder, mesh=None, distributed=False):
    """Neither the passes nor the mesh divide its batch."""
    algorithm = SMALL.replace(architecture=HYBRID, batch_size=5, micro_batch_size=4, mesh=mesh)
    algorithm = algorithm.replace(learning_rate=1e-3, eval_bytes=30)
    return train(algorithm, workdir=folder, keep_best=True, distributed=distributed).metrics


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    trained(folder := tmp_path_factory.mktemp("alone"))
    return folder


def test_four_devices_train_as_one_does(alone, tmp_path):
    script = f"import {__name__} as tests; tests.trained({str(tmp_path)!r}, (2, 2))"
    env = {"JAX_NUM_CPU_DEVICES": "4", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    run_python("-c", script, env=env)
    assert_close_runs(tmp_path, alone)


def test_two_processes_train_as_one_does(alone, tmp_path):
    arguments = {"folder": str(run := tmp_path / "run"), "mesh": (2, 1), "distributed": True}
    script = TAKE_PART.replace(start_both.__module__, __name__)
    statuses, errors = ends(start_both("-c", script, "trained", tmp_path, json.dumps(arguments)))
    assert statuses == [0, 0], "\n".join(errors)
    assert_close_runs(run, alone)
    best, expected = (jaxrl.load_result(x).runs[0].best for x in (run, alone))
    assert best == pytest.approx(expected, rel=1e-4)
