"""Flax's GRU, with the three gates' products done as one and a quicker backward pass."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.nn.networks import Params


def step(params: Params, memory: jax.Array, observation: jax.Array) -> jax.Array:
    """The next memory."""
    from_memory = jnp.dot(memory, params["recurrent_kernel"])
    return _gate(_from_input(params, observation), from_memory, memory)


def unroll(
    params: Params,
    observations: jax.Array,
    first: jax.Array | None = None,
    ended: jax.Array | None = None,
) -> jax.Array:
    """The memories of [time, sequence] observations.

    They start from `first`, or empty, and are emptied after each step that `ended`.
    """
    kernel, from_inputs = params["recurrent_kernel"], _from_input(params, observations)
    if first is None:
        first = jnp.zeros((from_inputs.shape[1], len(kernel)), from_inputs.dtype)
    return _unroll(kernel, from_inputs, first, ended)


def _from_input(params: Params, observation: jax.Array) -> jax.Array:
    """Four parts: those of the three gates, and the bias that the reset gate multiplies."""
    gates = jnp.dot(observation.astype(params["kernel"].dtype), params["kernel"]) + params["bias"]
    bias = jnp.broadcast_to(params["candidate_bias"], (*gates.shape[:-1], gates.shape[-1] // 3))
    return jnp.concatenate([gates, bias], axis=-1)


def _gate(from_input: jax.Array, from_memory: jax.Array, memory: jax.Array) -> jax.Array:
    new, old = jnp.split(from_input, 4, axis=-1), jnp.split(from_memory, 3, axis=-1)
    reset, keep = jax.nn.sigmoid(new[0] + old[0]), jax.nn.sigmoid(new[1] + old[1])
    candidate = jnp.tanh(new[2] + reset * (old[2] + new[3]))
    return (1 - keep) * candidate + keep * memory


def _unless(ended: jax.Array | None, memory: jax.Array) -> jax.Array:
    return memory if ended is None else jnp.where(ended[:, None], 0, memory)


@jax.custom_vjp
def _unroll(kernel: jax.Array, from_inputs: jax.Array, first: jax.Array, ended: Any) -> jax.Array:
    return _forward(kernel, from_inputs, first, ended)[0]


def _forward(
    kernel: jax.Array, from_inputs: jax.Array, first: jax.Array, ended: Any
) -> tuple[jax.Array, Any]:
    def advance(memory: jax.Array, inputs: Any) -> tuple[jax.Array, Any]:
        arguments = inputs[0], jnp.dot(memory, kernel), memory
        memory = _gate(*arguments)
        return _unless(inputs[1], memory), (memory, arguments[1:])

    memories, kept = jax.lax.scan(advance, first, (from_inputs, ended))[1]
    return memories, (kernel, (from_inputs, *kept), ended)


def _backward(kept: Any, by_memories: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, None]:
    """JAX's own would transpose the kernel, and add to its whole gradient, at every step."""
    transposed, arguments = kept[0].T, kept[1]

    def retreat(from_later: jax.Array, inputs: Any) -> tuple[jax.Array, Any]:
        by_memory, arguments, ended = inputs
        by_memory += _unless(ended, from_later)
        by_input, by_product, by_earlier = jax.vjp(_gate, *arguments)[1](by_memory)
        return by_earlier + jnp.dot(by_product, transposed), (by_input, by_product)

    start, inputs = jnp.zeros_like(by_memories[0]), (by_memories, arguments, kept[2])
    by_first, (by_inputs, by_products) = jax.lax.scan(retreat, start, inputs, reverse=True)
    return jnp.einsum("tem,teg->mg", arguments[2], by_products), by_inputs, by_first, None


_unroll.defvjp(_forward, _backward)
