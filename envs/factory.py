"""`envs.make`: from a name, or from whatever a user has, to something to train on."""

import contextvars
import copy
import dataclasses
import functools
import inspect
from typing import Any, Literal

import jax

from jaxrl.core import Config, ConfigError, Environment, checked, override, warning_log
from jaxrl.core.behaviour.fingerprints import look_at
from jaxrl.core.problem import BUILT_IN, MADE_WITH, SHARED_IDENTITY, Problem, with_options
from jaxrl.envs import adapters, registry
from jaxrl.envs.physics.dynamics import Dynamics
from jaxrl.envs.physics.engine import resolve_engine
from jaxrl.envs.physics.mjx_patches import default_to_a_local_device
from jaxrl.envs.physics.task import MujocoTask
from jaxrl.envs.pixels.environment import PixelEnv, Pixels
from jaxrl.envs.pixels.video_frames import RenderedEnv
from jaxrl.envs.tasks import catalog

# While a user's function makes a task, the engine that any task within it gets for `auto`.
_outer_physics = contextvars.ContextVar("physics", default="auto")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Simulation:
    """How a MuJoCo task is stepped and observed."""

    engine: str
    solver: str | None
    iterations: int | None
    pixels: Pixels | None
    dynamics: Dynamics | None = None

    def of(self, task: MujocoTask) -> Environment:
        env = RenderedEnv(task, self.engine, self.solver, self.iterations, self.dynamics)
        return PixelEnv(env, self.pixels) if self.pixels else env

    def with_options(self, options: dict[str, Any]) -> "_Simulation":
        camera = {name: x for name, x in options.items() if name in vars(self.pixels or Config())}
        dynamics = Dynamics(**{name: x for name, x in options.items() if name not in camera})
        pixels = self.pixels and override(self.pixels, camera)
        return dataclasses.replace(self, pixels=pixels, dynamics=dynamics)

    def refuse(self, name: str) -> None:
        """On behalf of a task that is not one of our MuJoCo tasks."""
        if self.pixels:
            catalog.check_has_camera(name)
        if self.solver or self.iterations:
            raise ConfigError(f"{name} is not simulated by jaxrl, and has no solver to set.")


@warning_log.remembered
def make(
    task: Any,
    *,
    physics: str = "auto",
    solver: str | None = None,
    solver_iterations: int | None = None,
    pixels: Pixels | None = None,
    **options: Any,
) -> Any:
    """A built-in task or your own as a problem: an `Environment`, or one of another family.

    Args:
      task: One of `names("all")`; a name such as `gymnasium/Acrobot-v1`, `brax/ant`,
        `playground/BallInCup` or `gymnax/Acrobot-v1`; an environment of those libraries; a
        `MujocoTask`; or a function or class that returns any of these, or a problem of your own.
      physics: `c` (MuJoCo's C engine), `mjx`, `warp`, or `auto` for the fastest on this device.
        It reaches the tasks that a function makes and wraps. Those in plain JAX ignore it.
      solver: `newton`, `cg` or `pgs`, in place of the model's own. This changes the task.
      solver_iterations: A limit in place of the model's own. This changes the task too.
      pixels: Makes a MuJoCo task's observations the frames of a camera.
      **options: The task's own. A MuJoCo task takes factors on `mass`, `friction` and `damping`,
        each a number or a range that every episode draws from. A sweep can change any of them.
    """
    if physics == "auto":
        physics = _outer_physics.get()
    simulation = _Simulation(
        engine=resolve_engine(physics),
        solver=checked("solver", solver, Literal["newton", "cg", "pgs"] | None),
        iterations=checked("solver_iterations", solver_iterations, int | None, minimum=1),
        pixels=checked("pixels", pixels, Pixels | None),
    )
    if jax.process_count() > 1 and (not isinstance(task, str) or adapters.library_of(task)):
        default_to_a_local_device()  # Before a library builds its model.
    made, left = call_factory(task, options, physics)
    taken = {name: options[name] for name in sorted(options.keys() - left.keys())}
    factory = None if made is task else functools.partial(task, **taken)
    problem = _build(made, physics, simulation, left, factory)
    if isinstance(made, str) and not isinstance(problem, Config):
        vars(problem)[BUILT_IN] = type(problem), made
    if isinstance(problem, Environment) and taken:
        # They may live on only in closures, which no description can see.
        vars(problem)[MADE_WITH] = taken
    if problem is not task and not isinstance(problem, Config):
        settings = dict[str, Any](solver=solver, solver_iterations=solver_iterations, pixels=pixels)
        again = functools.partial(make, task, physics=physics, **settings, **options)
        vars(problem)["with_options"] = again
    return problem


def call_factory(
    task: Any, options: dict[str, Any], physics: str = "auto"
) -> tuple[Any, dict[str, Any]]:
    """What a function or class returns, and the options that it did not take."""
    if not callable(task) or (isinstance(task, Problem) and not isinstance(task, type)):
        return task, options
    parameters = inspect.signature(task).parameters
    takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    own = {name: x for name, x in options.items() if takes_any or name in parameters}
    if "physics" in parameters and physics != "auto":
        own["physics"] = physics
    try:
        inspect.signature(task).bind(**own)
    except TypeError as error:
        raise ConfigError(f"Could not call {getattr(task, '__name__', task)}: {error}.") from error
    token = _outer_physics.set(physics)
    try:
        return task(**own), {name: x for name, x in options.items() if name not in own}
    finally:
        _outer_physics.reset(token)


def _build(
    task: Any,
    physics: str,
    simulation: _Simulation,
    options: dict[str, Any],
    factory: functools.partial[Any] | None,
) -> Any:
    if isinstance(task, MujocoTask):
        # Left as `auto`, it is the fastest engine that can simulate this model.
        return dataclasses.replace(simulation, engine=physics).with_options(options).of(task)
    if library := adapters.library_of(task):
        simulation.refuse(f"A task of {library}")
        return adapters.make(library, task, physics, options, factory)
    if isinstance(task, Problem):
        simulation.refuse(name := f"The finished task {task.describe()['name']}")
        for part in (task, *look_at(task).wrapped.values()) if physics != "auto" else ():
            if isinstance(own := getattr(part, "physics", None), str) and own != physics:
                raise ConfigError(
                    f"{name} has physics={own}. To choose another, give its MujocoTask, or a "
                    "function that makes it and leaves physics out."
                )
        return with_options(task, options) if options else task
    return _build_named(task, simulation, options)


def _build_named(name: Any, simulation: _Simulation, options: dict[str, Any]) -> Any:
    defaults = registry.default_options(name)
    if name in catalog.mujoco_names():
        original = _shared(name, simulation.with_options(options))
        original.describe()  # Raises if its model was edited.
        return copy.copy(original)
    simulation.refuse(name)
    if defaults is not None:
        made: Any = type(defaults)(**options)
        return made if isinstance(made, Problem) else made.build()
    if options:
        raise ConfigError(f"{name} has no options, so {', '.join(options)} cannot be set.")
    return copy.copy(_shared(name, simulation))


@warning_log.cached(None)
def _shared(name: str, simulation: _Simulation) -> Any:
    """Cached, so that all copies share their engine and their compiled programs."""
    made = registry.find_factory(name)()
    problem = simulation.of(made) if isinstance(made, MujocoTask) else made
    if name in catalog.SCORE_RANGES:
        problem.score_range = catalog.SCORE_RANGES[name]
    vars(problem)[SHARED_IDENTITY] = object()
    return problem
