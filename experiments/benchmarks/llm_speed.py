"""`jaxrl bench llm`: sampling beside transformers and GRPO beside TRL, at equal settings."""

import statistics
from typing import Any

import numpy as np

from jaxrl.core import JaxrlError
from jaxrl.experiments.benchmarks import Options
from jaxrl.experiments.benchmarks.peers import peer_command, refuse_tpu
from jaxrl.experiments.benchmarks.rates import ratio_cell
from jaxrl.experiments.benchmarks.workers import own_command, take_turns
from jaxrl.experiments.comparison.tables import markdown_table
from jaxrl.reporting.tables import format_number

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_USUAL = {"prompts": 32, "group_size": 1, "prompt_tokens": 32, "new_tokens": 32, "top_p": 1.0}
_GRPO = {"prompts": 4, "group_size": 8, "new_tokens": 32, "learning_rate": 1e-6}
_WORKLOADS: dict[str, dict[str, Any]] = {
    "batch": _USUAL,
    "nucleus": _USUAL | {"top_p": 0.9},
    "groups": _USUAL | {"prompts": 4, "group_size": 8},
    "single": _USUAL | {"prompts": 1},
    "grpo_lora": _GRPO | {"lora_rank": 16},
    "grpo_full": _GRPO | {"lora_rank": None},
}
_QUICK = {"prompt_tokens": 4, "new_tokens": 2, "rounds": 1}
TASKS = ALLOWED_TASKS = tuple(_WORKLOADS)


def measure(options: Options) -> dict[str, Any]:
    """Each workload gets a new process for each library."""
    refuse_tpu()
    workloads = []
    for task in options.tasks:
        settings: dict[str, Any] = {"task": task, "model": _MODEL, "rounds": 5, **_WORKLOADS[task]}
        settings |= _QUICK if options.quick else {}
        commands = {"jaxrl": own_command("llm_worker")}
        if options.peers:
            peer = "trl" if _trains(settings) else "transformers"
            commands[peer] = peer_command(
                "transformers", "transformers_worker.py", options.peer_python
            )
        sides = take_turns(commands, settings | _inputs(settings), warm_up_rounds=0)
        if {side["score"]["tokens"] for side in sides.values()} != {_new_tokens(settings)}:
            raise JaxrlError(f"In {task}, a library drew other than the tokens asked for.")
        workloads.append({**settings, "sides": sides})
    return {"workloads": workloads}


def tables(results: dict[str, Any]) -> str:
    """Times are medians over rounds, and rates count only the new tokens."""
    kinds = ([x for x in results["workloads"] if _trains(x) == trains] for trains in (False, True))
    return "\n\n".join(_table(workloads) for workloads in kinds if workloads)


def _table(workloads: list[dict[str, Any]]) -> str:
    roles, trains = " / ".join(workloads[0]["sides"]), _trains(workloads[0])
    own = ("Trained", "Seconds a GRPO step") if trains else ("Top-p", "Tokens a second")
    header = ["Prompts × completions", own[0], f"{own[1]}, {roles}"]
    rows = [[*header, "Ratio (range over rounds)", "Seconds to the first", "Peak GB"]]
    for workload in workloads:
        sides = workload["sides"].values()
        seconds = [side["round_seconds"] for side in sides]
        medians = np.array([statistics.median(x) for x in seconds])
        if trains:
            setting = f"LoRA, rank {rank}" if (rank := workload["lora_rank"]) else "All weights"
        else:
            setting, medians = f"{workload['top_p']:g}", _new_tokens(workload) / medians
        rows.append(
            [
                f"{workload['prompts']} × {workload['group_size']}",
                setting,
                " / ".join(map(format_number, medians)),
                ratio_cell(seconds[1], seconds[0], 2) if seconds[1:] else "-",
                " / ".join(f"{side['first_update_seconds']:.0f}" for side in sides),
                " / ".join(f"{side['score']['peak_bytes'] / 1e9:.2f}" for side in sides),
            ]
        )
    return markdown_table(rows)


def _inputs(settings: dict[str, Any]) -> dict[str, Any]:
    if _trains(settings):
        return {"questions": [f"What is {x} + {109 - x}?" for x in range(10, 100)]}
    shape = settings["prompts"], settings["prompt_tokens"]
    return {"tokens": np.random.default_rng(0).integers(100, 40_000, shape).tolist()}


def _trains(workload: dict[str, Any]) -> bool:
    return "learning_rate" in workload


def _new_tokens(workload: dict[str, Any]) -> int:
    return int(workload["prompts"] * workload["group_size"] * workload["new_tokens"])
