"""A task that only a policy with a memory can solve."""

import jax
import jax.numpy as jnp

from jaxrl.core import Discrete, Environment, Record, TimeStep

_SYMBOLS = 4


class CueState(Record):
    """The first symbol, and the episode's age."""

    cue: jax.Array
    steps: jax.Array | int = 0


class CueRecall(Environment):
    """Every step shows a random symbol. The last action earns 1 if it names the first symbol.

    An observation is the symbol, one-hot, and flags for the first step and for the last.
    """

    name = "CueRecall"
    action_space = Discrete(size=_SYMBOLS)
    episode_length = 64
    score_range = (0.0, 1.0)

    def reset(self, key: jax.Array) -> tuple[CueState, jax.Array]:
        state = CueState(cue=jax.random.randint(key, (), 0, _SYMBOLS))
        return state, self._show(state.cue, state)

    def step(self, key: jax.Array, state: CueState, action: jax.Array) -> tuple[CueState, TimeStep]:
        state = state.replace(steps=state.steps + 1)
        answered = state.steps >= self.episode_length
        observation = self._show(jax.random.randint(key, (), 0, _SYMBOLS), state)
        reward = jnp.float32(answered & (action == state.cue))
        return state, TimeStep(observation=observation, reward=reward, terminated=answered)

    def _show(self, symbol: jax.Array, state: CueState) -> jax.Array:
        flags = jnp.array([state.steps == 0, state.steps == self.episode_length - 1])
        return jnp.concatenate([jnp.arange(_SYMBOLS) == symbol, flags]).astype(jnp.float32)
