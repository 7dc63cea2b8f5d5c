"""The jaxrl side of the SAC benchmark."""

import json
import sys
from typing import Any

import jaxrl
from jaxrl import envs
from jaxrl.core.config import override
from jaxrl.experiments.benchmarks.products import iteration_flops
from jaxrl.experiments.benchmarks.rounds import Rounds
from jaxrl.experiments.benchmarks.workers import serve


def main(settings: dict[str, Any]) -> None:
    """Gets through the warm-up, then times rounds that continue one run."""
    sac = override(jaxrl.SAC(), settings["sac"])
    env = envs.make(settings["task"], physics=settings["physics"])
    rounds = Rounds(sac, env)
    rounds.train(sac.warmup_iterations + settings["iterations"])
    # The loop of updates has no known length, so one update is counted, and the actions with it.
    flops = settings["iterations"] * sac.num_updates * iteration_flops(sac, env)
    serve(lambda: rounds.train(settings["iterations"]), score=flops)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
