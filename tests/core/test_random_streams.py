"""The faster generators give JAX's own numbers, on which stored runs depend."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.core import random_streams
from jaxrl.nn.distributions import Gaussian
from jaxrl.runner.compile.xla_options import compiler_options
from tests.helpers import cpu_only


def test_fast_keys_draw_what_philox_does():
    def draws(key):
        key = jax.random.fold_in(jax.random.split(key, 3)[2], 5)
        return jax.random.uniform(key, (4, 3)), jax.random.randint(key, (5,), 0, 1000)

    keys = random_streams.fast_keys(jax.random.key(0), (6,))
    plain = jax.random.wrap_key_data(jax.random.key_data(keys), impl="philox4x32")
    jax.tree.map(np.testing.assert_array_equal, jax.vmap(draws)(keys), jax.vmap(draws)(plain))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_normal_draws_what_jax_does(dtype):
    ours, theirs = (
        draw(jax.random.key(1), (100, 6), dtype)
        for draw in (random_streams.normal, jax.random.normal)
    )
    assert ours.dtype == dtype
    np.testing.assert_allclose(ours.astype(float), theirs.astype(float), rtol=1e-6)


@cpu_only
def test_a_squashed_sample_runs_the_generator_in_one_kernel():
    def sample(key, x):
        return Gaussian(mean=x, log_std=x / 2).sample_squashed(key)

    key = random_streams.fast_keys(jax.random.key(0), ())
    lowered = jax.jit(sample).lower(key, jnp.ones((128, 6)))
    kernels = lowered.compile(compiler_options(runs_once=False)).as_text().split("\n}\n")
    assert sum(" xor(" in kernel for kernel in kernels) == 1
