"""Random orders for minibatches."""

import jax
import jax.numpy as jnp

_MAX_INDEX_BITS = 16


def permutations(key: jax.Array, count: int, size: int) -> jax.Array:
    """`count` independent random orders of `range(size)`, one in each row."""
    index_bits = size.bit_length()
    if index_bits > _MAX_INDEX_BITS:
        return jax.vmap(lambda key: jax.random.permutation(key, size))(jax.random.split(key, count))
    # A CPU sorts one array of integers many times faster than `jax.random.permutation` sorts keys
    # with values. So each index rides in the low bits of a random number; rare ties stay in order.
    ranks = jax.random.bits(key, (count, size), jnp.uint32) << index_bits
    packed = jax.lax.sort(ranks | jnp.arange(size, dtype=jnp.uint32), is_stable=False)
    return (packed & (2**index_bits - 1)).astype(jnp.int32)
