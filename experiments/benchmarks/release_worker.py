"""One side of `jaxrl bench release`. It uses only what both versions have."""

import json
import sys
import time
from typing import Any

import jaxrl
from jaxrl import envs
from jaxrl.experiments import preset
from jaxrl.experiments.benchmarks.workers import peak_memory, reply, serve


def main(settings: dict[str, Any]) -> None:
    """Trains once, and then again for each round."""
    if cores := settings.get("cores"):
        from jaxrl.core import hardware  # Late, because the release has no such package.

        vars(hardware)["cpu_count"] = lambda: cores
    tuned = preset(settings["algo"], settings["task"]).algorithm.replace(**settings["options"])
    env = envs.make(settings["task"], physics=settings["physics"])
    iterations = settings["iterations"]

    def train(iterations: int) -> jaxrl.Result:
        budget: dict[str, Any] = {"iterations": iterations, "eval_every": iterations}
        return jaxrl.train(tuned, env, seeds=settings["seeds"], progress=False, **budget)

    called, result = time.time(), train(iterations if cores else 1)
    if cores:
        batches = result.config["batches"]
        reply(batches=len(batches), width=batches[0]["width"], **peak_memory())
        return
    trained_at = called + (result.timing["first_update_seconds"] or 0)
    serve(lambda: train(iterations), trained_at=trained_at, score=tuned.steps_per_iteration)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
