"""Rows too long for attention's plain formula, through a whole model."""

import jax
import jax.numpy as jnp
import pytest

from jaxrl import llm
from tests.helpers import assert_trees_close
from tests.llm.helpers import rows_of, tiny

TOKENS, MASK = llm.pad_left(rows_of(600, 340))


def after_a_cached_start(model):
    _, cache = model.hidden(TOKENS[:, :300], MASK[:, :300], model.empty_cache(2, 640))
    return model.hidden(TOKENS[:, 300:], MASK[:, 300:], cache)[0]


def whole(model):
    return model.hidden(TOKENS, MASK)[0][:, 300:]


def as_a_tree(model):
    """A start of 100 tokens, and two branches of 250."""
    nodes = jnp.arange(600)[None]
    depths = jnp.where(nodes < 350, nodes, nodes - 250)
    ends = jnp.where((nodes >= 100) & (nodes < 350), 350, 600)
    return model.hidden_of_trees(TOKENS[:1], depths, ends, True)[:, 350:]


def as_its_second_branch(model):
    return model.hidden(jnp.concatenate([TOKENS[:1, :100], TOKENS[:1, 350:]], 1))[0][:, 100:]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("read", "plain"), [(after_a_cached_start, whole), (as_a_tree, as_its_second_branch)]
)
def test_values_and_gradients_are_those_of_the_plain_formula(read, plain, monkeypatch):
    def outcome(read, implementation):
        monkeypatch.setenv("JAXRL_ATTENTION", implementation)
        jax.clear_caches()
        program = jax.jit(jax.value_and_grad(lambda model: jnp.sin(read(model)).mean()))
        traced = program.trace(model)
        assert ("name=attention" in str(traced.jaxpr)) == (implementation == "xla")
        return traced.lower().compile()(model)

    model = tiny(num_layers=2).replace(remat=True)
    with jax.default_matmul_precision("highest"):
        assert_trees_close(outcome(read, "xla"), outcome(plain, "dense"), atol=1e-5)
    jax.clear_caches()
