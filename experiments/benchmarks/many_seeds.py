"""`jaxrl bench seeds`: 1,024 seeds of PPO, with their run directory, under a memory limit."""

import tempfile
import time
from typing import Any

import numpy as np

import jaxrl
from jaxrl import envs
from jaxrl.core import schedules
from jaxrl.experiments.benchmarks import Options
from jaxrl.experiments.benchmarks.rates import format_rate
from jaxrl.experiments.benchmarks.workers import peak_memory
from jaxrl.experiments.comparison.results import OF_A_SWEEP
from jaxrl.experiments.comparison.scores import worst_value
from jaxrl.experiments.comparison.tables import table_of
from jaxrl.experiments.presets import preset

TASKS = ("CartPole-v1",)
_SEEDS, _STEPS, _MAX_MEMORY_GB = 1024, 40_960, 0.5


def measure(options: Options) -> dict[str, Any]:
    """The CPU preset on any device, evaluated only before and after."""
    seeds, steps = (16, 1) if options.quick else (_SEEDS, _STEPS)
    task, began = options.tasks[0], time.perf_counter()
    with tempfile.TemporaryDirectory() as workdir:
        result = jaxrl.train(
            schedules.fixed(preset("ppo", task, hardware="cpu").algorithm),
            envs.make(task, physics=options.physics),
            steps=steps,
            seeds=range(seeds),
            eval_every=steps,
            max_memory_gb=_MAX_MEMORY_GB,
            workdir=workdir,
        )
    return {
        **{name: result.config.get(name) for name in OF_A_SWEEP},
        **peak_memory(),
        "max_memory_gb": _MAX_MEMORY_GB,
        "width": result.config["batches"][0]["width"],
        "seconds": time.perf_counter() - began,
        "timing": result.timing,
        "returns": [run.final.get("eval/return") for run in result.runs],
    }


def tables(results: dict[str, Any]) -> str:
    """One row."""
    returns, worst = results["returns"], worst_value(results, "eval/return")
    scores = [worst if x is None else x for x in returns]
    low, median = np.percentile(scores, [5, 50], method="lower")
    cells = {
        "Seeds finished": f"{len(returns) - returns.count(None):,} of {len(returns):,}",
        "Steps each": f"{results['steps']:,}",
        "In a batch": str(results["width"]),
        "Minutes": f"{results['seconds'] / 60:.1f}",
        "Steps a second": format_rate(results["timing"]["steps_per_second"]),
        "Peak GB, whole process": f"{results['host_bytes'] / 1e9:.2f}",
        "Median return": f"{median:.0f}",
        "5th percentile": f"{low:.0f}",
    }
    return table_of([cells])
