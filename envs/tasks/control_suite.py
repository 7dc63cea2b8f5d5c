"""What the DeepMind Control Suite tasks share. They follow MuJoCo Playground's versions."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from jaxrl.envs.physics.models import published_model
from jaxrl.envs.physics.state import Physics

X, Y, Z = 0, 1, 2
XZ = np.array([X, Z])


def suite_model(domain: str, timestep: float) -> mujoco.MjModel:
    """Playground's model of a domain."""
    model = published_model("mujoco_playground", f"_src/dm_control_suite/xmls/{domain}.xml")
    model.opt.timestep = timestep
    return model


def random_angles(key: jax.Array, model: mujoco.MjModel, first: int = 0) -> jax.Array:
    """Joint positions that are 0 before joint `first`, and then uniform over each joint's range."""
    low, high = np.where(model.jnt_limited[:, None], model.jnt_range, [-np.pi, np.pi]).T
    angles = jax.random.uniform(key, (model.njnt,), minval=low, maxval=high)
    return angles.at[:first].set(0.0)


def log_touch(physics: Physics, *sensors: str) -> jax.Array:
    """Touch forces on a logarithmic scale."""
    return jnp.log1p(jnp.concatenate([physics.sensor(name).data for name in sensors]))
