import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from jax.flatten_util import ravel_pytree

from jaxrl import RSPG, SPG, envs, mean_field
from jaxrl.core import batching
from jaxrl.mean_field import networks
from jaxrl.mean_field.flow import exact_flow
from jaxrl.mean_field.noise import evaluation_paths
from jaxrl.mean_field.rspg import structural_gradient
from jaxrl.mean_field.tabular import greedy
from jaxrl.mean_field.values import non_anticipating_return
from tests.helpers import assert_trees_close
from tests.mean_field.helpers import TINY_NETWORK, at, random_logits, small, some_path

KEY = jax.random.key(0)
TINY = RSPG(**TINY_NETWORK, memory_size=6)


def untrained(algorithm, game):
    return jax.jit(lambda: algorithm.init(KEY, game).policy)()


@pytest.mark.parametrize(
    "name", ["LinearQuadratic", pytest.param("Macroeconomy", marks=pytest.mark.slow)]
)
def test_the_gradient_is_that_of_a_frozen_path_and_not_that_of_a_regenerated_one(name):
    game = small(name)
    with jax.enable_x64():
        logits, direction, noise = random_logits(game), random_logits(game, 1), some_path(game)
        flow = mean_field.roll_out(jax.nn.softmax(logits), game, noise=noise)
        q = mean_field.policy_values(game, flow).action_values
        formula = np.asarray(mean_field.logit_gradient(game, flow, q))

        def regenerated(logits):
            return mean_field.evaluate(jax.nn.softmax(logits), game, noise=noise).policy_return

        def frozen(logits):
            deviating = flow.replace(tables=jax.nn.softmax(logits))
            return mean_field.policy_values(game, deviating).expected_return

        def slope(f):
            return float(f(logits + 1e-5 * direction) - f(logits - 1e-5 * direction)) / 2e-5

        np.testing.assert_allclose(jax.grad(regenerated)(logits), formula, atol=1e-12)
        assert slope(frozen) == pytest.approx((formula * direction).sum(), rel=1e-6)
        assert slope(regenerated) != pytest.approx(slope(frozen), rel=1e-2)


@pytest.mark.parametrize("name", ["BeachBar", pytest.param("Macroeconomy", marks=pytest.mark.slow)])
def test_the_gradient_in_pieces_is_that_of_the_whole_value_recursion(name, monkeypatch):
    game = small(name, **{"closure_probability": 0.3} if name == "BeachBar" else {})
    monkeypatch.setattr(batching, "_EXAMPLES_IN_CACHE", 4 * game.num_states)
    policy, paths = untrained(TINY, game), evaluation_paths(game, 5)

    def exact_return(params):
        return mean_field.evaluate(policy.replace(params=params), game, paths=5).policy_return

    expected = ravel_pytree(jax.jit(jax.value_and_grad(exact_return))(policy.params))[0]
    actual = jax.jit(lambda: structural_gradient(policy, game, paths))()
    np.testing.assert_allclose(ravel_pytree(actual)[0], expected, rtol=1e-3, atol=1e-5)
    assert abs(actual[1]["gru"]["recurrent_kernel"]).max() > 1e-5


def test_without_common_noise_neither_the_key_nor_the_number_of_paths_matters():
    game = small("BeachBar", common_noise=False, bar=3)
    policy = untrained(TINY, game)

    def gradient(seed, **options):
        paths = TINY.replace(**options).training_paths(jax.random.key(seed), game)
        assert len(paths.weights) == options.get("num_envs", 1)
        return jax.jit(lambda: structural_gradient(policy, game, paths))()

    for seed, count in [(1, 2), (2, 5)]:
        assert_trees_close(gradient(seed, num_envs=count, enumerate_noise=False), gradient(0), 1e-5)


def tables(policy, observations):
    return jax.lax.scan(policy.table, policy.initial_carry(), jnp.array(observations)[:, None])[1]


def test_only_rspg_remembers_and_neither_reads_the_future():
    game = small("LinearQuadratic")
    for algorithm in (TINY, SPG(**TINY_NETWORK)):
        policy = untrained(algorithm, game)
        base, other_past, other_future = (
            tables(policy, x) for x in ([0.1, 0.5, 0.9], [2.0, 0.5, 0.9], [0.1, 0.5, -3.0])
        )
        assert (abs(base[1] - other_past[1]).max() > 1e-4) == (algorithm is TINY)
        assert (base[:2] == other_future[:2]).all() and (base[2] != other_future[2]).any()


def test_the_closure_does_not_reach_the_policy_early_and_no_return_beats_the_bound():
    game = envs.make("BeachBar")
    policy = untrained(TINY, game)
    stays, closes = (
        mean_field.roll_out(policy, game, noise=game.noise_path(40, x)).tables
        for x in (True, False)
    )
    assert (stays[:15] == closes[:15]).all() and (stays[15] != closes[15]).any()

    # Each of these tables is the best for an open or for a closing bar, and must face both.
    game = game.replace(bar=40)
    paths = evaluation_paths(game, 1)
    flows = jax.vmap(lambda z: exact_flow(policy, game, z))(paths.noise)
    bound = non_anticipating_return(game, flows, paths.weights)
    for index in range(2):
        best = mean_field.best_response_values(game, at(flows, index)).action_values
        scored = mean_field.evaluate(greedy(best), game)
        assert scored.policy_return < bound < scored.best_response_return - 1


def test_the_network_is_the_papers_with_its_first_layer_split():
    default = jax.eval_shape(lambda: RSPG().init(KEY, envs.make("LinearQuadratic")).policy.params)
    assert sum(x.size for x in jax.tree.leaves(default)) == 115_079
    policy = untrained(TINY, small("LinearQuadratic"))
    noisy = jax.tree.map(
        lambda x: x + np.random.default_rng(0).normal(size=x.shape) / 3, policy.params
    )
    policy, public = policy.replace(params=noisy), jnp.array([0.4])
    memory, table = policy.table(policy.initial_carry(), public)

    def dense(layer, x):
        return x @ layer["kernel"] + layer["bias"]

    history = dense(noisy["public"], dense(noisy["memory"], np.maximum(memory, 0)))
    x = np.hstack([noisy["state"]["embedding"], np.tile(history, (21, 1))])
    for layer in noisy["layers"][:2]:
        x = np.maximum(dense(layer, x), 0)
    np.testing.assert_allclose(table, jax.nn.softmax(dense(noisy["layers"][2], x)), atol=1e-6)

    def act(key):
        return policy.act(key, policy.initial_carry(), {"state": 7, "public": public}, 0).action

    counts = np.bincount(jax.vmap(act)(jax.random.split(KEY, 20_000)), minlength=7)
    np.testing.assert_allclose(counts / 20_000, table[7], atol=0.012)
    assert act(None) == table[7].argmax()


def test_the_gru_and_the_first_weights_are_flaxs():
    params = jax.device_get(untrained(RSPG(), envs.make("BeachBar")).params)
    for ours, initializer in [
        (params["layers"][1]["kernel"], nn.initializers.lecun_normal()),
        (params["state"]["embedding"], nn.linear.default_embed_init),
    ]:
        assert (
            scipy.stats.ks_2samp(ours.ravel(), initializer(KEY, ours.shape).ravel()).pvalue > 0.01
        )
    random = np.random.default_rng(0)
    gru = params["gru"] | {
        "bias": random.normal(size=384),
        "candidate_bias": random.normal(size=128),
    }
    cell = {}
    for gate, *parts in zip(
        "rzn",
        *(np.split(gru[x], 3, -1) for x in ("kernel", "bias", "recurrent_kernel")),
        strict=True,
    ):
        cell |= {
            f"i{gate}": {"kernel": parts[0], "bias": parts[1]},
            f"h{gate}": {"kernel": parts[2]},
        }
        np.testing.assert_allclose(parts[2] @ parts[2].T, np.eye(128), atol=1e-5)
    cell["hn"]["bias"] = gru["candidate_bias"]
    inputs = jnp.array(random.normal(size=128)), jnp.array([0.3, 1, -2])
    expected = jax.jit(nn.GRUCell(128).apply)({"params": cell}, *inputs)[0]
    np.testing.assert_allclose(
        jax.jit(networks.remember)({"gru": gru}, *inputs)[0], expected, atol=1e-5
    )


def test_the_beta_head_is_the_normalised_density_on_the_grid():
    raw, shares = np.random.default_rng(0).normal(size=(5, 2)) * 3, np.arange(0.025, 1, 0.05)
    p, q = 1 + np.logaddexp(0, raw).T[..., None]
    density = scipy.stats.beta.pdf(shares, p, q)
    probabilities = jax.nn.softmax(networks.beta_logits(raw, 20))
    np.testing.assert_allclose(probabilities, density / density.sum(1, keepdims=True), atol=1e-5)
    flat = jax.nn.softmax(networks.beta_logits(jnp.full(2, -50.0), 20))
    np.testing.assert_allclose(flat, 0.05, atol=1e-6)


def test_a_step_is_adams_up_the_gradient_at_the_scheduled_rate():
    game, algorithm = small("LinearQuadratic"), TINY.replace(learning_rate=0.1, decay_iterations=10)
    state = jax.jit(lambda: algorithm.init(KEY, game))()
    _, gradient = jax.jit(
        lambda: structural_gradient(state.policy, game, evaluation_paths(game, 1))
    )()
    gradient, before = ravel_pytree(gradient)[0], ravel_pytree(state.policy.params)[0]
    step, clear = jax.jit(lambda i: algorithm.step(KEY, game, state, i)[0]), abs(gradient) > 1e-3
    for iteration, rate in [(0, 0.1), (5, 0.055), (99, 0.01)]:
        change = ravel_pytree(step(iteration).policy.params)[0] - before
        np.testing.assert_allclose(change[clear], rate * np.sign(gradient[clear]), rtol=2e-3)
