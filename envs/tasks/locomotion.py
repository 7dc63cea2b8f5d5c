"""The Control Suite's cheetah, hopper, walker and humanoid. A `speed` of 0 means standing."""

import jax
import jax.numpy as jnp
import mujoco

from jaxrl.envs.physics.state import Physics
from jaxrl.envs.physics.task import MujocoTask
from jaxrl.envs.tasks.control_suite import XZ, X, Z, log_touch, random_angles, suite_model
from jaxrl.envs.tasks.shaping import bell, gentleness, lift, ramp, shortfall

_LIMBS = ("left_hand", "left_foot", "right_hand", "right_foot")


def cheetah(name: str, *, speed: float) -> MujocoTask:
    """Run forward, after being dropped with random joint angles."""
    return MujocoTask(
        name=name,
        model=suite_model("cheetah", timestep=0.01),
        start=lambda key, model: {"qpos": random_angles(key, model, first=3)},
        observe=lambda physics: jnp.concatenate([physics.qpos[1:], physics.qvel]),
        reward=lambda before, action, after: ramp(_velocity(after)[X], 0, speed),
        settle_steps=200,
        max_contacts=10,
    )


def hopper(name: str, *, speed: float) -> MujocoTask:
    """Get up from a random pose on one leg, and stand or hop."""

    def observe(physics: Physics) -> jax.Array:
        touch = log_touch(physics, "touch_toe", "touch_heel")
        return jnp.concatenate([physics.qpos[1:], physics.qvel, touch])

    def reward(before: Physics, action: jax.Array, after: Physics) -> jax.Array:
        height = after.body("torso").xipos[Z] - after.body("foot").xipos[Z]
        standing = (height >= 0.6) & (height <= 2)
        return standing * (ramp(_velocity(after)[X], 0, speed) if speed else gentleness(action))

    return MujocoTask(
        name=name,
        model=suite_model("hopper", timestep=0.005),
        start=_tumbled,
        observe=observe,
        reward=reward,
        substeps=4,
        max_contacts=12,
    )


def walker(name: str, *, speed: float) -> MujocoTask:
    """Get up from a random pose on two legs, and stand, walk or run."""

    def observe(physics: Physics) -> jax.Array:
        # Playground has the torso's uprightness where the original suite has its height.
        upright = physics.body("torso").xmat[Z, Z]
        return jnp.hstack([physics.xmat[1:, X, XZ].ravel(), upright, physics.qvel])

    def reward(before: Physics, action: jax.Array, after: Physics) -> jax.Array:
        torso = after.body("torso")
        tall = bell(shortfall(torso.xpos[Z], 1.2), margin=0.6)
        standing = (3 * tall + (1 + torso.xmat[Z, Z]) / 2) / 4
        return standing * lift(ramp(_velocity(after)[X], 0, speed), 1 / 6) if speed else standing

    return MujocoTask(
        name=name,
        model=suite_model("walker", timestep=0.0025),
        start=_tumbled,
        observe=observe,
        reward=reward,
        substeps=10,
        max_contacts=14,
    )


def humanoid(name: str, *, speed: float) -> MujocoTask:
    """Stand still or move in any direction. As in Playground, every start is the same."""

    def observe(physics: Physics) -> jax.Array:
        torso, head = physics.body("torso"), physics.body("head")
        limbs = jnp.stack([physics.body(limb).xpos for limb in _LIMBS]) - torso.xpos
        limbs = jnp.matmul(limbs, torso.xmat, precision="highest").ravel()
        return jnp.hstack(
            [physics.qpos[7:], head.xpos[Z], limbs, torso.xmat[Z], _velocity(physics), physics.qvel]
        )

    def reward(before: Physics, action: jax.Array, after: Physics) -> jax.Array:
        tall = bell(shortfall(after.body("head").xpos[Z], 1.4), margin=0.35)
        upright = ramp(after.body("torso").xmat[Z, Z], -1, 0.9)
        horizontal = _velocity(after)[:2]
        if speed:
            pace = lift(ramp(jnp.linalg.norm(horizontal), 0, speed), 1 / 6)
        else:
            pace = bell(horizontal, margin=2).mean()
        return tall * upright * pace * gentleness(action)

    return MujocoTask(
        name=name,
        model=suite_model("humanoid", timestep=0.005),
        start=lambda key, model: {},
        observe=observe,
        reward=reward,
        substeps=5,
        max_contacts=24,
    )


def _velocity(physics: Physics) -> jax.Array:
    return physics.sensor("torso_subtreelinvel").data


def _tumbled(key: jax.Array, model: mujoco.MjModel) -> dict[str, jax.Array]:
    return {"qpos": random_angles(key, model, first=2)}
