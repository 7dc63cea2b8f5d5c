"""Varied states of a task, to compare implementations from."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from jaxrl import envs
from jaxrl.envs.tasks.catalog import playground_names

GYMNASIUM = [name for name in envs.names() if name.endswith("-v5")]
PLAYGROUND = list(playground_names())


def renamed_task(name):
    return dataclasses.replace(envs.make(name, physics="c").task, name="Copy")


def batch_step(env):
    return jax.jit(jax.vmap(functools.partial(env.step, jax.random.key(0))))


@functools.cache
def visited(name, count=256, kick=0.0):
    """States after 0 to 99 random actions, the next actions, and what the C engine makes of them.

    A `kick` disturbs half of the states, to reach the rewards that random actions do not.
    """
    env, rng = envs.make(name, physics="c"), np.random.default_rng(0)
    step = batch_step(env)

    def random_actions():
        space = env.action_space
        return rng.uniform(space.low, space.high, (count, space.size)).astype(np.float32)

    state, _ = jax.jit(jax.vmap(env.reset))(jax.random.split(jax.random.key(0), count))
    history = []
    for _ in range(100):
        history.append(jax.device_get(state))
        state, _ = step(state, random_actions())
    rows = np.arange(count)
    state = jax.tree.map(lambda *steps: np.stack(steps)[rows % 100, rows], *history)
    state.fields["qvel"][::2] += kick * rng.normal(size=state.fields["qvel"][::2].shape)
    if kick and "Cartpole" in name:
        state.fields["qpos"][::2] = rng.uniform(-1.5, 1.5, (count // 2, 2))
    actions = random_actions()
    return state, actions, jax.device_get(step(state, actions))


def load_into(data, state, index):
    for name in ("qpos", "qvel", "qacc_warmstart", "mocap_pos", "mocap_quat"):
        if name in state.fields:
            getattr(data, name)[:] = state.fields[name][index]


def peak_contacts(name):
    state, model = visited(name)[0], envs.make(name, physics="c").model
    data, counts = mujoco.MjData(model), []
    for index in range(len(state.steps)):
        load_into(data, state, index)
        mujoco.mj_forward(model, data)
        counts.append(data.ncon)
    return max(counts)


def starts(name, count):
    env = envs.make(name, physics="c")
    keys = jax.random.split(jax.random.key(1), count)
    return jax.tree.map(jnp.asarray, jax.vmap(env._start_state)(keys))
