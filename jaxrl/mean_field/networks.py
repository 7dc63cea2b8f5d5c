"""A network of an agent's state and the public history (Wibault et al., 2026).

No activation lies between the two embeddings and the first hidden layer. So that layer's input is
a term for the state plus a term for the history, and neither is computed for every pair.
"""

import itertools
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.nn import gru
from jaxrl.nn.networks import Params

_OUTPUT_BIAS_STD = 0.01
_CUT_STD = 0.8796256610342398  # Of a standard normal cut at ±2.


def init(
    key: jax.Array,
    *,
    num_states: int,
    state_features: jax.Array | None,
    observation_size: int,
    embedding_size: int,
    memory_size: int,
    hidden_sizes: tuple[int, ...],
    num_outputs: int,
) -> Params:
    """Weights drawn as Flax draws them by default. A `memory_size` of 0 leaves the GRU out."""
    sizes = (2 * embedding_size, *hidden_sizes, num_outputs)
    shapes = {f"layer_{i}": shape for i, shape in enumerate(itertools.pairwise(sizes))}
    shapes["public"] = memory_size or observation_size, embedding_size
    if state_features is not None:
        shapes["state"] = state_features.shape[1], embedding_size
    if memory_size:
        shapes["memory"] = memory_size, memory_size
        shapes["gru"] = observation_size, 3 * memory_size
    embedded_states = num_states if state_features is None else 0
    others = (num_outputs,), (embedded_states, embedding_size), (3, memory_size, memory_size)
    *kernels, bias, embedding, squares = _uniforms(key, [*shapes.values(), *others])

    params: Params = {
        name: {"kernel": _lecun_normal(x), "bias": jnp.zeros(x.shape[1], jnp.float32)}
        for name, x in zip(shapes, kernels, strict=True)
    }
    params["layers"] = [params.pop(f"layer_{i}") for i in range(len(sizes) - 1)]
    params["layers"][-1]["bias"] = _OUTPUT_BIAS_STD * _normal(bias)
    if embedded_states:
        params["state"] = {"embedding": _normal(embedding) / math.sqrt(embedding_size)}
    if memory_size:
        q, r = jnp.linalg.qr(_normal(squares))
        orthogonal = q * jnp.sign(jnp.diagonal(r, axis1=1, axis2=2))[:, None]
        params["gru"]["recurrent_kernel"] = jnp.hstack(list(orthogonal))
        params["gru"]["candidate_bias"] = jnp.zeros(memory_size, jnp.float32)
    return params


def empty_memory(params: Params) -> Any:
    """The memory before the first observation."""
    return jnp.zeros_like(params["memory"]["bias"]) if "gru" in params else ()


def remember(params: Params, memory: Any, observation: jax.Array) -> tuple[Any, jax.Array]:
    """The next memory, and what `public_term` reads: the memory if there is one."""
    if "gru" not in params:
        return memory, observation
    memory = gru.step(params["gru"], memory, observation)
    return memory, memory


def public_term(params: Params, known: jax.Array) -> jax.Array:
    """The history's part of the first hidden layer, with the bias."""
    if "gru" in params:
        known = _dense(params["memory"], nn.relu(known))
    embedded, first = _dense(params["public"], known), params["layers"][0]
    return jnp.dot(embedded, first["kernel"][embedded.shape[-1] :]) + first["bias"]


def public_terms(params: Params, observations: jax.Array) -> jax.Array:
    """The terms of whole episodes of [path, time] observations. Each reads only its own past."""
    if "gru" not in params:
        return public_term(params, observations)
    memories = gru.unroll(params["gru"], observations.swapaxes(0, 1))
    return public_term(params, memories.swapaxes(0, 1))


def state_terms(params: Params, features: jax.Array | None, states: Any = slice(None)) -> jax.Array:
    """The states' part of the first hidden layer."""
    layer = params["state"]
    embedded = layer["embedding"][states] if features is None else _dense(layer, features[states])
    return jnp.dot(embedded, params["layers"][0]["kernel"][: embedded.shape[-1]])


def outputs(params: Params, terms: jax.Array) -> jax.Array:
    """The rest of the network, from sums of both terms."""
    for layer in params["layers"][1:]:
        terms = _dense(layer, nn.relu(terms))
    return terms


def beta_logits(raw: jax.Array, num_actions: int) -> jax.Array:
    """The log-density of Beta(p, q), up to a constant, at the midpoints of equal parts of [0, 1].

    The last axis of `raw` gives p and q, each as 1 + softplus(x) + 1e-6.
    """
    shares = (jnp.arange(num_actions) + 0.5) / num_actions
    exponents = nn.softplus(raw) + 1e-6
    return exponents[..., :1] * jnp.log(shares) + exponents[..., 1:] * jnp.log1p(-shares)


def _dense(layer: Params, x: jax.Array) -> jax.Array:
    return jnp.dot(x, layer["kernel"]) + layer["bias"]


def _uniforms(key: jax.Array, shapes: list[tuple[int, ...]]) -> list[jax.Array]:
    """Numbers within (-1, 1), all from one draw, because each draw is slow to compile."""
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    drawn = jax.random.uniform(key, (ends[-1],), jnp.float32, -1 + 2**-24, 1)
    return [x.reshape(shape) for x, shape in zip(jnp.split(drawn, ends[:-1]), shapes, strict=True)]


def _normal(uniform: jax.Array) -> jax.Array:
    return math.sqrt(2) * jax.lax.erf_inv(uniform)


def _lecun_normal(uniform: jax.Array) -> jax.Array:
    """A normal that is cut at two deviations, and scaled to the variance 1 / fan-in."""
    return _normal(uniform * math.erf(math.sqrt(2))) / (_CUT_STD * math.sqrt(len(uniform)))
