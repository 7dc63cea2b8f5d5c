import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.control.diffsim import short_horizon
from jaxrl.control.diffsim.window_returns import lambda_returns, window_objective
from jaxrl.core.metrics import as_tallies, to_numbers
from jaxrl.core.record import Record
from tests.control.ppo.test_ppo import final_state
from tests.helpers import assert_trees_close, assert_trees_equal
from tests.toys import Featureless, Integrator

TINY = {
    **dict.fromkeys(("actor", "critic"), jaxrl.MLP(hidden_sizes=(8,))),
    "num_envs": 8,
    "unroll_length": 4,
    "batch_size": 16,
    "num_epochs": 2,
    "learning_rate": 1e-2,
    "critic_learning_rate": 1e-2,
    "eval_episodes": 4,
}


def random_window(seed):
    rng, shape = np.random.default_rng(seed), (7, 5)
    return {
        "rewards": rng.normal(size=shape).astype(np.float32),
        "next_values": rng.normal(size=shape).astype(np.float32),
        "terminated": rng.random(shape) < 0.15,
        "truncated": rng.random(shape) < 0.15,
    }


def pieces(window):
    """The rewards of each stretch between resets, and the value that follows it."""
    for slot in range(window["rewards"].shape[1]):
        rewards, values, terminated, truncated = (x[:, slot] for x in window.values())
        first = 0
        for t in range(len(rewards)):
            if terminated[t] or truncated[t] or t == len(rewards) - 1:
                yield slot, first, rewards[first : t + 1], 0 if terminated[t] else values[t]
                first = t + 1


def discounted(rewards, value, gamma):
    return np.polyval([value, *rewards[::-1]], gamma)


@pytest.mark.parametrize("seed", range(5))
def test_the_objective_adds_up_each_episodes_discounted_return(seed):
    window = random_window(seed)
    total = sum(discounted(rewards, value, 0.9) for _, _, rewards, value in pieces(window))
    np.testing.assert_allclose(window_objective(**window, gamma=0.9), total / 35, atol=1e-6)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("weight", [0.0, 0.6, 1.0])
def test_targets_mix_the_returns_of_every_length(seed, weight):
    """So λ = 0 gives r + γ b, and λ = 1 the discounted sum to the end plus the bootstrap."""
    window = random_window(seed)
    actual = lambda_returns(**window, gamma=0.9, gae_lambda=weight)
    for slot, first, rewards, last_value in pieces(window):
        values = [*window["next_values"][first : first + len(rewards) - 1, slot], last_value]
        for t in range(len(rewards)):
            returns = [
                discounted(rewards[t : n + 1], values[n], 0.9) for n in range(t, len(values))
            ]
            shares = weight ** np.arange(len(returns))
            shares[:-1] *= 1 - weight
            np.testing.assert_allclose(actual[first + t, slot], shares @ returns, atol=1e-5)


def test_a_lost_step_earns_nothing_and_restarts_the_discount():
    ones, never = jnp.ones(4), jnp.zeros(4, bool)
    window = {"rewards": ones, "next_values": 10 * ones, "terminated": never, "truncated": never}
    window |= {"valid": jnp.array([True, False, True, True]), "gamma": 0.5}
    assert window_objective(**window) == (1 + 0 + 1 + 0.5 + 2.5) / 4
    assert lambda_returns(**window, gae_lambda=1.0)[0] == 1 + 0.5 * 10


class Parabola(Record):
    """V(s) = -s²."""

    params: jax.Array

    def value(self, observation):
        return -self.params * observation[0] ** 2


class Linear(jaxrl.Policy):
    """a = tanh(w s + b), in which b stands for fixed noise."""

    params: jax.Array

    def act(self, key, carry, observation, reward):
        return jaxrl.core.policy.Decision(
            action=jnp.tanh(self.params[0] * observation + self.params[1])
        )

    def batch_shape(self, observation):
        return ()


def loss_and_gradient(env, params, horizon):
    method = jaxrl.SHAC(**TINY | {"num_envs": 1, "unroll_length": horizon, "batch_size": 1})
    actor, key = Linear(params=jnp.array(params)), jax.random.key(0)
    state = short_horizon.ShortHorizonState(
        actor=actor,
        critics=None,
        target_critics=Parabola(params=jnp.array([0.5, 1.5])),
        slots=jaxrl.rl.collector.init_slots(key, env, actor, 1, stagger=False),
        **dict.fromkeys(("actor_optimizer_state", "critic_optimizer_state", "recent")),
    )
    (loss, _), gradient = jax.value_and_grad(short_horizon.window_loss, has_aux=True)(
        actor.params, method, key, env.for_gradients(), state
    )
    return loss, gradient


def loss_by_hand(params, lengths, gamma=0.99):
    total = 0.0
    for length in lengths:
        s = 0.7
        for t in range(length):
            s += np.tanh(params[0] * s + params[1])
            total -= gamma**t * s**2
        total -= gamma**length * s**2
    return -total / sum(lengths)


@pytest.mark.parametrize(("episode_length", "lengths"), [(9, [3]), (2, [2, 2, 1])])
def test_the_gradient_runs_through_policy_physics_and_bootstrap_but_no_reset(
    episode_length, lengths
):
    params = np.array([-0.4, 0.3])
    with jax.enable_x64():
        env = Integrator(episode_length=episode_length, start_spread=0.0)
        loss, gradient = loss_and_gradient(env, params, sum(lengths))
    expected = [
        (loss_by_hand(params + move, lengths) - loss_by_hand(params - move, lengths)) / 2e-6
        for move in 1e-6 * np.eye(2)
    ]
    np.testing.assert_allclose(loss, loss_by_hand(params, lengths), rtol=1e-6)
    np.testing.assert_allclose(gradient, expected, rtol=1e-6)


def test_rewards_after_a_reset_have_no_gradient_by_the_actions_before_it():
    env, key = Integrator(episode_length=2), jax.random.key(0)

    def rewards(params):
        slots = jaxrl.rl.collector.init_slots(key, env, Linear(params=params), 1, stagger=False)
        slots, before, _ = jaxrl.rl.collector.collect(key, env, Linear(params=params), slots, 2)
        after = jaxrl.rl.collector.collect(key, env, Linear(params=jnp.ones(2)), slots, 2)[1]
        return before.reward, after.reward

    before, after = jax.jacrev(rewards)(jnp.ones(2))
    assert np.all(before != 0) and not np.any(after)


@pytest.mark.parametrize(
    ("env", "value"),
    [(Featureless(), 10), pytest.param(Featureless(terminate_at=1), 1, marks=pytest.mark.slow)],
)
def test_the_critics_look_past_a_time_limit_but_not_past_termination(env, value):
    shac = jaxrl.SHAC(**TINY, gamma=0.9, num_critics=2, decay_steps=32_000)
    critics = final_state(shac, env, 1000).critics
    values = jax.vmap(lambda p: critics.replace(params=p).value(jnp.ones(1)))(critics.params)
    np.testing.assert_allclose(values, [value] * 2, rtol=0.005)


class Cusp(Integrator):
    """Its reward is finite, and the reward's gradient is not."""

    def step(self, key, state, action):
        state, outcome = super().step(key, state, action)
        return state, outcome.replace(reward=outcome.reward + jnp.sqrt(0 * action[0]))


@pytest.mark.slow(optimized=False)
def test_a_gradient_that_is_not_finite_is_skipped_and_counted_while_the_critics_go_on():
    shac, key = jaxrl.SHAC(**TINY, num_critics=2, polyak_rate=0.25), jax.random.key(0)

    @jax.jit
    def first_step():
        start = shac.init(key, Cusp())
        return start, *shac.step(key, Cusp(), start, 0)

    start, after, metrics = first_step()
    numbers = to_numbers(as_tallies(metrics))
    assert (numbers["nonfinite/updates"], numbers["nonfinite/transitions"]) == (1, 0)
    assert "gradient_norm/return" not in numbers
    assert_trees_equal(*((x.actor.params, x.actor_optimizer_state) for x in (start, after)))
    old, online = (x.critics.params["body"]["Dense_0"]["kernel"] for x in (start, after))
    assert not np.allclose(old[0], old[1]) and not np.allclose(online, old)
    mixed = jax.tree.map(lambda a, b: 0.75 * a + 0.25 * b, start.critics, after.critics)
    assert_trees_close(after.target_critics, mixed, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [jaxrl.SHAC(**TINY), jaxrl.RFO(**TINY, chunk_length=2, past_weight=0.01, uniform_weight=0.01)],
    ids=["shac", "rfo"],
)
def test_it_learns_to_cancel_the_integrators_offset(method):
    """Doing nothing earns -2.3, and the best policy nearly 0."""
    env = Integrator(episode_length=4)
    actor = final_state(method.replace(gamma=0.8, decay_steps=32_000), env, 1000).actor
    assert jaxrl.evaluate(actor, env, episodes=64).returns.mean() > -0.1


def test_weight_decay_spares_the_biases_of_the_stacked_critics():
    env, key = Integrator(), jax.random.key(0)
    shac = jaxrl.SHAC(**TINY, optimizer="adamw", num_critics=2, weight_decay=5)

    @jax.jit
    def after_a_step_without_gradient():
        state = shac.init(key, env)
        ones = jax.tree.map(jnp.ones_like, state.critics.params)
        zeros = jax.tree.map(jnp.zeros_like, ones)
        return shac.critic_optimizer().update(ones, zeros, state.critic_optimizer_state)[0]

    output = after_a_step_without_gradient()["output"]
    np.testing.assert_allclose(output["kernel"], 0.95, rtol=1e-6)
    np.testing.assert_array_equal(output["bias"], np.ones((2, 1)))
