"""What a GPU runs to avoid waiting for the host gives what a CPU's plainer code gives."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import envs
from jaxrl.core import hardware, host_waits
from jaxrl.envs import factory
from jaxrl.experiments import preset
from jaxrl.mean_field import MOMD
from jaxrl.nn.networks import MLP
from jaxrl.risk import CVaRDQN
from jaxrl.rl import collector, evaluation
from tests.helpers import assert_trees_close, assert_trees_equal, cpu_only
from tests.toys import Clock, Constant

pytestmark = cpu_only


@dataclasses.dataclass
class Settling(Clock):
    """Its reset has a loop. Its steps are random, and end the episode with a chance."""

    hazard: float = 0.0
    on_reset = None

    def reset(self, key):
        if self.on_reset:
            jax.debug.callback(self.on_reset)
        draw = jax.lax.fori_loop(0, 3, lambda _, x: x / 2, jax.random.uniform(key))
        state = {"age": 0, "draw": draw}
        return state, self.observe(state)

    def step(self, key, state, action):
        state, outcome = super().step(key, state, action)
        chance = jax.random.uniform(key)
        reward = outcome.reward * chance + action[0] * state["draw"]
        return state, outcome.replace(reward=reward, terminated=chance < self.hazard)


class Jittery(Constant):
    def act(self, key, carry, observation, reward):
        decision = super().act(key, carry, observation, reward)
        return decision.replace(action=self.action + jax.random.bernoulli(key, shape=(1,)))


POLICY = Jittery(action=jnp.zeros(1))


def on_both(monkeypatch, run):
    """`run` must make anew whatever it compiles, or JAX would reuse the first trace."""
    results = []
    for platform in ("gpu", "cpu"):
        monkeypatch.setattr(hardware, "platform", lambda platform=platform: platform)
        results.append(jax.device_get(run()))
    return results


def roll_out(key, env, steps, rollouts=3, num_envs=6, policy=POLICY):
    def once(slots, key):
        slots, *results = collector.collect(key, env, policy, slots, steps)
        return slots, results

    slots = collector.init_slots(key, env, policy, num_envs, stagger=True)
    slots, results = jax.lax.scan(once, slots, jax.random.split(key, rollouts))
    return slots.episode, *results


@pytest.mark.parametrize(
    ("env", "steps"),
    [
        (Clock(terminate_at=2), 5),
        (Settling(episode_length=20, hazard=0.3), 16),
        (Settling(episode_length=11, poison_at=9), 13),
    ],
)
def test_rollouts_are_the_same_even_if_slots_run_out_of_starts(env, steps, monkeypatch):
    keys = jax.random.split(jax.random.key(0), 2)
    results = on_both(
        monkeypatch, lambda: jax.jit(jax.vmap(lambda key: roll_out(key, env, steps)))(keys)
    )
    assert_trees_equal(*results)
    assert results[0][1].ended.sum() > 20


def test_a_rollout_with_a_costly_reset_has_the_same_gradient(monkeypatch):
    def total(action, key):
        env = Settling(hazard=0.2)
        return roll_out(key, env, 8, rollouts=1, policy=Jittery(action=action))[1].reward.sum()

    keys = jax.random.split(jax.random.key(0), 2)
    gradients = on_both(
        monkeypatch, lambda: jax.jit(jax.vmap(jax.grad(total), (None, 0)))(jnp.ones(1), keys)
    )
    assert_trees_equal(*gradients)
    assert (gradients[0] > 0).all()


@pytest.mark.parametrize(("hazard", "most"), [(0, 6), (0.02, 62)])
def test_a_costly_reset_runs_no_more_often_than_it_must(hazard, most, monkeypatch):
    def count_resets():
        env, calls = Settling(episode_length=100, hazard=hazard), []
        env.on_reset = lambda: calls.append(1)
        jax.block_until_ready(roll_out(jax.random.key(0), env, 16, rollouts=25, num_envs=64))
        return len(calls)

    on_gpu, on_cpu = on_both(monkeypatch, count_resets)
    assert 4 <= on_gpu <= min(most, on_cpu + 1)


def test_operations_count_only_if_the_result_needs_them():
    def with_loop(x):
        return jax.jit(lambda x: jnp.sin(x) + 1)(x), jax.lax.fori_loop(0, 9, lambda _, x: 2 * x, x)

    assert host_waits.count_operations(lambda x: with_loop(x)[0], 1.0) == 2
    assert host_waits.count_operations(with_loop, 1.0) == math.inf


def test_evaluation_in_blocks_plays_the_same_episodes(monkeypatch):
    env, keys = Settling(episode_length=13, hazard=0.1), jax.random.split(jax.random.key(0), 16)

    def play():
        options = {"deterministic": False, "record": lambda step: step.reward, "gamma": 0.9}
        return evaluation.play(keys, env, POLICY, **options)

    results = on_both(monkeypatch, play)
    assert_trees_equal(*results)
    assert results[0].lengths.min() < 7 and results[0].lengths.max() == 13


def train(algorithm, problem, iterations):
    def iterate(state, iteration):
        key = jax.random.fold_in(jax.random.key(1), iteration)
        return algorithm.step(key, problem, state, iteration)

    state = jax.jit(lambda key: jaxrl.core.trees.strongly_typed(algorithm.init(key, problem)))
    state, metrics = jax.lax.scan(iterate, state(jax.random.key(0)), jnp.arange(iterations))
    return jax.tree.leaves((algorithm.policy(state), metrics))


SMALL = MLP(hidden_sizes=(4,))
REPLAYING = {"num_envs": 2, "batch_size": 4, "warmup_steps": 4, "replay_size": 32, "critic": SMALL}
RECURRENT = {"num_envs": 4, "unroll_length": 8, "batch_size": 16, "num_epochs": 1}


@pytest.mark.parametrize(
    "algorithm",
    [
        jaxrl.TD3(**REPLAYING, actor=SMALL, num_updates=6, policy_delay=3),
        *(
            pytest.param(algorithm, marks=pytest.mark.slow(optimized=False))
            for algorithm in (
                jaxrl.TD3(**REPLAYING, actor=SMALL, num_updates=3, policy_delay=2),
                jaxrl.SAC(**REPLAYING, actor=SMALL, num_updates=2, unroll_length=4),
                CVaRDQN(**REPLAYING, num_updates=2, min_value=-10, max_value=10),
                jaxrl.control.RecurrentPPO(**RECURRENT),
            )
        ),
    ],
    ids=lambda algorithm: algorithm.name,
)
def test_training_is_the_same(algorithm, monkeypatch):
    results = on_both(monkeypatch, lambda: train(algorithm, Settling(hazard=0.2), 4))
    assert_trees_close(*results, atol=1e-4)


@pytest.mark.slow(optimized=False)
def test_momd_learns_the_same(monkeypatch):
    sizes = {"num_agents": 8, "population_size": 50, "hidden_sizes": (4,), "embedding_size": 4}
    momd = MOMD(**sizes, num_updates=4, batch_size=8, warmup_steps=64)
    game = envs.make("ClassicBeachBar")
    assert_trees_close(*on_both(monkeypatch, lambda: train(momd, game, 2)), atol=1e-5)


def made_anew(task, **options):
    factory._shared.cache_clear()
    env = envs.make(task, **options)
    factory._shared.cache_clear()
    return env


@pytest.mark.slow(optimized=False)
def test_mjx_finds_the_same_solution_in_a_loop_of_known_length(monkeypatch):
    loops = []

    def push():
        env, key = (
            made_anew("CartpoleSwingup", physics="mjx", solver_iterations=4),
            jax.random.key(0),
        )

        def step(state, _):
            state, outcome = env.step(key, state, jnp.ones(1))
            return state, outcome.observation

        start = jax.jit(env.reset)(key)[0]
        loops.append(str(jax.make_jaxpr(step)(start, None)).count("while["))
        return jax.lax.scan(step, start, length=100)[1]

    results = on_both(monkeypatch, push)
    assert loops[0] == 0 < loops[1]
    assert_trees_close(*results, atol=1e-3)
    assert 1.8 < results[0][:, 0].max() < 2  # The solver held the cart at the end of its rail.


@pytest.mark.slow(optimized=False)
def test_frames_are_the_same_without_a_branch_for_each_shape(monkeypatch):
    pixels = preset("dbc", "CartpoleSwingup", hardware="cpu").pixels.replace(renderer="jax")

    def draw():
        env = made_anew("CartpoleSwingup", physics="mjx", pixels=pixels)
        return jax.jit(env.reset)(jax.random.key(0))[1].astype(int)

    results = on_both(monkeypatch, draw)
    assert_trees_close(*results, atol=1)
    assert np.ptp(results[0]) > 50
