"""Networks, as an `init` and an `apply` over plain pytrees."""

import abc
import functools
import operator
from collections.abc import Callable
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl.core import Config, hardware, option

Activation = Literal["tanh", "relu", "silu", "elu", "gelu"]
Params = Any

_LAYER_NORM_EPSILON = 1e-6
_MOST_NARROW_OUTPUTS = 16


class Network(Config, abc.ABC):
    """Maps one example, an array or a dict of arrays, to a feature vector.

    Algorithms put their own output layers on top, and batch it with `vmap`.
    """

    @abc.abstractmethod
    def init(self, key: jax.Array, inputs: Any) -> Params:
        """Draws weights: arrays in dicts, lists and tuples."""

    @abc.abstractmethod
    def apply(self, params: Params, inputs: Any) -> jax.Array:
        """The features of one example."""


class MLP(Network):
    """Dense layers on the flattened, concatenated inputs."""

    hidden_sizes: tuple[int, ...] = option((64, 64), "Width of each hidden layer.", minimum=1)
    activation: Activation = option("tanh", "One of tanh, relu, silu, elu and gelu.")

    def init(self, key: jax.Array, inputs: Any) -> Params:
        return _Layers(self.hidden_sizes, self.activation).init(key, inputs).get("params", {})

    def apply(self, params: Params, inputs: Any) -> jax.Array:
        layers = _Layers(self.hidden_sizes, self.activation)
        return jnp.asarray(layers.apply({"params": params}, inputs))


class _Layers(nn.Module):
    sizes: tuple[int, ...]
    activation: str

    @nn.compact
    def __call__(self, inputs: Any) -> jax.Array:
        x = jnp.concatenate([jnp.ravel(part) for part in jax.tree.leaves(inputs)])
        for size in self.sizes:
            x = getattr(nn, self.activation)(_dense(size, gain=1.0)(x))
        return x


class LayerNormMLP(Network):
    """Layers of dense, LayerNorm and activation on the flattened, concatenated inputs."""

    hidden_sizes: tuple[int, ...] = option(
        (256, 256, 256), "Width of each hidden layer.", minimum=2
    )
    activation: Activation = option("gelu", "One of tanh, relu, silu, elu and gelu.")

    def init(self, key: jax.Array, inputs: Any) -> Params:
        sizes = (sum(part.size for part in jax.tree.leaves(inputs)), *self.hidden_sizes)
        keys = jax.random.split(key, len(self.hidden_sizes))
        return [
            {
                "kernel": nn.initializers.xavier_uniform()(key, (fan_in, size), jnp.float32),
                "bias": jnp.zeros(size, jnp.float32),
                "scale": jnp.ones(size, jnp.float32),
                "offset": jnp.zeros(size, jnp.float32),
            }
            for key, fan_in, size in zip(keys, sizes, self.hidden_sizes, strict=False)
        ]

    def apply(self, params: Params, inputs: Any) -> jax.Array:
        parts = [jnp.ravel(part) for part in jax.tree.leaves(inputs)]
        for layer in params:
            # Centring the weights centres the outputs, once for a whole batch.
            kernel, x = (w - w.mean(-1, keepdims=True) for w in (layer["kernel"], layer["bias"]))
            # Part by part, so that a part that many examples share is multiplied once.
            first = 0
            for part in parts:
                x += part @ kernel[first : (first := first + part.size)]
            x *= jax.lax.rsqrt(_mean_square(x) + _LAYER_NORM_EPSILON)
            parts = [getattr(nn, self.activation)(x * layer["scale"] + layer["offset"])]
        return jnp.concatenate(parts)


def _mean_square(x: jax.Array) -> jax.Array:
    # XLA's CPU backend fuses the squares into these additions, but not into a long sum.
    pieces = jnp.split(x, len(x) // 32) if len(x) % 32 == 0 else [x]
    return functools.reduce(jnp.add, map(jnp.square, pieces)).sum() / len(x)


def init_several(init: Callable[[jax.Array], Params], key: jax.Array, count: int) -> Any:
    """A tuple of independent weights, drawn together because each draw is slow to compile."""
    stacked = jax.vmap(init)(jax.random.split(key, count))
    return tuple(jax.tree.map(operator.itemgetter(index), stacked) for index in range(count))


def init_with_output(
    network: Network, key: jax.Array, inputs: Any, size: int, gain: float
) -> Params:
    """Weights for a network topped by a linear layer with `size` outputs of about `gain`."""
    body_key, output_key = jax.random.split(key)
    body = network.init(body_key, inputs)
    output = _dense(size, gain).init(output_key, network.apply(body, inputs))["params"]
    return {"body": body, "output": output}


@jax.jit  # An update applies a network many times, and they share one trace.
def apply_with_output(network: Network, params: Params, inputs: Any) -> jax.Array:
    """The outputs, for one example, of weights made by `init_with_output`."""
    features, kernel = network.apply(params["body"], inputs), params["output"]["kernel"]
    if hardware.platform() == "cpu" and 1 < kernel.shape[1] <= _MOST_NARROW_OUTPUTS:
        # The gradient is then a product with the long side last, which is four times as fast.
        outputs = jnp.inner(features, jax.lax.optimization_barrier(kernel.T))
    else:
        outputs = jnp.dot(features, kernel)
    return outputs + params["output"]["bias"]


def _dense(size: int, gain: float) -> nn.Dense:
    initializer = nn.initializers.variance_scaling(gain**2, "fan_in", "uniform")
    return nn.Dense(size, kernel_init=initializer)
