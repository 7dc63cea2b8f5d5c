"""What an engine does, and which one to use."""

from typing import Protocol

import jax
import mujoco

from jaxrl.core import unknown_name, warning_log
from jaxrl.envs.physics import warp_support
from jaxrl.envs.physics.state import EngineOptions, Fields

ENGINE_NAMES = ("auto", "c", "mjx", "warp")
_FASTEST_FIRST = ("warp", "mjx", "c")  # On an accelerator.


class Engine(Protocol):
    """Steps one simulation. No call's result depends on an earlier call."""

    model: mujoco.MjModel
    """The model as this engine runs it."""

    def simulate(
        self, state: Fields, control: jax.Array, active: jax.Array, substeps: int
    ) -> Fields:
        """The wanted fields after `substeps` steps; with 0, those of the state as it is.

        A diverged simulation gives a non-finite or huge `qvel`. The result is arbitrary unless
        `active`. The state also holds what the engine's options ask for: random factors, the
        simulation's own values of `varied` arrays, and `xfrc_applied`.
        """


def resolve_engine(name: str, *, gradients: bool = False) -> str:
    """Checks an engine's name, and turns `auto` into the fastest for the default device.

    With `gradients`, `auto` passes over Warp, which has none.
    """
    if name not in ENGINE_NAMES:
        raise unknown_name("physics engine", name, ENGINE_NAMES)
    if name != "auto":
        return name
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return "c"
    if gradients or "cuda" not in device.client.platform_version.lower():
        return "mjx"
    if reason := warp_support.obstacle(device):
        warning_log.show(f"Warp {reason}, so the slower mjx is used.")
        return "mjx"
    return "warp"


def candidates(name: str) -> tuple[str, ...]:
    """The engines to try for a task, of which the first that can do it is used."""
    first = resolve_engine(name)
    return _FASTEST_FIRST[_FASTEST_FIRST.index(first) :] if name == "auto" else (first,)


def make_engine(name: str, model: mujoco.MjModel, options: EngineOptions) -> Engine:
    """Imports are late because MJX's takes seconds."""
    if name == "c":
        from jaxrl.envs.physics.c_engine import CEngine

        return CEngine(model, options)
    if name == "mjx":
        from jaxrl.envs.physics.mjx_engine import MjxEngine

        return MjxEngine(model, options)
    warp_support.require("The warp engine", "Use physics=mjx.")
    from jaxrl.envs.physics.warp_engine import WarpEngine

    return WarpEngine(model, options)
