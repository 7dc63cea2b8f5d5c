"""The jaxrl side of the benchmarks of PPO and SAC."""

import time
from typing import Any

import jaxrl
from jaxrl import envs
from jaxrl.core import override
from jaxrl.experiments.benchmarks.products import iteration_flops
from jaxrl.experiments.benchmarks.rounds import Rounds
from jaxrl.experiments.benchmarks.workers import peak_memory, reply, serve


def time_ppo(ppo: jaxrl.PPO, env: Any, settings: dict[str, Any]) -> None:
    """Start-up through `jaxrl.train`, then rounds of the same program that continue one run."""
    called = time.time()
    result = jaxrl.train(ppo, env, iterations=1, progress=False)
    trained_at = called + (result.timing["first_update_seconds"] or 0)
    rounds = Rounds(ppo, env)
    rounds.train(settings["iterations"])  # The peer's start-up includes a round too.
    flops = settings["iterations"] * iteration_flops(ppo, env)
    serve(lambda: rounds.train(settings["iterations"]), trained_at=trained_at, score=flops)


def time_sac(sac: jaxrl.SAC, env: Any, settings: dict[str, Any]) -> None:
    """Gets through the warm-up, then times rounds that continue one run."""
    rounds = Rounds(sac, env)
    rounds.train(sac.warmup_iterations + settings["iterations"])
    # The loop of updates has no known length, so one update is counted, and the actions with it.
    flops = settings["iterations"] * sac.num_updates * iteration_flops(sac, env)
    serve(lambda: rounds.train(settings["iterations"]), score=flops)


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
    env = envs.make(settings["task"], physics=settings["physics"])
    if "sac" in settings:
        time_sac(override(jaxrl.SAC(), settings["sac"]), env, settings)
    else:
        role = time_sweep if settings["role"] == "sweep" else time_ppo
        role(override(jaxrl.PPO(), settings["ppo"]), env, settings)
