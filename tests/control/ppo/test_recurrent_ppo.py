import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.control.ppo.samples import prepare_samples
from jaxrl.experiments import preset
from jaxrl.nn import gru
from jaxrl.rl import collector
from tests.control.ppo.test_ppo import final_state
from tests.helpers import assert_trees_close
from tests.toys import Aim, Clock

LAYER = jaxrl.MLP(hidden_sizes=(8,))
RECURRENT = jaxrl.RecurrentPPO(
    num_envs=8,
    unroll_length=6,
    batch_size=24,
    learning_rate=1e-2,
    **dict.fromkeys(("encoder", "actor", "critic"), LAYER),
    memory=jaxrl.GRU(size=5),
)
DELTA = jaxrl.DeltaMemory(rule="pgdn", key_size=4, value_size=3)
KEY = jax.random.key(0)


def mid_training(algorithm, env):
    """A state with no weight at zero and episodes under way, and the rollout that follows it."""
    state = algorithm.init(KEY, env)
    rng = np.random.default_rng(0)
    actor, critic = (
        one.replace(params=jax.tree.map(lambda x: x + rng.normal(0, 0.3, x.shape), one.params))
        for one in (state.actor, state.critic)
    )
    slots = collector.collect(KEY, env, actor, state.slots, 3)[0]
    rollout = collector.collect(KEY, env, actor, slots, algorithm.unroll_length)[1]
    return state.replace(actor=actor, critic=critic, slots=slots), rollout


@pytest.mark.parametrize(
    "memory",
    [
        jaxrl.GRU(size=32, longest_timescale=8),
        pytest.param(DELTA, marks=pytest.mark.slow(optimized=False)),
    ],
    ids=["gru", "delta"],
)
def test_an_update_replays_what_the_actor_and_critic_saw_across_resets(memory):
    algorithm = RECURRENT.replace(memory=memory, normalize_observations=False)

    @jax.jit
    def parts():
        state, rollout = mid_training(algorithm, Clock(episode_length=5))
        carry = state.slots.episode.carry
        values, _ = algorithm.evaluate_states(state, rollout)
        samples = prepare_samples(state, rollout, values, values)[1]
        replays = algorithm.as_rows(state, rollout, samples.replace(value_target=values.ravel()))[0]
        faults = {
            "ended": replays.ended & False,
            "first_carry": jax.tree.map(jnp.zeros_like, carry),
        }
        batches = [replays, *(replays.replace(**{name: x}) for name, x in faults.items())]
        return [algorithm.loss(state.actor, state.critic, x)[1] for x in batches]

    right, *wrong = parts()
    assert right["policy/approx_kl"] < 1e-8 and right["loss/value"] < 1e-8
    assert all(one["policy/approx_kl"] > 1e-4 and one["loss/value"] > 1e-4 for one in wrong)


def test_a_successor_is_valued_with_its_own_episodes_memory():
    state, rollout = jax.jit(lambda: mid_training(RECURRENT, Clock(episode_length=5)))()
    actor, critic, first = state.actor, state.critic, state.slots.episode.carry
    _, found = jax.jit(RECURRENT.evaluate_states)(state, rollout)

    @jax.jit
    def look(carry, observation, successor):
        carry = actor.observe(carry, observation)[0]
        features = actor.observe(carry, successor)[1]
        return carry, critic.standardized_value((features, critic.normalizer(successor)))

    assert rollout.truncated[:-1, 7].any()
    for slot in (0, 7):
        carry = first[slot]
        for t in range(6):
            carry, value = look(
                carry, rollout.observation[t, slot], rollout.next_observation[t, slot]
            )
            assert found[t, slot] == pytest.approx(float(value), abs=1e-5)
            carry = 0 * carry if rollout.ended[t, slot] else carry


def test_the_grus_own_backward_pass_is_autodiffs_across_resets():
    rng = np.random.default_rng(0)
    inputs, first = rng.normal(size=(7, 3, 2)), rng.normal(size=(3, 5))
    ended, params = rng.uniform(size=(7, 3)) < 0.3, RECURRENT.memory.init(KEY, inputs[0, 0])

    def plainly(params, inputs, first, ended):
        def step(memory, x):
            memory = jax.vmap(gru.step, (None, 0, 0))(params, memory, x[0])
            return memory * ~x[1][:, None], memory

        return jax.lax.scan(step, first, (inputs, ended))[1]

    def gradients(unroll):
        both = jax.value_and_grad(lambda *x: jnp.sin(unroll(*x, ended)).sum(), (0, 1, 2))
        return jax.jit(both)(params, inputs, first)

    assert_trees_close(gradients(gru.unroll), gradients(plainly), atol=1e-5)
    np.testing.assert_allclose(
        1 / (1 - nn.sigmoid(params["bias"][np.r_[5, 9]])), [2, 100], rtol=1e-4
    )


@pytest.mark.slow
def test_it_learns_continuous_actions_without_the_critics_entries():
    algorithm = RECURRENT.replace(actor_keys=("state",), gamma=0.0, num_envs=32, batch_size=96)
    actor = final_state(algorithm.replace(decay_steps=50_000), Aim(), 300).actor
    action = actor.act(None, actor.initial_carry(), {"state": jnp.array([100.01, 100.0])}, 0).action
    np.testing.assert_allclose(action, [17], atol=0.4)


def test_the_cue_is_shown_once_and_asked_for_63_steps_later():
    env = jaxrl.envs.make("CueRecall")

    def episode(key, error):
        state, first = env.reset(key)
        answer = (first[:4].argmax() + error) % 4
        return first, jax.lax.scan(
            lambda s, k: env.step(k, s, answer), state, jax.random.split(key, 64)
        )[1]

    first, steps = jax.jit(jax.vmap(episode))(jax.random.split(KEY, 400), np.arange(400) % 2)
    np.testing.assert_array_equal(
        steps.reward, np.outer(np.arange(400) % 2 == 0, np.arange(64) == 63)
    )
    assert (steps.terminated == (np.arange(64) == 63)).all() and (first[:, 4:] == np.r_[1, 0]).all()
    assert (steps.observation[..., 5] == (np.arange(64) == 62)).all()
    assert not steps.observation[..., 4].any()
    np.testing.assert_allclose(first[:, :4].mean(0), 0.25, atol=0.07)
    repeats = (steps.observation[..., :4] * first[:, None, :4]).sum(-1).mean(0)
    np.testing.assert_allclose(repeats, 0.25, atol=0.08)


def test_every_task_has_presets_for_both_memories():
    for task in jaxrl.envs.names():
        for name, hardware in (("ppo_gru", "cpu"), ("ppo_delta", "accelerator")):
            found = preset(name, task, hardware=hardware)
            assert found.algorithm.label == name
            assert found.steps >= 20 * found.algorithm.steps_per_iteration


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jaxrl.RecurrentPPO(batch_size=32), "times a divisor.* Try batch_size=64"),
        (lambda: jaxrl.RecurrentPPO(batch_size=64 * 7), "Try batch_size=512"),
        (lambda: jaxrl.RecurrentPPO(memory="gru"), "must be a Memory"),
        (lambda: jaxrl.DeltaMemory(rule="mamba"), "Unknown rule 'mamba'"),
        (lambda: jaxrl.GoRL(learner=RECURRENT), "cannot wrap ppo_gru.* no memory"),
    ],
)
def test_bad_options_are_named(make, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        make()
