"""Problems with known answers, and an algorithm that compiles in a moment."""

import dataclasses
import time
from typing import ClassVar

import jax
import jax.numpy as jnp

import jaxrl
from jaxrl.core.algorithm import Algorithm
from jaxrl.core.config import option
from jaxrl.core.metrics import Faults
from jaxrl.core.policy import Decision, Policy

UNIT_BOX = jaxrl.Box(low=(-1.0,), high=(1.0,))


@dataclasses.dataclass
class Clock(jaxrl.Environment):
    """Observes its age and a number drawn at reset. Pays 1 a step, or `poison` at one age."""

    episode_length: int = 5
    terminate_at: int = -1
    poison_at: int = -1
    poison: float = float("nan")
    poisoned: str = "reward"
    action_space = UNIT_BOX

    def reset(self, key):
        state = {"age": 0, "draw": jax.random.uniform(key)}
        return state, self.observe(state)

    def step(self, key, state, action):
        state = {**state, "age": state["age"] + 1}
        values = {"observation": self.observe(state), "reward": 1.0}
        values[self.poisoned] += jnp.where(state["age"] == self.poison_at, self.poison, 0.0)
        return state, jaxrl.TimeStep(**values, terminated=state["age"] == self.terminate_at)

    def observe(self, state):
        return jnp.array([state["age"], state["draw"]])


class Featureless(Clock):
    def observe(self, state):
        return jnp.ones(1)


class Aim(jaxrl.Environment):
    """Badly scaled observations in a dict, and actions far from the unit box.

    The best action is 15 plus twice the hidden target; `privileged` shows the target exactly.
    """

    action_space = jaxrl.Box(low=(10.0,), high=(20.0,))
    episode_length = 4

    def reset(self, key):
        target = jax.random.normal(key, (2,))
        return target, {"state": 100 + 0.01 * target, "privileged": target[:1]}

    def step(self, key, state, action):
        target, observation = self.reset(key)
        reward = -jnp.abs(action[0] - 15 - 2 * state[0])
        return target, jaxrl.TimeStep(observation=observation, reward=reward)


class DiscreteAim(Aim):
    """The same with five actions, which span the box."""

    action_space = jaxrl.Discrete(size=5)

    def step(self, key, state, action):
        return super().step(key, state, 10 + 2.5 * action[None])


class Constant(Policy):
    """Always the same action. Remembers how often it has acted, and the rewards that it saw."""

    action: jax.Array

    def initial_carry(self):
        return jnp.zeros(2)

    def act(self, key, carry, observation, reward):
        return Decision(action=self.action, carry=carry + jnp.array([1, reward]), extras=carry)

    def batch_shape(self, observation):
        return ()


class Nothing:
    def __init__(self, name="Nothing"):
        self.name = name

    def describe(self):
        return {"name": self.name}


class Walk(Algorithm):
    """A random walk that counts its own steps, and breaks from iteration `break_at` on."""

    name: ClassVar[str] = "walk"

    learning_rate: float = option(1.0, "", minimum=0)
    break_at: float = 1e9
    broken_for: float = 1e9
    num_envs: int = option(10, "", minimum=1)
    size: int = option(3, "", minimum=1)
    scratch: int = 0
    pause: int = 0

    def check(self, problem):
        pass

    @property
    def steps_per_iteration(self):
        return self.num_envs

    def init(self, key, problem):
        position = jax.random.normal(key, (self.size,))
        return {"position": position, "steps": 0, "key": key, "empty": jnp.zeros(0)}

    def step(self, key, problem, state, iteration):
        if self.pause:
            jax.debug.callback(lambda: time.sleep(self.pause / 1000))
        own_key, stored_key = jax.random.split(state["key"])
        move = jax.random.normal(key, (self.size,)) + jax.random.normal(own_key)
        if self.scratch:
            move += jnp.sort(jax.random.normal(key, (self.scratch,)))[0]
        broken = (iteration >= self.break_at) & (iteration < self.break_at + self.broken_for)
        state = {
            **state,
            "position": state["position"] + self.learning_rate * move,
            "steps": state["steps"] + self.num_envs,
            "key": stored_key,
        }
        return state, {"index": iteration, "nonfinite/updates": Faults(count=broken, attempts=1)}

    def evaluate(self, key, problem, state):
        return {"eval/return": state["position"].sum(), "eval/steps": state["steps"]}

    def policy(self, state):
        return Constant(action=state["position"])


@dataclasses.dataclass
class Integrator(jaxrl.Environment):
    """s' = s + a and r = -s'², from around s = 0.7."""

    episode_length: int = 6
    start_spread: float = 0.5
    action_space = UNIT_BOX

    def reset(self, key):
        position = 0.7 + self.start_spread * jax.random.uniform(key, (1,), minval=-1)
        return position, position

    def step(self, key, state, action):
        state = state + action
        return state, jaxrl.TimeStep(observation=state, reward=-(state[0] ** 2))


class Spot(jaxrl.Environment):
    """A bright column jumps at random. The best action tells where it was a frame earlier."""

    action_space, episode_length, frame_stack = UNIT_BOX, 4, 2

    def reset(self, key):
        columns = jax.random.randint(key, (), 0, 4).repeat(2)
        return columns, self.show(columns)

    def step(self, key, state, action):
        columns = jnp.array([state[1], jax.random.randint(key, (), 0, 4)])
        reward = -jnp.abs(action[0] - (state[0] - 1.5) / 2)
        return columns, jaxrl.TimeStep(observation=self.show(columns), reward=reward)

    def show(self, columns):
        rows = jax.nn.one_hot(columns, 4, dtype=jnp.uint8) * jnp.uint8(255)
        return jnp.broadcast_to(rows[:, None, :, None], (2, 4, 4, 1))
