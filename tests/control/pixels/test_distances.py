import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.control import MLPDistance
from jaxrl.control.pixels.distances import EPSILON, lower_triangle
from tests.control.batches import shaken

SMALL = jaxrl.PAMD(hidden_sizes=(8,))
STRUCTURES = ("full", "diagonal", "shared_diagonal", "fixed")


def random_weights(distance, size, seed=0):
    shapes = jax.eval_shape(lambda key: distance.init(key, size), jax.random.key(0))
    return shaken(jax.tree.map(lambda x: np.zeros(x.shape), shapes), seed, scale=0.7)


def with_outputs(outputs, size):
    params = random_weights(SMALL, size)
    kernel = np.zeros_like(params["output"]["kernel"])
    return {**params, "output": {"kernel": kernel, "bias": np.float32(outputs)}}


def pairs(size, count=20, seed=1):
    return np.random.default_rng(seed).normal(size=(2, count, size)).astype(np.float32)


def numpy_matrix(distance, params, x, y):
    """The paper's steps, one pair at a time."""

    def factor(a, b):
        layer, output = params["body"]["Dense_0"], params["output"]
        hidden = np.maximum(np.concatenate([a, b]) @ layer["kernel"] + layer["bias"], 0)
        values, lower = iter(hidden @ output["kernel"] + output["bias"]), np.zeros((len(a),) * 2)
        for row in range(len(a)):
            if distance.structure == "full":
                lower[row, :row] = [next(values) for _ in range(row)]
            u = max(next(values), 0)
            lower[row, row] = (u * u / 2 if u < 1 else u - 0.5) + EPSILON
        return lower

    matrix = sum(one @ one.T for one in (factor(x, y), factor(y, x)))
    matrix += distance.ridge * np.eye(len(x))
    return matrix / (np.trace(matrix) + EPSILON) if distance.normalize_trace else matrix


@pytest.mark.parametrize(
    "options",
    [{}, {"ridge": 0.3}, {"structure": "diagonal", "ridge": 0.1}, {"normalize_trace": False}],
)
def test_it_is_the_papers_formula(options):
    distance, (x, y) = SMALL.replace(**options), pairs(4)
    params = random_weights(distance, 4)
    expected = np.array([numpy_matrix(distance, params, *pair) for pair in zip(x, y, strict=True)])
    matrix, d, anisotropy = jax.jit(
        lambda *a: (distance.matrix(*a), distance.apply(*a), distance.anisotropy(*a))
    )(params, x, y)
    np.testing.assert_allclose(matrix, expected, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(d**2, np.einsum("bi,bij,bj->b", x - y, expected, x - y), rtol=1e-4)
    assert anisotropy == pytest.approx(np.square(expected - np.eye(4) / 4).mean(), rel=1e-4)


@pytest.mark.parametrize("structure", STRUCTURES)
def test_it_is_symmetric_of_trace_one_bounded_and_smooth_at_zero(structure):
    distance = SMALL.replace(structure=structure, ridge=0.2)

    @jax.jit
    def measure(params, x, y):
        gradients = jax.grad(lambda *a: distance.apply(*a).sum(), (0, 1, 2))(params, x, x)
        distances = [distance.apply(params, *pair) for pair in ((x, y), (y, x), (x, x))]
        unscaled = distance.replace(normalize_trace=False).matrix(params, x, y)
        return *distances, distance.matrix(params, x, y), unscaled, gradients

    for seed in range(5):
        x, y = pairs(5, seed=seed)
        d, swapped, same, matrix, unscaled, gradients = measure(
            random_weights(distance, 5, seed), x, y
        )
        np.testing.assert_allclose(d, swapped, rtol=1e-5)
        np.testing.assert_allclose(same, np.sqrt(EPSILON), rtol=1e-5)
        np.testing.assert_allclose(np.trace(matrix, axis1=1, axis2=2), 1, rtol=1e-5)
        assert np.linalg.eigvalsh(matrix).min() > 0
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
        squares = np.square(x - y).sum(axis=1)
        lowest = 0.2 * squares / np.trace(unscaled, axis1=1, axis2=2)
        assert (lowest * 0.9999 <= d**2).all() and (d**2 <= squares).all()
        varies = np.ptp(matrix, axis=0).max() > 0.01
        is_diagonal = not (np.asarray(matrix) * (1 - np.eye(5))).any()
        assert (varies, is_diagonal) == (structure in STRUCTURES[:2], structure != "full")


def test_its_gradient_is_the_slope_of_the_formula_trace_included():
    (x, y), params, way = pairs(3, count=4), random_weights(SMALL, 3), random_weights(SMALL, 3, 5)

    def formula(step):
        moved = jax.tree.map(lambda w, v: np.float64(w) + step * np.float64(v), params, way)
        matrix = np.array([numpy_matrix(SMALL, moved, *pair) for pair in zip(x, y, strict=True)])
        d = np.sqrt(np.einsum("bi,bij,bj->b", x - y, matrix, x - y))
        return np.array([d.sum(), np.square(matrix - np.eye(3) / 3).mean()])

    def ours(params):
        return jnp.array([SMALL.apply(params, x, y).sum(), SMALL.anisotropy(params, x, y)])

    slopes = jax.jit(lambda: jax.jvp(ours, (params,), (way,))[1])()
    np.testing.assert_allclose(slopes, (formula(1e-6) - formula(-1e-6)) / 2e-6, rtol=1e-3)


def test_unit_factors_give_the_fixed_norm_and_no_bonus():
    (x, y), (rows, columns) = pairs(4), np.tril_indices(4)
    fixed = jaxrl.PAMD(structure="fixed")
    for distance, params in ((SMALL, with_outputs(1.5 * (rows == columns), 4)), (fixed, {})):
        d, bonus = jax.jit(lambda *a, f=distance: (f.apply(*a), f.anisotropy(*a)))(params, x, y)
        np.testing.assert_allclose(d, np.linalg.norm(x - y, axis=1) / 2, rtol=1e-6)
        assert bonus == pytest.approx(0, abs=1e-12)


def test_a_worked_example_in_two_dimensions():
    outputs = jnp.array([1.5, 2, 0.5])
    np.testing.assert_allclose(lower_triangle(outputs, 2), [[1, 0], [2, 0.125]])
    arguments = with_outputs(outputs, 2), jnp.array([[1, 0], [1, 1]]), jnp.zeros(2)
    d, penalty = jax.jit(lambda *a: (SMALL.apply(*a), SMALL.penalty(*a)))(*arguments)
    np.testing.assert_allclose(d**2, np.array([1, 9.015625]) / 5.015625, rtol=1e-6)
    bonus = np.square(np.array([[1, 2], [2, 4.015625]]) / 5.015625 - np.eye(2) / 2).mean()
    assert penalty == pytest.approx(-1e-3 * bonus, rel=1e-5)


@pytest.mark.parametrize(("distance", "count"), [(jaxrl.PAMD(), 193_915), (MLPDistance(), 194_041)])
def test_the_papers_parameter_counts(distance, count):
    assert sum(x.size for x in jax.tree.leaves(random_weights(distance, 50))) == count


def test_only_the_free_network_can_tell_collapsed_latents_apart():
    point = np.tile(pairs(4, count=1)[0], (6, 1))
    for seed in range(5):
        collapsed = jax.jit(SMALL.apply)(random_weights(SMALL, 4, seed), point, point)
        np.testing.assert_allclose(collapsed, np.sqrt(EPSILON), rtol=1e-5)
    free = MLPDistance(hidden_sizes=(8,))
    assert abs(jax.jit(free.apply)(random_weights(free, 4), point, point)).min() > 0.01


def test_it_takes_any_batch_axes_and_names_a_wrong_size():
    params, (x, y), apply = random_weights(SMALL, 4), pairs(4, count=3), jax.jit(SMALL.apply)
    table = apply(params, x[:, None], y[None])
    assert table.shape == (3, 3)
    assert table[2, 1] == pytest.approx(float(apply(params, x[2], y[1])), rel=1e-5)
    with pytest.raises(jaxrl.ConfigError, match="for latents of size 4, not 3"):
        SMALL.apply(params, x[:, :3], y[:, :3])
    with pytest.raises(jaxrl.ConfigError, match="equal last axes"):
        SMALL.apply(params, x, y[:, :1])
    with pytest.raises(jaxrl.ConfigError, match=r"latent_size=5000 .* at most 1024"):
        SMALL.init(jax.random.key(0), 5000)
