"""The network of (observation, x, t) that GoRL's decoders and RFO's policy are made of."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.control.flows.paths import Field
from jaxrl.nn import networks
from jaxrl.nn.networks import Network, Params

_FREQUENCIES = 2 ** np.arange(4, dtype=np.float32)


def init_timed(key: jax.Array, network: Network, inputs: Any, size: int, gain: float) -> Params:
    """Weights for `timed_field`, whose x and outputs have `size` entries."""
    example = _join(inputs, jnp.zeros(size, jnp.float32), jnp.zeros((), jnp.float32))
    return networks.init_with_output(network, key, example, size, gain)


def timed_field(network: Network, params: Params, inputs: Any) -> Field:
    """The network at one normalised observation. It is instantaneous, so it ignores h."""
    return lambda x, t, h: networks.apply_with_output(network, params, _join(inputs, x, t))


def _join(inputs: Any, x: jax.Array, t: jax.Array) -> dict[str, Any]:
    waves = jnp.concatenate([jnp.cos(_FREQUENCIES * t), jnp.sin(_FREQUENCIES * t)])
    return {"observation": inputs, "time": waves, "x": x}
