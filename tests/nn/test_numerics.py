import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from jaxrl.core.batching import any_in_batch, map_in_pieces, unbatched
from jaxrl.nn.distributions import Categorical, Gaussian
from jaxrl.nn.normalizer import Moments
from jaxrl.rl.on_policy import permutations
from tests.helpers import assert_trees_equal


@pytest.mark.parametrize("seed", range(3))
def test_moments_equal_numpy_on_the_valid_rows(seed):
    rng = np.random.default_rng(seed)
    data = (100 + 0.01 * rng.normal(size=(6, 50, 3))).astype(np.float32)
    valid = rng.random((6, 50)) < 0.7
    valid[[0, 3]] = False
    moments = Moments.create((3,))
    for rows, mask in zip(data, valid, strict=True):
        moments = moments.update(jnp.where(mask[:, None], rows, jnp.nan), jnp.asarray(mask))
    assert moments.count == valid.sum()
    np.testing.assert_allclose(moments.mean, data[valid].mean(0, np.float64), atol=3e-5)
    np.testing.assert_allclose(moments.variance, data[valid].var(0, np.float64), rtol=2e-3)


def test_moments_survive_an_overflow():
    before = Moments.create().update(jnp.array([1.0, 3.0]), jnp.ones(2, bool))
    assert_trees_equal(before.update(jnp.array([1e30, 0.0]), jnp.ones(2, bool)), before)


def test_gaussian_equals_scipy():
    mean, log_std, x = np.random.default_rng(0).normal(size=(3, 4))
    ours, theirs = Gaussian(mean=mean, log_std=log_std), stats.norm(mean, np.exp(log_std))
    np.testing.assert_allclose(ours.log_prob(x), theirs.logpdf(x).sum(), rtol=1e-5)
    np.testing.assert_allclose(ours.entropy(), theirs.entropy().sum(), rtol=1e-5)
    ours = jax.tree.map(jnp.asarray, ours)
    samples = jax.vmap(ours.sample)(jax.random.split(jax.random.key(0), 2000))
    assert stats.kstest(theirs.cdf(samples).ravel(), "uniform").pvalue > 0.01


def test_categorical_equals_scipy():
    logits = np.array([0.5, -1.0, 2.0])
    ours, probabilities = Categorical(logits=jnp.asarray(logits)), special.softmax(logits)
    np.testing.assert_allclose(ours.log_prob(1), np.log(probabilities[1]), rtol=1e-5)
    np.testing.assert_allclose(ours.entropy(), stats.entropy(probabilities), rtol=1e-5)
    samples = jax.vmap(ours.sample)(jax.random.split(jax.random.key(0), 2000))
    assert stats.chisquare(np.bincount(samples), 2000 * probabilities).pvalue > 0.01
    assert ours.mode() == 2


@pytest.mark.parametrize("size", [1, 7, 4096, 2**16 - 1, 2**16])
def test_permutations_hold_each_index_once(size):
    rows = np.asarray(permutations(jax.random.key(size), 2, size))
    np.testing.assert_array_equal(np.sort(rows), [np.arange(size)] * 2)


def test_every_order_is_equally_likely():
    rows = np.asarray(permutations(jax.random.key(0), 6000, 4))
    counts = np.unique(rows, axis=0, return_counts=True)[1]
    assert len(counts) == 24
    assert stats.chisquare(counts).pvalue > 0.01


def test_a_cond_on_any_in_batch_skips_its_branch_under_nested_vmaps():
    calls = []

    def maybe_call(flag):
        jax.lax.cond(any_in_batch(flag), lambda: jax.debug.callback(calls.append, 1), lambda: None)

    run = jax.jit(jax.vmap(jax.vmap(maybe_call)))
    for flags, expected in [([[0, 0], [0, 0]], 0), ([[0, 0], [0, 1]], 1)]:
        run(jnp.array(flags, bool))
        jax.effects_barrier()
        assert len(calls) == expected


def test_unbatched_merges_nested_vmaps_into_one_axis():
    function = unbatched(lambda x, y: x + 10 * y + 1000 * len(x))
    result = jax.vmap(jax.vmap(function, (0, None)), (None, 0))(jnp.arange(3), jnp.arange(2))
    np.testing.assert_array_equal(result, [[6000, 6001, 6002], [6010, 6011, 6012]])


@pytest.mark.parametrize("examples_per_row", [1, 500, 10**6])
def test_mapping_in_pieces_is_mapping(examples_per_row):
    rows = np.arange(22.0).reshape(11, 2), {"shift": np.arange(11.0)}
    got = map_in_pieces(lambda x, y: x.sum() - y["shift"], *rows, examples_per_row=examples_per_row)
    np.testing.assert_array_equal(got, 3 * np.arange(11) + 1)
