"""The jaxrl side of the SAC benchmark."""

import json
import sys
from typing import Any

import jaxrl
from jaxrl import envs
from jaxrl.config import override
from jaxrl.experiments.benchmarks.rounds import Rounds
from jaxrl.experiments.benchmarks.workers import serve


def main(settings: dict[str, Any]) -> None:
    """Gets through the warm-up, then times rounds that continue one run."""
    sac = override(jaxrl.SAC(), settings["sac"])
    rounds = Rounds(sac, envs.make(settings["task"], physics=settings["physics"]))
    rounds.train(sac.warmup_iterations + settings["iterations"])
    serve(lambda: rounds.train(settings["iterations"]))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
