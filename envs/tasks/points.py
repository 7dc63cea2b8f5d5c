"""Points that move in a plane: small tasks that show one property of a policy each."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import Box, Environment, Record, TimeStep
from jaxrl.envs.tasks.sketch import ACCENT, FAINT, INK, Sketch

GOALS = np.array([[1.0, 0.0], [0.0, 1.0], [-1.0, 0.0], [0.0, -1.0]])
NEAR_HILL, FAR_HILL = np.array([-0.2, 0.0]), np.array([1.0, 0.0])
_DETOUR_GOAL, _OBSTACLE, _OBSTACLE_RADIUS = np.array([0.0, 1.4]), np.array([0.0, 0.6]), 0.4


class PointState(Record):
    """Where the point is, and the episode's age."""

    position: jax.Array
    steps: jax.Array | int = 0


class _PointTask(Environment):
    """A point starts at the origin, and moves by a fraction of its action."""

    action_space = Box(low=(-1.0, -1.0), high=(1.0, 1.0))
    episode_length = 30
    _stride = 0.2
    _landmarks: tuple[tuple[Any, float, str], ...]
    """The centre, radius and colour of each disc in its picture."""

    @abc.abstractmethod
    def reward(self, position: jax.Array) -> jax.Array:
        """What arriving here earns."""

    def reset(self, key: jax.Array) -> tuple[PointState, jax.Array]:
        return PointState(position=jnp.zeros(2)), jnp.zeros(2)

    def step(
        self, key: jax.Array, state: PointState, action: jax.Array
    ) -> tuple[PointState, TimeStep]:
        position = jnp.clip(state.position + self._stride * jnp.clip(action, -1, 1), -1.5, 1.5)
        state = PointState(position=position, steps=state.steps + 1)
        truncated = state.steps >= self.episode_length
        reward = self.reward(position)
        return state, TimeStep(observation=position, reward=reward, truncated=truncated)

    def render(self, state: PointState, size: int, camera: str | None = None) -> np.ndarray:
        sketch = Sketch(size, camera, reach=1.6)
        for disc in (*self._landmarks, (state.position, 0.06, INK)):
            sketch.disc(*disc)
        return sketch.pixels()


class FourGoals(_PointTask):
    """Pay for the distance to the nearest of four goals. Does a policy keep them all?"""

    name = "FourGoals"
    score_range = (-47.5, 0.0)  # Its length times the extremes of a reward, rounded outward.
    _landmarks = tuple((goal, 0.1, ACCENT) for goal in GOALS)

    def reward(self, position: jax.Array) -> jax.Array:
        return -jnp.linalg.norm(position - GOALS, axis=1).min()


class Detour(_PointTask):
    """Reach a goal behind a costly disc. Left and right are equally good, and their mean is bad."""

    name = "Detour"
    score_range = (-81.0, 30.0)
    _stride = 0.1
    _landmarks = (_OBSTACLE, _OBSTACLE_RADIUS, FAINT), (_DETOUR_GOAL, 0.1, ACCENT)

    def reward(self, position: jax.Array) -> jax.Array:
        depth = _OBSTACLE_RADIUS - _distance(position, _OBSTACLE)
        return 1 - _distance(position, _DETOUR_GOAL) / 1.4 - 3 * jax.nn.sigmoid(depth / 0.04)


class TwoHills(_PointTask):
    """A low hill of reward lies near the start, and a high one far away. Does a policy find it?"""

    name = "TwoHills"
    score_range = (0.0, 30.01)
    _landmarks = (NEAR_HILL, 0.3, FAINT), (FAR_HILL, 0.2, ACCENT)

    def reward(self, position: jax.Array) -> jax.Array:
        near, far = (jnp.square(position - top).sum() for top in (NEAR_HILL, FAR_HILL))
        return 0.3 * jnp.exp(-near / (2 * 0.3**2)) + jnp.exp(-far / (2 * 0.2**2))


def _distance(position: jax.Array, place: np.ndarray) -> jax.Array:
    """With a finite gradient at zero."""
    return jnp.sqrt(jnp.square(position - place).sum() + 1e-12)
