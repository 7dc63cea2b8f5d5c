"""From a frozen encoder's states and a policy's track record to a logit of success."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl.core import Record
from jaxrl.llm.models.decoder import Decoder

_WIDTH, _HEADS, _MLP_WIDTH, _DROPOUT = 6, 3, 128, 0.2
_PROMPTS_AT_ONCE = 32
_LEAST_NOISE = 1e-3


class Encoded(Record):
    """An encoder's states, [prompts, T, D], padded on the left."""

    states: jax.Array
    mask: jax.Array


@jax.jit
def encode(encoder: Decoder, tokens: jax.Array, mask: jax.Array) -> Encoded:
    """No gradient reaches the encoder."""
    states = jax.lax.map(
        lambda row: encoder.hidden(row[0][None], row[1][None])[0][0],
        (tokens, mask),
        batch_size=min(_PROMPTS_AT_ONCE, len(tokens)),
    )
    return Encoded(states=jax.lax.stop_gradient(states.astype(jnp.float32)), mask=mask)


class Queries(nn.Module):
    """Learnt ones, plus a function of the last token's state that starts at 0."""

    count: int

    @nn.compact
    def __call__(self, last: jax.Array, training: bool = False) -> jax.Array:
        base = self.param("base", nn.initializers.normal(1.0), (self.count, _WIDTH), jnp.float32)
        x = nn.gelu(nn.LayerNorm()(nn.Dense(_MLP_WIDTH)(last)))
        x = nn.Dropout(_DROPOUT, deterministic=not training)(x)
        x = nn.Dense(base.size, kernel_init=nn.initializers.zeros)(x)
        return jnp.asarray(base + x.reshape(-1, *base.shape))


class Pooling(nn.Module):
    """Pools a prompt's states into features."""

    num_queries: int

    @nn.compact
    def __call__(self, prompts: Encoded, training: bool = False) -> jax.Array:
        queries = Queries(self.num_queries, name="queries")(prompts.states[:, -1], training)
        values = nn.Dense(_WIDTH)(prompts.states)
        pooled = nn.MultiHeadDotProductAttention(_HEADS)(
            nn.LayerNorm()(queries),
            nn.LayerNorm()(values),
            values,
            mask=prompts.mask[:, None, None],
        )
        return jnp.asarray(pooled.reshape(len(pooled), -1))


class Context(Record):
    """A policy's track record. Entries that are not `is_known` count for nothing."""

    features: jax.Array
    outcomes: jax.Array
    is_known: jax.Array

    def has_both_classes(self) -> jax.Array:
        """Whether it holds a success and a failure."""
        succeeds = self.outcomes >= 0.5
        return (self.is_known & succeeds).any() & (self.is_known & ~succeeds).any()


class ValueNetwork(Record):
    """The adapter, and kernel regression in place of the paper's TabPFN."""

    adapter: Any
    log_kernel: jax.Array
    """Of the width, the noise and the scale of the logit."""
    calibration: jax.Array
    """A slope and an intercept that make the logit one of a probability."""

    @classmethod
    def create(cls, key: jax.Array, hidden_size: int, num_queries: int) -> "ValueNetwork":
        """Before any fit."""
        states = jnp.zeros((1, 1, hidden_size), jnp.float32)
        example = Encoded(states=states, mask=jnp.ones((1, 1), bool))
        return cls(
            adapter=Pooling(num_queries).init(key, example)["params"],
            log_kernel=jnp.log(jnp.array([1.0, 0.5, 3.0], jnp.float32)),
            calibration=jnp.array([1.0, 0.0], jnp.float32),
        )

    @property
    def num_features(self) -> int:
        """Of a prompt."""
        return int(self.adapter["queries"]["base"].size)

    @jax.jit
    def features(self, prompts: Encoded, dropout_key: jax.Array | None = None) -> jax.Array:
        """[prompts, features]."""
        rngs = {} if dropout_key is None else {"dropout": dropout_key}
        adapter = Pooling(self.num_features // _WIDTH)
        return jnp.asarray(adapter.apply({"params": self.adapter}, prompts, bool(rngs), rngs=rngs))

    def scores(self, features: jax.Array, context: Context) -> jax.Array:
        """The logits that training sees."""
        (width, noise, scale), known = jnp.exp(self.log_kernel), context.is_known
        weights = (known / jnp.maximum(known.sum(), 1)).astype(features.dtype)
        seen = jnp.where(known[:, None], context.features, 0)
        center = weights @ seen
        spread = jnp.sqrt(weights @ (seen - center) ** 2 + 1e-8) * width
        seen, asked = ((x - center) / spread for x in (seen, features))

        def kernel(x: jax.Array) -> jax.Array:
            products = jnp.matmul(x, seen.T, precision="highest")
            squares = (x**2).sum(1)[:, None] + (seen**2).sum(1) - 2 * products
            return jnp.where(known, jnp.exp(-squares.clip(0) / (2 * x.shape[1])), 0)

        outcomes = jnp.where(known, context.outcomes, 0)
        mean = jnp.where(known.any(), weights @ outcomes, 0.5)
        gram = known[:, None] * kernel(seen) + (noise**2 + _LEAST_NOISE) * jnp.eye(len(seen))
        fitted = mean + kernel(asked) @ jnp.linalg.solve(gram, known * (outcomes - mean))
        return jnp.asarray(scale * (2 * fitted - 1), features.dtype)

    @jax.jit
    def predict(self, features: jax.Array, context: Context) -> jax.Array:
        """The chance of success on each prompt."""
        slope, intercept = self.calibration
        return jax.nn.sigmoid(slope * self.scores(features, context) + intercept)
