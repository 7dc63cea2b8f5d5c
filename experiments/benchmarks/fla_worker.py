"""fla's delta rules: its Triton kernels on a GPU, and its plain PyTorch chunks on a CPU.

It answers the requests of `delta_peers.py`.
"""

import functools
import importlib
import importlib.metadata
import json
import runpy
import sys
from typing import Any

import numpy as np
import torch

_OPERATIONS = {
    "dn": "delta_rule",
    "gdn": "gated_delta_rule",
    "kda": "kda",
    **dict.fromkeys(("pdn", "pgdn"), "precond_gated_delta_rule"),
    "pkda": "precond_kda",
}


def _kernel(rule: str, inputs: dict[str, Any]) -> Any:
    name = _OPERATIONS[rule]
    operation = getattr(importlib.import_module(f"fla.ops.{name}"), f"chunk_{name}")
    # PKDA has no such switch, and always normalises.
    options: dict[str, Any] = {} if rule == "pkda" else {"use_qk_l2norm_in_kernel": True}
    if rule == "pdn":
        options["g"] = torch.zeros_like(inputs["g_atk"])
    return operation(**inputs, **options)[0]


@functools.cache
def _plain_functions(rule: str) -> dict[str, Any]:
    """Read from their file, because the package around it imports Triton."""
    file = f"fla/ops/{_OPERATIONS[rule]}/naive.py"
    return runpy.run_path(str(importlib.metadata.distribution("fla-core").locate_file(file)))


def _plain(rule: str, inputs: dict[str, Any], chunk_size: int) -> Any:
    unit = {x: inputs[x] * (inputs[x].square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in "qk"}
    inputs, functions = inputs | unit, _plain_functions(rule)
    if rule != "dn":
        return functions[f"naive_chunk_{_OPERATIONS[rule]}"](**inputs, chunk_size=chunk_size)[0]
    heads_first = {name: x.transpose(1, 2) for name, x in inputs.items()}
    return functions["delta_rule_chunkwise"](**heads_first, chunk_size=chunk_size)[0].transpose(
        1, 2
    )


@functools.cache
def _load(file: str, dtype: str, device: str) -> dict[str, Any]:
    """Log-decays stay in float32."""
    dtypes = dict.fromkeys(("q", "k", "v", "beta", "beta_atk"), getattr(torch, dtype))
    return {
        name: torch.tensor(x, dtype=dtypes.get(name), device=device, requires_grad=True)
        for name, x in np.load(file).items()
    }


def _run(request: dict[str, Any], inputs: dict[str, Any]) -> dict[str, Any]:
    rule, size = request["rule"], request["chunk_size"]
    with torch.set_grad_enabled(request["pass"] == "both"):
        o = _kernel(rule, inputs) if inputs["v"].is_cuda else _plain(rule, inputs, size)
    if request["pass"] == "forward":
        return {"o": o}
    gradients = torch.autograd.grad(o, list(inputs.values()), inputs["v"].detach())
    return {"o": o, **dict(zip(inputs, gradients, strict=True))}


def main() -> None:
    """Every reply names the versions."""
    settings = json.loads(sys.argv[1])
    device = "cuda" if settings["platform"] == "gpu" else "cpu"
    versions = {name: importlib.metadata.version(name) for name in ("fla-core", "torch")}
    for request in map(json.loads, sys.stdin):
        inputs = _load(request["inputs"], settings["dtype"], device)
        for _ in range(request["count"]):
            results = _run(request, inputs)
        if device == "cuda":
            torch.cuda.synchronize()
        if request["results"]:
            arrays = {name: x.detach().float().cpu().numpy() for name, x in results.items()}
            np.savez(request["results"], **arrays)
        print("reply " + json.dumps(versions), flush=True)


if __name__ == "__main__":
    main()
