"""`jaxrl bench pamd`: frames a second, rendering's share of training, and what PAMD adds."""

import contextlib
import functools
import statistics
import sys
from collections.abc import Callable
from typing import Any

import jax

from jaxrl import envs
from jaxrl.config import describe
from jaxrl.control import PixelSAC
from jaxrl.envs.registry import mujoco_names
from jaxrl.errors import JaxrlError
from jaxrl.experiments import pixel_presets
from jaxrl.experiments.benchmarks import Options, format_rate, format_ratios, markdown_table
from jaxrl.experiments.benchmarks.rounds import Rounds, time_in_turns
from jaxrl.experiments.benchmarks.workers import Worker
from jaxrl.runner.compiler import compiler_options

TASKS = ("CartpoleSwingup", "CheetahRun")
ALLOWED_TASKS = mujoco_names()

_OPENGL_WORKER = (sys.executable, "-m", f"{__package__}.opengl_worker")
_HOSTS = {"dbc_pamd": "dbc", "simsr_pamd": "simsr"}
_FRAMES_AT_ONCE = {"cpu": 16, "gpu": 1024, "tpu": 1024}
_OPENGL_FRAMES = 16

Job = Callable[[int], Any]


def measure(options: Options) -> dict[str, Any]:
    """Times the renderers on every task, and training on the first."""
    turns = (1, 0.01) if options.quick else (7, 0.5)
    drawing = [
        _time_drawing(task, pixel_presets.camera(task, is_large), options, turns)
        for task in options.tasks
        for is_large in (False, True)[: 1 if options.quick else 2]
    ]
    task = options.tasks[0]
    small = pixel_presets.for_task("dbc_pamd", task, False)[0]
    small_camera, paper_camera = (pixel_presets.camera(task, x) for x in (False, True))
    if options.quick:
        pair = {"dbc": pixel_presets.for_task("dbc", task, False)[0], "dbc_pamd": small}
        sizes = {"Tiny": (pair, small_camera.replace(size=8))}
    else:
        paper = {x: pixel_presets.ALGORITHMS[x] for pair in _HOSTS.items() for x in pair[::-1]}
        sizes = {"CPU preset": ({"dbc_pamd": small}, small_camera), "Paper": (paper, paper_camera)}
    training = [
        {"sizes": label, **_time_training(task, *chosen, options, turns)}
        for label, chosen in sizes.items()
    ]
    return {"drawing": drawing, "training": training}


def tables(results: dict[str, Any]) -> str:
    """Rates are medians over rounds, and ratios are medians of the rounds' own ratios."""
    drawing = [["Task", "Frame", "Renderer", "Frames a second", "MuJoCo's OpenGL", "Against it"]]
    for one in results["drawing"]:
        pixels, ours, theirs = one["env"]["pixels"], one["seconds"], one["opengl_seconds"]
        peer = ["-", "-"]
        if theirs:
            peer = [_rate(theirs), format_ratios(_ratios(theirs, ours), 1)]
        frame = f"{pixels['size']} × {pixels['size']}, {'gray' if pixels['grayscale'] else 'RGB'}"
        drawing.append([one["env"]["name"], frame, pixels["renderer"], _rate(ours), *peer])
    training = [["Sizes", "Method", "Frames a second", "Rendering's share", "Against the host"]]
    for one in results["training"]:
        seconds = {method["label"]: method["seconds"] for method in one["methods"]}
        for label, own in seconds.items():
            share = statistics.median(_ratios(one["drawing_seconds"], own))
            host = seconds.get(_HOSTS.get(label, ""))
            against = format_ratios(_ratios(own, host), 3) if host else ""
            training.append([one["sizes"], f"`{label}`", _rate(own), f"{share:.1%}", against])
    return f"{markdown_table(drawing)}\n\n{markdown_table(training)}"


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
    task: str,
    methods: dict[str, PixelSAC],
    pixels: envs.Pixels,
    options: Options,
    turns: tuple[int, float],
) -> dict[str, Any]:
    """Seconds for each frame, of whole iterations and of drawing their frames alone."""
    env = envs.make(task, physics=options.physics, pixels=pixels)
    count = next(iter(methods.values())).num_envs
    jobs = {"drawing": _drawing_job(env, count)}
    methods = {name: x.replace(warmup_steps=0, replay_size=10_000) for name, x in methods.items()}
    for label, algorithm in methods.items():
        print(f"Compiling {label}", file=sys.stderr)
        jobs[label] = Rounds(algorithm, env).train
    seconds = {name: [x / count for x in own] for name, own in time_in_turns(jobs, *turns).items()}
    timed = [{"label": x, "options": describe(methods[x]), "seconds": seconds[x]} for x in methods]
    return {"env": env.describe(), "drawing_seconds": seconds["drawing"], "methods": timed}


def _drawing_job(env: Any, count: int) -> Job:
    states, _ = jax.jit(jax.vmap(env.reset))(jax.random.split(jax.random.key(0), count))
    lowered = jax.jit(jax.vmap(env.draw)).lower(states.simulation, states.discs)
    draw = functools.partial(
        lowered.compile(compiler_options(runs_once=False)), states.simulation, states.discs
    )
    return lambda times: [draw().block_until_ready() for _ in range(times)][-1]


def _ratios(above: list[float], below: list[float]) -> list[float]:
    return [a / b for a, b in zip(above, below, strict=True)]


def _rate(seconds: list[float]) -> str:
    rate = 1 / statistics.median(seconds)
    return format_rate(rate) if rate >= 100 else f"{rate:.3g}"
