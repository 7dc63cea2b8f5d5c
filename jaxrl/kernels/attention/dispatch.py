"""Picks an implementation of attention, and gives each device of a mesh its own part."""

import os
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from jaxrl.core import checked, hardware
from jaxrl.kernels.attention import blockwise, cudnn, dense, splash
from jaxrl.kernels.attention.mask import KeySpans, Pattern
from jaxrl.kernels.attention.tiling import Tiling

Implementation = Literal["dense", "xla", "cudnn", "splash"]

# The plain formula serves up to so many scores for a head of a row, or so many queries.
_MOST_DENSE_SCORES = {"cpu": 256**2, "gpu": 512**2, "tpu": 512**2}
_MOST_DENSE_QUERIES = 16
_IMPLEMENTATIONS: dict[Implementation, Callable[..., jax.Array]] = {
    "dense": dense.attend,
    "xla": blockwise.attend,
    "cudnn": cudnn.attend,
    "splash": splash.attend,
}


def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, spans: KeySpans, mesh: Mesh | None = None
) -> jax.Array:
    """softmax(q k' / sqrt(D)) v over the visible keys, with the softmax in float32.

    `q` and the result are [B, T, heads, D], and `k` and `v` are [B, key heads, S, D]. A query that
    is padding, or sees no key, gets finite numbers of no meaning.
    """
    chosen = choose(q.shape[1], k.shape[2], q.shape[3], q.dtype, spans.pattern)
    attend = _IMPLEMENTATIONS[chosen]
    if mesh is None or chosen == "dense":
        return attend(q, k, v, spans)
    rows = "data" if "data" in mesh.shape and len(q) % mesh.shape["data"] == 0 else None
    parts, key_heads = mesh.shape.get("model", 1), k.shape[1]
    if parts > key_heads and parts % key_heads == 0 and q.shape[2] % parts == 0:
        # Devices that divide a group's queries each get its one key head.
        k, v = (x.repeat(parts // key_heads, 1) for x in (k, v))
    heads = "model" if parts > 1 and k.shape[1] % parts == 0 else None
    of_queries, of_keys = PartitionSpec(rows, None, heads), PartitionSpec(rows, heads)
    specs = of_queries, of_keys, of_keys, PartitionSpec(rows)
    mapped = jax.shard_map(attend, mesh=mesh, in_specs=specs, out_specs=of_queries, check_vma=False)
    result: jax.Array = mapped(q, k, v, spans)
    return result


def choose(length: int, slots: int, width: int, dtype: Any, pattern: Pattern) -> Implementation:
    """For `length` queries and `slots` keys in a row. JAXRL_ATTENTION can overrule it."""
    wanted = os.environ.get("JAXRL_ATTENTION") or "auto"
    checked("JAXRL_ATTENTION", wanted, Literal["auto", "xla", "dense"])
    platform = hardware.platform()
    is_short = length <= _MOST_DENSE_QUERIES or length * slots <= _MOST_DENSE_SCORES[platform]
    if is_short or wanted == "dense":
        return "dense"
    if wanted == "auto" and length == slots and jnp.dtype(dtype) == jnp.bfloat16:
        if platform == "gpu" and cudnn.serves(width, pattern):
            return "cudnn"
        if platform == "tpu" and splash.serves(length, width, pattern):
            return "splash"
    return "xla"


def working_bytes(
    rows: int,
    length: int,
    slots: int,
    *,
    heads: int,
    key_heads: int,
    width: int,
    dtype: Any,
    backward: bool,
) -> int:
    """A bound on what one call holds beside its inputs and results, for one device's sizes.

    The factors cover what XLA's compilers for the CPU and the H100 allot to the XLA paths.
    """
    size = 4 if hardware.platform() == "cpu" else jnp.dtype(dtype).itemsize
    scores = rows * length * slots
    if choose(length, slots, width, dtype, "trees") != "dense":
        tiling = Tiling.choose(rows, length, slots, "causal")
        length, slots = tiling.query_blocks * tiling.queries, tiling.key_blocks * tiling.keys
        scores = tiling.rows * tiling.queries * tiling.keys
    counts = scores * heads, rows * length * heads * width, rows * slots * key_heads * width
    factors = (14, 4 * size + 4, 3 * size + 8) if backward else (8, 2 * size + 1, 2 * size)
    return sum(count * factor for count, factor in zip(counts, factors, strict=True))
