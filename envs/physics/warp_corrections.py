"""Where Warp would step a model otherwise than the C engine, and what makes it do the same."""

import copy
from collections.abc import Callable
from typing import Any

import mujoco
from mujoco.mjx.third_party.mujoco_warp._src import solver

from jaxrl.envs.physics import warp_room
from jaxrl.envs.physics.pairs import pairs_by_shapes

_OFF = mujoco.mjtDisableBit
# With this many, a solver converges from wherever it starts.
_AMPLE_ITERATIONS = 20


def has_two_boxes(model: mujoco.MjModel) -> bool:
    """Whether they can touch."""
    return ("box", "box") in pairs_by_shapes(model)


def with_the_c_box_collider(model: mujoco.MjModel) -> mujoco.MjModel:
    """A copy. In Warp, this flag changes nothing else."""
    model = copy.copy(model)
    model.opt.disableflags |= _OFF.mjDSBL_NATIVECCD
    return model


def start_matters(model: mujoco.MjModel) -> bool:
    """Whether the solver can stop so early that its result depends on its warm start."""
    is_off = model.opt.disableflags & (_OFF.mjDSBL_CONSTRAINT | _OFF.mjDSBL_WARMSTART)
    if is_off or model.opt.iterations >= _AMPLE_ITERATIONS:
        return False
    return bool(warp_room.constraint_rows(model, 0) or pairs_by_shapes(model))


def from_the_better_start(stage: Callable[[], None]) -> None:
    """Warp's solver always takes its warm start, and the C engine's only if that costs less.

    Stages are recorded one at a time, so no other sees the replacement.
    """
    own = solver.init_context

    def init_context(model: Any, data: Any, context: Any, grad: bool, skip: Any) -> None:
        solver._warmstart_best(model, data, context, skip)
        own(model, data, context, grad=grad, skip=skip)

    solver.init_context = init_context
    try:
        stage()
    finally:
        solver.init_context = own
