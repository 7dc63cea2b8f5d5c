"""Random orders for minibatches."""

import jax
import jax.numpy as jnp

from jaxrl.core.errors import ConfigError

_MAX_INDEX_BITS = 16
_MAX_ROLLOUT = 2**31 - 1


def check_minibatches(
    num_envs: int, unroll_length: int, batch_size: int, envs_option: str = "num_envs"
) -> None:
    """Refuses a rollout that cannot be dealt into whole minibatches."""
    rollout = num_envs * unroll_length
    sizes = f"{envs_option} * unroll_length = {num_envs} * {unroll_length} = {rollout}"
    if rollout > _MAX_ROLLOUT:
        raise ConfigError(f"{sizes} is too large: the limit is {_MAX_ROLLOUT}.")
    if rollout % batch_size:
        divisors = [rollout // parts for parts in range(1, 1025) if rollout % parts == 0]
        nearest = min(divisors, key=lambda size: abs(size - batch_size))
        raise ConfigError(f"batch_size={batch_size} must divide {sizes}. Try batch_size={nearest}.")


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
