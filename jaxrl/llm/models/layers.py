"""Linear maps with their low-rank adapters, and RMSNorm."""

import functools
import math
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxrl.core import Record, hardware, static
from jaxrl.llm.models.architecture import Mixer

_barrier = jax.lax.optimization_barrier
_WIDE = 512
_NARROW_ROWS = 256
_LARGE_MATRIX = 100_000


class Adapter(Record):
    """LoRA: adds `scale × up @ down` to a matrix."""

    down: jax.Array
    up: jax.Array
    scale: float = static()

    @classmethod
    def create(cls, key: jax.Array, shape: tuple[int, ...], rank: int, scale: float) -> "Adapter":
        """One that changes nothing yet, for a matrix of [outputs, inputs]."""
        bound = 1 / math.sqrt(shape[1])
        down = jax.random.uniform(key, (rank, shape[1]), jnp.float32, -bound, bound)
        return cls(down=down, up=jnp.zeros((shape[0], rank), jnp.float32), scale=scale)

    def added_to(self, matrix: jax.Array) -> jax.Array:
        """The matrix that does the same without this adapter, in at least float32."""
        return matrix + self.scale * jnp.dot(self.up, self.down, precision="highest")


class Block(Record):
    """The weights of one block, and the adapters of some of its matrices."""

    weights: dict[str, Any]
    adapters: dict[str, Adapter]
    mixer: Mixer = static(default="attention")

    def linear(self, name: str, x: jax.Array) -> jax.Array:
        """The named map of [B, T, inputs], in the dtype of `x`."""
        matrix, adapter = self.weights[name], self.adapters.get(name)
        if adapter is None:
            y = project(x, matrix)
        elif x.shape[1] == 1 and _is_narrow(len(x), matrix):
            # A decoding step's three products then share one transposition each way.
            matrix, down, up = (w.astype(x.dtype) for w in (matrix, adapter.down, adapter.up))
            columns = _barrier(x[:, 0].T)
            y = _barrier(matrix @ columns + up @ (adapter.scale * (down @ columns))).T[:, None]
        else:
            y = project(x, matrix) + project(adapter.scale * project(x, adapter.down), adapter.up)
        bias = self.weights.get(f"{name}_bias")
        y = y if bias is None else y + bias.astype(x.dtype)
        return cast(jax.Array, checkpoint_name(y, "linear"))

    def merged(self) -> dict[str, Any]:
        """The weights with the adapters added in."""
        weights = jax.tree.map(lambda x: x, self.weights)
        for name, adapter in self.adapters.items():
            if name in weights:
                weights[name] = adapter.added_to(weights[name])
            else:  # Flax's matrices are [inputs, outputs].
                dense = weights["mixer"][name]
                dense["kernel"] = adapter.added_to(dense["kernel"].T).T
        return dict(weights)


def project(x: jax.Array, matrix: jax.Array, dtype: Any = None) -> jax.Array:
    """[..., inputs] to [..., outputs]."""
    dtype, matrix = dtype or x.dtype, matrix.astype(x.dtype)
    if hardware.platform() != "cpu" or max(matrix.shape) < _WIDE:
        return jnp.einsum("...i,oi->...o", x, matrix, preferred_element_type=dtype)
    y = _cpu_product(dtype, x.reshape(-1, x.shape[-1]), matrix)
    return jnp.reshape(y, (*x.shape[:-1], -1))


def _is_narrow(rows: int, matrix: jax.Array) -> bool:
    """A CPU repacks the right operand of every product, so a few rows are better put there."""
    return (
        hardware.platform() == "cpu" and 1 < rows <= _NARROW_ROWS and matrix.size >= _LARGE_MATRIX
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _cpu_product(dtype: Any, x: jax.Array, matrix: jax.Array) -> jax.Array:
    """The barriers keep XLA from swapping the operands back."""
    if not _is_narrow(len(x), matrix):
        return jnp.einsum("ti,oi->to", x, matrix, preferred_element_type=dtype)
    return jnp.asarray(_barrier(jnp.dot(matrix, _barrier(x.T), preferred_element_type=dtype)).T)


def _cpu_product_gradients(dtype: Any, inputs: Any, cotangent: jax.Array) -> tuple[Any, Any]:
    """Transposing a left operand is slow, so the thinner one goes there."""
    (x, matrix), cotangent = inputs, cotangent.astype(inputs[0].dtype)
    is_tall = matrix.shape[0] > matrix.shape[1]
    return cotangent @ matrix, _barrier(x.T @ cotangent).T if is_tall else cotangent.T @ x


_cpu_product.defvjp(lambda dtype, *x: (_cpu_product.fun(dtype, *x), x), _cpu_product_gradients)


def rms_norm(x: jax.Array, gain: jax.Array, eps: float) -> jax.Array:
    """Along the last axis, with the mean square in float32."""
    wide = x.astype(jnp.float32)
    unit = wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + eps)
    return unit.astype(x.dtype) * gain.astype(x.dtype)
