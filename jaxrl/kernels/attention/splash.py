"""JAX's splash attention, for TPUs. Its segments cover padding and sequences, but not trees."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.kernels.attention.mask import KeySpans, Pattern

_BLOCK = 512
# It skips the causal half, but not a pack's other sequences, as the blockwise path does.
_LONGEST_PACK = 8192


def serves(length: int, width: int, pattern: Pattern) -> bool:
    """Only heads that fill a TPU's 128 lanes, and rows that rounding to blocks wastes little of."""
    is_pack = pattern == "sequences" and length <= _LONGEST_PACK
    is_rows = pattern in ("causal", "bidirectional")
    return width == 128 and length >= 2 * _BLOCK and (is_rows or is_pack)


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, spans: KeySpans, interpret: Any = False
) -> jax.Array:
    """See `dispatch.attention`."""
    # Imported here: the other implementations must outlive any change to Pallas.
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, heads, width = q.shape
    spare = -length % _BLOCK
    mask = splash.FullMask if spans.pattern == "bidirectional" else splash.CausalMask
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask((length + spare, length + spare))] * heads),
        block_sizes=splash.BlockSizes(
            block_q=_BLOCK,
            block_kv=_BLOCK,
            block_q_dkv=_BLOCK,
            block_kv_dkv=_BLOCK,
            block_q_dq=_BLOCK,
            block_kv_dq=_BLOCK,
        ),
        residual_checkpoint_name="attention",
        interpret=interpret,
    )
    q = (q.astype(jnp.float32) * width**-0.5).astype(q.dtype).swapaxes(1, 2)
    q, k, v = (jnp.pad(x, ((0, 0), (0, 0), (0, spare), (0, 0))) for x in (q, k, v))
    # A sequence's keys share their `end`. So does padding, which then sees itself, as splash needs.
    segments = jnp.pad(spans.end, ((0, 0), (0, spare)))
    out: jax.Array = jax.vmap(kernel)(q, k, v, splash.SegmentIds(q=segments, kv=segments))
    return out[:, :, :length].swapaxes(1, 2)
