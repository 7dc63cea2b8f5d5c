"""The least time that a round of training could take: its physics, and then its matrix products.

This is also the worker that times those two. The C engine has every core for it.
"""

import statistics
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from mujoco.batch import Batch

from jaxrl import envs
from jaxrl.core import describe, hardware
from jaxrl.core.config import list_options
from jaxrl.experiments.benchmarks import products
from jaxrl.experiments.benchmarks.rates import format_rate
from jaxrl.experiments.benchmarks.rounds import time_in_turns
from jaxrl.experiments.benchmarks.workers import own_command, serve

WORKERS = {
    "jaxrl": own_command("control_worker"),
    **dict.fromkeys(("engine", "products"), own_command("limit")),
}
WARM_UP_ROUNDS = 1  # brax compiles again in its second epoch.


def settings_for(
    algorithm: Any, task: str, engine: str, iterations: int, rounds: int, quick: bool
) -> dict[str, Any]:
    """What these workers and the peers' need to know, for rounds of so many iterations."""
    return {
        "num_envs": algorithm.num_envs,
        "round_steps": iterations * algorithm.unroll_length,
        "product_size": products.product_size(quick),
        "task": task,
        "physics": engine,
        algorithm.name: {one.name: describe(one.value) for one in list_options(algorithm)},
        "iterations": iterations,
        "rounds": WARM_UP_ROUNDS + (1 if quick else rounds),
    }


def cells(comparison: dict[str, Any]) -> dict[str, str]:
    """Our side's `score` is the FLOPs of a round."""
    settings, ours = comparison["settings"], comparison["jaxrl"]
    seconds = np.array(ours["round_seconds"])
    physics = np.array(comparison["engine"]["round_seconds"])
    rates = 2 * settings["product_size"] ** 3 / np.array(comparison["products"]["round_seconds"])
    networks, steps = ours["score"] / rates, settings["num_envs"] * settings["round_steps"]

    def share(part: np.ndarray) -> str:
        return f"{statistics.median(part / seconds):.0%}"

    return {
        "Limit, steps a second": format_rate(steps / statistics.median(physics + networks)),
        "Share of the limit (engine + networks)": (
            f"{share(physics + networks)} ({share(physics)} + {share(networks)})"
        ),
    }


def engine_round(env: Any, num_envs: int, steps: int) -> Callable[[], Any]:
    """Steps under random actions, and resets at the time limit, with no policy and no reward."""
    keys = jax.random.split(jax.random.key(0), num_envs)
    shape = (steps, num_envs, env.action_space.size)
    actions = np.random.default_rng(0).uniform(env.action_space.low, env.action_space.high, shape)
    reset, resets = jax.jit(jax.vmap(env.reset)), round(steps / env.episode_length)
    state = reset(keys)[0]
    if env.physics != "c":

        def step(state: Any, action: Any) -> tuple[Any, None]:
            return jax.vmap(env.step)(keys, state, action)[0], None

        play, on_device = jax.jit(lambda *x: jax.lax.scan(step, *x)), jax.device_put(actions)
        return lambda: jax.block_until_ready(
            ([reset(keys) for _ in range(resets)], play(state, on_device))
        )
    batch = Batch(env.model, num_envs, hardware.cpu_count())
    batch.qpos, batch.qvel = state.fields["qpos"], state.fields["qvel"]
    controls = batch.bind("ctrl")

    def step_round() -> None:
        for _ in range(resets):
            fields = reset(keys)[0].fields
            batch.qpos, batch.qvel = fields["qpos"], fields["qvel"]
        for action in actions:
            controls[:] = action
            batch.step(nstep=env.task.substeps)

    return step_round


def main(settings: dict[str, Any]) -> None:
    """A round of `products` is one product, by the better of XLA's two libraries."""
    if settings["role"] == "engine":
        env = envs.make(settings["task"], physics=settings["physics"])
        do_round = engine_round(env, settings["num_envs"], settings["round_steps"])
        do_round()
        serve(do_round)
        return
    jobs = products.product_jobs(settings["product_size"])
    serve(lambda: min(map(min, time_in_turns(jobs, 1, 0.0).values())), times_itself=True)
