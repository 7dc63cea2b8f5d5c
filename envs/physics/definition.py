"""What a run's fingerprint needs of a MuJoCo task, whichever engine and camera it has."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from jaxrl.core.behaviour.hashing import Table, digest, digest_of_array
from jaxrl.core.behaviour.traces import Traceable
from jaxrl.core.environment import abstract_key, no_action
from jaxrl.envs.physics import task_calls
from jaxrl.envs.physics.dynamics import FACTORS, Dynamics, model_array
from jaxrl.envs.physics.randomization import Randomizer
from jaxrl.envs.physics.state import RANDOMIZABLE, Fields, Physics, default_fields
from jaxrl.envs.physics.task import FUNCTIONS, MujocoTask

# Where its files were and what its elements are called, and the sizes that follow from those.
_LABELS = ("name", "nname", "path", "npath", "signature", "nbuffer")
# Below this, a compiled number is the rounding error of a zero.
_NEGLIGIBLE = 1e-12


def parts(task: MujocoTask, model: mujoco.MjModel) -> dict[str, Any]:
    """Its functions and its model."""
    table = Table(functools.partial(model_digests, model), tool="mujoco-core")
    return {"model": table, **{name: getattr(task, name) for name in FUNCTIONS}}


def traceable(task: MujocoTask, model: mujoco.MjModel, randomizer: Randomizer | None) -> Traceable:
    """Its functions, of any state."""

    def results(key: jax.Array, before: Fields, action: jax.Array, after: Fields) -> dict[str, Any]:
        parts = task_calls.rehearse(
            task, key, Physics(model, before), action, Physics(model, after)
        )
        parts |= {"randomize": randomizer.chosen(key)} if randomizer else {}
        return parts | {"start": {name: _as_array(x) for name, x in task.start(key, model).items()}}

    examples = default_fields(model) | {FACTORS: Dynamics().lowest}
    examples |= {name: model_array(model, name) for name in RANDOMIZABLE}
    fields = {name: jax.ShapeDtypeStruct(np.shape(x), jnp.float32) for name, x in examples.items()}
    action = jax.eval_shape(lambda: no_action(task_calls.action_space(task, model)))
    return results, (abstract_key(), fields, action, fields)


def model_digests(model: mujoco.MjModel) -> dict[str, str]:
    """One for each array and option that is not empty."""
    return {name: _digest(value) for name, value in _contents(model, "") if np.size(value)}


def _as_array(value: Any) -> jax.Array:
    return jnp.asarray(list(value.encode()) if isinstance(value, str) else value, float)


def _contents(struct: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, member in vars(type(struct)).items():
        if not isinstance(member, property) or name.startswith(("_", *_LABELS)):
            continue
        value = getattr(struct, name)
        if type(value).__module__.startswith("mujoco") and not hasattr(value, "value"):
            yield from _contents(value, f"{prefix}{name}.")
        elif not name.endswith("pathadr") and (prefix or not isinstance(value, int)):
            yield prefix + name, value  # The model's own integers are sizes, which arrays show.


def _digest(value: Any) -> str:
    if isinstance(value, bytes):
        return digest(value)
    array = np.asarray(value)
    if array.dtype.kind == "f":
        array = np.where(abs(array) < _NEGLIGIBLE, 0, array)
    return digest_of_array(array)
