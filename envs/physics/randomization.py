"""A model's arrays, drawn for each episode by a task's `randomize`."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from jaxrl.core import ConfigError
from jaxrl.core.environment import abstract_key
from jaxrl.envs.physics.constants import Constants, is_muscle
from jaxrl.envs.physics.dynamics import Dynamics, model_array, scaled_fields
from jaxrl.envs.physics.state import RANDOMIZABLE, Fields

Randomize = Callable[[jax.Array, mujoco.MjModel], Mapping[str, Any]]

DRAWN = "drawn"
"""The field of a simulation's state that holds its row, if the task has a `randomize`."""

_NEVER_NEGATIVE = (
    *("body_mass", "body_inertia", "dof_damping", "dof_armature", "dof_frictionloss"),
    *("jnt_stiffness", "geom_friction", "pair_friction"),
)
_TRIALS = 256
# Relative to a value, what float32 may round away.
_ROUNDING = 1e-5


class Randomizer:
    """An episode's arrays and the constants that follow from them, kept as one row of numbers."""

    def __init__(
        self, randomize: Randomize, task: str, model: mujoco.MjModel, factors: Dynamics
    ) -> None:
        """No factor has scaled the `model` yet. They multiply what is drawn."""
        self._randomize, self._what = randomize, f"`randomize` of {task}"
        self._model, self._factors = copy.copy(model), factors
        if model.nflex:
            raise ConfigError(f"{self._what} cannot change a model with flexes.")
        self.trials = self._checked_trials()
        self.drawn = tuple(self.trials)
        self._constants = Constants(self._model, self.drawn)
        arrays = jax.eval_shape(self._arrays, abstract_key(), factors.lowest)[0]
        self._shapes = {name: x.shape for name, x in arrays.items() if x.size}
        self.varied = tuple(self._shapes)
        self._ends = np.cumsum([1, *(x.size for x in arrays.values() if x.size)])
        self.size = int(self._ends[-1])

    def draw(self, key: jax.Array, factors: Any) -> jax.Array:
        """An episode's row. An invalid draw has the model's own values, and is marked."""
        arrays, is_valid = self._arrays(key, factors)
        return jnp.concatenate([is_valid[None], *(arrays[x].ravel() for x in self._shapes)])

    def is_valid(self, row: jax.Array) -> jax.Array:
        """The trials can miss a rare draw that is not."""
        return row[0] > 0

    def arrays(self, row: jax.Array) -> Fields:
        """By name."""
        parts = zip(self._shapes.items(), jnp.split(row, self._ends)[1:-1], strict=True)
        return {name: part.reshape(shape) for (name, shape), part in parts}

    def for_engine(self, row: jax.Array) -> Fields:
        """The arrays as a template needs them, in which every actuator has a limit."""
        arrays, model = self.arrays(row), self._model
        if (ends := arrays.get("actuator_forcerange")) is not None:
            # As with MJCF's autolimits, a range limits an actuator that had none.
            is_new = ends.any(axis=1) & ~model.actuator_forcerange.any(axis=1)
            is_limited = (is_new | model.actuator_forcelimited)[:, None]
            widest = np.array([-mujoco.mjMAXVAL, mujoco.mjMAXVAL])
            arrays["actuator_forcerange"] = jnp.where(is_limited, ends, widest)
        return arrays

    def chosen(self, key: jax.Array) -> Fields:
        """What the user's function gives, with the right names and shapes."""
        chosen = self._randomize(key, copy.copy(self._model))
        if not isinstance(chosen, Mapping):
            raise ConfigError(f'{self._what} must return a dict, such as {{"body_mass": ...}}.')
        arrays = {}
        for name, value in chosen.items():
            if name not in RANDOMIZABLE:
                raise ConfigError(
                    f"{self._what} gave {name!r}, which cannot be randomised. These can: "
                    f"{', '.join(RANDOMIZABLE)}."
                )
            try:
                arrays[name] = jnp.asarray(value, float)
            except (TypeError, ValueError) as error:
                raise ConfigError(f"{self._what} gave {name} as no array of numbers.") from error
            if arrays[name].shape != (own := model_array(self._model, name)).shape:
                raise ConfigError(
                    f"{self._what} gave {name} the shape {arrays[name].shape}, but the model's is "
                    f"{own.shape}. Give the whole array."
                )
            if name.startswith("body_"):  # The engines differ in what they make of the world's.
                arrays[name] = arrays[name].at[0].set(own[0])
        return arrays

    def _arrays(self, key: jax.Array, factors: Any) -> tuple[Fields, jax.Array]:
        model, arrays = self._model, self.chosen(key)
        if arrays.keys() != set(self.drawn):
            raise ConfigError(f"{self._what} gives other arrays than it did. Make the task again.")
        is_valid = ~jnp.array([x.any() for x in _faults(model, arrays).values()], bool).any()
        arrays = {x: jnp.where(is_valid, arrays[x], model_array(model, x)) for x in arrays}
        if "body_mass" in arrays and "body_inertia" not in arrays:
            ratios = arrays["body_mass"] / model.body_mass.clip(mujoco.mjMINVAL)
            ratios = jnp.where(model.body_mass > 0, ratios, 1)
            arrays["body_inertia"] = ratios[:, None] * model.body_inertia
        arrays |= self._constants.of(arrays)
        # The engine's model already has the fixed factors, wherever nothing is drawn.
        fixed = scaled_fields(model, self._factors.fixed_groups, factors, arrays)
        random = scaled_fields(model, self._factors.random_groups, factors, arrays)
        return arrays | {name: x for name, x in fixed if name in arrays} | dict(random), is_valid

    def _checked_trials(self) -> dict[str, np.ndarray]:
        """Some draws of each array, along a first axis."""

        def trial(key: jax.Array) -> tuple[Fields, Fields, dict[tuple[str, str], jax.Array]]:
            return (arrays := self.chosen(key)), self.chosen(key), _faults(self._model, arrays)

        keys = jax.random.split(jax.random.key(0), _TRIALS)
        arrays, again, faults = jax.device_get(jax.jit(jax.vmap(trial))(keys))
        for (name, reason), is_faulty in faults.items():
            if is_faulty.any():
                draw, row = np.argwhere(is_faulty)[0, :2]
                raise ConfigError(
                    f"{self._what} drew {name}[{row}] = {arrays[name][draw, row].round(8)!s}"
                    f"{_owner(self._model, name, row)} in a trial, but {reason}."
                )
        for name, values in arrays.items():
            if not np.allclose(values, again.get(name, np.nan)):
                raise ConfigError(
                    f"{self._what} gave two values of {name} for one key. Draw with jax.random "
                    "and that key: any other generator runs only once for all episodes."
                )
        return dict(arrays)


def _faults(model: mujoco.MjModel, arrays: Fields) -> dict[tuple[str, str], jax.Array]:
    """Which entries of each array break each rule."""
    return {
        (name, reason): is_faulty
        for name, values in arrays.items()
        if values.size
        for reason, is_faulty in _rules(model, name, values)
    }


def _rules(model: mujoco.MjModel, name: str, new: jax.Array) -> Iterator[tuple[str, jax.Array]]:
    """Each as a message words it, with the entries or rows that break it."""
    old = model_array(model, name)
    is_changed = abs(new - old) > _ROUNDING * abs(old) + mujoco.mjMINVAL
    yield "it must be finite", ~jnp.isfinite(new)
    if name in _NEVER_NEGATIVE:
        yield "it cannot be negative", (new < 0) & (old >= 0)
    if name in ("body_mass", "body_inertia"):
        vanishes = ((new == 0) & (old > 0)).T & (model.body_dofnum > 0)
        yield "that of a body with a joint must stay above 0", vanishes.T
    if name == "body_mass" and (model.opt.density or model.opt.viscosity):
        yield "in a fluid, the same bodies must have mass", (new > 0) != (old > 0)
    if name == "body_inertia":
        is_too_large = 2 * new.max(axis=1) > (1 + _ROUNDING) * new.sum(axis=1)
        yield "none of the three may exceed the sum of the others", is_too_large
    if name == "qpos0":
        is_scalar = model.jnt_type >= mujoco.mjtJoint.mjJNT_SLIDE.value
        is_fixed = ~np.isin(range(model.nq), model.jnt_qposadr[is_scalar])
        yield "only that of a hinge or a slide can change", is_changed & is_fixed
    if name == "geom_solref":
        yield "its signs must stay as they are", (new > 0) != (old > 0)
    if name in ("actuator_gainprm", "actuator_biasprm"):  # Some switch a state of its own on.
        kinds = [mujoco.mjtGain.mjGAIN_PID, mujoco.mjtGain.mjGAIN_DCMOTOR]
        is_switched = ((new == 0) != (old == 0)) & np.isin(model.actuator_gaintype, kinds)[:, None]
        yield "in a pid or a dcmotor, the same entries must be 0", is_switched
    if name == "actuator_forcerange":
        yield "its low end must come first", new[:, 0] > new[:, 1]
    if name == "actuator_gear":  # The compiler has derived a length range or an inertia from it.
        is_fixed = (is_muscle(model) | (model.actuator_armature > 0)).repeat(model.actuator_outnum)
        reason = "that of a muscle, or of an actuator with its own armature, cannot change"
        yield reason, is_changed.any(axis=1) & is_fixed


def _owner(model: mujoco.MjModel, name: str, row: int) -> str:
    """For a message: whose row of an array this is, if that has a name."""
    if name == "gravity":
        return ""
    kind = name.partition("_")[0]
    firsts = {"dof": model.jnt_dofadr, "qpos0": model.jnt_qposadr}.get(kind)
    firsts = model.actuator_outadr if name == "actuator_gear" else firsts
    row = row if firsts is None else int(np.searchsorted(firsts, row, "right")) - 1
    kind = "joint" if kind in ("dof", "jnt", "qpos0") else kind
    label = getattr(model, kind)(int(row)).name
    return f" for the {kind} {label!r}" if label else ""
