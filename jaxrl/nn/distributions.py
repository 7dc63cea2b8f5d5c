"""Action distributions. Leading axes are batch axes."""

import math

import jax
import jax.numpy as jnp

from jaxrl.core import Record
from jaxrl.core.random_streams import normal

_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


class Gaussian(Record):
    """Independent normal distributions along the last axis."""

    mean: jax.Array
    log_std: jax.Array

    def sample(self, key: jax.Array) -> jax.Array:
        noise = normal(key, self.mean.shape, self.mean.dtype)
        return self.mean + jnp.exp(self.log_std) * noise

    def sample_squashed(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """tanh of a reparameterised sample, and its log-density."""
        noise = normal(key, self.mean.shape, self.mean.dtype)
        sample = self.mean + jnp.exp(self.log_std) * noise
        # log(1 - tanh²), in a form that stays finite where tanh rounds to 1.
        log_slope = 2 * (math.log(2) - sample - jax.nn.softplus(-2 * sample))
        log_density = -0.5 * noise**2 - self.log_std - _HALF_LOG_TWO_PI - log_slope
        return jnp.tanh(sample), log_density.sum(axis=-1)

    def mode(self) -> jax.Array:
        return self.mean

    def log_prob(self, sample: jax.Array) -> jax.Array:
        noise = (sample - self.mean) * jnp.exp(-self.log_std)
        return -jnp.sum(0.5 * noise**2 + self.log_std + _HALF_LOG_TWO_PI, axis=-1)

    def entropy(self) -> jax.Array:
        return jnp.sum(self.log_std + 0.5 + _HALF_LOG_TWO_PI, axis=-1)


class Categorical(Record):
    """A choice among the entries of the last axis."""

    logits: jax.Array

    def sample(self, key: jax.Array) -> jax.Array:
        return jax.random.categorical(key, self.logits)

    def mode(self) -> jax.Array:
        return jnp.argmax(self.logits, axis=-1)

    def log_prob(self, sample: jax.Array) -> jax.Array:
        chosen = jax.nn.one_hot(sample, self.logits.shape[-1], dtype=bool)
        return jnp.sum(jax.nn.log_softmax(self.logits), axis=-1, where=chosen)

    def entropy(self) -> jax.Array:
        log_probs = jax.nn.log_softmax(self.logits)
        return -jnp.sum(jnp.exp(log_probs) * log_probs, axis=-1)
