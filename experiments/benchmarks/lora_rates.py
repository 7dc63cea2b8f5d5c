"""`jaxrl bench lora_rates`: short runs of SFT with adapters, to choose its default rate.

They are scored on a part of each training file, so that the test files choose nothing.
"""

import sys
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl import envs, llm
from jaxrl.core.metrics import as_tallies, to_numbers
from jaxrl.experiments.benchmarks import Options, public_data
from jaxrl.experiments.comparison.tables import table_of

TASKS = ALLOWED_TASKS = ("BANKING77", "GSM8K")
_RATES = (1e-3, 3e-3, 2e-4)
_SEED, _BATCH_SIZE = 100, 8
_UPDATES = {"BANKING77": 128, "GSM8K": 20}
_SCORED = {"BANKING77": 128, "GSM8K": 32}


def measure(options: Options) -> dict[str, Any]:
    """One run for each data set and rate, all on the same examples in the same order."""
    paths = {name: public_data.path_of(options, name, "train") for name in options.tasks}
    runs = []
    for name, path in paths.items():
        task = envs.make("Data", path=path, **public_data.COLUMNS[name])
        if name == "GSM8K":  # So few replies are right that only the loss can tell rates apart.
            task = llm.TextTask([{"prompt": x.prompt, "completion": x.answer} for x in task.train])
        updates, scored = (1, 2) if options.quick else (_UPDATES[name], _SCORED[name])
        for rate in _RATES[:1] if options.quick else _RATES:
            run = {"data": name, "rate": rate, "examples": updates * _BATCH_SIZE, "scored": scored}
            runs.append(run | _train(task, rate, updates, scored))
            print(runs[-1], file=sys.stderr, flush=True)
    return {"files": public_data.describe_files(*paths.values()), "seed": _SEED, "runs": runs}


def tables(results: dict[str, Any]) -> str:
    """A row for each rate."""
    rows: dict[float, dict[str, str]] = {}
    for run in sorted(results["runs"], key=lambda run: run["rate"]):
        row = rows.setdefault(run["rate"], {"Rate": f"{run['rate']:g}"})
        if "eval/accuracy" in run:
            row[f"{run['data']}, accuracy"] = f"{run['eval/accuracy']:.0%}"
        row[f"{run['data']}, loss"] = f"{run['eval/loss']:.3f}"
    return table_of(rows.values())


def _train(task: llm.TextTask, rate: float, updates: int, scored: int) -> dict[str, float]:
    """By hand, since the runner would score the untrained model for each rate too."""
    steps = updates * _BATCH_SIZE
    sft = llm.SFT(
        model=public_data.MODEL,
        lora_rank=16,
        batch_size=_BATCH_SIZE,
        learning_rate=rate,
        ramp_steps=steps / 20,
        decay_steps=steps,
        final_rate_fraction=0,
        eval_examples=scored,
        max_new_tokens=24,
    )
    key = jax.random.key(_SEED)
    state = sft.init(key, task)
    for iteration in range(updates):
        state = sft.step(jax.random.fold_in(key, iteration), task, state, jnp.int32(iteration))[0]
    return to_numbers(as_tallies(sft.evaluate(key, task, state)))
