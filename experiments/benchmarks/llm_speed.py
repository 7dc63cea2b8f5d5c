"""`jaxrl bench llm`: sampling beside transformers, on the same weights and prompts."""

import statistics
import sys
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.errors import JaxrlError
from jaxrl.experiments.benchmarks import Options, format_ratios, markdown_table
from jaxrl.experiments.benchmarks.peers import peer_command, refuse_tpu
from jaxrl.experiments.benchmarks.workers import take_turns
from jaxrl.reporting.tables import format_number

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_USUAL = {"prompts": 32, "group_size": 1, "prompt_tokens": 32, "new_tokens": 32, "top_p": 1.0}
_WORKLOADS = {
    "batch": _USUAL,
    "nucleus": _USUAL | {"top_p": 0.9},
    "groups": _USUAL | {"prompts": 4, "group_size": 8},
    "single": _USUAL | {"prompts": 1},
}
_QUICK = {"prompt_tokens": 4, "new_tokens": 2, "rounds": 1}
TASKS = ALLOWED_TASKS = tuple(_WORKLOADS)


def measure(options: Options) -> dict[str, Any]:
    """Each workload gets a new process for each library."""
    refuse_tpu()
    commands = {"jaxrl": (sys.executable, "-P", str(Path(__file__).with_name("llm_worker.py")))}
    if options.peers:
        peer = peer_command("transformers", "transformers_worker.py", options.peer_python)
        commands = {**commands, "transformers": peer}
    workloads = []
    for task in options.tasks:
        settings: dict[str, Any] = {"task": task, "model": _MODEL, "rounds": 5, **_WORKLOADS[task]}
        settings |= _QUICK if options.quick else {}
        shape = settings["prompts"], settings["prompt_tokens"]
        tokens = np.random.default_rng(0).integers(100, 40_000, shape).tolist()
        sides = take_turns(commands, settings | {"tokens": tokens}, warm_up_rounds=0)
        if {side["score"]["tokens"] for side in sides.values()} != {_new_tokens(settings)}:
            raise JaxrlError(f"In {task}, a library drew other than the tokens asked for.")
        workloads.append({**settings, "sides": sides})
    return {"workloads": workloads}


def tables(results: dict[str, Any]) -> str:
    """Rates are medians over rounds, and count only the new tokens."""
    roles = " / ".join(results["workloads"][0]["sides"])
    header = ["Prompts × completions", "Top-p", f"Tokens a second, {roles}"]
    rows = [[*header, "Ratio (range over rounds)", "Seconds to the first batch", "Peak GB"]]
    for workload in results["workloads"]:
        sides = workload["sides"].values()
        seconds = [side["round_seconds"] for side in sides]
        rates = [_new_tokens(workload) / statistics.median(x) for x in seconds]
        rows.append(
            [
                f"{workload['prompts']} × {workload['group_size']}",
                f"{workload['top_p']:g}",
                " / ".join(map(format_number, rates)),
                format_ratios(list(np.divide(seconds[1], seconds[0])), 2) if seconds[1:] else "-",
                " / ".join(f"{side['first_update_seconds']:.0f}" for side in sides),
                " / ".join(f"{side['score']['peak_bytes'] / 1e9:.2f}" for side in sides),
            ]
        )
    return markdown_table(rows)


def _new_tokens(workload: dict[str, Any]) -> int:
    return int(workload["prompts"] * workload["group_size"] * workload["new_tokens"])
