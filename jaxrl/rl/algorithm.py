"""What all algorithms share that train networks on rollouts of an `Environment`."""

import dataclasses
import inspect
from typing import Any, ClassVar

import jax

from jaxrl.core import Algorithm, Environment, Metrics, Policy, option, trees
from jaxrl.core.environment import abstract_key, check_environment
from jaxrl.nn.normalizer import ObservationNormalizer, select_keys
from jaxrl.nn.optimizer_options import ScheduleOptions
from jaxrl.rl import collector
from jaxrl.rl.collector import EnvSlot
from jaxrl.rl.evaluation import episode_metrics


class RolloutAlgorithm(Algorithm, ScheduleOptions):
    """The options of rollouts and of the learning rate.

    In a subclass, `num_envs: int = 8` changes an option's default, and keeps its help and bounds.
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
        super().__init_subclass__()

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


def check_observed(env: Environment, *selections: tuple[str, ...] | None) -> None:
    """Checks an environment's interface, and that it has the keys that each network selects."""
    observation = check_environment(env)
    for keys in selections:
        select_keys(observation, keys)
