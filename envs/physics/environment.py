"""A MuJoCo task joined to an engine."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from jaxrl import trees
from jaxrl.environment import Box, Environment, TimeStep, abstract_key, check_reversible
from jaxrl.envs.physics import models
from jaxrl.envs.physics.dynamics import FACTORS, Dynamics
from jaxrl.envs.physics.engine import make_engine
from jaxrl.envs.physics.state import STATE_FIELDS, Fields, Physics, default_fields
from jaxrl.envs.physics.task import MujocoTask
from jaxrl.envs.pixels.film import Studio
from jaxrl.errors import ConfigError, unknown_name
from jaxrl.record import Record

# MuJoCo's own limit is 1e10, but one such sample on the way there would ruin a normaliser.
_MAX_SPEED = 1e4
_DYNAMICS_STREAM = 2**31 + 1


class MujocoState(Record):
    """The engine's state, the derived fields that the task reads, and the episode's age."""

    fields: Fields
    steps: jax.Array


class MujocoEnv(Environment):
    """A diverged simulation terminates with a NaN reward, which the collector counts and drops."""

    action_space: Box

    def __init__(
        self,
        task: MujocoTask,
        physics: str,
        solver: str | None = None,
        solver_iterations: int | None = None,
        dynamics: Dynamics | None = None,
    ) -> None:
        if solver == "pgs" and physics != "c":
            raise ConfigError(f"The {physics} engine has no PGS solver. Use physics=c.")
        model = models.load_model(task.model)
        models.check_supported(model)
        models.set_solver(model, solver, solver_iterations)
        self._dynamics = dynamics = dynamics or Dynamics()
        dynamics.apply_fixed(model)
        changes = {"solver": solver, "solver_iterations": solver_iterations}
        self._solver_changes = {name: x for name, x in changes.items() if x is not None}
        self._wanted_solver = model.opt.solver
        self.task, self.name, self.physics = task, task.name, physics
        self.action_space, self.episode_length = models.action_space(model), task.episode_length
        self.score_range = task.score_range
        self._defaults = default_fields(model)
        readable = self._defaults | {FACTORS: dynamics.lowest}
        wanted = {*STATE_FIELDS, *_fields_read_by(task, model, readable)} - {FACTORS}
        self._fields = tuple(sorted(name for name in wanted if self._defaults[name].size))
        self._engine = make_engine(
            physics, model, self._fields, task.max_contacts, dynamics.random_names
        )
        self.model = self._engine.model
        self.external_memory = getattr(self._engine, "external_memory", None)
        self._fingerprint = models.fingerprint(self.model)
        # Compiled, so that the engine is traced once however many programs use it.
        self._simulate = jax.jit(self._run_engine, static_argnames="substeps")
        jax.eval_shape(self._start_state, abstract_key())

    def describe(self) -> dict[str, Any]:
        if models.fingerprint(self.model) != self._fingerprint:
            raise ConfigError(
                f"The model of {self.name} was edited, which its engine cannot follow. Undo that, "
                "edit a copy, and make a new task of it."
            )
        return {
            **super().describe(),
            "model": self._fingerprint,
            "timestep": self.model.opt.timestep,
            "substeps": self.task.substeps,
            "settle_steps": self.task.settle_steps,
            "solver": mujoco.mjtSolver(self.model.opt.solver).name.removeprefix("mjSOL_"),
            **({"solver_changes": self._solver_changes} if self._solver_changes else {}),
            **({"dynamics": self._dynamics.changes} if self._dynamics.changes else {}),
        }

    def for_gradients(self) -> Environment:
        if self.physics == "warp":
            raise ConfigError(
                f"The warp engine gives no gradients of {self.name}. Use physics=mjx, which runs "
                "on the same devices."
            )
        if self.model.opt.solver != self._wanted_solver:
            raise ConfigError(
                f"{self.name} uses the PGS solver, which MJX lacks, so its gradients would be "
                "those of other physics. Set solver=newton to accept that, or use physics=c."
            )

        def read_task(fields: Fields, action: jax.Array) -> Any:
            physics = self.view(MujocoState(fields=fields, steps=jnp.zeros((), jnp.int32)))
            reward = _reward(self.task, jax.random.key(0), physics, action, physics)
            return reward, self.task.observe(physics)

        fields = {name: np.asarray(self._defaults[name], np.float32) for name in self._fields}
        what = f"`reward` or `observe` of {self.name}"
        check_reversible(what, read_task, fields, np.zeros(self.action_space.size, np.float32))
        return self  # Its engine already keeps little of each step.

    def reset(self, key: jax.Array) -> tuple[MujocoState, Any]:
        return self.reset_if(key, jnp.array(True))

    def reset_if(self, key: jax.Array, needed: jax.Array) -> tuple[MujocoState, Any]:
        no_control = jnp.zeros(self.action_space.size)
        fields = self._simulate(self._start_state(key), no_control, needed, self.task.settle_steps)
        fields["time"] = jnp.zeros_like(fields["time"])
        state = MujocoState(fields=fields, steps=jnp.zeros((), jnp.int32))
        return state, self.task.observe(self.view(state))

    def step(
        self, key: jax.Array, state: MujocoState, action: jax.Array
    ) -> tuple[MujocoState, TimeStep]:
        action = jnp.asarray(action, float)
        if action.shape != (size := self.action_space.size,):
            raise ConfigError(f"{self.name} takes actions of shape ({size},), not {action.shape}.")
        fields = self._simulate(state.fields, action, jnp.array(True), self.task.substeps)
        next_state = MujocoState(fields=fields, steps=state.steps + 1)
        # Written so that NaN fails it.
        stable = jnp.all(abs(fields["qpos"]) < mujoco.mjMAXVAL)
        stable &= jnp.all(abs(fields["qvel"]) < _MAX_SPEED)
        # The task's functions would turn a lost step's zero gradient into NaN for the whole batch.
        seen = state.fields, action, fields
        old, action, new = trees.select(stable, seen, jax.lax.stop_gradient(seen))
        before, after = self.view(state.replace(fields=old)), self.view(state.replace(fields=new))
        return next_state, TimeStep(
            observation=self.task.observe(after),
            reward=jnp.where(stable, _reward(self.task, key, before, action, after), jnp.nan),
            terminated=jnp.logical_or(self.task.terminated(after), ~stable),
            truncated=next_state.steps >= self.episode_length,
        )

    def view(self, state: MujocoState) -> Physics:
        """The state as the task's functions see it."""
        empty = {name: jnp.zeros(x.shape) for name, x in self._defaults.items() if not x.size}
        return Physics(
            self.model, {FACTORS: jnp.asarray(self._dynamics.lowest)} | empty | state.fields
        )

    @property
    def step_seconds(self) -> float | None:
        return float(self.model.opt.timestep * self.task.substeps)

    def render(self, state: MujocoState, size: int, camera: str | None = None) -> np.ndarray:
        return self._studio.picture(state.fields, size, camera)

    @functools.cached_property
    def _studio(self) -> Studio:
        return Studio(self.model)

    def _run_engine(
        self, fields: Fields, control: jax.Array, active: jax.Array, substeps: int
    ) -> Fields:
        state = {name: fields[name] for name in STATE_FIELDS if name in self._fields}
        drawn = {FACTORS: jax.lax.stop_gradient(fields[FACTORS])} if FACTORS in fields else {}
        fields = self._engine.simulate(state | drawn, control, active, substeps) | drawn
        if substeps == 0 and "cfrc_ext" in fields:
            # As in Gymnasium, there are no contact forces until a step has been taken.
            fields["cfrc_ext"] = jnp.zeros_like(fields["cfrc_ext"])
        return fields

    def _start_state(self, key: jax.Array) -> Fields:
        chosen = self.task.start(key, self.model)
        if not isinstance(chosen, Mapping):
            raise ConfigError(
                f'`start` of {self.name} must return a dict, such as {{"qpos": ...}}.'
            )
        state = {name: jnp.asarray(self._defaults[name], float) for name in STATE_FIELDS}
        for name, value in chosen.items():
            if name not in state:
                raise unknown_name("start field", name, state)
            if jnp.shape(value := jnp.asarray(value, float)) != state[name].shape:
                raise ConfigError(
                    f"`start` of {self.name} gave {name} the shape {value.shape}, "
                    f"but the model's is {state[name].shape}."
                )
            state[name] = value
        if self._dynamics.random_names:  # The task keeps its key, and so its starts.
            state[FACTORS] = self._dynamics.draw(jax.random.fold_in(key, _DYNAMICS_STREAM))
        return state


def _reward(task: MujocoTask, key: jax.Array, before: Physics, action: Any, after: Physics) -> Any:
    reward = task.reward(before, action, after)
    return reward if task.chance_reward is None else reward + task.chance_reward(key, after)


class _ReadRecorder(Mapping[str, jax.Array]):
    def __init__(self, shapes: Mapping[str, Any]) -> None:
        self._shapes = shapes
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> jax.Array:
        self.read.add(name)
        return jnp.zeros(self._shapes[name].shape)

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)


def _fields_read_by(task: MujocoTask, model: mujoco.MjModel, shapes: Mapping[str, Any]) -> set[str]:
    """Traces the task's functions, so that only what they read is computed, copied and stored."""
    recorder = _ReadRecorder(shapes)
    physics = Physics(model, recorder)

    def use_all() -> Any:
        reward = _reward(task, jax.random.key(0), physics, jnp.zeros(model.nu), physics)
        return task.observe(physics), {"reward": reward, "terminated": task.terminated(physics)}

    for name, value in jax.eval_shape(use_all)[1].items():
        if (shape := getattr(value, "shape", None)) != ():
            got = value if shape is None else f"an array of shape {shape}"
            raise ConfigError(f"`{name}` of {task.name} must return a scalar, not {got}.")
    return recorder.read
