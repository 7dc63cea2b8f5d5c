"""What an algorithm may assume about an environment."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import task_metrics, trees
from jaxrl.core.behaviour.traces import Traceable
from jaxrl.core.config import Config, checked, describe, option
from jaxrl.core.errors import ConfigError, discrete_actions, no_picture, unknown_name
from jaxrl.core.family import DEFAULT, family_of
from jaxrl.core.problem import Problem, public_data
from jaxrl.core.record import Record


class Box(Config):
    """Vectors of continuous actions between finite bounds."""

    low: tuple[float, ...]
    high: tuple[float, ...]

    def validate(self) -> None:
        if (
            not self.low
            or len(self.low) != len(self.high)
            or np.less_equal(self.high, self.low).any()
        ):
            raise ConfigError(f"A Box needs one `high` above each `low`, but got {self}.")

    @property
    def size(self) -> int:
        """The number of action dimensions."""
        return len(self.low)

    def from_unit(self, unit_action: jax.Array) -> jax.Array:
        """Maps [-1, 1] onto the bounds."""
        low, high = np.array(self.low), np.array(self.high)
        return (high + low) / 2 + (high - low) / 2 * unit_action

    def to_unit(self, action: jax.Array) -> jax.Array:
        """Maps the bounds onto [-1, 1]."""
        low, high = np.array(self.low), np.array(self.high)
        return (action - (high + low) / 2) / ((high - low) / 2)


class Discrete(Config):
    """The actions 0 to `size - 1`."""

    size: int = option(dataclasses.MISSING, "The number of actions.", minimum=1)


class TimeStep(Record):
    """The outcome of an action. The observation is the true successor, even at an episode's end."""

    observation: Any
    reward: Any
    """A scalar. Given a dict of named terms, it becomes their sum, and they the `reward_terms`."""
    terminated: jax.Array | bool = False
    """The episode ended, and nothing more could have been earned."""
    truncated: jax.Array | bool = False
    """The episode was cut short, as by a time limit."""
    reward_terms: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The named parts of the reward. Each one's total over an episode is logged."""
    metrics: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Named scalars, whose mean and total over an episode are logged. NaN stands for no value."""

    def __post_init__(self) -> None:
        if isinstance(terms := self.reward, Mapping):
            task_metrics.check_named_scalars("the reward", terms)
            vars(self).update(reward=task_metrics.total_reward(terms), reward_terms=dict(terms))

    def replace(self, **changes: Any) -> Self:
        """A copy. What a new scalar reward adds to named terms becomes the term `adjustment`."""
        copy = super().replace(**changes)
        if "reward" not in changes or "reward_terms" in changes:
            return copy
        if isinstance(changes["reward"], Mapping) or not self.reward_terms:
            return copy
        added = copy.reward - self.reward + self.reward_terms.get("adjustment", 0)
        return copy.replace(reward_terms={**self.reward_terms, "adjustment": added})


class Environment(abc.ABC):
    """One simulation, as pure functions. It is never batched and never resets itself.

    Attributes:
      action_space: A `Box` or a `Discrete`.
      episode_length: Training and evaluation truncate an episode after this many steps.
      score_range: The lowest and the highest return, if they are known. Reports scale by them.
      privileged_keys: The entries of a dict observation that critics see and actors do not.
    """

    action_space: Box | Discrete
    episode_length: int
    score_range: tuple[float, float] | None = None
    privileged_keys: tuple[str, ...] = ()

    @abc.abstractmethod
    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        """Draws the state and the observation that start an episode. Both are pytrees."""

    @abc.abstractmethod
    def step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, TimeStep]:
        """Applies an action, given in the task's own units."""

    def reset_if(self, key: jax.Array, needed: jax.Array) -> tuple[Any, Any]:
        """`reset`, but the result is ignored unless `needed`, so costly work may be skipped."""
        return self.reset(key)

    def for_gradients(self) -> "Environment":
        """This task for methods that differentiate it, or a `ConfigError` that names a remedy.

        By default each step keeps only its inputs, and runs again in the backward pass.
        """
        return _Rematerialized(self)

    def render(self, state: Any, size: int, camera: str | None = None) -> np.ndarray:
        """For videos: bytes [height, width, 3], about `size` on a side. It is never compiled."""
        raise no_picture(self.name)

    @functools.cached_property
    def step_seconds(self) -> float | None:
        """How long a step lasts in a video, if the task has a clock."""
        return None

    @functools.cached_property  # Unlike a property, it lets subclasses assign a name.
    def name(self) -> str:
        """The name shown in reports."""
        return type(self).__name__

    def describe(self) -> dict[str, Any]:
        """JSON data that identifies the task. A run refuses to continue if it changes.

        The default holds the public attributes that are data. Override it to add others.
        """
        return {
            **{k: x for k, x in public_data(self).items() if x != [] or k != "privileged_keys"},
            "name": self.name,
            "episode_length": self.episode_length,
            "action_space": describe(self.action_space),
        }

    def _behaviour_trace(self) -> Traceable:
        def results(key: jax.Array, state: Any, action: jax.Array) -> dict[str, Any]:
            after, outcome = self.step(key, state, action)
            starts = [self.reset(key)]
            if type(self).reset_if is not Environment.reset_if:
                starts.append(self.reset_if(key, jnp.array(True)))
            unused = [name for name in ("reward_terms", "metrics") if not getattr(outcome, name)]
            results = {name: x for name, x in vars(outcome).items() if name not in unused}
            return {"reset": starts, "state": after, **results}

        state = jax.eval_shape(lambda key: trees.strongly_typed(self.reset(key)[0]), abstract_key())
        action = jax.eval_shape(lambda: no_action(self.action_space))
        return results, (abstract_key(), state, action)


def no_action(space: Box | Discrete) -> jax.Array:
    """Zeros in the form of an action."""
    return jnp.zeros(space.size) if isinstance(space, Box) else jnp.zeros((), int)


class _Rematerialized(Environment):
    def __init__(self, env: Environment) -> None:
        self._env, self.name = env, env.name
        self.action_space, self.episode_length = env.action_space, env.episode_length
        self.privileged_keys = env.privileged_keys
        action = np.zeros(env.action_space.size, np.float32)
        check_reversible(f"{env.name}.step", self._two_steps, action)

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        return self._env.reset(key)

    def reset_if(self, key: jax.Array, needed: jax.Array) -> tuple[Any, Any]:
        return self._env.reset_if(key, needed)

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, TimeStep]:
        stepped: tuple[Any, TimeStep] = jax.checkpoint(self._env.step, prevent_cse=False)(
            key, state, action
        )
        return stepped

    def _two_steps(self, action: jax.Array) -> Any:
        """All that training differentiates: in the second step, the state varies too."""
        key = jax.random.key(0)
        state = self.reset(key)[0]
        for _ in range(2):
            state, outcome = self.step(key, trees.strongly_typed(state), action)
        return outcome.reward, outcome.observation


def check_reversible(what: str, function: Callable[..., Any], *arguments: Any) -> None:
    """Refuses a function that has no reverse-mode derivative. It is traced, and not run."""

    def total(arguments: Any) -> jax.Array:
        return jnp.array([jnp.sum(x) for x in jax.tree.leaves(function(*arguments))], float).sum()

    try:
        jax.eval_shape(jax.grad(total), arguments)
    except (ValueError, TypeError, NotImplementedError) as error:
        raise ConfigError(
            f"JAX cannot differentiate {what} in reverse mode. Use `scan` for loops and "
            f"`custom_vjp` for callbacks, or train with PPO or SAC. {error}"
        ) from error


def check_environment(env: Any) -> Any:
    """Checks an environment's interface without running it; returns its abstract observation."""
    if not isinstance(env, Environment):
        is_problem = isinstance(env, Problem) and not isinstance(env, type)
        if is_problem and (family := family_of(env)).name != DEFAULT:
            raise ConfigError(
                f"{env.describe()['name']} is not an Environment. Train and score it with what is "
                f"in {family.package}."
            )
        raise ConfigError(f"{env!r} is not an Environment. Make one with jaxrl.envs.make(...).")
    space = getattr(env, "action_space", None)
    if not isinstance(space, Box | Discrete):
        raise ConfigError(f"{env.name}.action_space must be a jaxrl.Box or a jaxrl.Discrete.")
    checked(f"{env.name}.episode_length", getattr(env, "episode_length", None), int, minimum=1)

    def reset_and_step(key: jax.Array) -> Any:
        start = env.reset(key)
        if not (isinstance(start, tuple) and len(start) == 2):
            raise ConfigError(f"{env.name}.reset must return (state, observation).")
        after = env.step(key, trees.strongly_typed(start[0]), no_action(space))
        if not (isinstance(after, tuple) and len(after) == 2 and isinstance(after[1], TimeStep)):
            raise ConfigError(f"{env.name}.step must return (state, jaxrl.TimeStep).")
        for name in ("reward_terms", "metrics"):
            task_metrics.check_named_scalars(f"`{name}` of {env.name}", getattr(after[1], name))
        return start, after

    (state, observation), (next_state, outcome) = jax.eval_shape(reset_and_step, abstract_key())
    difference = trees.type_difference(state, next_state, "the state") or trees.type_difference(
        observation, outcome.observation, "the observation"
    )
    if difference:
        raise ConfigError(f"Between {env.name}.reset and {env.name}.step, {difference}.")
    for name in ("reward", "terminated", "truncated"):
        if shape := getattr(outcome, name).shape:
            raise ConfigError(f"The {name} of {env.name} must be a scalar, not of shape {shape}.")
    check_privileged_keys(env.name, env.privileged_keys, observation)
    return observation


def check_privileged_keys(task: str, keys: Any, observation: Any) -> None:
    """Refuses names that the observation lacks, and hiding all of it."""
    if not (keys := checked(f"privileged_keys of {task}", keys, tuple[str, ...])):
        return
    if not isinstance(observation, Mapping):
        raise ConfigError(f"{task} has privileged_keys, so its observation must be a dict.")
    for key in set(keys) - observation.keys():
        raise unknown_name(f"privileged key of {task}", key, observation)
    if observation.keys() <= set(keys):
        raise ConfigError(f"Every entry that {task} observes is privileged, so no actor can see.")


def check_continuous(env: Environment, method: str) -> None:
    """Refuses discrete actions on behalf of a method."""
    if not isinstance(env.action_space, Box):
        raise discrete_actions(method, env.name)


def abstract_key() -> Any:
    """The shape and dtype of a random key."""
    return jax.eval_shape(jax.random.key, 0)
