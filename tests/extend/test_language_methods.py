import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.core.metrics import as_tallies, to_numbers
from tests.extend.language_methods import BestOfN, ReinforceLoss, RunningBaseline
from tests.llm.helpers import KEY, LETTERS, SMALL_MODEL, LowTokens

pytestmark = pytest.mark.usefixtures("unoptimized_programs")

TASK = jaxrl.llm.TextTask(LETTERS)
SIZES = {"architecture": SMALL_MODEL, "batch_size": 4, "learning_rate": 0.03}
REINFORCE = jaxrl.GRPO(
    **SIZES, group_size=8, reward=RunningBaseline(base=LowTokens()), loss=ReinforceLoss()
)
BEST_OF_N = BestOfN(**SIZES, num_samples=8, reward=LowTokens())


def curves(algorithm, count=40):
    def step(state, iteration):
        state, metrics = algorithm.step(jax.random.fold_in(KEY, iteration), TASK, state, iteration)
        return state, as_tallies(metrics)

    algorithm.check(TASK)
    run = jax.jit(
        lambda: jax.lax.scan(step, algorithm.init(KEY, TASK), jnp.arange(count))[1],
        compiler_options={"xla_backend_optimization_level": 0},
    )
    tallies = jax.device_get(run())
    rows = [to_numbers(jax.tree.map(lambda x, k=k: x[k], tallies)) for k in range(count)]
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


@pytest.mark.slow(optimized=False)
def test_a_new_component_keeps_its_state_logs_its_metric_and_learns():
    found = curves(REINFORCE)
    rewards, baseline = found["train/reward"], found["baseline"]
    assert REINFORCE.label == "running_baseline+reinforce" and baseline[0] == 0
    np.testing.assert_allclose(baseline[1:], (baseline + rewards)[:-1] / 2, atol=1e-6)
    assert rewards[0] < -0.4 and rewards[-1] > -0.25


def test_a_new_trainer_imitates_its_best_samples():
    found = curves(BEST_OF_N)
    assert found["loss"][0] == pytest.approx(np.log(257), abs=0.1)
    assert found["train/reward"][0] < -0.4 and found["train/reward"][-1] > -0.25


@pytest.mark.slow
class TestReinforce(jaxrl.testing.Conformance):
    algorithm, problem = REINFORCE, TASK


@pytest.mark.slow
class TestBestOfN(jaxrl.testing.Conformance):
    algorithm, problem = BEST_OF_N, TASK
