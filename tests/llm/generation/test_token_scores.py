"""Scores that are computed in blocks, against closed forms in float64."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from jaxrl import llm
from jaxrl.llm.generation.token_scores import scores_of, working_bytes

WIDTH = 16


def head_of(table, mesh=None):
    architecture = llm.Architecture(vocab_size=len(table), hidden_size=table.shape[1])
    return llm.Decoder(params={"embedding": table}, architecture=architecture, mesh=mesh)


def case(vocabulary=1500, dtype="float32"):
    """The last two blocks overlap, and every token is chosen somewhere."""
    rng, shape = np.random.default_rng(0), (4, vocabulary // 4)
    table, hidden = (
        rng.standard_normal((*x, WIDTH)).astype(jnp.dtype(dtype)) for x in ((vocabulary,), shape)
    )
    weights = rng.random((2, *shape), np.float32)  # With signs, the sums would be mostly rounding.
    return table.astype(np.float32), hidden, rng.permutation(vocabulary).reshape(shape), weights


def expected(table, hidden, tokens, weights, temperature, support=None):
    """Both scores, and their weighted sum's gradients by the table, states and temperature."""
    table, hidden = table.astype(float), hidden.astype(float)
    z, is_in = hidden @ table.T / temperature, True
    if support is not None:
        is_in = (support[..., None] == np.arange(len(table))).any(-2)
    log_p = scipy.special.log_softmax(np.where(is_in, z, -1e30), -1)
    p, is_chosen = np.exp(log_p), tokens[..., None] == np.arange(len(table))
    entropy = -(p * log_p).sum(-1)
    of_z = weights[0, ..., None] * (is_chosen - p)
    of_z -= weights[1, ..., None] * p * (log_p + entropy[..., None])
    gradients = np.tensordot(of_z, hidden, ((0, 1), (0, 1))), of_z @ table, -(of_z * z).sum()
    return ((log_p * is_chosen).sum(-1), entropy), [x / temperature for x in gradients]


def differentiated(by, used=(0, 1), mesh=None, support=None):
    def total(table, hidden, temperature, tokens, weights):
        sampling = jax.tree.map(lambda _: temperature, llm.Sampling())
        scores = scores_of(head_of(table, mesh), hidden, tokens, sampling, support)
        return sum((weights[k] * scores[k]).sum() for k in used), scores

    return jax.jit(jax.grad(total, by, has_aux=True))


def assert_close(ours, theirs, tolerance=2e-5):
    for x, y in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(np.asarray(x, float), y, 0, tolerance * np.abs(y).max())


@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)])
@pytest.mark.parametrize("by", [(0, 1, 2), (1, 2)])
def test_the_scores_and_their_gradients_are_the_softmaxs(by, used):
    table, hidden, tokens, weights = case()
    gradients, scores = differentiated(by, used)(table, hidden, 0.7, tokens, weights)
    weights = weights * np.isin([0, 1], used)[:, None, None]
    true_scores, true_gradients = expected(table, hidden, tokens, weights, 0.7)
    assert_close(scores, true_scores, 2e-6)
    assert_close(gradients, [true_gradients[k] for k in by])


def test_temperatures_can_be_mapped_over_and_zero_counts_as_one():
    table, hidden, tokens, _ = case()
    samplings = jax.tree.map(lambda _: jnp.array([0, 2, 1e-30]), llm.Sampling())
    scores = jax.jit(jax.vmap(lambda x: scores_of(head_of(table), hidden, tokens, x)))(samplings)
    for index, temperature in enumerate([1, 2]):
        true_scores = expected(table, hidden, tokens, np.zeros((2, 1, 1)), temperature)[0]
        assert_close([x[index] for x in scores], true_scores, 2e-6)
    is_likeliest = (hidden @ table.T).argmax(-1) == tokens
    np.testing.assert_array_equal(scores[0][2] == 0, is_likeliest)
    np.testing.assert_array_equal(scores[1][2], 0)


def test_bfloat16_gives_float32_logits_and_a_float32_gradient_of_the_table():
    table, hidden, tokens, weights = case(dtype="bfloat16")
    gradients, scores = differentiated((0, 1))(table, hidden, 1.0, tokens, weights)
    true_scores, true_gradients = expected(table, hidden, tokens, weights, 1.0)
    assert_close(scores, true_scores, 2e-6)
    assert_close(gradients, true_gradients[:2], 1e-2)
    assert gradients[1].dtype == jnp.bfloat16
    assert (gradients[0] != gradients[0].astype(jnp.bfloat16)).mean() > 0.9


@pytest.mark.parametrize("vocabulary", [40, 1500])
def test_a_support_limits_the_distribution(vocabulary):
    table, hidden, tokens, weights = case(vocabulary)
    support = (tokens[..., None] + np.array([5, 0, 9, 1])) % vocabulary
    support[::2, :, 2] = -1
    function = differentiated((0, 1, 2), support=support)
    gradients, scores = function(table, hidden, 1.5, tokens, weights)
    true_scores, true_gradients = expected(table, hidden, tokens, weights, 1.5, support)
    assert_close([*scores, *gradients], [*true_scores, *true_gradients])


@pytest.mark.parametrize(
    ("by", "used", "products"), [((1,), (0,), 2), ((1,), (0, 1), 3), ((0, 1), (0, 1), 4)]
)
def test_no_product_is_needless_and_memory_does_not_grow_with_the_vocabulary(by, used, products):
    count, architecture = 2048, llm.Architecture(vocab_size=49_152, hidden_size=64)
    shapes = (architecture.vocab_size, 64), (count, 64), (), (count,), (2, count)
    arguments = map(jax.ShapeDtypeStruct, shapes, ["float32"] * 3 + ["int32", "float32"])
    lowered = differentiated(by, used).lower(*arguments)
    assert lowered.as_text().count("stablehlo.dot_general") == products
    held = lowered.compile().memory_analysis().temp_size_in_bytes
    assert held <= working_bytes(count, architecture) < count * architecture.vocab_size * 4 / 10


def check_on_a_mesh():
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model"))
    table, hidden, tokens, weights = case(3000)
    true_scores, true_gradients = expected(table, hidden, tokens, weights, 0.7)
    spread = jax.device_put(table, jax.NamedSharding(mesh, jax.P("model", "data")))
    arguments = spread, hidden, 0.7, tokens, weights
    compiled = differentiated((0, 1, 2), mesh=mesh).lower(*arguments).compile()
    gradients, scores = compiled(*arguments)
    assert_close([*scores, *gradients], [*true_scores, *true_gradients])
    assert gradients[0].sharding.shard_shape(table.shape) == (1500, WIDTH // 2)
    held = compiled.memory_analysis().temp_size_in_bytes
    assert held <= working_bytes(tokens.size // 2, head_of(table).architecture)
    gradients, _ = differentiated((1,), (0,), mesh)(*arguments)
    weights[1] = 0
    assert_close(gradients, expected(table, hidden, tokens, weights, 0.7)[1][1:2])


@pytest.mark.slow
def test_a_mesh_splits_the_tokens_and_the_vocabulary():
    script = "import jax; jax.config.update('jax_num_cpu_devices', 4)\n"
    script += f"from {__name__} import check_on_a_mesh; check_on_a_mesh()"
    subprocess.run([sys.executable, "-c", script], check=True)
