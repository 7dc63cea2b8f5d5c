"""`python -m tests.envs.pixels.gallery OUT.png` draws tasks with MuJoCo's renderer and ours."""

import os
import sys

os.environ.setdefault("MUJOCO_GL", "osmesa")

import jax
import matplotlib.image
import mujoco
import numpy as np

from jaxrl import envs
from jaxrl.envs.pixels.cameras import find_camera
from tests.envs.pixels.test_rendering import posed

TASKS = (
    *("AcrobotSwingup", "CartpoleSwingup", "CheetahRun", "FingerTurnHard", "FishSwim", "HopperHop"),
    *("HumanoidRun", "ReacherEasy", "WalkerRun", "Ant-v5", "Hopper-v5", "Reacher-v5"),
)
SIZE = 126


def pair(task):
    env = envs.make(task, physics="c", pixels=envs.Pixels(size=SIZE, renderer="jax"))
    state, frames = jax.jit(env.reset)(jax.random.key(1))
    with mujoco.Renderer(env.model, SIZE, SIZE) as renderer:
        renderer.update_scene(
            posed(env.model, state.simulation.fields), find_camera(env.model, None)
        )
        both = np.hstack([renderer.render(), frames[-1]])
    return np.pad(both, [(3, 3), (3, 3), (0, 0)], constant_values=255)


if __name__ == "__main__":
    pairs = [pair(task) for task in TASKS]
    rows = [np.hstack(pairs[first : first + 4]) for first in range(0, len(pairs), 4)]
    matplotlib.image.imsave(sys.argv[1], np.vstack(rows))
