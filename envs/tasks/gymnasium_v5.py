"""Gymnasium's MuJoCo tasks, version 5, with their default arguments."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import mujoco

from jaxrl.envs.physics.models import published_model
from jaxrl.envs.physics.state import Physics
from jaxrl.envs.physics.task import MujocoTask, near_default_pose


def hopper(name: str) -> MujocoTask:
    """Hop forward without falling."""

    def healthy(physics: Physics) -> jax.Array:
        bounded = (jnp.abs(jnp.concatenate([physics.qpos[2:], physics.qvel])) < 100).all()
        return bounded & (physics.qpos[1] > 0.7) & (jnp.abs(physics.qpos[2]) < 0.2)

    return _planar_biped(name, "hopper", healthy)


def walker(name: str) -> MujocoTask:
    """Walk forward without falling."""

    def healthy(physics: Physics) -> jax.Array:
        return (physics.qpos[1] > 0.8) & (physics.qpos[1] < 2) & (jnp.abs(physics.qpos[2]) < 1)

    return _planar_biped(name, "walker2d_v5", healthy)


def half_cheetah(name: str) -> MujocoTask:
    """Run forward."""
    return _runner(
        name,
        "half_cheetah",
        substeps=5,
        start=near_default_pose(0.1, normal_velocity=True),
        observe=lambda physics: jnp.concatenate([physics.qpos[1:], physics.qvel]),
        progress=lambda physics: physics.qpos[0],
        cost=lambda action, physics: 0.1 * _squares(action),
        max_contacts=16,
    )


def ant(name: str) -> MujocoTask:
    """Walk forward on four legs."""

    def forces(physics: Physics) -> jax.Array:
        return physics.cfrc_ext.clip(-1, 1)

    return _runner(
        name,
        "ant",
        substeps=5,
        start=near_default_pose(0.1, normal_velocity=True),
        observe=lambda physics: _flat(physics.qpos[2:], physics.qvel, forces(physics)[1:]),
        progress=lambda physics: physics.body("torso").xpos[0],
        cost=lambda action, physics: 0.5 * _squares(action) + 5e-4 * _squares(forces(physics)),
        healthy=lambda physics: (physics.qpos[2] >= 0.2) & (physics.qpos[2] <= 1),
        healthy_reward=1.0,
        max_contacts=25,
    )


def humanoid(name: str) -> MujocoTask:
    """Walk forward without falling."""

    def observe(physics: Physics) -> jax.Array:
        bodies = physics.cinert[1:], physics.cvel[1:]
        forces = physics.qfrc_actuator[6:], physics.cfrc_ext[1:]
        return _flat(physics.qpos[2:], physics.qvel, *bodies, *forces)

    def progress(physics: Physics) -> jax.Array:
        return 1.25 * jnp.average(physics.xipos[:, 0], weights=physics.model.body_mass)

    def cost(action: jax.Array, physics: Physics) -> jax.Array:
        return 0.1 * _squares(action) + jnp.minimum(5e-7 * _squares(physics.cfrc_ext), 10.0)

    return _runner(
        name,
        "humanoid",
        substeps=5,
        start=near_default_pose(0.01),
        observe=observe,
        progress=progress,
        cost=cost,
        healthy=lambda physics: (physics.qpos[2] > 1) & (physics.qpos[2] < 2),
        healthy_reward=5.0,
        max_contacts=32,
    )


def reacher(name: str) -> MujocoTask:
    """Bring a two-link arm to a target drawn uniformly from a disc."""

    def start(key: jax.Array, model: mujoco.MjModel) -> dict[str, jax.Array]:
        pose, velocity, (area, turn) = jax.random.uniform(key, (3, 2))
        angle = 2 * jnp.pi * turn
        target = 0.2 * jnp.sqrt(area) * jnp.array([jnp.cos(angle), jnp.sin(angle)])
        return {
            "qpos": jnp.concatenate([0.2 * pose - 0.1, target]),
            "qvel": jnp.concatenate([0.01 * velocity - 0.005, jnp.zeros(2)]),
        }

    def miss(physics: Physics) -> jax.Array:
        return physics.body("fingertip").xpos - physics.body("target").xpos

    def observe(physics: Physics) -> jax.Array:
        angles, target = physics.qpos[:2], physics.qpos[2:]
        return _flat(jnp.cos(angles), jnp.sin(angles), target, physics.qvel[:2], miss(physics)[:2])

    return MujocoTask(
        name=name,
        model=_model("reacher"),
        start=start,
        observe=observe,
        reward=lambda before, action, after: -jnp.linalg.norm(miss(after)) - _squares(action),
        substeps=2,
        episode_length=50,
        max_contacts=0,
    )


def _planar_biped(name: str, file: str, healthy: Callable[[Physics], jax.Array]) -> MujocoTask:
    return _runner(
        name,
        file,
        substeps=4,
        start=near_default_pose(0.005),
        observe=lambda physics: _flat(physics.qpos[1:], physics.qvel.clip(-10, 10)),
        progress=lambda physics: physics.qpos[0],
        cost=lambda action, physics: 1e-3 * _squares(action),
        healthy=healthy,
        healthy_reward=1.0,
        max_contacts=14,
    )


def _runner(
    name: str,
    file: str,
    *,
    substeps: int,
    progress: Callable[[Physics], jax.Array],
    cost: Callable[[jax.Array, Physics], jax.Array],
    healthy: Callable[[Physics], jax.Array] = lambda physics: jnp.array(True),
    healthy_reward: float = 0.0,
    **definition: Any,
) -> MujocoTask:
    """A task that pays for the rate of `progress` and for health, and ends when unhealthy."""
    model = _model(file)

    def reward(before: Physics, action: jax.Array, after: Physics) -> jax.Array:
        speed = (progress(after) - progress(before)) / float(substeps * model.opt.timestep)
        return speed + healthy_reward * healthy(after) - cost(action, after)

    return MujocoTask(
        name=name,
        model=model,
        reward=reward,
        terminated=lambda physics: ~healthy(physics),
        substeps=substeps,
        **definition,
    )


def _model(file: str) -> mujoco.MjModel:
    return published_model("gymnasium", f"envs/mujoco/assets/{file}.xml")


def _flat(*parts: jax.Array) -> jax.Array:
    return jnp.concatenate([part.ravel() for part in parts])


def _squares(x: jax.Array) -> jax.Array:
    return jnp.sum(x**2)
