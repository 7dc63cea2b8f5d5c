"""Rows for a denoiser. Each is a partly masked text, and the tokens to predict in it.

The whole text is the row's prompt, and `notes["places"]` has the columns of its tokens.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.llm.generation.masked_sequence import MaskedSequence
from jaxrl.llm.generation.sampler import Completions
from jaxrl.llm.generation.token_distribution import Sampling, chosen_and_entropy
from jaxrl.llm.models.decoder import Decoder
from jaxrl.llm.training.rows import Prompts, Rows

_LOWEST_RATE = 0.001


def view(ids: jax.Array, canvas: MaskedSequence, tokens: jax.Array, weights: Any = 0.0) -> Rows:
    """Asks for these tokens at the canvas's places. The weights become the advantages."""
    zeros = jnp.zeros(tokens.shape, jnp.float32)
    asked = Completions(tokens=tokens, mask=zeros == 0, log_probs=zeros, entropies=zeros)
    rows = Rows.create(Prompts(ids=ids, tokens=canvas.tokens, mask=canvas.mask), asked)
    return rows.replace(advantages=zeros + weights, notes={"places": canvas.places})


def noised(
    key: jax.Array, ids: jax.Array, canvas: MaskedSequence, reply: jax.Array, mask_token: int
) -> Rows:
    """Masks each token at its row's rate. A row's weighted log-likelihood is then -L_diff."""
    rate_key, mask_key = jax.random.split(key)
    rates = jax.random.uniform(rate_key, (len(reply), 1), minval=_LOWEST_RATE)
    is_masked = jax.random.uniform(mask_key, reply.shape) < rates
    canvas = canvas.filled(jnp.where(is_masked, mask_token, reply))
    return view(ids, canvas, reply, is_masked / (rates * reply.shape[1]))


def view_scores(model: Decoder, rows: Rows, sampling: Sampling) -> tuple[jax.Array, jax.Array]:
    """Each token's log-probability and entropy, within `notes["support"]` if there is one."""
    canvas = MaskedSequence(
        tokens=rows.prompts.tokens, mask=rows.prompts.mask, places=rows.notes["places"]
    )
    logits, tokens = canvas.logits(model), rows.tokens
    if (support := rows.notes.get("support")) is not None:
        logits = jnp.take_along_axis(logits, jnp.maximum(support, 0), axis=-1)
        logits, tokens = (
            jnp.where(support < 0, -1e30, logits),
            (support == tokens[..., None]).argmax(-1),
        )
    return chosen_and_entropy(sampling.log_probs(logits), tokens)
