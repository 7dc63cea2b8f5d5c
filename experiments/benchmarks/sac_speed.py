"""`jaxrl bench sac`: our SAC beside brax's and sbx's, and the cost of each method's update."""

import tempfile
from pathlib import Path
from typing import Any

import mujoco

from jaxrl import envs
from jaxrl.control import SAC
from jaxrl.core import ConfigError
from jaxrl.envs.physics.engine import resolve_engine
from jaxrl.experiments.benchmarks import Options, limit, peers, update_costs
from jaxrl.experiments.benchmarks.rates import rate_cell, ratio_cell
from jaxrl.experiments.benchmarks.workers import take_turns
from jaxrl.experiments.comparison.tables import table_by_columns
from jaxrl.experiments.presets import preset

TASKS = ("CheetahRun",)

_PEERS = ("brax", "sbx")
# Enough for every round on a CPU, and no more, since a larger one could only slow the peers.
_REPLAY_SIZE = 150_000
_TIMED_ROUNDS = 7


def measure(options: Options) -> dict[str, Any]:
    """Times the paper's sizes and the preset's, then the updates alone."""
    if options.tasks != TASKS:
        raise ConfigError(f"This benchmark has only {TASKS[0]}, which all three libraries can run.")
    peers.refuse_tpu()
    engine = resolve_engine(options.physics)
    commands = dict(limit.WORKERS)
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
            settings = limit.settings_for(
                sac, TASKS[0], engine, iterations, _TIMED_ROUNDS, options.quick
            )
            given = settings | {"model_file": model_file}
            sides = take_turns(commands, given, limit.WARM_UP_ROUNDS)
            comparisons.append({"label": label, "settings": settings, **sides})
    return {"comparisons": comparisons, "costs": update_costs.measure(options.quick)}


def tables(results: dict[str, Any]) -> str:
    """Rates are medians over rounds, and ratios are medians of the rounds' own ratios."""
    sides = table_by_columns([_column(comparison) for comparison in results["comparisons"]])
    return f"{sides}\n\n{update_costs.table(results['costs'])}"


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
    seconds = {x: comparison[x]["round_seconds"] for x in ("jaxrl", *_PEERS) if x in comparison}
    for name, rounds in seconds.items():
        column[f"{name}, steps a second"] = rate_cell(steps * iterations, rounds)
    ours = seconds.pop("jaxrl")
    for name, rounds in seconds.items():
        column[f"Rate against {name} (range over rounds)"] = ratio_cell(rounds, ours, 2)
    return column | limit.cells(comparison)
