"""Times fla's Triton kernels, as `bench delta_rule`'s peer on a GPU. See `workers.py`."""

import importlib
import importlib.metadata
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

_OPERATIONS = {
    "dn": "delta_rule",
    "gdn": "gated_delta_rule",
    "kda": "kda",
    **dict.fromkeys(("pdn", "pgdn"), "precond_gated_delta_rule"),
    "pkda": "precond_kda",
}


def _draw(rule: str, length: int, sizes: dict[str, Any]) -> dict[str, Any]:
    gates = sizes["batch"], length, sizes["heads"]
    vectors = (*gates, sizes["channels"])
    inputs = {name: torch.randn(vectors).bfloat16() for name in "qkv"}
    inputs["beta"] = torch.rand(gates).bfloat16()
    if rule != "dn":
        inputs["g"] = -0.1 * (rule != "pdn") * torch.rand(vectors if "kda" in rule else gates)
    if rule.startswith("p"):
        inputs |= {"g_atk": -0.1 * torch.rand(gates), "beta_atk": torch.rand(gates).bfloat16()}
    return {name: x.cuda().requires_grad_() for name, x in inputs.items()}


def _time(job: Callable[[], Any], settings: dict[str, Any]) -> dict[str, Any]:
    def seconds_each(count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            job()
        torch.cuda.synchronize()
        return (time.perf_counter() - began) / count

    seconds_each(2)  # It tunes itself first.
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    count = max(2, round(settings["round_seconds"] / seconds_each(2)))
    seconds = [seconds_each(count) for _ in range(settings["rounds"])]
    return {"seconds": seconds, "bytes": torch.cuda.max_memory_allocated() - before}


def _measure(rule: str, length: int, settings: dict[str, Any]) -> dict[str, Any]:
    name, inputs = _OPERATIONS[rule], _draw(rule, length, settings["sizes"])
    operation = getattr(importlib.import_module(f"fla.ops.{name}"), f"chunk_{name}")
    # The last has no such switch, and always normalises.
    options = {} if rule == "pkda" else {"use_qk_l2norm_in_kernel": True}

    def forward() -> Any:
        return operation(**inputs, **options)[0]

    def both() -> Any:
        return torch.autograd.grad(forward(), list(inputs.values()), inputs["v"].detach())

    times = {"forward": _time(torch.no_grad()(forward), settings), "both": _time(both, settings)}
    return {"implementation": "fla", "rule": rule, "length": length, **times}


def main() -> None:
    """One reply, with every rule and length."""
    settings = json.loads(sys.argv[1])
    timings = [_measure(x, n, settings) for x in settings["rules"] for n in settings["lengths"]]
    versions = {name: importlib.metadata.version(name) for name in ("fla-core", "torch")}
    print("reply " + json.dumps({"timings": timings, "versions": versions}), flush=True)


if __name__ == "__main__":
    main()
