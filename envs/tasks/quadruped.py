"""A quadruped that follows velocity commands. It uses only public names, so it can be copied."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from jaxrl import Box
from jaxrl.envs import MujocoTask, Physics

State = dict[str, jax.Array]

MODEL = Path(__file__).with_name("quadruped.xml")
LEGS = ("front_left", "front_right", "rear_left", "rear_right")
HOME = np.tile([0.0, 0.9, -1.7], 4)
ACTION_SCALE = np.tile([0.3, 0.6, 0.6], 4)
"""The offset from the home pose, in radians, that an action of 1 asks for."""
SUBSTEPS, STEP_SECONDS = 4, 0.02

MAX_COMMAND = np.array([1.0, 0.5, 1.0])
"""Forward and leftward speed in m/s, and the rate of turning in rad/s."""
COMMAND_STEPS, IN_PLACE_SHARE = 250, 0.1
PUSH_CHANCE, MAX_PUSH = STEP_SECONDS / 4, 0.5
"""About every 4 s, the torso's speed jumps by up to this many m/s on each level axis."""
NOISE = np.repeat([0.1, 0.03, 0.02, 0.5], [3, 3, 12, 12])
"""The largest error of the gyroscope, of gravity's direction, and of joints' angles and speeds."""

GAIT_STEPS, SWING_HEIGHT, FOOT_RADIUS = 16, 0.06, 0.022
TROT = np.array([0, np.pi, np.pi, 0])

WEIGHTS = {
    "track_velocity": 1.5,
    "track_turning": 0.75,
    "gait": 1.5,
    "bounce": -0.5,
    "wobble": -0.03,
    "tilt": -3.0,
    "posture": -0.1,
    "slip": -0.1,
    "torque": -1e-4,
    "action_rate": -0.05,
}


def quadruped(name: str = "Quadruped") -> MujocoTask:
    """Episodes last 10 s, or until the robot falls."""
    return MujocoTask(
        name=name,
        model=MODEL,
        substeps=SUBSTEPS,
        episode_length=500,
        max_contacts=16,
        randomize=randomize,
        start=start,
        init_state=init_state,
        update_state=update_state,
        action_space=Box(low=(-1.0,) * 12, high=(1.0,) * 12),
        control=control,
        perturb=perturb,
        observe=observe,
        privileged_keys=("privileged_state",),
        reward=reward,
        metrics=metrics,
        terminated=has_fallen,
    )


def randomize(key: jax.Array, model: mujoco.MjModel) -> dict[str, jax.Array]:
    """Each episode has other links, joints, feet and servos, and a load of up to 2 kg."""
    keys, torso = iter(jax.random.split(key, 6)), model.body("torso").id

    def between(low: float, high: float, *shape: int) -> jax.Array:
        return jax.random.uniform(next(keys), shape, minval=low, maxval=high)

    masses = model.body_mass * between(0.9, 1.1, model.nbody)
    strength = between(0.85, 1.15, model.nu, 1)  # It scales a servo's kp and kv alike.
    return {
        "body_mass": masses.at[torso].add(between(0, 2)),
        "body_ipos": jnp.asarray(model.body_ipos).at[torso].add(between(-0.02, 0.02, 3)),
        "dof_damping": model.dof_damping * between(0.5, 2, model.nv),
        "geom_friction": model.geom_friction * between(0.6, 1.3, model.ngeom, 1),
        "actuator_gainprm": model.actuator_gainprm * strength,
        "actuator_biasprm": model.actuator_biasprm * strength,
    }


def start(key: jax.Array, model: mujoco.MjModel) -> dict[str, jax.Array]:
    """Standing, with each joint a little off."""
    offsets = jax.random.uniform(key, (12,), minval=-0.1, maxval=0.1)
    return {"qpos": jnp.asarray(model.key("home").qpos).at[7:].add(offsets)}


def init_state(key: jax.Array, physics: Physics) -> State:
    """In half of the episodes, every action arrives one step late."""
    command_key, delay_key, noise_key = jax.random.split(key, 3)
    return {
        "steps": jnp.array(0),
        "command": _draw_command(command_key),
        "last_action": jnp.zeros(12),
        "is_delayed": jax.random.bernoulli(delay_key),
        "noise": _draw_within(noise_key, NOISE),
        "push": jnp.zeros(2),
    }


def update_state(key: jax.Array, before: Physics, action: jax.Array, after: Physics) -> State:
    """All that is random in the next step is drawn here."""
    command_key, noise_key, chance_key, push_key = jax.random.split(key, 4)
    state, steps = before.state, before.state["steps"] + 1
    is_pushed = jax.random.bernoulli(chance_key, PUSH_CHANCE)
    return {
        **state,
        "steps": steps,
        "command": jnp.where(steps % COMMAND_STEPS, state["command"], _draw_command(command_key)),
        "last_action": action,
        "noise": _draw_within(noise_key, NOISE),
        "push": is_pushed * _draw_within(push_key, np.full(2, MAX_PUSH)),
    }


def control(physics: Physics, action: jax.Array) -> jax.Array:
    """The servos' target angles."""
    state = physics.state
    return HOME + ACTION_SCALE * jnp.where(state["is_delayed"], state["last_action"], action)


def perturb(physics: Physics) -> dict[str, jax.Array]:
    """The push, which is zero at most steps."""
    return {"qvel": physics.qvel.at[:2].add(physics.state["push"])}


def observe(physics: Physics) -> dict[str, jax.Array]:
    """The actor gets what a real robot measures, and the critic also what a simulator knows."""
    state, phase = physics.state, _phase(physics)
    sensors = [physics.qvel[3:6], _gravity(physics), physics.qpos[7:] - HOME, physics.qvel[6:]]
    own = [state["command"], state["last_action"], jnp.sin(phase), jnp.cos(phase)]
    hidden = [_velocity(physics), physics.qpos[2], _feet(physics)[:, 2], state["is_delayed"]]
    mass = physics.dynamics["body_mass"].sum()
    return {
        "state": jnp.hstack([jnp.hstack(sensors) + state["noise"], *own]),
        "privileged_state": jnp.hstack([*hidden, mass]),
    }


def reward(before: Physics, action: jax.Array, after: Physics) -> dict[str, jax.Array]:
    """The command is `before`'s, since that is the one that the policy saw."""
    command, velocity, turning = before.state["command"], _velocity(after), after.qvel[3:6]
    heights = _feet(after)[:, 2] - FOOT_RADIUS
    swing = SWING_HEIGHT * jnp.sin(_phase(after) + TROT).clip(min=0)
    foot_speeds = (_feet(after) - _feet(before))[:, :2] / STEP_SECONDS
    terms = {
        "track_velocity": jnp.exp(-_squares(velocity[:2] - command[:2]) / 0.25),
        "track_turning": jnp.exp(-_squares(turning[2] - command[2]) / 0.25),
        "gait": jnp.exp(-jnp.square((heights - swing) / 0.03)).mean(),
        "bounce": _squares(velocity[2]),
        "wobble": _squares(turning[:2]),
        "tilt": _squares(_gravity(after)[:2]),
        "posture": _squares(after.qpos[7:] - HOME),
        "slip": _squares(foot_speeds * (heights < 0.003)[:, None]),
        "torque": _squares(after.actuator_force),
        "action_rate": _squares(action - before.state["last_action"]),
    }
    return {name: WEIGHTS[name] * term for name, term in terms.items()}


def metrics(before: Physics, action: jax.Array, after: Physics) -> dict[str, Any]:
    """The errors in m/s and rad/s, the motors' power in W, and falls."""
    command = before.state["command"]
    return {
        "velocity_error": jnp.linalg.norm(_velocity(after)[:2] - command[:2]),
        "turning_error": abs(after.qvel[5] - command[2]),
        "power": abs(after.actuator_force * after.qvel[6:]).sum(),
        "falls": has_fallen(after),
    }


def has_fallen(physics: Physics) -> jax.Array:
    """The torso is near the floor, or tilted by more than 60 degrees."""
    return (physics.qpos[2] < 0.15) | (_gravity(physics)[2] > -0.5)


def _draw_command(key: jax.Array) -> jax.Array:
    speed_key, in_place_key = jax.random.split(key)
    stays = jax.random.bernoulli(in_place_key, IN_PLACE_SHARE)
    return jnp.where(stays, 0, _draw_within(speed_key, MAX_COMMAND))


def _draw_within(key: jax.Array, limits: np.ndarray) -> jax.Array:
    return limits * jax.random.uniform(key, limits.shape, minval=-1)


def _phase(physics: Physics) -> jax.Array:
    return 2 * np.pi * physics.state["steps"] / GAIT_STEPS


def _gravity(physics: Physics) -> jax.Array:
    """Its direction in the torso's frame."""
    return -physics.body("torso").xmat[2]


def _velocity(physics: Physics) -> jax.Array:
    """The torso's, in its own frame. Not a matrix product, which a GPU would round."""
    return (physics.qvel[:3, None] * physics.body("torso").xmat).sum(axis=0)


def _feet(physics: Physics) -> jax.Array:
    return jnp.stack([physics.geom(f"{leg}_foot").xpos for leg in LEGS])


def _squares(values: jax.Array) -> jax.Array:
    return jnp.square(values).sum()
