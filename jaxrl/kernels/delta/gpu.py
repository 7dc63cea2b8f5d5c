"""The backend for NVIDIA GPUs. A grid has no order there, so each program loops over the chunks.

Only this file knows of Triton.
"""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from jaxrl.kernels.delta.backend import Step, Tiles
from jaxrl.kernels.delta.pallas import PallasBackend, load, name_of, scanned_shapes, store

_SMALLEST_TILE = 16
# Narrow strips of the state give a long sequence more programs, and fit in registers.
_COLUMNS_AT_ONCE = 32


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gpu(PallasBackend):
    """Triton."""

    platform: ClassVar[str] = "cuda"
    implementation: ClassVar[str] = "pallas_gpu"

    def padded(self, channels: int) -> int:
        return max(_SMALLEST_TILE, pl.next_power_of_2(channels))

    def parallel_parameters(self, name: str) -> Any:
        return plt.CompilerParams(num_warps=8, num_stages=1)

    def exact_dot(self, a: jax.Array, b: jax.Array) -> jax.Array:
        if self.interpret:
            return super().exact_dot(a, b)
        # Three passes of the tensor cores, where "highest" would not use them at all.
        return jnp.dot(a, b, precision=jax.lax.DotAlgorithmPreset.TF32_TF32_F32_X3)

    def scan(
        self, step: Step, state: jax.Array, tiles: Tiles, columns: Tiles, *, reverse: bool = False
    ) -> tuple[jax.Array, Tiles]:
        count, width = len(jax.tree.leaves(tiles)[0]), state.shape[-1]
        strip = min(width, _COLUMNS_AT_ONCE)

        def kernel(inputs: Tiles, outputs: Tiles) -> None:
            (first, *others), (final, results) = inputs, outputs

            def visit(turn: jax.Array, running: jax.Array) -> jax.Array:
                chunk = count - 1 - turn if reverse else turn
                running, values = step(running, *load(others, chunk))
                store(results, values, chunk)
                return running

            store(final, jax.lax.fori_loop(0, count, visit, load(first)))

        def whole(x: Any) -> pl.BlockSpec:
            return pl.BlockSpec((count, None, *x.shape[2:]), lambda row, _: (0, row, 0, 0))

        def in_strips(x: Any) -> pl.BlockSpec:
            if x.ndim == state.ndim:
                return pl.BlockSpec((None, x.shape[1], strip), lambda row, part: (row, 0, part))
            return pl.BlockSpec(
                (count, None, x.shape[2], strip), lambda row, part: (0, row, 0, part)
            )

        inputs = state, tiles, columns
        shapes = scanned_shapes(step, *inputs)
        final, outputs = self.call(
            kernel,
            inputs,
            shapes,
            grid=(len(state), width // strip),
            in_specs=(
                in_strips(state),
                jax.tree.map(whole, tiles),
                jax.tree.map(in_strips, columns),
            ),
            out_specs=jax.tree.map(in_strips, shapes),
            compiler_params=plt.CompilerParams(num_warps=4, num_stages=1),
            name=name_of(step),
        )
        return final, outputs
