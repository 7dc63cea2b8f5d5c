"""The part of a simulation that tasks see, whichever engine computed it."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from jaxrl.core import ConfigError, unknown_name
from jaxrl.envs.physics.dynamics import FACTORS, model_array

Fields = dict[str, jax.Array]

# These determine the next step, and go into the engine.
STATE_FIELDS = ("time", "qpos", "qvel", "act", "qacc_warmstart", "mocap_pos", "mocap_quat")
POSE_FIELDS = ("qpos", "mocap_pos", "mocap_quat")
# These only come out of it, and only if the task reads them.
DERIVED_FIELDS = (
    *("xpos", "xquat", "xmat", "xipos", "ximat", "xanchor", "xaxis"),
    *("geom_xpos", "geom_xmat", "site_xpos", "site_xmat"),
    *("subtree_com", "cvel", "cinert", "cfrc_ext"),
    *("qfrc_actuator", "actuator_force", "ten_length", "sensordata"),
)
# The arrays of a model that each episode can have its own values of.
RANDOMIZABLE = (
    *("body_mass", "body_inertia", "body_ipos", "qpos0", "jnt_stiffness"),
    *("dof_damping", "dof_armature", "dof_frictionloss"),
    *("geom_friction", "geom_solref", "pair_friction"),
    *("actuator_gainprm", "actuator_biasprm", "actuator_gear", "actuator_forcerange", "gravity"),
)

_ELEMENT_FIELDS = {
    "body": {
        name: name
        for name in ("xpos", "xquat", "xmat", "xipos", "ximat", "subtree_com", "cvel", "cfrc_ext")
    },
    "geom": {"xpos": "geom_xpos", "xmat": "geom_xmat"},
    "site": {"xpos": "site_xpos", "xmat": "site_xmat"},
    "joint": {name: name for name in ("qpos", "qvel", "xanchor", "xaxis")},
    "sensor": {"data": "sensordata"},
}
_COUNTS = {"body": "nbody", "geom": "ngeom", "site": "nsite", "joint": "njnt", "sensor": "nsensor"}


@dataclasses.dataclass(frozen=True)
class EngineOptions:
    """The fields that an engine returns, and how it simulates them."""

    fields: tuple[str, ...]
    max_contacts: int
    random_factors: tuple[str, ...] = ()
    legacy: bool = False
    varied: tuple[str, ...] = ()
    """The model's arrays that come with each simulation's state."""
    pushed: bool = False
    """Whether `xfrc_applied` does too."""


def default_fields(model: mujoco.MjModel) -> dict[str, np.ndarray]:
    """Every field of a new `MjData`, with rotation matrices as 3 x 3."""
    data = mujoco.MjData(model)
    fields = {name: np.array(getattr(data, name)) for name in STATE_FIELDS + DERIVED_FIELDS}
    return {name: x.reshape(-1, 3, 3) if name.endswith("mat") else x for name, x in fields.items()}


def without_idle_gradients(after: Fields, before: Fields) -> Fields:
    """A step's fields, with the clock and the mocap poses tied only to their earlier values.

    No control moves them. Unless JAX can see that, each costs a further simulation at every step.
    """
    stop = jax.lax.stop_gradient
    idle = before.keys() & {"time", "mocap_pos", "mocap_quat"}
    return after | {name: stop(after[name]) + (before[name] - stop(before[name])) for name in idle}


class Physics:
    """A read-only view of one simulation, with the names of `mujoco.MjData`.

    Read whole fields (`physics.qpos`) or named elements (`physics.body("torso").xpos`,
    `physics.sensor("touch").data`). Rotation matrices are 3 x 3. As in MuJoCo, derived fields lag
    `qpos` and `qvel` by one substep. `physics.factors` has those on mass, friction and damping.
    """

    def __init__(
        self, model: mujoco.MjModel, fields: Mapping[str, jax.Array], state: Any = None
    ) -> None:
        self.model = model
        self._fields, self._state = fields, state

    @property
    def state(self) -> Any:
        """The task's own, from its `init_state` and `update_state`."""
        if self._state is None:
            raise ConfigError("`physics.state` exists only once the task's `init_state` has run.")
        return self._state

    @property
    def dynamics(self) -> Mapping[str, jax.Array]:
        """The episode's values of each array that `randomize` can draw, such as `body_mass`."""
        return _EpisodeArrays(self.model, self._fields)

    def with_state(self, state: Any) -> "Physics":
        """The same simulation, with another state of the task's."""
        return Physics(self.model, self._fields, state)

    def __getattr__(self, name: str) -> jax.Array:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in (known := (*STATE_FIELDS, *DERIVED_FIELDS, FACTORS)):
            raise unknown_name("physics field", name, known)
        return self._fields[name]

    def body(self, name: str) -> "Element":
        """Has `xpos`, `xquat`, `xmat`, `xipos`, `ximat`, `subtree_com`, `cvel` and `cfrc_ext`."""
        return Element(self, "body", name)

    def geom(self, name: str) -> "Element":
        """Has `xpos` and `xmat`."""
        return Element(self, "geom", name)

    def site(self, name: str) -> "Element":
        """Has `xpos` and `xmat`."""
        return Element(self, "site", name)

    def joint(self, name: str) -> "Element":
        """Has `qpos`, `qvel`, `xanchor` and `xaxis`."""
        return Element(self, "joint", name)

    def sensor(self, name: str) -> "Element":
        """Has `data`."""
        return Element(self, "sensor", name)


class _EpisodeArrays(Mapping[str, jax.Array]):
    """The model's own, wherever the episode has none."""

    def __init__(self, model: mujoco.MjModel, fields: Mapping[str, jax.Array]) -> None:
        self._model, self._fields = model, fields

    def __getitem__(self, name: str) -> jax.Array:
        if name not in self:
            raise unknown_name("array of physics.dynamics", name, self)
        return jnp.asarray(self._fields.get(name, model_array(self._model, name)), float)

    def __contains__(self, name: object) -> bool:
        return name in RANDOMIZABLE

    def __iter__(self) -> Iterator[str]:
        return iter(RANDOMIZABLE)

    def __len__(self) -> int:
        return len(RANDOMIZABLE)


class Element:
    """The rows of a simulation's fields that belong to one named part of the model."""

    def __init__(self, physics: Physics, kind: str, name: str) -> None:
        find = getattr(physics.model, kind)
        try:
            self._spec = find(name)
        except KeyError:
            names = (find(index).name for index in range(getattr(physics.model, _COUNTS[kind])))
            raise unknown_name(kind, name, filter(None, names)) from None
        self._physics, self._kind = physics, kind

    def __getattr__(self, name: str) -> jax.Array:
        if name.startswith("_"):
            raise AttributeError(name)
        fields = _ELEMENT_FIELDS[self._kind]
        if name not in fields:
            raise unknown_name(f"{self._kind} field", name, fields)
        field: jax.Array = getattr(self._physics, fields[name])
        return field[self._rows(name)]

    def _rows(self, name: str) -> Any:
        spec = self._spec
        match name:
            case "qpos":
                first, size = spec.qposadr[0], len(spec.qpos0)
            case "qvel":
                first, size = spec.dofadr[0], len(spec.armature)
            case "data":
                first, size = spec.adr[0], spec.dim[0]
            case _:
                return spec.id
        return slice(int(first), int(first + size))
