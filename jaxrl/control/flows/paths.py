"""Flows from noise at t = 1 to a sample at t = 0, along x_t = (1 - t) sample + t noise."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.nn import networks
from jaxrl.nn.distributions import Gaussian
from jaxrl.nn.networks import Network, Params

Field = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
"""(x, t, h) to an average over the path through x from time t back to t - h."""
_FREQUENCIES = 2 ** np.arange(4, dtype=np.float32)


def interpolate(sample: jax.Array, noise: jax.Array, t: Any) -> jax.Array:
    """x_t."""
    return (1 - t) * sample + t * noise


def sample_flow(
    velocity: Field, noise: jax.Array, *, steps: int, divergence: Field | None = None
) -> tuple[jax.Array, jax.Array]:
    """Carries one standard normal vector to t = 0. Returns the sample and its log-density.

    With h = 1 / steps, for t = 1, 1 - h, ..., h, and both fields taken at the old x:

        log-density += h divergence(x, t, h)        x -= h velocity(x, t, h)

    Without a `divergence`, the log-density stays that of the noise.
    """
    h = jnp.asarray(1 / steps, noise.dtype)

    def jump(carry: tuple[jax.Array, jax.Array], t: jax.Array) -> tuple[Any, None]:
        x, log_density = carry
        if divergence is not None:
            log_density += h * divergence(x, t, h)
        return (x - h * velocity(x, t, h), log_density), None

    zeros = jnp.zeros_like(noise)
    start = noise, Gaussian(mean=zeros, log_std=zeros).log_prob(noise)
    return jax.lax.scan(jump, start, jnp.arange(steps, 0, -1, dtype=noise.dtype) / steps)[0]


def draw_noise_and_time(key: jax.Array, shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """Standard normal noise of this shape, and a uniform time for each vector of it."""
    noise_key, time_key = jax.random.split(key)
    noise = jax.random.normal(noise_key, shape, jnp.float32)
    return noise, jax.random.uniform(time_key, shape[:-1], jnp.float32)


def flow_matching_loss(
    velocity: Field, *, sample: jax.Array, noise: jax.Array, t: Any
) -> jax.Array:
    """The mean of (velocity(x_t, t, 0) - (noise - sample))² (Lipman et al., 2023)."""
    predicted = velocity(interpolate(sample, noise, t), t, 0 * t)
    return jnp.square(predicted - (noise - sample)).mean()


def mean_flow_residual(
    average: Field, *, x: jax.Array, t: Any, h: Any, velocity: jax.Array, instantaneous: jax.Array
) -> jax.Array:
    """How far `average` is from averaging the quantity whose value at (x, t) is `instantaneous`.

        average(x, t, h) - stop_gradient(instantaneous - h D average)

    D is the derivative along the flow's `velocity` with the end t - h held fixed, so h moves with
    t. This is the MeanFlow identity (Geng et al., 2025); at h = 0 it is plain flow matching.
    """
    t, h, one = (jnp.asarray(value, x.dtype) for value in (t, h, 1))
    value, derivative = jax.jvp(average, (x, t, h), (velocity, one, one))
    return value - jax.lax.stop_gradient(instantaneous - h * derivative)


def estimate_divergence(
    velocity: Callable[[jax.Array], jax.Array], x: jax.Array, probes: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The velocity at x, and the mean of ξᵀ J ξ over the rows ξ of `probes` (Hutchinson, 1989)."""
    value, along = jax.linearize(velocity, x)
    return value, jnp.sum(probes * jax.vmap(along)(probes), axis=1).mean()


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
