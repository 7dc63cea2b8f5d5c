"""Runs the chunk maths inside a Mosaic GPU kernel, which has no `dot` and no implicit broadcast.

The maths is traced on whole tiles, and its equations are then taken in order. A product or a sum is
computed where it stands. If it is read twice, transposed or carried by a loop, it moves from
registers to shared memory. All else is a formula, computed again wherever it is read.
"""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.extend.core import JaxprEqn, Literal

from jaxrl.kernels.delta.mosaic import formulas, tiling
from jaxrl.kernels.delta.mosaic.shared import Shared
from jaxrl.kernels.delta.mosaic.tiling import Tile


def run(
    jaxpr: Any,
    inputs: Sequence[Tile],
    shared: Shared,
    targets: Sequence[Tile] = (),
    taken: frozenset[Any] = frozenset(),
) -> list[Tile]:
    """Copies the last results to `targets`, which may be inputs too, and returns the others.

    `taken` has the slots of shared memory that the caller still needs.
    """
    readings = collections.Counter(_variables(jaxpr.outvars))
    needed = []
    for eqn in reversed(jaxpr.eqns):
        if any(readings[x] for x in eqn.outvars):
            needed.append(eqn)
            readings.update(_variables(eqn.invars))
    split = len(jaxpr.outvars) - len(targets)
    scope = _Scope(shared, taken, readings, dict(zip(targets, jaxpr.outvars[split:], strict=True)))
    scope.define(jaxpr.invars, inputs)
    for eqn in reversed(needed):
        scope.define(eqn.outvars, scope.evaluate(eqn))
    # What is still owed reads a target, so all of it is read before any is written.
    last = {x: tiling.held(x.shape, scope.take(atom).read) for x, atom in scope.owed.items()}
    for target, tile in last.items():
        tiling.copy(tile, target)
    return [scope.take(x) for x in jaxpr.outvars[:split]]


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [x for x in atoms if not isinstance(x, Literal)]


def _slots(some: Iterable[Tile]) -> frozenset[Any]:
    return frozenset().union(*(tile.slots for tile in some))


@dataclasses.dataclass
class _Scope:
    """The tiles of one jaxpr that will still be read."""

    shared: Shared
    taken: frozenset[Any]
    readings: collections.Counter[Any]
    owed: dict[Tile, Any]
    live: dict[Any, Tile] = dataclasses.field(default_factory=dict)

    def define(self, variables: Sequence[Any], values: Sequence[Tile]) -> None:
        self.live |= {
            x: tile for x, tile in zip(variables, values, strict=True) if self.readings[x]
        }
        for target, atom in list(self.owed.items()):
            is_known = isinstance(atom, Literal) or atom in self.live
            if is_known and not target.slots & _slots(self.live.values()):
                tiling.copy(self.take(self.owed.pop(target)), target)
        for variable in variables:
            if self.readings[variable] > 1:
                self._free_registers(variable)

    def take(self, atom: Any) -> Tile:
        if isinstance(atom, Literal):
            aval: Any = atom.aval
            return tiling.scalar(jnp.asarray(atom.val, aval.dtype))
        self.readings[atom] -= 1
        return self.live[atom] if self.readings[atom] else self.live.pop(atom)

    def evaluate(self, eqn: JaxprEqn) -> list[Tile]:
        name = eqn.primitive.name
        if name in ("transpose", "slice"):
            self._free_registers(eqn.invars[0])
        operands = [self.take(x) for x in eqn.invars]
        if name == "dot_general":
            assert eqn.params["dimension_numbers"] == (((1,), (0,)), ((), ()))
            # A product takes half of the registers. Only the newest other tile stays in them.
            for variable in [x for x, tile in self.live.items() if tile.in_registers][:-1]:
                self._free_registers(variable, *operands)
            return [self.shared.product(*operands)]
        if name == "reduce_sum":
            return [self.shared.keep(formulas.sums(eqn, *operands), self._taken())]
        if name == "jit":
            return run(eqn.params["jaxpr"], operands, self.shared, taken=self._taken())
        if name == "scan":
            return self._fori_loop(eqn, operands)
        return [formulas.FORMULAS[name](eqn, *operands)]

    def _fori_loop(self, eqn: JaxprEqn, operands: list[Tile]) -> list[Tile]:
        """Its operands are constants, the counter's start, and the carry."""
        split = len(operands) - len(eqn.outvars)
        constants, (start, *carry) = operands[:split], operands[split:]
        for i, tile in enumerate(carry):
            carry[i] = self.shared.keep(tile, self._taken(*constants, *carry))
        taken = self._taken(*constants, *carry)

        @pl.loop(0, eqn.params["length"])
        def _(turn: jax.Array) -> None:
            inputs = *constants, tiling.scalar(start.read(()) + turn), *carry
            run(eqn.params["jaxpr"], inputs, self.shared, carry, taken)

        return [tiling.scalar(start.read(()) + eqn.params["length"]), *carry]

    def _free_registers(self, variable: Any, *in_use: Tile) -> None:
        if self.live[variable].in_registers and variable.aval.dtype == jnp.float32:
            self.live[variable] = self.shared.keep(self.live[variable], self._taken(*in_use))

    def _taken(self, *others: Tile) -> frozenset[Any]:
        return self.taken | _slots([*self.live.values(), *others])
