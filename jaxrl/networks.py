"""Networks, as an `init` and an `apply` over plain pytrees."""

import abc
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl.config import Config, option

Activation = Literal["tanh", "relu", "silu", "elu"]
Params = Any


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
    activation: Activation = option("tanh", "One of tanh, relu, silu and elu.")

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


def init_with_output(
    network: Network, key: jax.Array, inputs: Any, size: int, gain: float
) -> Params:
    """Weights for a network topped by a linear layer with `size` outputs of about `gain`."""
    body_key, output_key = jax.random.split(key)
    body = network.init(body_key, inputs)
    output = _dense(size, gain).init(output_key, network.apply(body, inputs))["params"]
    return {"body": body, "output": output}


def apply_with_output(network: Network, params: Params, inputs: Any) -> jax.Array:
    """The outputs, for one example, of weights made by `init_with_output`."""
    output = params["output"]
    return jnp.dot(network.apply(params["body"], inputs), output["kernel"]) + output["bias"]


def _dense(size: int, gain: float) -> nn.Dense:
    initializer = nn.initializers.variance_scaling(gain**2, "fan_in", "uniform")
    return nn.Dense(size, kernel_init=initializer)
