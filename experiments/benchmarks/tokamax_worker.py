"""tokamax's KDA in XLA, in chunks or token by token. It answers `delta_peers.py`."""

import functools
import importlib.metadata
import json
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tokamax._src.ops.kda.api import kimi_delta_attention

# Its chunks take only a raw gate, whose log-decay is this bound times its sigmoid.
_LOWER_BOUND = -1.0


@functools.cache
def _load(file: str, has_raw_gate: bool) -> dict[str, jax.Array]:
    """In its own layout, [H, B, T, ...], and with its own gate, so that neither is timed."""
    inputs = {name: jnp.moveaxis(x, 2, 0) for name, x in np.load(file).items()}
    if has_raw_gate:
        inputs["g"] = jax.scipy.special.logit(inputs["g"] / _LOWER_BOUND)
    return inputs


@functools.partial(jax.jit, static_argnums=1)
def _forward(inputs: dict[str, jax.Array], chunk_size: int | None) -> Any:
    q, k, v, g, beta = (inputs[name] for name in ("q", "k", "v", "g", "beta"))
    options: dict[str, Any] = {"implementation": "xla", "per_channel_gate": g.ndim == 4}
    if chunk_size:
        options = {"implementation": "xla_chunked", "chunk_size": chunk_size}
        options |= {"use_gate_in_kernel": True, "lower_bound": _LOWER_BOUND}
        options |= {"a_log": jnp.zeros(len(q))}
    gate = g.reshape(*beta.shape, -1)
    return {"o": kimi_delta_attention(q, k, v, gate, beta, use_qk_l2norm=True, **options)[0]}


@functools.partial(jax.jit, static_argnums=1)
def _both(inputs: dict[str, jax.Array], chunk_size: int | None) -> Any:
    outputs, pull_back = jax.vjp(lambda x: _forward(x, chunk_size), inputs)
    return outputs | pull_back({"o": inputs["v"]})[0]


def main() -> None:
    """Every reply names the versions."""
    versions = {name: importlib.metadata.version(name) for name in ("tokamax", "jax")}
    for request in map(json.loads, sys.stdin):
        size, program = request["chunk_size"], _both if request["pass"] == "both" else _forward
        inputs = _load(request["inputs"], bool(size))
        for _ in range(request["count"]):
            results = jax.block_until_ready(program(inputs, size))
        if request["results"]:
            if size and "g" in results:  # From the raw gate's gradient to the log-decay's.
                share = jax.nn.sigmoid(inputs["g"])
                results["g"] /= _LOWER_BOUND * share * (1 - share)
            arrays: dict[str, Any] = {name: np.moveaxis(x, 0, 2) for name, x in results.items()}
            np.savez(request["results"], **arrays)
        print("reply " + json.dumps(versions), flush=True)


if __name__ == "__main__":
    main()
