"""What all algorithms share that train networks on rollouts of an `Environment`."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax

from jaxrl.core import Algorithm, Environment, Metrics, Policy, option, trees
from jaxrl.core.environment import abstract_key, check_environment, check_privileged_keys
from jaxrl.nn.normalizer import ObservationNormalizer, select_keys
from jaxrl.nn.optimizer_options import ScheduleOptions
from jaxrl.rl import collector
from jaxrl.rl.collector import EnvSlot
from jaxrl.rl.evaluation import episode_metrics


class RolloutAlgorithm(Algorithm, ScheduleOptions):
    """The options of rollouts and of the learning rate.

    In a subclass, `num_envs: int = 8` changes an option's default, and keeps its help and bounds.
    Within its `init`, an `actor_keys` of None names all entries but the task's privileged ones.
    """

    has_encoder: ClassVar[bool] = False
    """Whether its actor sees the features of an encoder or a memory, and not the observation."""

    num_envs: int = option(128, "Parallel environments in each run.", minimum=1)
    unroll_length: int = option(32, "Steps of each environment in a rollout.", minimum=1)
    learning_rate: float = option(1e-3, "The step size at the start.", minimum=0)
    decay_steps: float = option(
        0.0, "Environment steps over which the learning rate falls; 0 keeps it.", minimum=0
    )
    final_rate_fraction: float = option(
        0.1, "Share of the rate that remains after `decay_steps`.", minimum=0, maximum=1
    )
    gamma: float = option(0.99, "Discount factor.", minimum=0, maximum=1)
    normalize_observations: bool = option(True, "Standardise inputs by running statistics.")
    stagger_resets: bool = option(True, "Cut the first episodes short, so that later ones overlap.")
    eval_episodes: int = option(16, "Episodes in each evaluation.", minimum=1)

    def __init_subclass__(cls) -> None:
        for name in inspect.get_annotations(cls).keys() & vars(cls).keys():
            known = (getattr(base, "__dataclass_fields__", {}).get(name) for base in cls.__bases__)
            field, default = next(filter(None, known), None), vars(cls)[name]
            if field and field.metadata and not isinstance(default, dataclasses.Field):
                setattr(cls, name, dataclasses.field(default=default, metadata=field.metadata))
        if "init" in vars(cls):
            cls.init = _hiding_privileged(vars(cls)["init"])  # type: ignore[method-assign]
        super().__init_subclass__()

    @property
    def acting_options(self) -> tuple[str, ...]:
        """The options that choose the entries of the networks on which the action depends."""
        return ("actor_keys",) if hasattr(self, "actor_keys") else ()

    def hiding_privileged(self, env: Environment) -> Self:
        """With those that are None set to the first, or else to all but the privileged entries."""
        if not (env.privileged_keys and self.acting_options):
            return self
        keys, resolved = self.policy_keys or unprivileged_keys(env), copy.copy(self)
        # Not by `replace`, whose checks may branch on options that are now traced.
        vars(resolved).update({x: keys for x in self.acting_options if getattr(self, x) is None})
        return resolved

    @property
    def policy_keys(self) -> tuple[str, ...] | None:
        return getattr(self, self.acting_options[0]) if self.acting_options else None

    @property
    def steps_per_iteration(self) -> int:
        return self.num_envs * self.unroll_length

    def evaluate(self, key: jax.Array, problem: Environment, state: Any) -> Metrics:
        return episode_metrics(key, problem, self.policy(state), self.eval_episodes)

    def init_slots(self, key: jax.Array, env: Environment, policy: Policy) -> EnvSlot:
        """`num_envs` environments, each at the start of an episode."""
        return collector.init_slots(key, env, policy, self.num_envs, stagger=self.stagger_resets)

    def normalizer(self, observation: Any, keys: tuple[str, ...] | None) -> ObservationNormalizer:
        """The preprocessing for a network that sees `keys`."""
        return ObservationNormalizer.create(observation, keys, self.normalize_observations)


def blank_observation(env: Environment) -> Any:
    """Zeros in the shape of one observation."""
    return trees.zeros_like(jax.eval_shape(env.reset, abstract_key())[1])


def unprivileged_keys(env: Environment) -> tuple[str, ...] | None:
    """The entries of an observation that an actor may see, or None if that is all of it."""
    if not env.privileged_keys:
        return None
    observation = jax.eval_shape(env.reset, abstract_key())[1]
    check_privileged_keys(env.name, env.privileged_keys, observation)
    return tuple(name for name in observation if name not in env.privileged_keys)


def _hiding_privileged(init: Callable[..., Any]) -> Callable[..., Any]:
    """So that no method leaks by passing on `self.actor_keys`, however its `init` is called."""

    @functools.wraps(init)
    def wrapped(self: RolloutAlgorithm, *arguments: Any, **named: Any) -> Any:
        env = next((x for x in (*arguments, *named.values()) if isinstance(x, Environment)), None)
        return init(self if env is None else self.hiding_privileged(env), *arguments, **named)

    return wrapped


def check_observed(env: Environment, *selections: tuple[str, ...] | None) -> None:
    """Checks an environment's interface, and that it has the keys that each network selects."""
    observation = check_environment(env)
    for keys in selections:
        select_keys(observation, keys)
