"""Factors on a model's mass, friction and damping: fixed, or drawn for each episode."""

import numbers
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import mujoco
import numpy as np

from jaxrl.core import Config, ConfigError, option

FACTORS = "factors"
"""The field of a simulation's state that holds its three factors, if any is random."""

_NAMES = ("mass", "friction", "damping")
_GAIN, _BIAS = mujoco.mjtGain, mujoco.mjtBias
_BY_VELOCITY = np.arange(mujoco.mjNGAIN) == 2


def _servos_kv(model: mujoco.MjModel) -> np.ndarray:
    """That of a velocity servo is its drive, and no damping."""
    gain, bias = model.actuator_gainprm, model.actuator_biasprm
    follows_speed = (gain[:, 0] == -bias[:, 2]) | (model.actuator_gaintype == _GAIN.mjGAIN_PID)
    has_kv = np.isin(model.actuator_biastype, [_BIAS.mjBIAS_AFFINE, _BIAS.mjBIAS_SO3])
    return np.outer(has_kv & ~(follows_speed & (bias[:, 1] == 0)), _BY_VELOCITY)


def _dampers_kv(model: mujoco.MjModel) -> np.ndarray:
    return np.outer(model.actuator_gaintype == _GAIN.mjGAIN_AFFINE, _BY_VELOCITY)


def _if_overridden(model: mujoco.MjModel) -> bool:
    return bool(model.opt.enableflags & mujoco.mjtEnableBit.mjENBL_OVERRIDE)


# Groups of fields, each with the power of its factor, or a function for that of each entry.
# Armature is scaled too. The whole mass matrix then is, and so are the constants derived from it.
_POWERS: dict[str, dict[str, int | Callable[[mujoco.MjModel], Any]]] = {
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
    # Legacy physics leaves these two groups alone.
    "other friction": {
        **dict.fromkeys(("dof_frictionloss", "tendon_frictionloss", "wrap_capstan"), 1),
        "opt.o_friction": _if_overridden,
    },
    "other damping": {"actuator_biasprm": _servos_kv, "actuator_gainprm": _dampers_kv},
}


class Dynamics(Config):
    """A factor is one number, or the ends of a range from which every episode draws uniformly."""

    mass: tuple[float, ...] = option(
        (1.0,), "Scales all masses and inertias; or LOW,HIGH.", above=0
    )
    friction: tuple[float, ...] = option(
        (1.0,), "Scales contacts', joints' and tendons'; or LOW,HIGH.", above=0
    )
    damping: tuple[float, ...] = option(
        (1.0,), "Scales joints', tendons' and servos'; or LOW,HIGH.", minimum=0
    )
    legacy_physics: bool = option(False, "Simulates as jaxrl 0.1.0 did, to continue its runs.")

    def __post_init__(self) -> None:
        for name, value in self._ranges.items():
            if isinstance(value, numbers.Real):
                vars(self)[name] = (value,)
        super().__post_init__()

    def validate(self) -> None:
        for name, ends in self._ranges.items():
            if len(ends) not in (1, 2) or ends[0] > ends[-1]:
                raise ConfigError(f"{name}={ends} must be one factor, or a low one and a high one.")

    @property
    def _ranges(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in _NAMES}

    @property
    def random_groups(self) -> tuple[str, ...]:
        """The groups of fields whose factor has a range."""
        return self._groups([name for name, x in self._ranges.items() if x[0] < x[-1]])

    @property
    def fixed_groups(self) -> tuple[str, ...]:
        """Those whose factor is one number other than 1."""
        return tuple(x for x in self._groups(list(self.changes)) if x not in self.random_groups)

    @property
    def changes(self) -> dict[str, list[float]]:
        """The factors that are not 1, as JSON data."""
        return {name: list(ends) for name, ends in self._ranges.items() if set(ends) != {1}}

    @property
    def lowest(self) -> np.ndarray:
        """The three factors, where they are fixed."""
        return np.array([ends[0] for ends in self._ranges.values()])

    def draw(self, key: jax.Array) -> jax.Array:
        """An episode's three factors."""
        highest = np.array([ends[-1] for ends in self._ranges.values()])
        return jax.random.uniform(key, highest.shape, minval=self.lowest, maxval=highest)

    def differs_from_legacy(self, model: mujoco.MjModel) -> bool:
        """Whether `legacy_physics` matters to these factors on a model that is not yet scaled."""
        others = tuple(f"other {name}" for name in self.changes)
        return any(scaled_fields(model, others, np.ones(3))) or bool(self._out_of_reach(model))

    def apply_fixed(self, model: mujoco.MjModel) -> None:
        """Edits the model, so that a fixed factor costs nothing at run time."""
        if self.changes and model.nflex:
            raise ConfigError(
                f"{' and '.join(self.changes)} cannot be scaled in a model with flexes."
            )
        if not self.legacy_physics and (reason := self._out_of_reach(model)):
            raise ConfigError(reason)
        for field, values in list(scaled_fields(model, self.fixed_groups, self.lowest)):
            model_array(model, field)[...] = values

    def _groups(self, names: list[str]) -> tuple[str, ...]:
        others = [] if self.legacy_physics else [f"other {name}" for name in names]
        return tuple(group for group in _POWERS if group in names + others)

    def _out_of_reach(self, model: mujoco.MjModel) -> str | None:
        """Why a factor would miss part of what it names, if it would."""
        is_dc = model.actuator_gaintype == _GAIN.mjGAIN_DCMOTOR
        inside = {
            "a plugin": (model.actuator_plugin >= 0).any() or (model.body_plugin >= 0).any(),
            "a dcmotor's controller": model.actuator_gainprm[is_dc, 6].any(),
            "a dcmotor's LuGre model": model.actuator_dynprm[is_dc, 5].any(),
        }
        names = " and ".join(name for name in self.changes if name != "mass")
        place = next((place for place, is_there in inside.items() if is_there), None)
        return f"{names} cannot be scaled inside {place}." if names and place else None


def path_in_model(name: str) -> str:
    """Users say `gravity`, which is among a model's options."""
    return "opt.gravity" if name == "gravity" else name


def model_array(model: mujoco.MjModel, name: str) -> np.ndarray:
    """A view, through which it can be edited."""
    return np.asarray(operator.attrgetter(path_in_model(name))(model))


def scaled_fields(
    model: mujoco.MjModel,
    groups: tuple[str, ...],
    factors: Any,
    drawn: Mapping[str, Any] | None = None,
) -> Iterator[tuple[str, Any]]:
    """The model's fields that the factors change. Any batch axes of `factors` lead.

    What is `drawn` is scaled in place of the model's own values.
    """
    drawn = drawn or {}
    for group, powers in _POWERS.items():
        for field, rule in powers.items() if group in groups else ():
            values = drawn.get(field, model_array(model, field))
            power = np.asarray(rule(model), int) if callable(rule) else rule
            if field in drawn or (values * power).any():
                factor = factors[..., _NAMES.index(group.split()[-1])]
                yield field, factor[..., *[None] * values.ndim] ** power * values
