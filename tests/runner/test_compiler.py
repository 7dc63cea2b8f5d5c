import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.core import hardware, random_streams
from jaxrl.runner.compile.xla_options import accepted, compiled, compiler_options
from tests.helpers import cpu_only


@cpu_only
def test_an_option_that_xla_has_dropped_costs_only_itself():
    known = {"xla_backend_optimization_level": 1}
    assert accepted({"xla_cpu_of_another_time": True, **known}) == known


@pytest.mark.optimized
def test_a_very_small_loop_may_hold_a_barrier():
    def draw(keys):
        return jax.lax.map(lambda key: random_streams.normal(key, (1,)), keys)

    keys = random_streams.fast_keys(jax.random.key(0), (4,))
    program = compiled(jax.jit(draw).lower(keys), compiler_options(runs_once=False))
    np.testing.assert_allclose(program(keys), [random_streams.normal(x, (1,)) for x in keys], 1e-5)


def test_a_gpu_skips_the_slow_search_for_tiles_only_where_a_network_normalises(monkeypatch):
    monkeypatch.setattr(hardware, "platform", lambda: "gpu")
    plain, normalized = (
        compiler_options(jax.jit(f).lower(jnp.ones(4)), runs_once=False)
        for f in (jnp.tanh, jax.nn.standardize)
    )
    assert not plain and "softmax" in normalized["xla_disable_hlo_passes"]
