"""A MuJoCo task joined to an engine."""

import copy
import itertools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from jaxrl.core import ConfigError, Environment, Record, TimeStep, trees, warning_log
from jaxrl.core.behaviour.traces import Traceable
from jaxrl.core.environment import check_privileged_keys, check_reversible, no_action
from jaxrl.envs.physics import agreement, definition, models, task_calls
from jaxrl.envs.physics.dynamics import FACTORS, Dynamics, scaled_fields
from jaxrl.envs.physics.engine import Engine, candidates, make_engine
from jaxrl.envs.physics.randomization import DRAWN, Randomizer
from jaxrl.envs.physics.starts import Starts
from jaxrl.envs.physics.state import STATE_FIELDS, EngineOptions, Fields, Physics, default_fields
from jaxrl.envs.physics.task import MujocoTask

# MuJoCo's own limit is 1e10, but one such sample on the way there would ruin a normaliser.
_MAX_SPEED = 1e4
_FACTORS_STREAM, _RANDOMIZE_STREAM = 2**31 + 1, 2**31 + 4


class MujocoState(Record):
    """The engine's state, the derived fields that the task reads, and the episode's age."""

    fields: Fields
    steps: jax.Array
    task_state: Any = None


class MujocoEnv(Environment):
    """A diverged simulation terminates with a NaN reward, which the collector counts and drops."""

    def __init__(
        self,
        task: MujocoTask,
        physics: str,
        solver: str | None = None,
        solver_iterations: int | None = None,
        dynamics: Dynamics | None = None,
    ) -> None:
        """`physics` may be `auto`, for the fastest engine that can do the task."""
        model = models.load_model(task.model)
        models.check_supported(model)
        models.set_solver(model, solver, solver_iterations)
        self._dynamics = dynamics = dynamics or Dynamics()
        self._differs_from_legacy = dynamics.differs_from_legacy(model)
        self._newton_will_do = solver is None and agreement.newton_will_do(model)
        self._randomizer = task.randomize and Randomizer(task.randomize, task.name, model, dynamics)
        self._unscaled_model = copy.copy(model) if dynamics.changes else model
        dynamics.apply_fixed(model)
        changes = {"solver": solver, "solver_iterations": solver_iterations}
        self._solver_changes = {name: x for name, x in changes.items() if x is not None}
        self.task, self.name, self._defined_model = task, task.name, model
        self.action_space = task_calls.action_space(task, model)
        self.episode_length, self.score_range = task.episode_length, task.score_range
        self.privileged_keys = task.privileged_keys
        self._defaults = default_fields(model)
        readable = self._defaults | {FACTORS: dynamics.lowest}
        read, self._is_pushed = _needs_of(task, model, readable)
        wanted = {*STATE_FIELDS, *read} - {FACTORS}
        self._fields = tuple(sorted(name for name in wanted if self._defaults[name].size))
        self._starts = Starts(task, model, self._fields, legacy=dynamics.legacy_physics)
        self.physics, self._engine = self._first_able(candidates(physics))
        # MJX would show a start's quaternions normalised, and the other engines do not.
        shows_start = self.physics == "mjx" and not task.settle_steps
        rescales = shows_start and self._starts.has_loose_quaternions()
        self._restores_qpos = rescales and not dynamics.legacy_physics
        self._differs_from_legacy |= rescales or self._starts.differ_from_legacy
        self._differs_from_legacy |= getattr(self._engine, "differs_from_legacy", False)
        self.model = self._engine.model
        self.external_memory = getattr(self._engine, "external_memory", None)
        self._fingerprint = models.fingerprint(self.model)
        self._checksum = models.checksum(self.model)
        # Compiled, so that the engine is traced once however many programs use it.
        self._simulate = jax.jit(self._run_engine, static_argnames="substeps")

    def _first_able(self, names: tuple[str, ...]) -> tuple[str, Engine]:
        for name, slower in itertools.pairwise(names):
            try:
                return name, self._make_engine(name)
            except ConfigError as error:
                warning_log.show(f"{error} Trying the slower {slower}.")
        return names[-1], self._make_engine(names[-1])

    def _make_engine(self, name: str) -> Engine:
        model, dynamics = self._defined_model, self._dynamics
        if self._solver_changes.get("solver") == "pgs" and name != "c":
            raise ConfigError(f"The {name} engine has no PGS solver. Use physics=c.")
        checked = models.without_pgs(model) if self._newton_will_do else model
        unlike = agreement.disagreements(name, checked, self._fields)
        drawn, factor = self._randomizer.trials if self._randomizer else {}, dynamics.friction[0]
        unlike += agreement.slippery_contacts(name, self._unscaled_model, drawn, factor)
        if unlike and not dynamics.legacy_physics:
            raise ConfigError(
                f"The {name} engine would not simulate {self.name} as MuJoCo's C engine does, "
                f"because of {'; '.join(unlike)}. physics=c can."
            )
        options = EngineOptions(
            fields=self._fields,
            max_contacts=self.task.max_contacts,
            # A randomizer's arrays have the factors in them.
            random_factors=() if self._randomizer else dynamics.random_groups,
            legacy=dynamics.legacy_physics,
            varied=self._randomizer.varied if self._randomizer else (),
            pushed=self._is_pushed,
        )
        engine = make_engine(name, model, options)
        self._differs_from_legacy |= bool(unlike)
        return engine

    def describe(self) -> dict[str, Any]:
        if models.checksum(self.model) != self._checksum:
            raise ConfigError(
                f"The model of {self.name} was edited, which its engine cannot follow. Undo that, "
                "edit a copy, and make a new task of it."
            )
        legacy = {"legacy_physics": self._dynamics.legacy_physics}
        return {
            **super().describe(),
            "model": self._fingerprint,
            "timestep": self.model.opt.timestep,
            "substeps": self.task.substeps,
            "settle_steps": self.task.settle_steps,
            "solver": mujoco.mjtSolver(self.model.opt.solver).name.removeprefix("mjSOL_"),
            **({"solver_changes": self._solver_changes} if self._solver_changes else {}),
            **({"dynamics": self._dynamics.changes} if self._dynamics.changes else {}),
            **({"randomize": list(self._randomizer.drawn)} if self._randomizer else {}),
            **(legacy if self._differs_from_legacy else {}),
        }

    def _behaviour_parts(self) -> dict[str, Any]:
        return definition.parts(self.task, self._defined_model)

    def _behaviour_trace(self) -> Traceable:
        return definition.traceable(self.task, self.model, self._randomizer)

    def for_gradients(self) -> Environment:
        if self.physics == "warp":
            raise ConfigError(
                f"The warp engine gives no gradients of {self.name}. Use physics=mjx, which runs "
                "on the same devices."
            )

        def read_task(fields: Fields, action: jax.Array) -> Any:
            physics = self.view(MujocoState(fields=fields, steps=jnp.zeros((), jnp.int32)))
            parts = task_calls.rehearse(self.task, jax.random.key(0), physics, action, physics)
            trained_on = jax.tree.leaves(parts | {"metrics": None, "terminated": None})
            return [x for x in trained_on if jnp.issubdtype(jnp.result_type(x), jnp.floating)]

        fields = {name: np.asarray(self._defaults[name], np.float32) for name in self._fields}
        if self._randomizer:
            fields[DRAWN] = np.ones(self._randomizer.size, np.float32)
        what = f"`reward`, `observe` or another function of {self.name}"
        check_reversible(what, read_task, fields, np.zeros(self.action_space.size, np.float32))
        return self  # Its engine already keeps little of each step.

    def reset(self, key: jax.Array) -> tuple[MujocoState, Any]:
        return self.reset_if(key, jnp.array(True))

    def reset_if(self, key: jax.Array, needed: jax.Array) -> tuple[MujocoState, Any]:
        start = self._start_state(key)
        fields = self._simulate(start, start["ctrl"], needed, self.task.settle_steps)
        fields["time"] = start["time"]
        if self._restores_qpos:
            fields["qpos"] = start["qpos"]
        state = MujocoState(fields=fields, steps=jnp.zeros((), jnp.int32))
        state = state.replace(task_state=task_calls.first_state(self.task, key, self.view(state)))
        return state, self.task.observe(self.view(state))

    def step(
        self, key: jax.Array, state: MujocoState, action: jax.Array
    ) -> tuple[MujocoState, TimeStep]:
        task, like, physics = self.task, no_action(self.action_space), self.view(state)
        if (action := jnp.asarray(action, like.dtype)).shape != like.shape:
            raise ConfigError(
                f"{self.name} takes actions of shape {like.shape}, not {action.shape}."
            )
        inputs = state.fields | task_calls.perturbations(task, physics)
        control = task_calls.control(task, physics, action)
        fields = self._simulate(inputs, control, jnp.array(True), task.substeps)
        # Written so that NaN fails it.
        stable = jnp.all(abs(fields["qpos"]) < mujoco.mjMAXVAL)
        stable &= jnp.all(abs(fields["qvel"]) < _MAX_SPEED)
        if self._randomizer:
            stable &= self._randomizer.is_valid(fields[DRAWN])
        # The task's functions would turn a lost step's zero gradient into NaN for the whole batch.
        seen = state, action, fields
        old, action, new = trees.select(stable, seen, jax.lax.stop_gradient(seen))
        before, after = self.view(old), self.view(old.replace(fields=new))
        task_state, outcome = task_calls.after_step(task, key, before, action, after)
        next_state = MujocoState(fields=fields, steps=state.steps + 1, task_state=task_state)
        return next_state, outcome.replace(
            reward=jnp.where(stable, outcome.reward, jnp.nan),
            reward_terms=outcome.reward_terms,
            terminated=jnp.logical_or(outcome.terminated, ~stable),
            truncated=next_state.steps >= self.episode_length,
        )

    def view(self, state: MujocoState) -> Physics:
        """The state as the task's functions see it."""
        empty = {name: jnp.zeros(x.shape) for name, x in self._defaults.items() if not x.size}
        fields = {FACTORS: jnp.asarray(self._dynamics.lowest)} | empty | state.fields
        return Physics(self.model, fields | self._own_arrays(fields), state.task_state)

    def pose(self, state: MujocoState) -> Fields:
        """The state's fields, with the `qpos` that puts `model` in the episode's pose."""
        if not self._randomizer or "qpos0" not in self._randomizer.drawn:
            return state.fields
        offset = self._own_arrays(state.fields)["qpos0"] - self.model.qpos0
        return state.fields | {"qpos": state.fields["qpos"] - offset}

    @property
    def step_seconds(self) -> float | None:
        return float(self.model.opt.timestep * self.task.substeps)

    def _run_engine(
        self, fields: Fields, control: jax.Array, active: jax.Array, substeps: int
    ) -> Fields:
        state = {name: fields[name] for name in STATE_FIELDS if name in self._fields}
        if self._is_pushed:
            state["xfrc_applied"] = fields.get("xfrc_applied", jnp.zeros((self.model.nbody, 6)))
        kept = {x: jax.lax.stop_gradient(fields[x]) for x in (FACTORS, DRAWN) if x in fields}
        own = self._randomizer.for_engine(kept[DRAWN]) if self._randomizer else kept
        fields = self._engine.simulate(state | own, control, active, substeps) | kept
        if substeps == 0 and "cfrc_ext" in fields:
            # As in Gymnasium, there are no contact forces until a step has been taken.
            fields["cfrc_ext"] = jnp.zeros_like(fields["cfrc_ext"])
        return fields

    def _start_state(self, key: jax.Array) -> Fields:
        state = self._starts.draw(key)
        if self._dynamics.random_groups:  # The task keeps its key, and so its starts.
            state[FACTORS] = self._dynamics.draw(jax.random.fold_in(key, _FACTORS_STREAM))
        if self._randomizer:
            factors = state.get(FACTORS, self._dynamics.lowest)
            state[DRAWN] = self._randomizer.draw(
                jax.random.fold_in(key, _RANDOMIZE_STREAM), factors
            )
        return state

    def _own_arrays(self, fields: Fields) -> Fields:
        """Those in which an episode differs from `model`."""
        if self._randomizer:
            return self._randomizer.arrays(fields[DRAWN])
        return dict(scaled_fields(self.model, self._dynamics.random_groups, fields[FACTORS]))


class _ReadRecorder(dict[str, Any]):
    """Gives zeros for any field, and notes its name."""

    def __init__(self, shapes: Mapping[str, Any]) -> None:
        self._shapes = shapes
        self.read: set[str] = set()

    def __missing__(self, name: str) -> jax.Array:
        self.read.add(name)
        return jnp.zeros(self._shapes[name].shape)


def _needs_of(
    task: MujocoTask, model: mujoco.MjModel, shapes: Mapping[str, Any]
) -> tuple[set[str], bool]:
    """The fields that the task reads, and whether it applies forces. No more is computed."""
    recorder = _ReadRecorder(shapes)
    physics = Physics(model, recorder)

    def use_all() -> dict[str, Any]:
        action = no_action(task_calls.action_space(task, model))
        return task_calls.rehearse(task, jax.random.key(0), physics, action, physics)

    parts = jax.eval_shape(use_all)
    check_privileged_keys(task.name, task.privileged_keys, parts.get("observation"))
    return recorder.read, "xfrc_applied" in parts.get("perturb", ())
