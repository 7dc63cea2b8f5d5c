"""The Control Suite's cart-pole, pendulum and acrobot."""

import math

import jax
import jax.numpy as jnp
import mujoco

from jaxrl.envs.physics.state import Physics
from jaxrl.envs.physics.task import MujocoTask
from jaxrl.envs.tasks.control_suite import X, Z, random_angles, suite_model
from jaxrl.envs.tasks.shaping import bell, excess, gentleness, lift


def cartpole(name: str, *, swing_up: bool) -> MujocoTask:
    """Hold a pole upright on a centred cart, starting from upright or from hanging."""

    def start(key: jax.Array, model: mujoco.MjModel) -> dict[str, jax.Array]:
        pose_key, velocity_key = jax.random.split(key)
        if swing_up:
            qpos = jnp.array([0.0, jnp.pi]) + 0.01 * jax.random.normal(pose_key, (2,))
        else:
            qpos = jnp.array([0.1, 0.034]) * jax.random.uniform(pose_key, (2,), minval=-1)
        return {"qpos": qpos, "qvel": 0.01 * jax.random.normal(velocity_key, (2,))}

    def observe(physics: Physics) -> jax.Array:
        pole = physics.body("pole_1").xmat
        return jnp.hstack([physics.qpos[0], pole[Z, Z], pole[X, Z], physics.qvel])

    def reward(before: Physics, action: jax.Array, after: Physics) -> jax.Array:
        upright = (1 + after.body("pole_1").xmat[Z, Z]) / 2
        centered = lift(bell(after.qpos[0], margin=2), 0.5)
        slow = lift(bell(after.qvel[1], margin=5), 0.5)
        return upright * centered * slow * gentleness(action)

    model = suite_model("cartpole", timestep=0.01)
    return MujocoTask(
        name=name, model=model, start=start, observe=observe, reward=reward, max_contacts=0
    )


def pendulum(name: str) -> MujocoTask:
    """Swing a weak pendulum to within 8 degrees of upright. The reward is sparse."""

    def observe(physics: Physics) -> jax.Array:
        pole = physics.body("pole").xmat
        return jnp.hstack([pole[X, Z], pole[Z, Z], physics.qvel])

    def reward(before: Physics, action: jax.Array, after: Physics) -> jax.Array:
        return (after.body("pole").xmat[Z, Z] >= math.cos(math.radians(8))).astype(float)

    return MujocoTask(
        name=name,
        model=suite_model("pendulum", timestep=0.01),
        start=lambda key, model: {"qpos": jax.random.uniform(key, (1,), maxval=jnp.pi)},
        observe=observe,
        reward=reward,
        substeps=2,
        max_contacts=0,
    )


def acrobot(name: str) -> MujocoTask:
    """Bring the tip of a double pendulum, driven at the elbow, to the target above it."""
    model = suite_model("acrobot", timestep=0.01)

    def observe(physics: Physics) -> jax.Array:
        arms = jnp.stack([physics.body(arm).xmat for arm in ("upper_arm", "lower_arm")])
        return jnp.concatenate([arms[:, X, Z], arms[:, Z, Z], physics.qvel])

    def reward(before: Physics, action: jax.Array, after: Physics) -> jax.Array:
        distance = jnp.linalg.norm(after.site("target").xpos - after.site("tip").xpos)
        return bell(excess(distance, model.site("target").size[0]), margin=1)

    return MujocoTask(
        name=name,
        model=model,
        start=lambda key, model: {"qpos": random_angles(key, model)},
        observe=observe,
        reward=reward,
        max_contacts=0,
    )
