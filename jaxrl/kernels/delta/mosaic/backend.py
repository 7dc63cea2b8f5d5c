"""Each loop of the delta rules as a kernel, with one warpgroup for each strip of 64 channels."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxrl.kernels.delta.backend import Backend, Stage, Step, Tiles, halves
from jaxrl.kernels.delta.mosaic import limits, tiling, translation
from jaxrl.kernels.delta.mosaic.shared import Shared
from jaxrl.kernels.delta.mosaic.tiling import BLOCK, plgpu
from jaxrl.kernels.delta.pallas import name_of, only_on

# Counters and indices stay 32 bits wide, whatever the caller's program has.
_in_32_bits: Any = jax.enable_x64(False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mosaic(Backend):
    """Mosaic GPU."""

    interpret: Any

    @_in_32_bits
    def map(self, function: Callable[[Tiles], Tiles], tiles: Tiles) -> Tiles:
        jaxpr, results = jax.make_jaxpr(function, return_shape=True)(_one(tiles))

        def program(at: Any, inputs: Any, outputs: Any, shared: Shared) -> None:
            translation.run(jaxpr, _tiles(inputs, at), shared, _tiles(outputs, at))

        grid = _chunks_and_rows(tiles)
        return self._call(name_of(function), program, grid, tiles, _many(grid, results))

    @_in_32_bits
    def map_strips(self, stage: Stage, tiles: Tiles, width: int) -> tuple[Tiles, Tiles]:
        def on_strip(start: jax.Array, tiles: Tiles) -> Tiles:
            return stage(self, tiles, pl.ds(start, BLOCK))

        jaxpr, (sums, strips) = jax.make_jaxpr(on_strip, return_shape=True)(0, _one(tiles))

        def program(at: Any, inputs: Any, outputs: Any, shared: Shared) -> None:
            *place, strip = at
            operands = [tiling.scalar(strip * BLOCK), *_tiles(inputs, place)]
            results = _tiles(outputs[0], at) + _tiles(outputs[1], (*place, *_columns(strip)))
            translation.run(jaxpr, operands, shared, results)

        grid = *_chunks_and_rows(tiles), width // BLOCK
        shapes = _many(grid, sums), _many(grid[:2], strips, width)
        sums, strips = self._call(name_of(stage), program, grid, tiles, shapes)
        return jax.tree.map(lambda x: x.sum(2), sums), strips

    @_in_32_bits
    def scan(
        self, step: Step, state: jax.Array, tiles: Tiles, columns: Tiles, *, reverse: bool = False
    ) -> tuple[jax.Array, Tiles]:
        (count, rows), width = _chunks_and_rows(tiles), state.shape[-1]
        jaxpr, (_, results) = jax.make_jaxpr(step, return_shape=True)(
            _one(state, BLOCK), _one(tiles), _one(columns, BLOCK)
        )

        def program(at: Any, inputs: Any, outputs: Any, shared: Shared) -> None:
            (first, whole, in_strips), (final, results) = inputs, outputs
            row, strip = at[0], (at[0], *_columns(at[1]))
            running = shared.keep(_tiles(first, strip)[0], taken=frozenset())

            @pl.loop(0, count)
            def _(turn: jax.Array) -> None:
                chunk = count - 1 - turn if reverse else turn
                given = _tiles(whole, (chunk, row)) + _tiles(in_strips, (chunk, *strip))
                targets = [running, *_tiles(results, (chunk, *strip))]
                translation.run(jaxpr, [running, *given], shared, targets, running.slots)

            tiling.copy(running, *_tiles(final, strip))

        shapes = _many((rows,), _one(state)), _many((count, rows), results, width)
        grid = rows, width // BLOCK
        final, outputs = self._call(name_of(step), program, grid, (state, tiles, columns), shapes)
        return final, outputs

    def over_halves(
        self, body: Callable[[Tiles, Any], Tiles], carry: Tiles, size: int, first: int = 1
    ) -> Tiles:
        levels = len(halves(size, first))
        return jax.lax.fori_loop(0, levels, lambda level, x: body(x, first << level), carry)

    def operand(self, x: jax.Array) -> jax.Array:
        return x.astype(jnp.bfloat16) if self.half_precision else x

    def padded(self, channels: int) -> int:
        return -(-channels // BLOCK) * BLOCK

    def pick_rows(self, one_hot: jax.Array, x: jax.Array) -> jax.Array:
        # One piece holds the ones exactly, which halves the products.
        return jax.lax.dot(one_hot.astype(jnp.bfloat16), x, preferred_element_type=jnp.float32)

    def last_row(self, x: jax.Array) -> jax.Array:
        return x[-1:]

    def flip(self, vector: jax.Array) -> jax.Array:
        return vector.T

    def _call(
        self, name: str, program: Any, grid: tuple[int, ...], inputs: Tiles, shapes: Tiles
    ) -> Tiles:
        """Runs `program(place in the grid, inputs, outputs, shared memory)`."""
        arrays, tree = jax.tree.leaves(inputs), jax.tree.structure((inputs, shapes, Shared.types()))

        @_in_32_bits  # `vmap` traces it again, later.
        def kernel(*refs: Any) -> None:
            # CUDA's grid has one long axis. Its others end at 65,535.
            index = jax.lax.axis_index("program")
            at = [
                jax.lax.rem(jax.lax.div(index, math.prod(grid[axis + 1 :])), size)
                for axis, size in enumerate(grid)
            ]
            program(at, *jax.tree.unflatten(tree, refs))

        if not self.interpret:
            arrays[0] = only_on(arrays[0], "cuda", limits.NAME)
        interpret = plgpu.InterpretGPUParams() if self.interpret is True else self.interpret
        results = plgpu.kernel(
            kernel,
            out_type=jax.tree.leaves(shapes),
            scratch_types=list(Shared.types()),
            grid=(math.prod(grid),),
            grid_names=("program",),
            kernel_name=name,
            # The layouts are all given, so none need be inferred.
            compiler_params=plgpu.CompilerParams(
                lowering_semantics=plgpu.LoweringSemantics.Lane, reduction_scratch_bytes=1024
            ),
            interpret=interpret or None,
        )(*arrays)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _chunks_and_rows(tiles: Tiles) -> tuple[int, ...]:
    return tuple(jax.tree.leaves(tiles)[0].shape[:2])


def _many(axes: tuple[int, ...], tiles: Tiles, width: int | None = None) -> Tiles:
    """The shapes of matrices like those of `tiles`, under other axes and perhaps another width."""
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((*axes, x.shape[-2], width or x.shape[-1]), x.dtype), tiles
    )


def _one(tiles: Tiles, width: int | None = None) -> Tiles:
    return _many((), tiles, width)


def _columns(strip: jax.Array) -> tuple[Any, Any]:
    return slice(None), pl.ds(strip * BLOCK, BLOCK)


def _tiles(refs: Any, index: Any) -> list[tiling.Tile]:
    return [tiling.in_device_memory(x.at[*index]) for x in jax.tree.leaves(refs, is_leaf=_is_ref)]


def _is_ref(x: Any) -> bool:
    """Under `vmap`, a reference is itself a pytree."""
    return hasattr(x, "at")
