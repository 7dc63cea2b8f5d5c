"""On an accelerator, evaluation takes at most a tenth of a run's sequential steps."""

import functools
import itertools

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import envs
from jaxrl.core import hardware
from jaxrl.experiments import preset
from jaxrl.experiments.presets import ALGORITHMS
from jaxrl.rl import evaluation
from jaxrl.runner.plan.budget import Budget
from tests.toys import Clock

FAMILIES = ("control", "tabular", "mean_field")


@pytest.fixture
def on_accelerator(monkeypatch):
    monkeypatch.setattr(hardware, "platform", lambda: "gpu")


@functools.cache
def problem_of(task, action_repeat):
    pixels = action_repeat and envs.Pixels(size=8, action_repeat=action_repeat, blank=True)
    return envs.make(task, pixels=pixels)


def evaluations(algorithm, problem, steps=None, iterations=None, eval_every=None):
    budget = Budget(steps=steps, iterations=iterations, eval_every=eval_every)
    schedule = budget.schedule(algorithm, problem)
    points = [*range(0, schedule.iterations, schedule.period), schedule.iterations]
    return [x for x in points if schedule.evaluates_at(x)], points


def share(algorithm, problem, **budget):
    evaluated, points = evaluations(algorithm, problem, **budget)
    assert evaluated[-1] == points[-1] and len(points) > min(10, points[-1]) - 2
    cost = len(evaluated) * algorithm.evaluation_cost(problem)
    return cost / (cost + points[-1])


@pytest.mark.parametrize("family", FAMILIES)
def test_every_accelerator_preset_keeps_to_a_tenth(family, monkeypatch):
    names, runs = [name for name, x in ALGORITHMS.items() if x.family == family], {}
    for name, task in itertools.product(names, envs.names(family)):
        try:
            found = preset(name, task, hardware="accelerator")
        except jaxrl.ConfigError:
            continue  # It needs continuous actions, or a camera.
        runs[name, task] = found, problem_of(task, found.pixels and found.pixels.action_repeat)
    monkeypatch.setattr(hardware, "platform", lambda: "gpu")
    shares = {key: share(x.algorithm, task, steps=x.steps) for key, (x, task) in runs.items()}
    assert {name for name, _ in shares} == set(names)
    assert {key: x for key, x in shares.items() if not 0 < x <= 0.1} == {}


def test_any_budget_keeps_to_a_tenth_or_is_evaluated_only_at_its_end(on_accelerator):
    ppo, env = jaxrl.PPO(unroll_length=16), Clock(episode_length=100)
    for iterations in range(1, 1500):
        evaluated, _ = evaluations(ppo, env, iterations=iterations)
        assert share(ppo, env, iterations=iterations) <= 0.1 or evaluated == [iterations]
    assert len(evaluated) == 21


def test_a_cpu_and_a_chosen_period_evaluate_at_every_logging_point(monkeypatch):
    ppo, env = jaxrl.PPO(), Clock(episode_length=1000)
    monkeypatch.setattr(hardware, "platform", lambda: "cpu")
    assert evaluations(ppo, env, iterations=40)[0] == list(range(0, 41, 2))
    monkeypatch.setattr(hardware, "platform", lambda: "gpu")
    assert evaluations(ppo, env, iterations=40, eval_every=15)[0] == [0, 15, 30, 40]


@pytest.mark.parametrize("name", ["ppo", "ppo_gru", "td3", "mfpo", "gorl_sac", "shac", "cvar_dqn"])
def test_the_stated_cost_is_that_of_the_episodes_played(name, monkeypatch):
    env, played = envs.make("FourGoals"), []
    algorithm = preset(name, "FourGoals", hardware="cpu").algorithm
    play_one = evaluation._play_one
    monkeypatch.setattr(evaluation, "_play_one", lambda *x: played.append(1) or play_one(*x))
    jax.eval_shape(lambda k: algorithm.evaluate(k, env, algorithm.init(k, env)), jax.random.key(0))
    steps = getattr(algorithm, "learner", algorithm).unroll_length
    assert algorithm.evaluation_cost(env) == len(played) * env.episode_length / steps


@pytest.mark.slow(optimized=False)
def test_training_is_logged_and_reported_between_evaluations(on_accelerator, tmp_path):
    ppo = jaxrl.PPO(num_envs=2, unroll_length=5, batch_size=10, num_epochs=1, eval_episodes=1)
    result = jaxrl.train(ppo, Clock(), iterations=20, seeds=range(2), workdir=tmp_path / "run")
    np.testing.assert_array_equal(result.curve("eval/return"), [[90, 200], [5, 5]])
    np.testing.assert_array_equal(result.curve("train/return")[0], range(10, 201, 10))
    assert [run.final["eval/return"] for run in result.runs] == [5, 5]
    assert result.plot().axes[0].lines[0].get_xdata().tolist() == [90, 200]
