"""What a denoiser reads: text with a gap in it."""

from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxrl.core.record import Record
from jaxrl.llm.models.decoder import Decoder


class MaskedSequence(Record):
    """Tokens [rows, T], whose mask is false on padding."""

    tokens: jax.Array
    mask: jax.Array
    places: jax.Array
    """[rows, L]: the columns to generate. Each must follow a token."""

    @classmethod
    def around(cls, before: Any, length: int, after: Any = None) -> Self:
        """A gap between two pairs of tokens and a mask, each padded anywhere."""
        rows, start = before[0].shape
        order = jnp.argsort(before[1], axis=1, stable=True)
        parts = [[jnp.take_along_axis(jnp.asarray(x), order, 1) for x in before]]
        parts.append([jnp.zeros((rows, length), jnp.int32), jnp.ones((rows, length), bool)])
        tokens, mask = map(jnp.hstack, zip(*parts, *[after] * (after is not None), strict=True))
        places = jnp.tile(start + jnp.arange(length, dtype=jnp.int32), (rows, 1))
        return cls(tokens=tokens, mask=mask, places=places)

    def filled(self, completion: Any) -> Self:
        """With these tokens in the gap."""
        rows = jnp.arange(len(self.tokens))[:, None]
        return self.replace(tokens=jnp.asarray(self.tokens).at[rows, self.places].set(completion))

    def repeat(self, times: int) -> Self:
        """Each row so many times over."""
        return jax.tree.map(lambda x: x.repeat(times, 0), self)

    def logits(self, model: Decoder) -> jax.Array:
        """[rows, L, vocabulary]. As in a causal model, each is read off the column before."""
        hidden = model.hidden(self.tokens, self.mask)[0]
        return model.logits(jnp.take_along_axis(hidden, self.places[..., None] - 1, axis=1))
