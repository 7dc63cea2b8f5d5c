"""Calls a MuJoCo task's functions in their order, and checks what they return."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import mujoco

from jaxrl.core import Box, ConfigError, Discrete, TimeStep, task_metrics, trees, unknown_name
from jaxrl.envs.physics import models
from jaxrl.envs.physics.state import Fields, Physics
from jaxrl.envs.physics.task import MujocoTask

# `start` and `chance_reward` get the environment's own keys. These are beyond any that they split.
_INIT_STREAM, _UPDATE_STREAM = 2**31 + 2, 2**31 + 3
_PERTURBABLE = ("qpos", "qvel", "mocap_pos", "mocap_quat", "xfrc_applied")


def action_space(task: MujocoTask, model: mujoco.MjModel) -> Box | Discrete:
    """The task's own, or the range of the model's controls."""
    return task.action_space or models.action_space(model)


def first_state(task: MujocoTask, key: jax.Array, physics: Physics) -> Any:
    """The task's own state at the start of an episode, or None."""
    if task.init_state is None:
        return None
    state = task.init_state(jax.random.fold_in(key, _INIT_STREAM), physics)
    try:
        return trees.strongly_typed(state)
    except TypeError as error:
        raise ConfigError(
            f"`init_state` of {task.name} must return arrays, such as a dict of them. {error}"
        ) from error


def control(task: MujocoTask, physics: Physics, action: jax.Array) -> jax.Array:
    """The model's `ctrl` for an action."""
    if task.control is None:
        return action
    return _shaped(f"`control` of {task.name}", task.control(physics, action), (physics.model.nu,))


def perturbations(task: MujocoTask, physics: Physics) -> Fields:
    """The fields that the task overwrites before a step."""
    changes = {} if task.perturb is None else task.perturb(physics)
    if not isinstance(changes, Mapping):
        raise ConfigError(f'`perturb` of {task.name} must return a dict, such as {{"qvel": ...}}.')
    for name in changes.keys() - set(_PERTURBABLE):
        raise unknown_name("field to perturb", name, _PERTURBABLE)

    def shape(name: str) -> tuple[int, ...]:
        return (physics.model.nbody, 6) if name == "xfrc_applied" else getattr(physics, name).shape

    return {
        name: _shaped(f"{name} from `perturb` of {task.name}", x, shape(name))
        for name, x in changes.items()
    }


def after_step(
    task: MujocoTask, key: jax.Array, before: Physics, action: jax.Array, after: Physics
) -> tuple[Any, TimeStep]:
    """The task's next state, and the outcome. `after` gets its state here."""
    state = before.state if task.init_state else None
    if task.update_state is not None:
        update_key = jax.random.fold_in(key, _UPDATE_STREAM)
        updated = task.update_state(update_key, before, action, after.with_state(state))
        state = _like_the_first(task, updated, state)
    after = after.with_state(state)
    reward, terms = _total(task, *_rewards(task, key, before, action, after))
    metrics = {} if task.metrics is None else task.metrics(before, action, after)
    task_metrics.check_named_scalars(f"`metrics` of {task.name}", metrics)
    return state, TimeStep(
        observation=task.observe(after),
        reward=reward,
        terminated=_scalar(f"`terminated` of {task.name}", task.terminated(after)),
        reward_terms=terms,
        metrics=dict(metrics),
    )


def rehearse(
    task: MujocoTask, key: jax.Array, before: Physics, action: jax.Array, after: Physics
) -> dict[str, Any]:
    """All that a first step asks of the task, without an engine. What it lacks is left out."""
    before = before.with_state(first_state(task, key, before))
    inputs = {
        "control": task.control and control(task, before, action),
        "perturb": perturbations(task, before),
    }
    state, outcome = after_step(task, key, before, action, after)
    parts = inputs | vars(outcome) | {"state": state, "truncated": None, "reward_terms": None}
    # Stored runs are tied to digests of these parts, so the form of each must stay as it is.
    parts["reward"] = _rewards(task, key, before, action, after.with_state(state))
    return {name: x for name, x in parts.items() if jax.tree.leaves(x)}


def _rewards(
    task: MujocoTask, key: jax.Array, before: Physics, action: jax.Array, after: Physics
) -> tuple[Any, Any]:
    return task.reward(before, action, after), task.chance_reward and task.chance_reward(key, after)


def _total(task: MujocoTask, reward: Any, chance_reward: Any) -> tuple[Any, dict[str, Any]]:
    """Their sum, and its terms if the task names any."""
    parts = {"reward": reward} | ({"chance_reward": chance_reward} if task.chance_reward else {})
    terms: dict[str, Any] = {}
    for function, part in parts.items():
        what = f"`{function}` of {task.name}"
        named = part if isinstance(part, Mapping) else {function: _scalar(what, part)}
        task_metrics.check_named_scalars(what, named)
        if not named:
            raise ConfigError(f"{what} returned no terms.")
        for name in terms.keys() & named.keys():
            raise ConfigError(f"{what} names the term {name!r}, which `reward` has too.")
        terms |= named
    if any(isinstance(part, Mapping) for part in parts.values()):
        return task_metrics.total_reward(terms), terms
    first, *others = parts.values()
    return sum(others, first), {}


def _like_the_first(task: MujocoTask, state: Any, first: Any) -> Any:
    """A Python number takes the type that `init_state` gave, as it would in arithmetic."""

    def typed(new: Any, old: jax.Array) -> jax.Array:
        is_weak = jax.typeof(new := jnp.asarray(new)).weak_type
        return new.astype(jnp.result_type(new, old)) if is_weak else new

    if jax.tree.structure(state) == jax.tree.structure(first):  # type: ignore[operator]
        state = jax.tree.map(typed, state, first)
    if difference := trees.type_difference(first, state, "the state"):
        raise ConfigError(f"Between `init_state` and `update_state` of {task.name}, {difference}.")
    return state


def _scalar(what: str, value: Any) -> Any:
    if not isinstance(value, int | float) and (shape := getattr(value, "shape", None)) != ():
        got = value if shape is None else f"an array of shape {shape}"
        raise ConfigError(f"{what} must return a scalar, not {got}.")
    return value


def _shaped(what: str, value: Any, shape: tuple[int, ...]) -> jax.Array:
    is_array = hasattr(value, "shape") or isinstance(value, list | tuple)
    if not is_array or (array := jnp.asarray(value, float)).shape != shape:
        got = f"of shape {array.shape}" if is_array else type(value).__name__
        raise ConfigError(f"{what} must be an array of shape {shape}, not {got}.")
    return array
