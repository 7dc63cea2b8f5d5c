"""Documents that share a row do not see each other."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import llm
from jaxrl.llm.models import decoder, stack
from tests.helpers import assert_trees_close
from tests.llm.helpers import rows_of, tiny

# Some are shorter than the convolution, one crosses a chunk, and an id comes back.
LENGTHS = [1, 2, 34, 3], [21, 18, 1]
IDS = np.stack([np.repeat([5, 0, 5, 7][: len(x)], x) for x in LENGTHS])
DOCUMENTS = rows_of(*itertools.chain(*LENGTHS))
SLOW = pytest.mark.slow(optimized=False)


def packed(model):
    tokens = np.concatenate(DOCUMENTS).reshape(IDS.shape)
    return model.hidden_of_documents(tokens, IDS).reshape(IDS.size, -1)


def alone(model):
    tokens, mask = (x[:, ::-1] for x in llm.pad_left([x[::-1] for x in DOCUMENTS]))
    return model.hidden(tokens, mask)[0][mask]


def with_gradient(read, model):
    def loss(params):
        hidden = read(model.replace(params=params))
        return jnp.sin(hidden).mean(0).sum(), hidden

    return jax.jit(jax.grad(loss, has_aux=True))(model.params)


@pytest.mark.parametrize(
    ("mixer", "layers", "is_looped"),
    [
        ("pgdn,attention", 2, False),
        *(
            pytest.param(mixer, 2, is_looped, marks=SLOW)
            for mixer in ("attention", "dn", "gdn", "kda", "pdn", "pgdn", "pkda")
            for is_looped in (False, True)
        ),
        pytest.param("pgdn,pgdn,attention", 6, True, marks=SLOW),
        pytest.param("attention,dn,kda,kda", 4, True, marks=SLOW),
    ],
)
def test_values_and_gradients_are_those_of_each_document_alone(
    mixer, layers, is_looped, monkeypatch
):
    model = tiny(mixer=tuple(mixer.split(",")), num_layers=layers)
    if layers > 4:  # So deep, the last bits of the usual weights move the gradient by 0.01.
        model = model.replace(params=jax.tree.map(lambda x: x / min(x.ndim, 2), model.params))
    expected = with_gradient(alone, model)
    if is_looped:
        monkeypatch.setattr(decoder, "is_tiny", lambda architecture: False)
        monkeypatch.setattr(stack, "unrolled", None)
    assert_trees_close(with_gradient(packed, model), expected, atol=5e-4)


def test_positions_start_again_in_each_document(monkeypatch):
    """Attention sees only differences of positions, so the values alone would not show it."""
    monkeypatch.setattr(llm.Decoder, "hidden_of_trees", lambda _, tokens, *rest, branches: rest)
    depths, ends = tiny().hidden_of_documents([[1] * 6], [[4, 4, 4, 2, 4, 4]])
    assert depths.tolist() == [[0, 1, 2, 0, 0, 1]] and ends.tolist() == [[3, 3, 3, 4, 6, 6]]
