"""The jaxrl side of the PPO benchmark: training, the bare engine, or a sweep of seeds."""

import json
import sys
import time
from typing import Any

import jax
import numpy as np
from mujoco.batch import Batch

import jaxrl
from jaxrl import envs, hardware
from jaxrl.config import override
from jaxrl.experiments.benchmarks.rounds import Rounds
from jaxrl.experiments.benchmarks.workers import peak_memory, reply, serve


def time_training(ppo: jaxrl.PPO, env: Any, settings: dict[str, Any]) -> None:
    """Start-up through `jaxrl.train`, then rounds of the same program that continue one run."""
    called = time.time()
    result = jaxrl.train(ppo, env, iterations=1, progress=False)
    trained_at = called + (result.timing["first_update_seconds"] or 0)
    rounds = Rounds(ppo, env)
    rounds.train(settings["iterations"])  # The peer's start-up includes a round too.
    serve(lambda: rounds.train(settings["iterations"]), trained_at=trained_at)


def time_engine(ppo: jaxrl.PPO, env: Any, settings: dict[str, Any]) -> None:
    """Rounds of as many steps under random actions, with no policy, reset or reward."""
    keys = jax.random.split(jax.random.key(0), ppo.num_envs)
    state, _ = jax.jit(jax.vmap(env.reset))(keys)
    shape = (settings["iterations"] * ppo.unroll_length, ppo.num_envs, env.action_space.size)
    actions = np.random.default_rng(0).uniform(env.action_space.low, env.action_space.high, shape)
    if env.physics != "c":

        def step(state: Any, action: Any) -> tuple[Any, None]:
            return jax.vmap(env.step)(keys, state, action)[0], None

        play = jax.jit(lambda state, actions: jax.lax.scan(step, state, actions))
        on_device = jax.device_put(actions)
        serve(lambda: jax.block_until_ready(play(state, on_device)))
        return
    batch = Batch(env.model, ppo.num_envs, hardware.cpu_count())
    batch.qpos, batch.qvel = state.fields["qpos"], state.fields["qvel"]
    controls = batch.bind("ctrl")

    def step_round() -> None:
        for action in actions:
            controls[:] = action
            batch.step(nstep=env.task.substeps)

    serve(step_round)


def time_sweep(ppo: jaxrl.PPO, env: Any, settings: dict[str, Any]) -> None:
    """The rate and the peak memory of a whole sweep."""
    iterations, seeds = settings["iterations"], range(settings["seeds"])
    result = jaxrl.train(
        ppo, env, iterations=iterations, eval_every=iterations, seeds=seeds, progress=False
    )
    reply(
        steps_per_second=result.timing["training_steps_per_second"],
        runs_at_once=result.config["batches"][0]["width"],
        **peak_memory(),
    )


def main(settings: dict[str, Any]) -> None:
    """Plays the role that the settings name."""
    roles = {"jaxrl": time_training, "engine": time_engine, "sweep": time_sweep}
    env = envs.make(settings["task"], physics=settings["physics"])
    roles[settings["role"]](override(jaxrl.PPO(), settings["ppo"]), env, settings)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
