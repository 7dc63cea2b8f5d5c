import numpy as np
import pytest

import jaxrl
from jaxrl import envs
from jaxrl.experiments import preset

pytestmark = pytest.mark.slow


def final_returns(task, physics, steps, seeds):
    algorithm = preset("ppo", task, hardware="cpu").algorithm
    env = envs.make(task, physics=physics)
    result = jaxrl.train(algorithm, env, steps=steps, seeds=range(seeds), eval_every=steps)
    returns = [run.final["eval/return"] for run in result.runs]
    print(task, physics, returns, result.timing)
    return returns


@pytest.mark.parametrize("physics", ["mjx", "warp"])
def test_the_accelerator_engines_learn_to_balance(physics):
    assert min(final_returns("CartpoleBalance", physics, 1_000_000, seeds=2)) >= 900


def test_the_cpu_preset_swings_up():
    assert np.median(final_returns("CartpoleSwingup", "c", 3_000_000, seeds=4)) >= 800


def test_the_cpu_preset_runs():
    assert np.mean(final_returns("CheetahRun", "c", 4_000_000, seeds=4)) >= 600
