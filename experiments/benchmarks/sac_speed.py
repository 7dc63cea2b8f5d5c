"""`jaxrl bench sac`: our SAC beside brax's and sbx's, and the cost of each method's update."""

import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import mujoco

from jaxrl import envs
from jaxrl.control import SAC
from jaxrl.core.config import describe, list_options
from jaxrl.core.errors import ConfigError
from jaxrl.envs.physics.engine import resolve_engine
from jaxrl.experiments.benchmarks import (
    Options,
    format_rate,
    format_ratios,
    limit,
    markdown_table,
    peers,
    update_costs,
)
from jaxrl.experiments.benchmarks.workers import take_turns
from jaxrl.experiments.presets import preset

TASKS = ("CheetahRun",)

_OUR_WORKER = (sys.executable, "-m", "jaxrl.experiments.benchmarks.sac_worker")
_PEERS = ("brax", "sbx")
# Enough for every round on a CPU, and no more, since a larger one could only slow the peers.
_REPLAY_SIZE = 150_000
_WARM_UP_ROUNDS, _TIMED_ROUNDS = 1, 7  # brax compiles again in its second epoch.


def measure(options: Options) -> dict[str, Any]:
    """Times the paper's sizes and the preset's, then the updates alone."""
    if options.tasks != TASKS:
        raise ConfigError(f"This benchmark has only {TASKS[0]}, which all three libraries can run.")
    peers.refuse_tpu()
    engine = resolve_engine(options.physics)
    commands: dict[str, tuple[str, ...]] = {"jaxrl": _OUR_WORKER, **limit.WORKERS}
    for name in _PEERS if options.peers else ():
        commands[name] = peers.peer_command(name, f"{name}_sac_worker.py", options.peer_python)
    # A round of the preset spans an episode, so as to pay for one reset.
    sizes: dict[str, tuple[Any, int]] = {
        "The paper's": (SAC(), 500),
        "The preset's": (preset("sac", TASKS[0]).algorithm, 1000),
    }
    if options.quick:
        sizes = {"The preset's": (sizes["The preset's"][0], 2)}
    comparisons = []
    with tempfile.TemporaryDirectory() as scratch:
        model_file = str(Path(scratch) / "model.mjb")
        env: Any = envs.make(TASKS[0], physics="c")
        mujoco.mj_saveModel(env.model, model_file)
        for label, (sac, iterations) in sizes.items():
            sac = sac.replace(warmup_steps=1024, replay_size=_REPLAY_SIZE)
            # The peers update after every step.
            sac = sac.replace(unroll_length=1, num_updates=sac.num_updates // sac.unroll_length)
            settings = {
                **limit.settings_for(sac, iterations, options.quick),
                "task": TASKS[0],
                "physics": engine,
                "sac": {one.name: describe(one.value) for one in list_options(sac)},
                "iterations": iterations,
                "rounds": _WARM_UP_ROUNDS + (1 if options.quick else _TIMED_ROUNDS),
            }
            sides = take_turns(commands, {**settings, "model_file": model_file}, _WARM_UP_ROUNDS)
            comparisons.append({"label": label, "settings": settings, **sides})
    return {"comparisons": comparisons, "costs": update_costs.measure(options.quick)}


def tables(results: dict[str, Any]) -> str:
    """Rates are medians over rounds, and ratios are medians of the rounds' own ratios."""
    columns = [_column(comparison) for comparison in results["comparisons"]]
    rows = [[label, *(column[label] for column in columns)] for label in columns[0]]
    return f"{markdown_table(rows)}\n\n{update_costs.table(results['costs'])}"


def _column(comparison: dict[str, Any]) -> dict[str, str]:
    sac, iterations = comparison["settings"]["sac"], comparison["settings"]["iterations"]
    steps = sac["num_envs"] * sac["unroll_length"]
    column = {
        "Sizes": comparison["label"],
        "Environments, updates after each step": f"{steps}, {sac['num_updates']}",
        "Hidden layers; minibatch": (
            f"{', '.join(map(str, sac['actor.hidden_sizes']))}; {sac['batch_size']}"
        ),
    }
    seconds = {
        name: comparison[name]["round_seconds"] for name in ("jaxrl", *_PEERS) if name in comparison
    }
    for name, rounds in seconds.items():
        column[f"{name}, steps a second"] = format_rate(
            steps * iterations / statistics.median(rounds)
        )
    ours = seconds.pop("jaxrl")
    for name, rounds in seconds.items():
        ratios = [theirs / own for theirs, own in zip(rounds, ours, strict=True)]
        column[f"Rate against {name} (range over rounds)"] = format_ratios(ratios, digits=2)
    return column | limit.cells(comparison)
