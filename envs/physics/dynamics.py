"""Factors on a model's mass, friction and damping: fixed, or drawn for each episode."""

import numbers
from collections.abc import Iterator
from typing import Any

import jax
import mujoco
import numpy as np

from jaxrl.config import Config, option
from jaxrl.errors import ConfigError

FACTORS = "factors"
"""The field of a simulation's state that holds its three factors, if any is random."""

# Armature is scaled too. The whole mass matrix then is, and so are the constants derived from it.
_POWERS = {
    "mass": {
        **dict.fromkeys(("body_mass", "body_inertia", "body_subtreemass", "dof_M0"), 1),
        **dict.fromkeys(("dof_armature", "tendon_armature", "actuator_armature"), 1),
        **dict.fromkeys(("body_invweight0", "dof_invweight0", "tendon_invweight0"), -1),
        "actuator_acc0": -1,
    },
    "friction": {"geom_friction": 1, "pair_friction": 1},
    "damping": {
        f"{kind}_damping{form}": 1
        for kind in ("dof", "tendon", "actuator")
        for form in ("", "poly")
    },
}


class Dynamics(Config):
    """Each is one number, or the two ends of a range from which every episode draws uniformly."""

    mass: tuple[float, ...] = option(
        (1.0,), "Scales all masses and inertias; or LOW,HIGH.", above=0
    )
    friction: tuple[float, ...] = option((1.0,), "Scales contacts'; or LOW,HIGH.", above=0)
    damping: tuple[float, ...] = option((1.0,), "Scales joints'; or LOW,HIGH.", minimum=0)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, numbers.Real):
                vars(self)[name] = (value,)
        super().__post_init__()

    def validate(self) -> None:
        for name, ends in vars(self).items():
            if len(ends) not in (1, 2) or ends[0] > ends[-1]:
                raise ConfigError(f"{name}={ends} must be one factor, or a low one and a high one.")

    @property
    def random_names(self) -> tuple[str, ...]:
        """Those that have a range."""
        return tuple(name for name in _POWERS if vars(self)[name][0] < vars(self)[name][-1])

    @property
    def changes(self) -> dict[str, list[float]]:
        """Those that are not 1, as JSON data."""
        return {name: list(ends) for name, ends in vars(self).items() if set(ends) != {1}}

    @property
    def lowest(self) -> np.ndarray:
        """The three factors, where they are fixed."""
        return np.array([vars(self)[name][0] for name in _POWERS])

    def draw(self, key: jax.Array) -> jax.Array:
        """An episode's three factors."""
        highest = np.array([vars(self)[name][-1] for name in _POWERS])
        return jax.random.uniform(key, highest.shape, minval=self.lowest, maxval=highest)

    def apply_fixed(self, model: mujoco.MjModel) -> None:
        """Edits the model, so that a fixed factor costs nothing at run time."""
        if self.changes and model.nflex:
            raise ConfigError(
                f"{' and '.join(self.changes)} cannot be scaled in a model with flexes."
            )
        fixed = tuple(self.changes.keys() - self.random_names)
        for field, values in list(scaled_fields(model, fixed, self.lowest)):
            getattr(model, field)[...] = values


def scaled_fields(
    model: mujoco.MjModel, names: tuple[str, ...], factors: Any
) -> Iterator[tuple[str, Any]]:
    """The model's fields that the named factors change. Any batch axes of `factors` lead."""
    for index, (name, powers) in enumerate(_POWERS.items()):
        for field, power in powers.items() if name in names else ():
            if (values := getattr(model, field)).any():
                yield field, (factors[..., index] ** power)[..., *[None] * values.ndim] * values
