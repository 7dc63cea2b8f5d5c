"""A user's own file of tasks, from the command line."""

import json

import numpy as np
import pytest

import jaxrl
from jaxrl.experiments import cli

pytestmark = pytest.mark.usefixtures("unoptimized_programs")

TASKS = """
import jax.numpy as jnp, jaxrl, mujoco

MODEL = mujoco.MjModel.from_xml_string(
    "<mujoco><worldbody><body><joint name='j' type='slide'/><geom size='.1'/></body></worldbody>"
    "<actuator><motor joint='j' ctrlrange='-1 1'/></actuator></mujoco>"
)

def paying(wages=(1,), bonus=0):
    def reward(before, action, after):
        return jnp.float32(sum(wages) + bonus) * after.factors[0]

    return jaxrl.envs.MujocoTask(name="Paying", model=MODEL, reward=reward, episode_length=2)

def finished():
    return jaxrl.envs.make(paying(), solver="cg", physics="c")
"""
TINY = "--algo=ppo --iterations=1 --set=num_envs=2 --set=batch_size=64 --set=eval_episodes=1"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    (tmp_path / "my tasks.py").write_text(f"\ufeff{TASKS}", encoding="utf-8", newline="\r\n")
    monkeypatch.chdir(tmp_path)

    def run(line, task):
        flags = [f"--env=my tasks.py:{task}"] if task else []
        return cli.run([*line.split(), *flags]), capsys.readouterr()

    return run


def returns(printed):
    return [json.loads(line)["eval/return"] for line in printed.out.splitlines()]


@pytest.mark.slow
def test_a_functions_arguments_are_set_swept_recorded_and_used_again(command):
    train = f"train {TINY} --workdir=run --sweep=env.wages=[3],[3,4] --set=env.mass=2"
    assert command(f"{train} --set=env.bonus=10", "paying")[0] == 0
    assert [run.final["eval/return"] for run in jaxrl.load_result("run").runs] == [52, 68]
    status, printed = command(f"{train} --set=env.bonus=11", "paying")
    assert status == 2 and "bonus: 10 -> 11" in printed.err
    assert "--env=FILE.py:name" in command("train --workdir=run", None)[1].err
    assert command("train --workdir=run --sweep=env.wages=[1]", "paying")[0] == 0
    assert [run.final["eval/return"] for run in jaxrl.load_result("run").runs] == [52, 68, 44]
    score = "eval run --json --episodes=1"
    assert "--env=FILE.py:name" in command(score, None)[1].err
    np.testing.assert_allclose(returns(command(score, "paying")[1]), [52, 68, 44])
    np.testing.assert_allclose(
        returns(command(f"{score} --set=env.mass=1", "paying")[1]), [26, 34, 22]
    )
    assert "2 steps, with a return of 68" in command("play run --run=1 --size=16", "paying")[1].out


@pytest.mark.slow
def test_a_finished_environment_keeps_its_own_settings(command):
    assert (
        "has physics=c" in command(f"train {TINY} --workdir=run --physics=mjx", "finished")[1].err
    )
    assert command(f"train {TINY} --workdir=run", "finished")[0] == 0
    assert returns(command("eval run --json --episodes=1", "finished")[1]) == [2]
