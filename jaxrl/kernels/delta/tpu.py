"""The backend for TPUs. A grid's last axis runs in order there, so it walks along the chunks."""

import dataclasses
from typing import Any, ClassVar

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxrl.kernels.delta.backend import Step, Tiles
from jaxrl.kernels.delta.pallas import PallasBackend, load, name_of, scanned_shapes, store

_LANES = 128


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tpu(PallasBackend):
    """Mosaic."""

    platform: ClassVar[str] = "tpu"
    implementation: ClassVar[str] = "pallas_tpu"

    def padded(self, channels: int) -> int:
        return -(-channels // _LANES) * _LANES

    def parallel_parameters(self, name: str) -> Any:
        return pltpu.CompilerParams(dimension_semantics=("parallel", "parallel"))

    def scan(
        self, step: Step, state: jax.Array, tiles: Tiles, columns: Tiles, *, reverse: bool = False
    ) -> tuple[jax.Array, Tiles]:
        count = len(jax.tree.leaves(tiles)[0])

        def kernel(inputs: Tiles, outputs: Tiles) -> None:
            # The final state's block stays in VMEM for a whole sequence, and holds the running one.
            (first, *others), (running, results) = inputs, outputs
            pl.when(pl.program_id(1) == 0)(lambda: store(running, load(first)))
            store((running, results), step(load(running), *load(others)))

        def spec(x: Any) -> pl.BlockSpec:
            if x.ndim == state.ndim:
                return pl.BlockSpec((None, *x.shape[1:]), lambda row, turn: (row, 0, 0))
            return pl.BlockSpec(
                (None, None, *x.shape[2:]),
                lambda row, turn: (count - 1 - turn if reverse else turn, row, 0, 0),
            )

        inputs = state, tiles, columns
        shapes = scanned_shapes(step, *inputs)
        final, outputs = self.call(
            kernel,
            inputs,
            shapes,
            grid=(len(state), count),
            in_specs=jax.tree.map(spec, inputs),
            out_specs=jax.tree.map(spec, shapes),
            compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
            name=name_of(step),
        )
        return final, outputs
