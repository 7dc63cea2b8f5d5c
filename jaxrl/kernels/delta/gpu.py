"""The backend for NVIDIA GPUs. A grid has no order there, so each program loops over the chunks.

Only this file knows of Triton. Loops are rolled, since the compiler would interleave unrolled
turns and run out of registers.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from jaxrl.kernels.delta.backend import Stage, Step, Strip, Tiles, halves
from jaxrl.kernels.delta.blocks import Blocks, padded
from jaxrl.kernels.delta.pallas import PallasBackend, load, name_of, scanned_shapes, store


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gpu(PallasBackend):
    """Triton."""

    platform: ClassVar[str] = "cuda"
    implementation: ClassVar[str] = "pallas_gpu"
    blocks: Blocks
    strip: int | None = None
    """Within a stage, the channels that `total` takes at once."""

    def padded(self, channels: int) -> int:
        return padded(channels)

    def parallel_parameters(self, name: str) -> Any:
        return plt.CompilerParams(num_warps=self.blocks.of(name).warps, num_stages=1)

    def operand(self, x: jax.Array) -> jax.Array:
        return x.astype(jnp.bfloat16) if self.half_precision else x

    def exact_dot(self, a: jax.Array, b: jax.Array) -> jax.Array:
        # Three passes of the tensor cores, where "highest" would not use them at all. Triton's own
        # TF32 × 3 holds the halves of both operands at once, which spills.
        def add(turn: jax.Array, total: jax.Array) -> jax.Array:
            return total + jnp.dot(_half(a, turn == 0), _half(b, turn == 1), precision="default")

        total: jax.Array = jax.lax.fori_loop(0, 3, add, jnp.zeros((len(a), b.shape[1]), a.dtype))
        return total

    def pick_rows(self, one_hot: jax.Array, x: jax.Array) -> jax.Array:
        # Three pieces of 8 bits hold all of a float32. Large running sums need every one.
        def add(_: jax.Array, carry: Tiles) -> Tiles:
            total, rest = carry
            piece = rest.astype(jnp.bfloat16)
            total += jnp.dot(
                one_hot.astype(piece.dtype),
                piece,
                precision="default",
                preferred_element_type=x.dtype,
            )
            return total, rest - piece

        total: jax.Array = jax.lax.fori_loop(0, 3, add, (jnp.zeros_like(x), x))[0]
        return total

    def flip(self, vector: jax.Array) -> jax.Array:
        return vector.T

    def over_halves(
        self, body: Callable[[Tiles, Any], Tiles], carry: Tiles, size: int, first: int = 1
    ) -> Tiles:
        count = len(halves(size, first))
        return jax.lax.fori_loop(0, count, lambda level, x: body(x, first << level), carry)

    def total(self, function: Callable[[Strip], Tiles], width: int) -> Tiles:
        strip = self.strip or width
        if width <= strip:
            return function(slice(None))

        def add(turn: jax.Array, sums: Tiles) -> Tiles:
            return jax.tree.map(jnp.add, sums, function(pl.ds(turn * strip, strip)))

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: function(pl.ds(0, strip))))
        return jax.lax.fori_loop(0, width // strip, add, zeros)

    def map_strips(self, stage: Stage, tiles: Tiles, width: int) -> tuple[Tiles, Tiles]:
        ops = dataclasses.replace(self, strip=self.blocks.of(name_of(stage)).strip)

        def kernel(inputs: Tiles, outputs: Tiles) -> None:
            def visit(strip: Strip) -> Tiles:
                sums, strips = stage(ops, inputs, strip)
                store(outputs[1], strips, (slice(None), strip))
                return sums

            store(outputs[0], ops.total(visit, width))

        shapes = jax.eval_shape(jax.vmap(jax.vmap(lambda x: stage(self, x, slice(None)))), tiles)
        sums, strips = self.call_on_chunks(name_of(stage), kernel, tiles, shapes)
        return sums, strips

    def scan(
        self, step: Step, state: jax.Array, tiles: Tiles, columns: Tiles, *, reverse: bool = False
    ) -> tuple[jax.Array, Tiles]:
        count, width = len(jax.tree.leaves(tiles)[0]), state.shape[-1]
        strip = min(width, self.blocks.of(name_of(step)).strip)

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
            compiler_params=self.parallel_parameters(name_of(step)),
            name=name_of(step),
        )
        return final, outputs


def _half(x: jax.Array, is_low: jax.Array) -> jax.Array:
    """One of two TF32 numbers whose sum has 22 of x's 24 bits."""
    # Rounding carries a GPU's NaN, 0x7FFFFFFF, over into -0. So the low half is only cut.
    high = _to_tf32(x, carry=1 << 12)
    return _to_tf32(jnp.where(is_low, x - high, high), carry=0)


def _to_tf32(x: jax.Array, carry: int) -> jax.Array:
    """Adds to the last 13 bits, and then cuts them off as the tensor cores would."""
    bits = jax.lax.bitcast_convert_type(x, jnp.int32)
    return jax.lax.bitcast_convert_type((bits + carry) & -(1 << 13), x.dtype)
