import jax
import jax.numpy as jnp

from jaxrl import hardware
from jaxrl.runner.compiler import accepted, compiler_options
from tests.helpers import cpu_only


@cpu_only
def test_an_option_that_xla_has_dropped_costs_only_itself():
    known = {"xla_backend_optimization_level": 1}
    assert accepted({"xla_cpu_of_another_time": True, **known}) == known


def test_a_gpu_skips_the_slow_search_for_tiles_only_where_a_network_normalises(monkeypatch):
    monkeypatch.setattr(hardware, "platform", lambda: "gpu")
    plain, normalized = (
        compiler_options(jax.jit(f).lower(jnp.ones(4)), runs_once=False)
        for f in (jnp.tanh, jax.nn.standardize)
    )
    assert not plain and "softmax" in normalized["xla_disable_hlo_passes"]
