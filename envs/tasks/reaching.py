"""The Control Suite's reacher, finger and fish."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from jaxrl.envs.physics.state import Physics
from jaxrl.envs.physics.task import MujocoTask
from jaxrl.envs.tasks.control_suite import XZ, X, Y, Z, log_touch, random_angles, suite_model
from jaxrl.envs.tasks.shaping import bell, excess

_SPIN_SPEED = 15.0
_FINGER_CONTACTS = 5


def reacher(name: str, *, target_radius: float) -> MujocoTask:
    """Touch a random target with a two-link arm. The reward is sparse."""
    model = suite_model("reacher", timestep=0.005)
    model.geom("target").size[0] = target_radius
    reach = target_radius + model.geom("finger").size[0]

    def start(key: jax.Array, model: mujoco.MjModel) -> dict[str, jax.Array]:
        pose_key, angle_key, radius_key = jax.random.split(key, 3)
        target = _random_direction(angle_key) * jax.random.uniform(
            radius_key, minval=0.05, maxval=0.2
        )
        return {
            "qpos": random_angles(pose_key, model),
            "mocap_pos": _with_target_at(model, [X, Y], target),
        }

    def to_target(physics: Physics) -> jax.Array:
        return (physics.geom("target").xpos - physics.geom("finger").xpos)[:2]

    return MujocoTask(
        name=name,
        model=model,
        start=start,
        observe=lambda physics: jnp.concatenate([physics.qpos, to_target(physics), physics.qvel]),
        reward=_one_if(lambda physics: jnp.linalg.norm(to_target(physics)) <= reach),
        substeps=4,
        max_contacts=0,
    )


def finger_spin(name: str) -> MujocoTask:
    """Keep a free body spinning by flicking it. The reward is sparse."""
    model = suite_model("finger", timestep=0.005)
    model.joint("hinge").damping[:] = 0.03
    model.site("target").rgba[3] = model.site("tip").rgba[3] = 0
    return MujocoTask(
        name=name,
        model=model,
        start=lambda key, model: {"qpos": random_angles(key, model)},
        observe=_observe_finger,
        reward=_one_if(lambda physics: physics.sensor("hinge_velocity").data[0] <= -_SPIN_SPEED),
        substeps=4,
        max_contacts=_FINGER_CONTACTS,
    )


def finger_turn(name: str, *, target_radius: float) -> MujocoTask:
    """Turn a free body until its tip is at a random target. The reward is sparse."""
    model = suite_model("finger", timestep=0.005)
    model.site("target").size[0] = target_radius
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    hinge, tip_radius = data.joint("hinge").xanchor[XZ], model.geom("cap1").size.sum()

    def start(key: jax.Array, model: mujoco.MjModel) -> dict[str, jax.Array]:
        pose_key, angle_key = jax.random.split(key)
        target = hinge + tip_radius * _random_direction(angle_key)
        return {
            "qpos": random_angles(pose_key, model),
            "mocap_pos": _with_target_at(model, [X, Z], target),
        }

    def gap(physics: Physics) -> jax.Array:
        offset = _from_spinner(physics, "target") - _from_spinner(physics, "tip")
        return jnp.asarray(jnp.linalg.norm(offset) - target_radius)

    def observe(physics: Physics) -> jax.Array:
        target = _from_spinner(physics, "target")
        return jnp.hstack([_observe_finger(physics), target, gap(physics)])

    return MujocoTask(
        name=name,
        model=model,
        start=start,
        observe=observe,
        reward=_one_if(lambda physics: gap(physics) <= 0),
        substeps=4,
        max_contacts=_FINGER_CONTACTS,
    )


def fish_swim(name: str) -> MujocoTask:
    """Swim upright to a random target."""
    model = suite_model("fish", timestep=0.002)
    reach = model.geom("mouth").size[0] + model.geom("target").size[0]

    def start(key: jax.Array, model: mujoco.MjModel) -> dict[str, jax.Array]:
        attitude_key, joint_key, target_key = jax.random.split(key, 3)
        attitude = jax.random.normal(attitude_key, (4,))
        joints = jax.random.uniform(joint_key, (model.nq - 7,), minval=-0.2, maxval=0.2)
        low, high = jnp.array([-0.4, -0.4, 0.1]), jnp.array([0.4, 0.4, 0.3])
        target = jax.random.uniform(target_key, (3,), minval=low, maxval=high)
        return {
            "qpos": jnp.concatenate([jnp.zeros(3), attitude / jnp.linalg.norm(attitude), joints]),
            "mocap_pos": _with_target_at(model, [X, Y, Z], target),
        }

    def to_target(physics: Physics) -> jax.Array:
        return physics.geom("target").xpos - physics.geom("mouth").xpos

    def observe(physics: Physics) -> jax.Array:
        upright = physics.body("torso").xmat[Z, Z]
        ahead = jnp.matmul(to_target(physics), physics.geom("mouth").xmat, precision="highest")
        return jnp.hstack([upright, physics.qpos[7:], ahead, physics.qvel])

    def reward(before: Physics, action: jax.Array, after: Physics) -> jax.Array:
        near = bell(excess(jnp.linalg.norm(to_target(after)), reach), margin=2 * reach)
        upright = (1 + after.body("torso").xmat[Z, Z]) / 2
        return (7 * near + upright) / 8

    return MujocoTask(
        name=name,
        model=model,
        start=start,
        observe=observe,
        reward=reward,
        substeps=20,
        max_contacts=0,
    )


def _one_if(
    succeeded: Callable[[Physics], jax.Array],
) -> Callable[[Physics, jax.Array, Physics], jax.Array]:
    return lambda before, action, after: succeeded(after).astype(float)


def _random_direction(key: jax.Array) -> jax.Array:
    angle = jax.random.uniform(key, maxval=2 * jnp.pi)
    return jnp.array([jnp.sin(angle), jnp.cos(angle)])


def _from_spinner(physics: Physics, sensor: str) -> jax.Array:
    return (physics.sensor(sensor).data - physics.sensor("spinner").data)[XZ]


def _observe_finger(physics: Physics) -> jax.Array:
    joints = [physics.sensor(name).data for name in ("proximal", "distal")]
    touch = log_touch(physics, "touchtop", "touchbottom")
    return jnp.concatenate([*joints, _from_spinner(physics, "tip"), physics.qvel, touch])


def _with_target_at(model: mujoco.MjModel, axes: list[int], position: jax.Array) -> jax.Array:
    """The mocap positions with the body `target` moved along the given axes."""
    target = model.body("target")
    positions = jnp.zeros((model.nmocap, 3)).at[target.mocapid[0]].set(target.pos)
    return positions.at[target.mocapid[0], np.array(axes)].set(position)
