"""Draws a task with `mujoco.Renderer`, as `bench pamd`'s peer. See `workers.py`."""

import json
import os
import sys


def main() -> None:
    """Without shadows and reflections, which jaxrl does not draw either."""
    os.environ.setdefault("MUJOCO_GL", "osmesa")  # Before MuJoCo is imported.
    os.environ["JAX_PLATFORMS"] = "cpu"
    import jax
    import mujoco

    from jaxrl import envs
    from jaxrl.envs.pixels.cameras import find_camera
    from jaxrl.experiments.benchmarks.workers import serve

    settings = json.loads(sys.argv[1])
    env = envs.make(settings["task"], physics="c")
    model = vars(env)["model"]
    data, camera = mujoco.MjData(model), find_camera(model, settings["camera"])
    data.qpos = env.reset(jax.random.key(0))[0].fields["qpos"]
    with mujoco.Renderer(model, settings["size"], settings["size"]) as renderer:
        for flag in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
            renderer.scene.flags[flag] = False

        def draw() -> None:
            for _ in range(settings["frames"]):
                mujoco.mj_forward(model, data)
                renderer.update_scene(data, camera)
                renderer.render()

        serve(draw)


if __name__ == "__main__":
    main()
