import signal
import time

import filelock
import pytest

import jaxrl
from jaxrl.experiments.comparison import training
from jaxrl.experiments.comparison.conditions import Options
from jaxrl.experiments.papers.tsrl import reproduction as tsrl
from tests.helpers import start_python

pytestmark = pytest.mark.usefixtures("unoptimized_programs")


SIDE_BY_SIDE = """
import sys, pathlib, jaxrl
from jaxrl.experiments.comparison.conditions import Options, compare
from jaxrl.experiments.comparison.training import train
ppo = jaxrl.PPO(num_envs=4, unroll_length=8, batch_size=16, learning_rate=1e-3)
conditions = compare("FourGoals", {"fine": ppo}, int(sys.argv[2]), 1)
conditions += compare("FourGoals", {"blown up": ppo.replace(learning_rate=1e30)}, 999, 1)
options = Options(scale="cpu", workdir=pathlib.Path(sys.argv[1]), tasks=("FourGoals",), physics="c")
print([result.runs[0].status for _, result in train(conditions, options)])
"""


@pytest.mark.slow
@pytest.mark.usefixtures("ctrl_c_enabled")
def test_conditions_side_by_side_save_when_stopped_and_may_diverge(tmp_path):
    process = start_python("-c", SIDE_BY_SIDE, tmp_path, 10**10)
    logs = [tmp_path / "FourGoals" / name / "metrics.jsonl" for name in ("fine", "blown_up")]
    while not (logs[0].exists() and logs[0].stat().st_size) and process.poll() is None:
        time.sleep(0.2)
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in process.communicate()[1]
    (run,) = jaxrl.load_result(logs[0].parent).runs
    assert run.status == "unfinished" and run.steps > 0

    process = start_python("-c", SIDE_BY_SIDE, tmp_path, 10**10)
    config = logs[0].with_name("config.json")
    written = config.stat().st_mtime_ns
    while config.stat().st_mtime_ns == written and process.poll() is None:
        time.sleep(0.2)
    process.kill()
    process.communicate()
    with filelock.FileLock(config.with_name(".lock"), timeout=60):  # The orphan stops by itself.
        (run,) = jaxrl.load_result(logs[0].parent).runs

    output, errors = start_python("-c", SIDE_BY_SIDE, tmp_path, run.steps + 64).communicate()
    assert output == "['ok', 'diverged']\n" and "Every run diverged" in errors
    errors = start_python("-c", SIDE_BY_SIDE, tmp_path, 1).communicate()[1]
    assert "JaxrlError: FourGoals: fine: " in errors


@pytest.mark.slow
def test_a_condition_in_its_own_process_may_have_a_part_that_its_reproduction_defines(tmp_path):
    condition = tsrl.conditions("smoke")[0].replace(steps=1, num_seeds=1)
    options = Options(scale="cpu", workdir=tmp_path, tasks=(condition.task,), physics="c")
    training._train_side_by_side([condition], options, 1)
    result = jaxrl.load_result(condition.directory(tmp_path))
    assert result.runs[0].status == "ok" and 0 <= result.runs[0].final["eval/quality"] <= 1
