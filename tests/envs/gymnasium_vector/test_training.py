"""Gymnasium's environments through the runner and the command line."""

import functools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import psutil
import pytest
from gymnasium import spaces

import jaxrl
from jaxrl import envs
from jaxrl.core import hardware, trees
from jaxrl.envs.gymnasium_vector.pool import POOL
from jaxrl.experiments import cli, preset
from jaxrl.experiments.presets.registry import ALGORITHMS
from tests.envs.gymnasium_vector import toys

slow = pytest.mark.slow(optimized=False)
ROOT = Path(__file__).parents[3]
SMALL_PPO = "--algo=ppo --set=num_envs=4 --set=unroll_length=8 --set=batch_size=16 --noprogress"


def command(line):
    return cli.run(line.split())


@slow
def test_a_sweep_from_a_file_continues_bit_for_bit_and_is_scored_played_and_exported(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    Path("walks.py").write_text(source := Path(toys.__file__).read_text())
    task = "--env=walks.py:GlobalWalk"
    train = (
        f"train {SMALL_PPO} {task} --set=env.episode_length=20 --set=decay_steps=0 --num_seeds=2 "
        "--sweep=learning_rate=0.001,0.01 --eval_every=2"
    )
    assert command(f"{train} --iterations=4 --workdir=whole") == 0
    assert command(f"{train} --iterations=2 --workdir=broken") == 0
    POOL.close()
    assert command(f"{train} --iterations=4 --workdir=broken") == 0
    assert Path("broken/metrics.jsonl").read_text() == Path("whole/metrics.jsonl").read_text()
    runs = jaxrl.load_result("broken").runs
    assert len({run.final["eval/return"] for run in runs}) == 4
    assert not any(any(run.nonfinite.values()) for run in runs)

    capsys.readouterr()
    assert command(f"eval broken {task} --episodes=3 --json") == 0
    scored = json.loads(capsys.readouterr().out.splitlines()[0])
    assert command(f"play broken {task} --out=a.gif --size=16") == 0
    assert f"return of {scored['returns'][0]:.5g}" in capsys.readouterr().out
    assert command(f"export broken {task} --out=policy.onnx") == 0

    Path("walks.py").write_text(source.replace("-abs(self.seen[0])", "abs(self.seen[0])"))
    assert command(f"{train} --iterations=6 --workdir=broken") == 2
    assert "step has changed" in capsys.readouterr().err


@pytest.mark.slow
def test_ppo_learns_a_named_task_which_is_scored_by_its_directory_alone(tmp_path, capsys):
    task = "--env=gymnasium/gymnasium.envs:CartPole-v1 --set=env.episode_length=200"
    assert command(f"train --algo=ppo {task} --steps=100000 --workdir={tmp_path}") == 0
    _, returns = jaxrl.load_result(tmp_path).curve()
    assert returns[0] < 100 and returns[-1] > 180
    capsys.readouterr()
    assert command(f"eval {tmp_path} --episodes=8 --json") == 0
    assert 180 < json.loads(capsys.readouterr().out)["eval/return"] <= 200


def echo_for(name):
    options = {} if name == "dqn" else {"action_space": spaces.Box(-1, 1, (2,))}
    if ALGORITHMS[name].paper == "pamd":
        frame = np.ones((16, 16, 3), np.uint8)
        options |= {"observation_space": spaces.Box(0, 255, frame.shape, np.uint8), "shown": frame}
    env = envs.make(toys.Echo, episode_length=3, **options)
    return preset(name, env).algorithm, env


@slow
def test_every_model_free_algorithm_accepts_one_and_keeps_its_episodes():
    for name in (k for k, x in ALGORITHMS.items() if x.family == "control" and x.paper != "rfo"):
        algorithm, env = echo_for(name)
        algorithm.check(env)
        state = jax.eval_shape(functools.partial(algorithm.init, problem=env), jax.random.key(0))
        leaves = trees.named_leaves(state).items()
        assert [x.shape[1] for k, x in leaves if k.endswith("env_state.actions")] == [3], name


@slow
@pytest.mark.parametrize("name", ["cvar_dqn", "pixel_sac"])
def test_those_that_use_it_outside_the_collector_train(name):
    [run] = jaxrl.train(*echo_for(name), iterations=1, progress=False).runs
    assert run.final["eval/episode_length"] == 3 and not any(run.nonfinite.values())


def test_an_accelerator_starts_from_the_presets_of_a_cpu():
    with hardware.targeting("gpu"):
        tasks = "gymnasium/Acrobot-v1", toys.Walk, "brax/ant"
        assert [preset("ppo", task).algorithm.num_envs for task in tasks] == [128, 128, 2048]


@slow
@pytest.mark.parametrize(
    ("how", "signals", "said"),
    [
        ("raise", [], "the arm is stuck"),
        ("hang", [signal.SIGINT] * 2, "KeyboardInterrupt"),
        ("hang", [signal.SIGKILL], ""),
    ],
)
def test_a_script_without_a_guard_leaves_no_process(how, signals, said, tmp_path, ctrl_c_enabled):
    (script := tmp_path / "script.py").write_text(f"""
import sys
import jaxrl
from tests.envs.gymnasium_vector import toys
class Mine(toys.Fragile): pass
env = jaxrl.envs.make(Mine, how={how!r}, episode_length=3)
print("made", flush=True)
sys.stdin.readline()
jaxrl.train(jaxrl.PPO(num_envs=2, unroll_length=2, batch_size=4), env, iterations=1, progress=False)
""")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, script], text=True, env=environment, **pipes) as child:
        try:
            assert child.stdout.readline() == "made\n"
            workers = psutil.Process(child.pid).children()
            print(file=child.stdin, flush=True)
            if signals:
                assert any("hanging" in line for line in child.stderr)
            for number in signals:
                child.send_signal(number)
                psutil.wait_procs(workers, timeout=1)
            # The workers hold standard error too, so this waits for every one of them.
            output, errors = child.communicate(timeout=200)
        finally:
            child.kill()
    assert workers and child.returncode and said in errors and not output
