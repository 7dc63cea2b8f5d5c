import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxrl
from jaxrl.control.ppo.samples import Samples
from tests.helpers import assert_trees_close
from tests.toys import Aim, Clock, Featureless

SMALL = jaxrl.PPO(
    num_envs=16,
    unroll_length=8,
    batch_size=64,
    learning_rate=1e-2,
    actor=jaxrl.MLP(hidden_sizes=(8,)),
    critic=jaxrl.MLP(hidden_sizes=(8,)),
)


def final_state(ppo, env, iterations):
    @jax.jit
    def run(key):
        def step(i, state):
            return ppo.step(jax.random.fold_in(key, i), env, state, i)[0]

        return jax.lax.fori_loop(0, iterations, step, ppo.init(key, env))

    return run(jax.random.key(0))


@pytest.mark.parametrize(
    ("env", "value"), [(Featureless(episode_length=5), 10), (Featureless(terminate_at=1), 1)]
)
def test_the_value_looks_past_a_time_limit_but_not_past_termination(env, value):
    state = final_state(SMALL.replace(gamma=0.9, decay_steps=200_000), env, 2000)
    np.testing.assert_allclose(state.critic.value(jnp.ones(1)), value, rtol=0.005)


@pytest.mark.slow(optimized=False)
def test_it_learns_from_a_dict_and_only_the_critic_sees_privileged_entries():
    ppo = SMALL.replace(actor_keys=("state",), gamma=0.0, decay_steps=20_000)
    state = final_state(ppo, Aim(), 200)
    seen = {"state": jnp.array([100.01, 100.0]), "privileged": jnp.ones(1)}
    changed = {**seen, "privileged": -3 * jnp.ones(1)}
    np.testing.assert_allclose(state.actor(seen), [17], atol=0.3)
    assert state.actor(seen) == state.actor(changed) == state.actor({"state": seen["state"]})
    assert abs(state.critic.value(seen) - state.critic.value(changed)) > 1e-3


@pytest.mark.slow(optimized=False)
def test_it_learns_discrete_actions():
    env = jaxrl.envs.make("CartPole-v1")
    result = jaxrl.train(jaxrl.PPO(), env, steps=100_000, eval_every=100_000)
    assert result.runs[0].final["eval/return"] > 475


@pytest.mark.slow(optimized=False)
def test_an_entropy_bonus_cannot_push_the_deviation_out_of_reach():
    state = final_state(SMALL.replace(entropy_weight=10, learning_rate=0.5), Clock(), 10)
    assert state.actor.params["log_std"] == 2

    def entropy(params):
        return state.actor.replace(params=params).distribution(jnp.zeros(2)).entropy()

    assert jax.grad(entropy)(state.actor.params)["log_std"] > 0


@pytest.mark.slow
def test_the_scale_of_rewards_does_not_matter():
    class Scaled(Aim):
        def step(self, key, state, action):
            state, outcome = super().step(key, state, action)
            return state, outcome.replace(reward=1024 * outcome.reward)

    plain, scaled = (final_state(SMALL, env, 3) for env in (Aim(), Scaled()))
    assert_trees_close(scaled.actor.params, plain.actor.params, atol=1e-5)


def test_the_loss_equals_a_calculation_by_hand_on_the_valid_rows():
    ppo = SMALL.replace(entropy_weight=0.1, value_weight=0.25, initial_std=2)
    state = jax.jit(lambda: ppo.init(jax.random.key(0), Clock()))()
    # At zero inputs the untrained mean and value are both 0.
    batch = Samples(
        actor_inputs=jnp.zeros((3, 2)),
        critic_inputs=jnp.zeros((3, 2)),
        sample=jnp.ones((3, 1)),
        log_prob=stats.norm(0, 2).logpdf(1) - jnp.log(jnp.array([2.0, 1.1, 1e-30])),
        advantage=jnp.array([1.0, -3.0, -9.0]),
        value_target=jnp.array([1.0, 3.0, 9.0]),
        valid=jnp.array([True, True, False]),
    )
    total, parts = jax.jit(ppo.loss)(state.actor, state.critic, batch)
    expected = (-1.2 + 3.3) / 2 + 0.25 * (1 + 9) / 2 - 0.1 * stats.norm(0, 2).entropy()
    np.testing.assert_allclose(total, expected, rtol=1e-5)
    assert parts["policy/clip_fraction"] == 0.5


def test_the_rate_falls_linearly_and_then_stays():
    ppo = SMALL.replace(decay_steps=1280, final_rate_fraction=0.2)
    rates = [ppo.scheduled(i).learning_rate for i in (0, 5, 10, 2**31 - 1)]
    np.testing.assert_allclose(rates, [0.01, 0.006, 0.002, 0.002], rtol=1e-5)
    np.testing.assert_allclose(SMALL.scheduled(10**6).learning_rate, 0.01)


@pytest.mark.parametrize(
    ("env", "keys", "message"),
    [(Aim(), ("stat",), "Did you mean state"), (Clock(), ("state",), "is one array")],
)
def test_missing_observation_keys_are_refused(env, keys, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        jaxrl.train(SMALL.replace(critic_keys=keys), env, steps=1)
