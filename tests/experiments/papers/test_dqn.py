import numpy as np
import pytest

import jaxrl
from jaxrl import envs
from jaxrl.experiments import preset


@pytest.mark.slow
def test_the_preset_balances_the_pole():
    """An untrained policy lasts about 10 steps, and a random one about 22."""
    found = preset("dqn", "CartPole-v1", hardware="cpu")
    result = jaxrl.train(
        found.algorithm, envs.make("CartPole-v1"), steps=found.steps, seeds=range(4)
    )
    best = [max(result.curve("eval/return", run.run)[1]) for run in result.runs]
    assert np.median(best) >= 450
    assert np.median([run.final["eval/return"] for run in result.runs]) >= 150
