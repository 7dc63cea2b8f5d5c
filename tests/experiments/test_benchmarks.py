import sys

import pytest

import jaxrl
from jaxrl.experiments import cli
from jaxrl.experiments.benchmarks import ppo_speed
from jaxrl.experiments.benchmarks.workers import Worker
from tests.helpers import read_json


def test_rates_and_ratios_come_from_paired_rounds():
    task = {
        "settings": {"task": "A", "iterations": 10, "ppo": {"num_envs": 20, "unroll_length": 5}},
        "jaxrl": {"round_seconds": [1, 2, 4], "first_update_seconds": 5},
        "engine": {"round_seconds": [0.5, 0.5, 1]},
        "brax": {"round_seconds": [3, 10, 8], "first_update_seconds": 60},
    }
    sweep = {"seeds": 8, "runs_at_once": 4, "steps_per_second": 12345, "host_bytes": 2 * 10**9}
    text = ppo_speed.tables({"tasks": [task], "sweeps": [{**sweep, "device_bytes": None}]})
    for cells in ("second | 500 |", "| 125 |", "| 25% |", "3.0× (2.0 to 5.0)", "12.0× sooner"):
        assert cells in text
    assert "| 8 | 4 | 12,300 | 2 GB |" in text


def test_a_worker_that_fails_says_why():
    worker = Worker([sys.executable, "-c", "raise SystemExit('no brax here')"], {})
    with pytest.raises(jaxrl.JaxrlError, match="stopped:\nno brax here"):
        worker.time_round()
    worker.close()


@pytest.mark.slow
@pytest.mark.parametrize("physics", ["c", "mjx"])
def test_the_speed_benchmark_runs(physics, tmp_path):
    flags = f"--quick --nopeers --env=CartpoleBalance --physics={physics}"
    assert cli.run([*f"bench ppo {flags}".split(), f"--out={tmp_path / 'out.json'}"]) == 0
    results = read_json(tmp_path / "out.json")
    (task,) = results["tasks"]
    assert 0 < task["engine"]["round_seconds"][0] < task["jaxrl"]["first_update_seconds"]
    assert [sweep["runs_at_once"] for sweep in results["sweeps"]] == [1, 2]
