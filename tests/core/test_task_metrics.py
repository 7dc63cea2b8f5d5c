"""Reward terms and metrics, from a task's step to the log."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.core import host_waits
from jaxrl.core.environment import check_environment
from jaxrl.core.metrics import as_tallies, to_numbers
from jaxrl.envs.action_repeat import repeat_action
from jaxrl.rl import collector
from tests.toys import Constant

POLICY = Constant(action=jnp.zeros(1))


class Counter(jaxrl.Environment):
    """An episode lasts 2 or 4 steps. Step t pays t and costs 1, and `even` is NaN at odd steps."""

    action_space = jaxrl.Box(low=(-1.0,), high=(1.0,))
    episode_length = 4

    def reset(self, key):
        length = jnp.where(jax.random.bernoulli(key), 2.0, 4.0)
        return jnp.array([0.0, length]), jnp.zeros(1)

    def step(self, key, state, action):
        time, length = state[0] + 1, state[1]
        metrics = {"time": time, "even": jnp.where(time % 2, jnp.nan, time), "never": jnp.nan}
        return jnp.array([time, length]), jaxrl.TimeStep(
            observation=jnp.zeros(1),
            reward={"pay": time, "cost": -1},
            terminated=time == length,
            metrics=metrics | {"size": jnp.linalg.norm(action)},
        )


def expected(lengths):
    short = np.asarray(lengths) == 2
    by_length = {
        "reward/pay": (3, 10),
        "reward/cost": (-2, -4),
        "total/time": (3, 10),
        "mean/time": (1.5, 2.5),
        "total/even": (2, 6),
        "mean/even": (2, 3),
    }
    return {name: np.where(short, *values) for name, values in by_length.items()}


@pytest.mark.parametrize("in_blocks", [False, True])
def test_training_averages_over_whole_episodes_across_rollouts(in_blocks, monkeypatch):
    monkeypatch.setattr(host_waits, "branches_wait", lambda: in_blocks)
    monkeypatch.setattr(collector, "_OPERATIONS_OF_A_CHEAP_RESET", 0)

    @jax.jit
    def second_rollout(key):
        slots = collector.init_slots(key, Counter(), POLICY, 16, stagger=False)
        slots = collector.collect(key, Counter(), POLICY, slots, 1)[0]
        return collector.collect(key, Counter(), POLICY, slots, 8)[1:]

    rollout, metrics = second_rollout(jax.random.key(0))
    logged = to_numbers(as_tallies(metrics))
    lengths = np.asarray(rollout.reward + 1)[np.asarray(rollout.ended)]
    assert set(lengths) == {2, 4}
    for name, values in expected(lengths).items():
        assert logged[f"train/{name}"] == pytest.approx(values.mean())
    terms = logged["train/reward/pay"] + logged["train/reward/cost"]
    assert terms == pytest.approx(logged["train/return"])
    assert "train/mean/never" not in logged and logged["nonfinite/transitions"] == 0


def test_evaluation_gives_each_episode_and_ignores_steps_after_its_end():
    played = jaxrl.evaluate(POLICY, Counter(), episodes=12)
    assert set(played.lengths) == {2, 4}
    for name, values in expected(played.lengths).items():
        np.testing.assert_array_equal(played.metrics[name], values)
    assert np.isnan(played.metrics["mean/never"]).all()


def test_an_episode_that_fails_has_no_metrics():
    class Breaking(Counter):
        def step(self, key, state, action):
            state, outcome = super().step(key, state, action)
            return state, outcome.replace(reward=jnp.where(state[0] == 3, jnp.nan, outcome.reward))

    played = jaxrl.evaluate(POLICY, Breaking(), episodes=12)
    assert 0 < played.nonfinite.sum() < 12
    np.testing.assert_array_equal(
        played.metrics["total/time"], np.where(played.nonfinite, np.nan, 3)
    )


def test_the_terms_add_up_to_the_return_after_wrappers_change_the_reward():
    class Shaped(Counter):
        def step(self, key, state, action):
            state, outcome = super().step(key, state, action)
            doubled = outcome.replace(reward=2 * outcome.reward)
            return state, doubled.replace(reward=doubled.reward - 5)

    played = jaxrl.evaluate(POLICY, Shaped(), episodes=12)
    terms = [played.metrics[f"reward/{name}"] for name in ("pay", "cost", "adjustment")]
    np.testing.assert_array_equal(terms[2], np.where(played.lengths == 2, 1 - 10, 6 - 20))
    np.testing.assert_array_equal(sum(terms), played.returns)


def test_a_repeated_action_keeps_the_totals_and_means_of_single_steps():
    class Repeated(Counter):
        def step(self, key, state, action):
            state, outcome = repeat_action(super().step, key, state, action, 3)
            return state, outcome.replace(observation=jnp.zeros(1))

    played = jaxrl.evaluate(POLICY, Repeated(), episodes=12)
    for name, values in expected(2 * played.lengths).items():
        np.testing.assert_array_equal(played.metrics[name], values)


def test_a_metric_without_a_derivative_does_not_spoil_gradients():
    def objective(action):
        key, policy = jax.random.key(0), Constant(action=action)
        slots = collector.init_slots(key, Counter(), policy, 2, stagger=False)
        slots, rollout, _ = collector.collect(key, Counter(), policy, slots, 3)
        return rollout.action.sum() + 0 * slots.episode.task_totals["metric/size"].total.sum()

    np.testing.assert_array_equal(jax.jit(jax.grad(objective))(jnp.zeros(1)), [6])


def test_a_checkpoint_without_totals_leaves_the_episodes_under_way_out(tmp_path):
    def task(logs):
        class Steady(Counter):
            def reset(self, key):
                return jnp.array([0.0, 4.0]), jnp.zeros(1)

            def step(self, key, state, action):
                state, outcome = super().step(key, state, action)
                return state, outcome if logs else outcome.replace(reward_terms={}, metrics={})

        return Steady()

    ppo = jaxrl.PPO(num_envs=1, unroll_length=3, batch_size=3, num_epochs=1, eval_episodes=1)
    settings = {"workdir": tmp_path, "eval_every": 1, "progress": False}
    jaxrl.train(ppo, task(False), iterations=1, **settings)
    rows = jaxrl.train(ppo, task(True), iterations=3, assume_unchanged=True, **settings).metrics
    assert [row.get("train/return") for row in rows] == [None, None, 6, 6]
    assert [row.get("train/reward/pay") for row in rows] == [None, None, None, 10]
    assert rows[-1]["eval/mean/time"] == 2.5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metrics": {"feet": jnp.zeros(4)}}, r"`metrics` of Bad, 'feet' must be a scalar"),
        ({"metrics": {f"m{i}": 0.0 for i in range(257)}}, "257 names, and the limit is 256"),
        ({"metrics": {"足" * 90: 0.0}}, "up to 100 bytes"),
        ({"metrics": {1: 0.0}}, "has the name 1"),
        ({"reward": {"a": "high"}}, "'a' must be a scalar, not str"),
    ],
)
def test_what_cannot_be_logged_is_refused(changes, message):
    class Bad(Counter):
        def step(self, key, state, action):
            state, outcome = super().step(key, state, action)
            return state, outcome.replace(**changes)

    with pytest.raises(jaxrl.ConfigError, match=message):
        check_environment(Bad())
