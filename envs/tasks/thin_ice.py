"""A puck whose fastest way carries a rare hazard. Does a policy mind its worst episodes?"""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from jaxrl.envs.physics.state import Physics
from jaxrl.envs.physics.task import MujocoTask

START, GOAL, GOAL_RADIUS = np.array([-0.5, 0.0]), np.array([0.5, 0.0]), 0.15
ICE_HALF_WIDTH, SAFE_SPEED = 0.3, 0.7
BREAK_CHANCE, BREAK_COST = 0.03, 15.0

_MODEL = f"""
<mujoco model="thin ice">
  <option timestep="0.02"><flag contact="disable"/></option>
  <visual><headlight specular="0 0 0"/></visual>
  <default>
    <joint type="slide" range="-1 1" damping="10"/><motor gear="10" ctrlrange="-1 1"/>
  </default>
  <worldbody>
    <light directional="true" diffuse=".4 .4 .4" specular="0 0 0"/>
    <camera name="above" pos="0 0 2.8"/>
    <geom name="ground" type="plane" size="1.1 1.1 .1" rgba=".9 .9 .9 1"/>
    <geom name="ice" type="box" size="{ICE_HALF_WIDTH} 1.1 .002" rgba=".4 .7 1 1"/>
    <geom name="goal" type="cylinder" pos="{GOAL[0]} {GOAL[1]} 0" size="{GOAL_RADIUS} .002"
          rgba=".2 .7 .3 1"/>
    <body name="puck" pos="0 0 .03">
      <joint name="x" axis="1 0 0"/><joint name="y" axis="0 1 0"/>
      <geom name="puck" type="cylinder" size=".05 .02" mass="1" rgba=".2 .2 .2 1"/>
    </body>
  </worldbody>
  <actuator><motor joint="x"/><motor joint="y"/></actuator>
</mujoco>
"""


def thin_ice(name: str) -> MujocoTask:
    """Rushing over the ice has the better mean, and slowing down the better worst tenth."""

    def start(key: jax.Array, model: mujoco.MjModel) -> dict[str, jax.Array]:
        return {"qpos": START + 0.05 * jax.random.uniform(key, (2,), minval=-1)}

    def distance(physics: Physics) -> jax.Array:
        return jnp.sqrt(jnp.square(physics.qpos - GOAL).sum() + 1e-12)

    def breaking(key: jax.Array, physics: Physics) -> jax.Array:
        on_ice = abs(physics.qpos[0]) < ICE_HALF_WIDTH
        at_risk = on_ice & (jnp.square(physics.qvel).sum() > SAFE_SPEED**2)
        return jnp.where(at_risk & (jax.random.uniform(key) < BREAK_CHANCE), -BREAK_COST, 0.0)

    return MujocoTask(
        name=name,
        model=mujoco.MjModel.from_xml_string(_MODEL),
        start=start,
        reward=lambda before, action, after: -0.5 - distance(after),
        chance_reward=breaking,
        terminated=lambda physics: distance(physics) < GOAL_RADIUS,
        substeps=10,
        episode_length=40,
        max_contacts=0,
    )
