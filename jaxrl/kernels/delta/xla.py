"""The backend in plain JAX, for any device."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxrl.kernels.delta.backend import Backend, Step, Tiles


@dataclasses.dataclass(frozen=True, kw_only=True)
class Xla(Backend):
    """`vmap` and `scan`."""

    def map(self, function: Callable[[Tiles], Tiles], tiles: Tiles) -> Tiles:
        return jax.vmap(jax.vmap(function))(tiles)

    def scan(
        self, step: Step, state: jax.Array, tiles: Tiles, columns: Tiles, *, reverse: bool = False
    ) -> tuple[jax.Array, Tiles]:
        def step_all(state: jax.Array, inputs: Tiles) -> tuple[jax.Array, Tiles]:
            return jax.vmap(step)(state, *inputs)

        return jax.lax.scan(step_all, state, (tiles, columns), reverse=reverse)

    def operand(self, x: jax.Array) -> jax.Array:
        # Or two products could round it in different ways.
        return self.rounded(x)

    def dot(self, a: jax.Array, b: jax.Array) -> jax.Array:
        # An accelerator rounds the operands itself. A CPU would only lose time by it.
        return jnp.dot(a, b, precision="default" if self.half_precision else "highest")

    def last_row(self, x: jax.Array) -> jax.Array:
        return x[-1:]

    def flip(self, vector: jax.Array) -> jax.Array:
        return vector.T
