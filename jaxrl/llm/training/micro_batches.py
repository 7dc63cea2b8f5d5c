"""A model's scores of padded rows, a few rows at a time. It all works inside `jit`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.llm.generation.token_distribution import Sampling
from jaxrl.llm.generation.token_scores import scores_of
from jaxrl.llm.generation.unmasking import MaskedSequence
from jaxrl.llm.models import sharding
from jaxrl.llm.models.decoder import Decoder
from jaxrl.llm.training.rows import Rows

Scores = tuple[jax.Array, ...]
"""Each token's log-probability, and the entropy of its distribution."""


def split(rows: Rows, most: int, shards: int = 1) -> Rows:
    """Equal parts of at most so many rows, along a new first axis.

    Each has whole prompts, or else some rows of one. If it can, `shards` divides a part.
    """
    count, each = len(rows.tokens), rows.per_prompt
    divisors = (n for n in range(1, min(most, count) + 1) if count % n == 0)
    sizes = [n for n in divisors if n % each == 0 or each % n == 0]
    size = max(sizes, key=lambda n: (n % shards == 0, n))
    if size < each:
        rows = rows.replace(prompts=jax.tree.map(lambda x: x.repeat(each // size, 0), rows.prompts))
    return rows.split(count // size)


def scores_of_parts(model: Decoder, parts: Rows, sampling: Sampling) -> Scores:
    """[rows, L], of all that `split` gave."""
    stacked = jax.lax.map(lambda part: token_scores(model, part, sampling), parts)
    return tuple(jax.lax.collapse(x, 0, 2) for x in stacked)


@functools.partial(jax.jit, static_argnums=3)
def log_probs_of(model: Decoder, rows: Rows, sampling: Sampling, rows_at_once: int) -> Any:
    """[rows, L], with no gradient."""
    parts = split(rows, rows_at_once, sharding.data_size(model.mesh))
    return sharding.replicated(model.mesh, scores_of_parts(model, parts, sampling)[0])


def token_scores(model: Decoder, rows: Rows, sampling: Sampling) -> Scores:
    """[rows, L], as the sampler has them, and within `notes["support"]` if there is one."""
    if model.architecture.causal:
        hidden = _hidden_before_each_token(model, rows)
    else:
        tokens, mask = rows.prompts.tokens, rows.prompts.mask
        hidden = MaskedSequence(tokens=tokens, mask=mask, places=rows.notes["places"]).hidden(model)
    tokens, support = jnp.where(rows.mask, rows.tokens, 0), rows.notes.get("support")
    scores = scores_of(model, hidden, tokens, sampling, support)
    return tuple(jnp.where(rows.mask, x, 0) for x in scores)


def _hidden_before_each_token(model: Decoder, rows: Rows) -> jax.Array:
    # A gap in the mask, such as a user's turn, is read and not learned.
    is_read = jnp.cumsum(rows.mask[:, ::-1], axis=1)[:, ::-1] > 0
    prompts, tokens, mask = rows.prompts, rows.tokens[:, :-1], is_read[:, :-1]
    count, width = prompts.tokens.shape
    if rows.per_prompt == 1:
        joined = jnp.hstack([prompts.tokens, tokens]), jnp.hstack([prompts.mask, mask])
        return model.hidden(*joined)[0][:, width - 1 :]
    # A prompt is read once. Its rows' gradients reach it through the cache.
    empty = model.empty_cache(count, width + tokens.shape[1])
    hidden, cache = model.hidden(prompts.tokens, prompts.mask, empty)
    first = hidden[:, -1:].repeat(rows.per_prompt, axis=0)
    if not tokens.size:
        return first
    return jnp.hstack([first, model.hidden(tokens, mask, cache.repeat(rows.per_prompt))[0]])
