"""`jaxrl bench pamd`: frames a second, rendering's share of training, and what PAMD adds."""

import contextlib
import statistics
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl import envs
from jaxrl.control import PixelSAC
from jaxrl.core import JaxrlError, describe, trees
from jaxrl.core.environment import check_environment
from jaxrl.core.random_streams import fast_keys
from jaxrl.envs.tasks.catalog import mujoco_names
from jaxrl.experiments.benchmarks import Options
from jaxrl.experiments.benchmarks.rates import format_rate, ratio_cell
from jaxrl.experiments.benchmarks.rounds import Job, Rounds, repeating, time_in_turns
from jaxrl.experiments.benchmarks.workers import Worker
from jaxrl.experiments.comparison.tables import markdown_table
from jaxrl.experiments.papers.pamd.presets import camera, shrunk
from jaxrl.experiments.presets import default_algorithm, preset
from jaxrl.rl.experience import Minibatch
from jaxrl.runner.compile.xla_options import compiled, compiler_options

TASKS = ("CartpoleSwingup", "CheetahRun")
ALLOWED_TASKS = mujoco_names()

# By its path, since importing this package would load MuJoCo before it has chosen an OpenGL.
_OPENGL_WORKER = (sys.executable, "-P", str(Path(__file__).with_name("opengl_worker.py")))
_HOSTS = {"dbc_pamd": "dbc", "simsr_pamd": "simsr"}
_FRAMES_AT_ONCE = {"cpu": 16, "gpu": 1024, "tpu": 1024}
_OPENGL_FRAMES = 16


def measure(options: Options) -> dict[str, Any]:
    """Times the renderers on every task, and training and updates on the first."""
    turns = (1, 0.01) if options.quick else (7, 0.5)
    drawing = [
        _time_drawing(task, camera(task, on_cpu), options, turns)
        for task in options.tasks
        for on_cpu in (True, False)[: 1 if options.quick else 2]
    ]
    task = options.tasks[0]
    small: Any = preset("dbc_pamd", task, hardware="cpu").algorithm
    small_camera, paper_camera = camera(task, on_cpu=True), camera(task, on_cpu=False)
    methods: Any = {x: default_algorithm(x) for pair in _HOSTS.items() for x in pair[::-1]}
    sizes = {"CPU preset": (small, small_camera), "Paper": (methods["dbc_pamd"], paper_camera)}
    if options.quick:
        methods = {name: shrunk(methods[name]) for name in ("dbc", "dbc_pamd")}
        sizes = {"Tiny": (small, small_camera.replace(size=8))}
    training = [
        {"sizes": label, **_time_training(task, *chosen, options, turns)}
        for label, chosen in sizes.items()
    ]
    env = envs.make(task, physics=options.physics, pixels=[*sizes.values()][-1][1])
    times = time_in_turns({x: _update_job(env, methods[x]) for x in methods}, *turns)
    updates = [{"label": x, "options": describe(methods[x]), "seconds": times[x]} for x in methods]
    return {"drawing": drawing, "training": training, "updates": updates}


def tables(results: dict[str, Any]) -> str:
    """Rates are medians over rounds, and ratios are medians of the rounds' own ratios."""
    drawing = [["Task", "Frame", "Renderer", "Frames a second", "MuJoCo's OpenGL", "Against it"]]
    for one in results["drawing"]:
        pixels, ours, theirs = one["env"]["pixels"], one["seconds"], one["opengl_seconds"]
        peer = [_rate(theirs), ratio_cell(theirs, ours, 1)] if theirs else ["-", "-"]
        frame = f"{pixels['size']} × {pixels['size']}, {'gray' if pixels['grayscale'] else 'RGB'}"
        drawing.append([one["env"]["name"], frame, pixels["renderer"], _rate(ours), *peer])
    training = [["Training `dbc_pamd`", "Frames a second", "Rendering's share"]]
    for one in results["training"]:
        share = np.median(np.divide(one["drawing_seconds"], one["seconds"]))
        training.append([one["sizes"], _rate(one["seconds"]), f"{share:.1%}"])
    updates = [["Update", "ms", "Against the host (range over rounds)"]]
    seconds = {method["label"]: method["seconds"] for method in results["updates"]}
    for label, own in seconds.items():
        against = ratio_cell(own, seconds[_HOSTS[label]], 3) if label in _HOSTS else ""
        updates.append([f"`{label}`", f"{1e3 * statistics.median(own):,.1f}", against])
    return "\n\n".join(map(markdown_table, (drawing, training, updates)))


def _time_drawing(
    task: str, pixels: envs.Pixels, options: Options, turns: tuple[int, float]
) -> dict[str, Any]:
    print(f"{task}: drawing {pixels.size} pixels a side", file=sys.stderr)
    env = envs.make(task, physics=options.physics, pixels=pixels)
    count = _FRAMES_AT_ONCE[jax.default_backend()]
    jobs = {"ours": _drawing_job(env, count)}
    with contextlib.ExitStack() as stack:
        if options.peers:
            settings = {"task": task, "size": pixels.size, "camera": pixels.camera}
            worker = Worker(_OPENGL_WORKER, {**settings, "frames": _OPENGL_FRAMES})
            stack.enter_context(contextlib.closing(worker))
            try:
                worker.reply()
                jobs["opengl"] = lambda times: [worker.time_round() for _ in range(times)]
            except JaxrlError:
                print(
                    "MuJoCo has no OpenGL here. Install OSMesa, or set MUJOCO_GL.", file=sys.stderr
                )
        seconds = time_in_turns(jobs, *turns)
    return {
        "env": env.describe(),
        "seconds": [x / count for x in seconds["ours"]],
        "opengl_seconds": [x / _OPENGL_FRAMES for x in seconds.get("opengl", [])],
    }


def _time_training(
    task: str, algorithm: PixelSAC, pixels: envs.Pixels, options: Options, turns: tuple[int, float]
) -> dict[str, Any]:
    """Seconds for each frame, of whole iterations and of drawing their frames alone."""
    print(f"{task}: training on {pixels.size} pixels a side", file=sys.stderr)
    env, count = envs.make(task, physics=options.physics, pixels=pixels), algorithm.num_envs
    algorithm = algorithm.replace(warmup_steps=0, replay_size=10_000)
    jobs = {"drawing_seconds": _drawing_job(env, count), "seconds": Rounds(algorithm, env).train}
    seconds = {name: [x / count for x in own] for name, own in time_in_turns(jobs, *turns).items()}
    return {"env": env.describe(), "options": describe(algorithm), **seconds}


def _update_job(env: Any, algorithm: PixelSAC) -> Job:
    """Updates alone, on one minibatch of noise that is already scaled."""
    print(f"Compiling an update of {algorithm.label}", file=sys.stderr)
    key = fast_keys(jax.random.key(0), ())
    rng, rows = np.random.default_rng(0), algorithm.batch_size
    frames = rng.integers(0, 256, (2, rows, *check_environment(env).shape), np.uint8)
    learner = jax.jit(lambda: algorithm.init_learner(key, frames[0, 0], env.action_space))()
    (now, _), (after, _) = map(learner.inputs, frames)
    batch = Minibatch(
        actor_inputs=now,
        critic_inputs=now,
        next_actor_inputs=after,
        next_critic_inputs=after,
        action=jnp.float32(rng.uniform(-1, 1, (rows, env.action_space.size))),
        reward=jnp.float32(rng.random(rows)),
        discount=jnp.full(rows, algorithm.gamma, jnp.float32),
    )

    def repeat(learner: Any, batch: Minibatch, times: int) -> Any:
        def update(count: jax.Array, learner: Any) -> Any:
            return algorithm.update(jax.random.fold_in(key, count), learner, batch, count)[0]

        return jax.lax.fori_loop(0, times, update, trees.strongly_typed(learner))

    program = compiled(jax.jit(repeat).lower(learner, batch, 0), compiler_options(runs_once=False))
    return lambda times: jax.block_until_ready(program(learner, batch, times))


def _drawing_job(env: Any, count: int) -> Job:
    states, _ = jax.jit(jax.vmap(env.reset))(jax.random.split(jax.random.key(0), count))
    lowered = jax.jit(jax.vmap(env.draw)).lower(states.simulation, states.discs)
    draw = compiled(lowered, compiler_options(runs_once=False))
    return repeating(draw, states.simulation, states.discs)


def _rate(seconds: list[float]) -> str:
    rate = 1 / statistics.median(seconds)
    return format_rate(rate) if rate >= 100 else f"{rate:.3g}"
