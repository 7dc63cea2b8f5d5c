"""Picks an implementation of attention, and gives each device of a mesh its own part."""

import jax
from jax.sharding import Mesh, PartitionSpec

from jaxrl.core import hardware
from jaxrl.kernels.attention import blockwise, dense
from jaxrl.kernels.attention.mask import KeySpans
from jaxrl.kernels.attention.tiling import Tiling

# The plain formula serves up to so many scores for a head of a row, or so many queries.
_MOST_DENSE_SCORES = {"cpu": 384**2, "gpu": 512**2, "tpu": 512**2}
_MOST_DENSE_QUERIES = 16


def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, spans: KeySpans, mesh: Mesh | None = None
) -> jax.Array:
    """softmax(q k' / sqrt(D)) v over the visible keys, with the softmax in float32.

    `q` and the result are [B, T, heads, D], and `k` and `v` are [B, key heads, S, D]. A query that
    sees no key gets finite numbers of no meaning.
    """
    if _is_short(q.shape[1], k.shape[2]):
        return dense.attend(q, k, v, spans)
    if mesh is None:
        return _on_one_device(q, k, v, spans)
    rows = "data" if "data" in mesh.shape and len(q) % mesh.shape["data"] == 0 else None
    parts, key_heads = mesh.shape.get("model", 1), k.shape[1]
    if parts > key_heads and parts % key_heads == 0 and q.shape[2] % parts == 0:
        # Devices that divide a group's queries each get its one key head.
        k, v = (x.repeat(parts // key_heads, 1) for x in (k, v))
    heads = "model" if parts > 1 and k.shape[1] % parts == 0 else None
    of_queries, of_keys = PartitionSpec(rows, None, heads), PartitionSpec(rows, heads)
    specs = of_queries, of_keys, of_keys, PartitionSpec(rows)
    mapped = jax.shard_map(
        _on_one_device, mesh=mesh, in_specs=specs, out_specs=of_queries, check_vma=False
    )
    result: jax.Array = mapped(q, k, v, spans)
    return result


def _is_short(length: int, slots: int) -> bool:
    most = _MOST_DENSE_SCORES[hardware.platform()]
    return length <= _MOST_DENSE_QUERIES or length * slots <= most


def _on_one_device(q: jax.Array, k: jax.Array, v: jax.Array, spans: KeySpans) -> jax.Array:
    tiling = Tiling.choose(len(q), q.shape[1], k.shape[2], spans.pattern)
    return blockwise.attend(q, k, v, spans, tiling)
