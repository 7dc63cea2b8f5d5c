"""The distribution of the next token, and draws from it. Nothing here sorts the vocabulary."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core import Config, ConfigError, option
from jaxrl.core.batching import any_in_batch
from jaxrl.core.random_streams import fast_key


class Sampling(Config):
    """Divides the logits by the temperature, then keeps the top k, then the top p."""

    temperature: float = option(1.0, "0 always takes the likeliest token.", minimum=0)
    top_k: int | None = option(None, "Keep so many of the likeliest tokens.", minimum=1)
    top_p: float = option(1.0, "Keep the fewest that have this probability.", above=0, maximum=1)

    def require_variety(self) -> None:
        """On behalf of a method that compares completions."""
        if self.temperature == 0 or self.top_k == 1:
            raise ConfigError(
                "With temperature=0 or top_k=1, a group's completions are all the same."
            )

    def log_probs(self, logits: jax.Array) -> jax.Array:
        """The tempered distribution, before any token is cut. At temperature 0, that of 1."""
        return jax.nn.log_softmax(self._tempered(logits))

    def kept(self, probabilities: jax.Array) -> jax.Array:
        """The probabilities, with 0 for the tokens that are cut. Tied tokens stay together."""
        if self.top_k is not None and self.top_k < probabilities.shape[-1]:
            least = jax.lax.top_k(probabilities, self.top_k)[0].min(-1, keepdims=True)
            probabilities = jnp.where(probabilities >= least, probabilities, 0)
        is_cut = jnp.asarray(self.top_p < 1)
        return jax.lax.cond(
            any_in_batch(is_cut),
            lambda: jnp.where(is_cut, _nucleus(probabilities, self.top_p), probabilities),
            lambda: probabilities,
        )

    def draw(self, key: jax.Array, log_probs: jax.Array) -> jax.Array:
        """A token for each row of `log_probs`, [B, vocabulary]."""
        return self.draw_uncut(key, log_probs, self.kept)

    def next_tokens(
        self, seed: jax.Array, logits: jax.Array, row_ids: jax.Array, steps: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Tokens, their log-probabilities and entropies. Each row and step has its own noise.

        `seed` is from `seed_of`. It is `draw` and `chosen_and_entropy` in fewer passes.
        """
        fold_in = jax.vmap(jax.random.fold_in)
        keys = fold_in(fold_in(jnp.broadcast_to(fast_key(seed), len(logits)), row_ids), steps)
        tempered = jnp.maximum(self._tempered(logits), -1e30)
        weights = jnp.exp(tempered)
        tokens = jax.lax.cond(
            self.temperature > 0,
            lambda: jax.vmap(_categorical)(keys, self.kept(weights)[:, None])[:, 0],
            lambda: tempered.argmax(-1).astype(jnp.int32),
        )
        chosen, total = jnp.take_along_axis(tempered, tokens[:, None], 1)[:, 0], weights.sum(-1)
        mean = (weights * tempered).sum(-1) / total
        return tokens, chosen - jnp.log(total), jnp.log(total) - mean

    def draw_uncut(self, key: jax.Array, log_probs: jax.Array, cut: Any = lambda x: x) -> jax.Array:
        """The same from a distribution that has had its cuts."""
        return jax.lax.cond(
            self.temperature > 0,
            lambda: _categorical(key, cut(jnp.exp(log_probs))),
            lambda: log_probs.argmax(-1).astype(jnp.int32),
        )

    def _tempered(self, logits: jax.Array) -> jax.Array:
        temperature = jnp.where(self.temperature > 0, self.temperature, 1)
        logits = logits.astype(jnp.float32)
        shifted = logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True))
        return shifted / temperature.astype(jnp.float32)


def seed_of(key: jax.Array) -> jax.Array:
    """Two words for a generator that is quick to compile and to run inside a loop."""
    return jax.random.bits(key, (2,), jnp.uint32)


def chosen_and_entropy(log_probs: jax.Array, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The log-probabilities of some tokens, and the entropies of their distributions."""
    chosen = jnp.take_along_axis(log_probs, tokens[..., None], axis=-1)[..., 0]
    return chosen, -(jnp.exp(log_probs) * jnp.maximum(log_probs, -1e30)).sum(-1)


def _nucleus(probabilities: jax.Array, share: Any) -> jax.Array:
    """Finds the highest threshold that keeps the share, bit by bit: floats order as their bits."""
    needed = share * probabilities.sum(-1, keepdims=True)

    def above(bits: jax.Array) -> jax.Array:
        return jnp.where(probabilities >= bits.view(jnp.float32), probabilities, 0)

    def settle(index: jax.Array, bits: jax.Array) -> jax.Array:
        higher = bits | (1 << 29 - index).astype(jnp.int32)
        return jnp.where(above(higher).sum(-1, keepdims=True) >= needed, higher, bits)

    return above(jax.lax.fori_loop(0, 30, settle, jnp.zeros(needed.shape, jnp.int32)))


def _categorical(key: jax.Array, weights: jax.Array) -> jax.Array:
    """Draws a stretch of the vocabulary and then a token in it, which takes far less noise."""
    rows, size = weights.shape
    stretch = 1 << math.isqrt(size).bit_length()
    weights = jnp.pad(weights, [(0, 0), (0, -size % stretch)]).reshape(rows, -1, stretch)
    outer_key, inner_key = jax.random.split(key)
    outer = jax.random.categorical(outer_key, jnp.log(weights.sum(-1)), mode="high")
    within = jnp.log(weights[jnp.arange(rows), outer])
    inner = jax.random.categorical(inner_key, within, mode="high")
    return (outer * stretch + inner).astype(jnp.int32)
