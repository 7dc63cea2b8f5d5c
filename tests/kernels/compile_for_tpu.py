"""The program of `.ci/check-tpu-compile`, which alone should start it."""

import functools
import itertools

import jax
import jax.numpy as jnp
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tests.kernels.cases import KERNEL_CALLS, draw, gradient_of_sum

TOPOLOGIES = ("v4:2x2x1", "v5e:2x2", "v6e:2x2")
USUAL = {"K": 128, "V": 128}
CASES = (
    ("gdn", jnp.bfloat16, USUAL),
    ("pgdn", jnp.float32, USUAL),
    ("pkda", jnp.bfloat16, USUAL),
    ("pgdn", jnp.bfloat16, {"K": 256, "V": 128}),
)


def main():
    gradient = jax.jit(functools.partial(gradient_of_sum, implementation="pallas_tpu"))
    for name, (rule, dtype, sizes) in itertools.product(TOPOLOGIES, CASES):
        device = topologies.get_topology_desc(name, "tpu").devices[:1]
        sharding = NamedSharding(Mesh(device, ("x",)), PartitionSpec())
        shapes = {
            key: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
            for key, x in draw(rule, T=300, dtype=dtype, **sizes).items()
        }
        text = gradient.lower(shapes).compile().as_text()
        calls = text.count('custom_call_target="tpu_custom_call"')
        assert calls == KERNEL_CALLS[rule], calls
        print(f"jax {jax.__version__}, {name}: {rule}, {dtype.dtype}, {sizes}: {calls} kernels")


if __name__ == "__main__":
    main()
