import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.core import extrema
from jaxrl.rl.policy_gradient import clipped_surrogate_loss

VALUES = np.array([-np.inf, -3e38, -1, 0, 2, 3e38, np.inf, np.nan], np.float32)


@pytest.mark.parametrize(
    ("ours", "theirs"), [(extrema.lower, jnp.minimum), (extrema.higher, jnp.maximum)]
)
def test_values_and_derivatives_are_jaxs(ours, theirs):
    a, b = (jnp.asarray(x.ravel()) for x in np.meshgrid(VALUES, VALUES))
    np.testing.assert_array_equal(ours(a, b), theirs(a, b))
    numbers = ~(np.isnan(a) | np.isnan(b))
    slopes = [jax.vmap(jax.grad(f, (0, 1)))(a[numbers], b[numbers]) for f in (ours, theirs)]
    np.testing.assert_array_equal(*slopes)


def test_the_surrogates_gradient_looks_for_no_equal_operand():
    def loss(x):
        return clipped_surrogate_loss(log_ratios=x, advantages=x, clip_epsilon=0.2).sum()

    assert " eq " not in str(jax.make_jaxpr(jax.grad(loss))(jnp.ones(3)))


def test_all_equal_maxima_are_marked_and_no_column_goes_without():
    x = jnp.array([[1, 5, np.nan], [3, 5, 0], [2, 4, 0]])
    assert extrema.is_largest(x).T.tolist() == [[0, 1, 0], [1, 1, 0], [1, 0, 0]]
