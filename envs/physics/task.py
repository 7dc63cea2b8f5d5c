"""The definition of a MuJoCo task. It does not know which engine steps it."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import mujoco

from jaxrl.core import Box, ConfigError, Discrete, checked
from jaxrl.core.files import PathLike
from jaxrl.envs.physics.state import Physics

Start = Callable[[jax.Array, mujoco.MjModel], Mapping[str, Any]]

_STEP = ("before", "action", "after")
FUNCTIONS = {
    "reward": _STEP,
    "chance_reward": ("key", "after"),
    "observe": ("physics",),
    "start": ("key", "model"),
    "terminated": ("physics",),
    "metrics": _STEP,
    "init_state": ("key", "physics"),
    "update_state": ("key", *_STEP),
    "control": ("physics", "action"),
    "perturb": ("physics",),
    "randomize": ("key", "model"),
}
"""Those of a task, with what each is given."""


def positions_and_velocities(physics: Physics) -> jax.Array:
    """The default observation."""
    return jnp.concatenate([physics.qpos, physics.qvel])


def never(physics: Physics) -> bool:
    """The default ending."""
    return False


def near_default_pose(noise: float, *, normal_velocity: bool = False) -> Start:
    """Starts within `noise` of the model's own pose, and about as near to rest."""

    def start(key: jax.Array, model: mujoco.MjModel) -> dict[str, jax.Array]:
        position_key, velocity_key = jax.random.split(key)
        offset = jax.random.uniform(position_key, (model.nq,), minval=-1)
        if normal_velocity:
            velocity = jax.random.normal(velocity_key, (model.nv,))
        else:
            velocity = jax.random.uniform(velocity_key, (model.nv,), minval=-1)
        return {"qpos": model.qpos0 + noise * offset, "qvel": noise * velocity}

    return start


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class MujocoTask:
    """A model and pure functions of its `Physics`. `jaxrl.envs.make` gives it an engine.

    Attributes:
      name: Shown in reports, and recorded with a run.
      model: The path of an MJCF file, or a `mujoco.MjModel`. Without a `control`, actions are its
        controls, and their bounds its `ctrlrange`.
      reward: `(before, action, after) -> scalar`, or a dict of named terms, which are summed.
      chance_reward: `(key, after) ->` the same, added to the reward: a hazard, for example.
      metrics: `(before, action, after) -> dict` of scalars, which are only logged.
      observe: `physics -> array or pytree`. By default `qpos` and `qvel`.
      privileged_keys: The entries of a dict observation that critics see and actors do not.
      init_state: `(key, physics) -> pytree`: the task's own state at an episode's start, such as
        a command. The other functions read it as `physics.state`.
      update_state: `(key, before, action, after) -> pytree`: that state after a step. From then on
        it is `after.state`. By default the state lasts for the episode.
      action_space: A `Box` or a `Discrete`, for a task with a `control`.
      control: `(physics, action) -> ctrl`, such as a home pose plus an offset.
      perturb: `physics -> dict` of `qpos`, `qvel`, `mocap_pos` or `mocap_quat`, which replace the
        simulation's before each step: a push or a moving target, for example. Its `xfrc_applied`,
        a force and a torque for each body, acts during the step.
      randomize: `(key, model) -> {"body_mass": ..., "geom_friction": ...}`: whole arrays of the
        model, drawn for each episode. The other functions read them in `physics.dynamics`.
      start: `(key, model) -> {"qpos": ..., "qvel": ...}`, and `ctrl`, `act`, `mocap_pos`,
        `mocap_quat` or `time` if wanted. A start at a keyframe's pose takes the rest from that
        keyframe, and servos hold any other. By default, noise of 0.01 on the model's own pose.
      terminated: `physics -> bool`, after each step. By default, never.
      substeps: Physics steps for each action.
      settle_steps: Physics steps with the start's controls before an episode begins.
      episode_length: Actions after which an episode is truncated.
      max_contacts: The contacts that Warp makes room for in each simulation, as does MJX if the
        model has a `max_contact_points`. A simulation that needs more fails, and is counted.
      score_range: The lowest and highest return of an episode, if known. Reports normalise by it.
    """

    name: str
    model: PathLike | mujoco.MjModel
    reward: Callable[[Physics, jax.Array, Physics], Any]
    observe: Callable[[Physics], Any] = positions_and_velocities
    start: Start = near_default_pose(0.01)  # noqa: RUF009
    terminated: Callable[[Physics], Any] = never
    substeps: int = 1
    settle_steps: int = 0
    episode_length: int = 1000
    max_contacts: int = 48
    chance_reward: Callable[[jax.Array, Physics], Any] | None = None
    score_range: tuple[float, float] | None = None
    metrics: Callable[[Physics, jax.Array, Physics], Mapping[str, Any]] | None = None
    privileged_keys: tuple[str, ...] = ()
    init_state: Callable[[jax.Array, Physics], Any] | None = None
    update_state: Callable[[jax.Array, Physics, jax.Array, Physics], Any] | None = None
    action_space: Box | Discrete | None = None
    control: Callable[[Physics, jax.Array], Any] | None = None
    perturb: Callable[[Physics], Mapping[str, Any]] | None = None
    randomize: Callable[[jax.Array, mujoco.MjModel], Mapping[str, Any]] | None = None

    def __post_init__(self) -> None:
        minima = {"substeps": 1, "settle_steps": 0, "episode_length": 1, "max_contacts": 0}
        for name, minimum in minima.items():
            object.__setattr__(self, name, checked(name, getattr(self, name), int, minimum=minimum))
        checked("name", self.name, str)
        if self.score_range is not None:
            ends = checked("score_range", self.score_range, tuple[float, ...])
            if len(ends) != 2 or ends[0] >= ends[1]:
                raise ConfigError(f"score_range={ends} must be a low score and a higher one.")
            object.__setattr__(self, "score_range", ends)
        keys = checked("privileged_keys", self.privileged_keys, tuple[str, ...])
        object.__setattr__(self, "privileged_keys", keys)
        for name, parameters in FUNCTIONS.items():
            _check_function(self, name, parameters)
        if self.update_state and not self.init_state:
            raise ConfigError(f"{self.name} has an `update_state`, and so needs an `init_state`.")
        if self.control and not isinstance(self.action_space, Box | Discrete):
            raise ConfigError(
                f"{self.name} has a `control`, and so needs an `action_space`, such as "
                "jaxrl.Box(low=(-1.0,) * 12, high=(1.0,) * 12)."
            )
        if self.action_space is not None and not self.control:
            raise ConfigError(f"{self.name} has an `action_space`, and so needs a `control`.")


def _check_function(task: MujocoTask, name: str, parameters: tuple[str, ...]) -> None:
    function = getattr(task, name)
    if function is None and getattr(MujocoTask, name, ...) is None:
        return
    try:
        inspect.signature(function, follow_wrapped=False).bind(*parameters)
    except TypeError as error:
        wanted = ", ".join(parameters)
        raise ConfigError(
            f"`{name}` of {task.name} must be a function of ({wanted}): {error}."
        ) from error
    except ValueError:  # A compiled function has no signature.
        return
