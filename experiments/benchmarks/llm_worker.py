"""jaxrl's process in `jaxrl bench llm`."""

import json
import sys
import time
from typing import Any

import jax

import jaxrl
from jaxrl import llm
from jaxrl.experiments.benchmarks.workers import peak_memory, serve


def main(settings: dict[str, Any]) -> None:
    """With no end token, every completion has the full length."""
    model, sampling = llm.load_model(settings["model"]), llm.Sampling(top_p=settings["top_p"])

    def draw() -> int:
        completions = llm.sample(
            jax.random.key(0),
            model,
            settings["tokens"],
            max_new_tokens=settings["new_tokens"],
            sampling=sampling,
            group_size=settings["group_size"],
        )
        return int(jax.device_get(completions.mask).sum())

    tokens, peaks = draw(), peak_memory()
    serve(
        draw,
        score={"tokens": tokens, "peak_bytes": peaks["device_bytes"] or peaks["host_bytes"]},
        trained_at=time.time(),
        platform=jax.default_backend(),
        versions={"jaxrl": jaxrl.__version__, "jax": jax.__version__},
    )


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
