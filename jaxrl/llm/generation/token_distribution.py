"""The distribution of the next token, and draws from it. Nothing here sorts the vocabulary."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.random import threefry2x32_p

from jaxrl.core import Config, ConfigError, option
from jaxrl.core.batching import any_in_batch

_ROWS_IN_32_BITS = 2**20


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
        self, key: jax.Array, logits: jax.Array, row_ids: jax.Array, steps: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Tokens, their log-probabilities and entropies. Each row and step has its own noise.

        `steps` is [B], or [1] if they are equal. This is `draw` and `chosen_and_entropy`, in
        fewer passes over the vocabulary.
        """
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, steps)
        tempered = jnp.maximum(self._tempered(logits), -1e30)
        weights = jnp.exp(tempered)
        tokens = jax.lax.cond(
            self.temperature > 0,
            lambda: _categorical(keys, row_ids, self.kept(weights)),
            lambda: tempered.argmax(-1).astype(jnp.int32),
        )
        chosen, total = jnp.take_along_axis(tempered, tokens[:, None], 1)[:, 0], weights.sum(-1)
        mean = (weights * tempered).sum(-1) / total
        return tokens, chosen - jnp.log(total), jnp.log(total) - mean

    def draw_uncut(self, key: jax.Array, log_probs: jax.Array, cut: Any = lambda x: x) -> jax.Array:
        """The same from a distribution that has had its cuts."""
        return jax.lax.cond(
            self.temperature > 0,
            lambda: _categorical(key[None], jnp.arange(len(log_probs)), cut(jnp.exp(log_probs))),
            lambda: log_probs.argmax(-1).astype(jnp.int32),
        )

    def _tempered(self, logits: jax.Array) -> jax.Array:
        temperature = jnp.where(self.temperature > 0, self.temperature, 1)
        logits = logits.astype(jnp.float32)
        shifted = logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True))
        return shifted / temperature.astype(jnp.float32)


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


def _categorical(keys: jax.Array, row_ids: jax.Array, weights: jax.Array) -> jax.Array:
    """Draws a stretch of the vocabulary and then a token in it, which takes far less noise."""
    rows, size = weights.shape
    stretch = 1 << math.isqrt(size).bit_length()
    weights = jnp.pad(weights, [(0, 0), (0, -size % stretch)]).reshape(rows, -1, stretch)
    words = jax.random.key_data(jax.vmap(jax.random.split)(keys))
    noise = _gumbel(words[:, 0], row_ids, weights.shape[1])
    outer = (jnp.log(weights.sum(-1)) + noise).argmax(-1)
    within = jnp.log(weights[jnp.arange(rows), outer])
    inner = (within + _gumbel(words[:, 1], row_ids, stretch)).argmax(-1)
    return (outer * stretch + inner).astype(jnp.int32)


def _gumbel(words: jax.Array, row_ids: jax.Array, size: int) -> jax.Array:
    """The rows `row_ids` of the noise [any number of rows, size] that a key's words give.

    Threefry hashes each entry's index, so a row needs no other. To rounding, these are the numbers
    of `jax.random.gumbel`, on which stored runs depend. A second hash refines the upper tail.
    """
    lap, row = jnp.divmod(row_ids.astype(jnp.uint32)[:, None], _ROWS_IN_32_BITS)
    index = 2 * lap + jnp.arange(2, dtype=jnp.uint32)[:, None, None]
    entries = words[:, :1], words[:, 1:2], index, row * size + jnp.arange(size, dtype=jnp.uint32)
    first, second = threefry2x32_p.bind(*jnp.broadcast_arrays(*entries))
    coarse, fine = ((first ^ second) >> 9).astype(jnp.float32) * 2.0**-23
    uniform = coarse + jnp.where(coarse < 0.5, (fine + 2.0**-24) * 2.0**-23, 0)
    return -jnp.log(-jnp.log1p(-uniform))
