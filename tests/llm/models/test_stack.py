"""The loop over blocks computes what the unrolled blocks do, and holds no copy of the weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import llm
from jaxrl.core import trees
from jaxrl.llm.models import decoder, stack
from jaxrl.llm.models.layers import Adapter, Block, project
from tests.helpers import assert_trees_close
from tests.llm.helpers import KEY, rows_of, tiny

TOKENS, MASK = llm.pad_left(rows_of(5, 3))


def with_adapters(model):
    model = model.with_lora(KEY, 2)
    return model.replace(adapters=jax.tree.map(lambda x: x + 0.1, model.adapters))


def loss(model):
    """The second half reads the first through the cache."""
    first, cache = model.hidden(TOKENS[:, :3], MASK[:, :3], model.empty_cache(2, 5))
    second = model.hidden(TOKENS[:, 3:], MASK[:, 3:], cache)[0]
    return jnp.sin(jnp.hstack([first, second]) * MASK[..., None]).sum()


@pytest.mark.parametrize(
    ("mixer", "remat"),
    [
        ("attention", False),
        pytest.param("attention", True, marks=pytest.mark.slow(optimized=False)),
        pytest.param("pgdn", False, marks=pytest.mark.slow(optimized=False)),
    ],
)
def test_the_value_and_every_gradient_are_those_of_unrolled_blocks(mixer, remat, monkeypatch):
    model = with_adapters(tiny(mixer=mixer))
    expected = jax.jit(jax.value_and_grad(loss))(model)
    monkeypatch.setattr(decoder, "is_tiny", lambda architecture: False)
    monkeypatch.setattr(stack, "unrolled", None)
    value, gradient = jax.jit(jax.value_and_grad(lambda x: loss(x.replace(remat=remat))))(model)
    assert_trees_close((value, gradient), expected, atol=2e-4)


def test_adapters_that_differ_between_blocks_are_all_applied():
    model = with_adapters(tiny())
    model = model.replace(adapters=[{}, *model.adapters[1:]], remat=True)
    merged = model.merge_lora().replace(remat=False)
    assert_trees_close(model(TOKENS, MASK)[MASK], merged(TOKENS, MASK)[MASK], atol=1e-4)


@pytest.mark.optimized
def test_the_gradient_of_adapters_holds_a_few_blocks_and_not_all():
    architecture = llm.Architecture(hidden_size=256, mlp_size=1024, num_layers=16)
    model = jax.eval_shape(lambda: llm.Decoder.create(KEY, architecture).with_lora(KEY, 2))

    def gradient(model):
        return jax.grad(lambda x: model.replace(adapters=x)(TOKENS, MASK).sum())(model.adapters)

    held = jax.jit(gradient).lower(model).compile().memory_analysis().temp_size_in_bytes
    assert held < trees.size_in_bytes(model.params) / 3


@pytest.mark.parametrize("shape", [(512, 200), (200, 512), (512, 4)])
@pytest.mark.parametrize("rows", [3, 300])
def test_a_wide_product_and_its_gradients_are_the_plain_ones(shape, rows):
    rng = np.random.default_rng(0)
    sizes = (2, rows, shape[1]), shape, (2, rows, shape[0])
    x, matrix, cotangent = (rng.normal(size=size).astype(np.float32) for size in sizes)
    y, pull_back = jax.vjp(project, x, matrix)
    expected = x @ matrix.T, cotangent @ matrix, np.einsum("bto,bti->oi", cotangent, x)
    assert_trees_close((y, *pull_back(cotangent)), expected, atol=1e-3)

    slope = jax.grad(lambda x: jnp.square(project(x, matrix)).sum() / 2)
    assert_trees_close(jax.jvp(slope, (x,), (x,))[1], expected[0] @ matrix, atol=1e-2)


@pytest.mark.parametrize("tokens", [1, 2])
def test_an_adapter_of_a_wide_matrix_adds_its_scaled_product(tokens):
    rng = np.random.default_rng(0)
    sizes = (3, tokens, 200), (512, 200), (4, 200), (512, 4)
    x, matrix, down, up = (rng.normal(size=size).astype(np.float32) for size in sizes)
    block = Block(weights={"q": matrix}, adapters={"q": Adapter(down=down, up=up, scale=0.5)})
    assert_trees_close(block.linear("q", x), x @ (matrix + up @ down / 2).T, atol=1e-3)
