import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import envs
from jaxrl.experiments import preset

pytestmark = pytest.mark.slow


def final_returns(task, physics, steps, seeds, name="ppo"):
    algorithm = preset(name, task, hardware="cpu").algorithm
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


@pytest.mark.parametrize("name", ["sac", "td3", "mfpo"])
def test_the_off_policy_presets_swing_the_pendulum_up(name):
    steps = preset(name, "Pendulum-v1", hardware="cpu").steps
    assert np.median(final_returns("Pendulum-v1", "c", steps, seeds=4, name=name)) >= -200


@pytest.mark.parametrize("name", ["shac", "rfo"])
def test_the_short_horizon_presets_swing_up(name):
    assert np.median(final_returns("CartpoleSwingup", "c", 300_000, seeds=3, name=name)) >= 750


@pytest.mark.parametrize("physics", ["mjx"])
def test_gradients_through_an_accelerator_engine_learn_to_balance(physics, caplog):
    assert min(final_returns("CartpoleBalance", physics, 100_000, seeds=1, name="shac")) >= 900
    assert "NaN" not in caplog.text  # Near rest, MJX's line search has no finite gradient.


@pytest.mark.parametrize("name", ["gorl", "gorl_sac"])
def test_gorl_swings_the_pendulum_up_through_all_its_stages(name):
    steps = preset(name, "Pendulum-v1", hardware="cpu").steps
    assert np.median(final_returns("Pendulum-v1", "c", steps, seeds=3, name=name)) >= -250


@pytest.mark.parametrize("task", sorted(set(envs.names()) - {"CartPole-v1", "CueRecall"}))
def test_every_off_policy_preset_traces_on_every_continuous_task(task):
    env, key = envs.make(task, physics="c"), jax.random.key(0)

    def use(algorithm):
        state, _ = algorithm.step(key, env, algorithm.init(key, env), 0)
        return algorithm.evaluate(key, env, state)

    for name in ("sac_caps", "td3_pave", "mfpo"):
        algorithm = preset(name, task, hardware="cpu").algorithm
        algorithm.check(env)
        assert jax.eval_shape(use, algorithm)["eval/smoothness"].shape == ()


@pytest.mark.parametrize(("name", "low", "high"), [("ppo_delta", 0.95, 1), ("ppo", 0.15, 0.35)])
def test_only_a_memory_recalls_the_cue(name, low, high):
    returns = final_returns("CueRecall", "c", 2_000_000, seeds=3, name=name)
    assert low <= np.median(returns) <= high


def exploitabilities(name, task, seeds):
    found = preset(name, task, hardware="cpu")
    result = jaxrl.train(found.algorithm, envs.make(task), iterations=found.iterations, seeds=seeds)
    curves = np.array([result.curve("eval/exploitability", run.run)[1] for run in result.runs])
    print(name, task, curves[:, [0, -1]], result.timing)
    return np.median(curves[:, 0]), np.median(curves[:, -1])


def test_rspg_solves_the_linear_quadratic_game_in_200_iterations():
    assert preset("rspg", "LinearQuadratic").iterations == 200
    first, last = exploitabilities("rspg", "LinearQuadratic", range(5))
    assert first == pytest.approx(2280, rel=0.05) and last < 60


@pytest.mark.parametrize("name", ["spg", "ippo", "rippo", "momd"])
def test_the_other_learners_lose_most_of_their_exploitability(name):
    first, last = exploitabilities(name, "LinearQuadratic", [0])
    assert last < first / 5
