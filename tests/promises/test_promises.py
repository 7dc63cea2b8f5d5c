"""A run directory of the release opens, acts and continues.

`format_1/ppo/` is a run directory that must never be made again. Its `expected.json` has the
command that wrote it, and what its policy did and scored then.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxrl
from jaxrl.experiments import cli
from tests.helpers import read_json, saved_arrays

STORED = Path(__file__).with_name("format_1") / "ppo"
EXPECTED = read_json(STORED / "expected.json")


def test_a_run_directory_of_format_1_opens_whole(tmp_path):
    result = jaxrl.load_result(STORED)
    assert [(run.seed, run.status, run.steps) for run in result.runs] == [
        (0, "ok", 256),
        (1, "ok", 256),
    ]
    assert result.curve(run=1)[1].tolist() == EXPECTED["curve"]
    assert "Pendulum-v1" in jaxrl.report(STORED, tmp_path / "report.html").read_text()


@pytest.mark.optimized  # As the stored returns were: a pendulum near the top amplifies rounding.
def test_a_policy_of_format_1_acts_and_scores_as_it_did():
    policy = jaxrl.load_policy(STORED / "policies/run_1.npz")
    np.testing.assert_allclose(policy(EXPECTED["observations"]), EXPECTED["actions"], atol=1e-5)
    returns = jaxrl.evaluate(policy, jaxrl.envs.make("Pendulum-v1"), episodes=4).returns
    np.testing.assert_allclose(returns, EXPECTED["returns"], rtol=1e-2)


@pytest.mark.usefixtures("unoptimized_programs")
def test_its_command_continues_from_its_checkpoint(tmp_path):
    workdir = shutil.copytree(STORED, tmp_path / "run")
    before = saved_arrays(workdir)
    assert (
        cli.run([*EXPECTED["command"].split()[1:], "--iterations=5", f"--workdir={workdir}"]) == 0
    )
    result = jaxrl.load_result(workdir)
    assert result.curve(run=1)[1][:-1].tolist() == EXPECTED["curve"]
    assert saved_arrays(workdir).keys() == before.keys()
    actions = result.policy(1)(EXPECTED["observations"])
    np.testing.assert_allclose(actions, EXPECTED["actions_after_5_iterations"], atol=1e-3)
