"""The probability that a model gives to some completions."""

import jax
import jax.numpy as jnp

from jaxrl.llm.generation.masked_sequence import MaskedSequence
from jaxrl.llm.generation.token_distribution import Sampling, chosen_and_entropy
from jaxrl.llm.models.decoder import Decoder
from jaxrl.llm.training.rows import Rows


def token_scores(model: Decoder, rows: Rows, sampling: Sampling) -> tuple[jax.Array, jax.Array]:
    """Each token's log-probability and entropy, [rows, L], as the sampler has them."""
    if model.architecture.causal:
        log_probs = sampling.log_probs(model.logits(_hidden_before_each_token(model, rows)))
        chosen, entropy = chosen_and_entropy(log_probs, jnp.where(rows.mask, rows.tokens, 0))
    else:
        chosen, entropy = view_scores(model, rows, sampling)
    return jnp.where(rows.mask, chosen, 0), jnp.where(rows.mask, entropy, 0)


def _hidden_before_each_token(model: Decoder, rows: Rows) -> jax.Array:
    prompts, tokens, mask = rows.prompts, rows.tokens[:, :-1], rows.mask[:, :-1]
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


def view_scores(model: Decoder, rows: Rows, sampling: Sampling) -> tuple[jax.Array, jax.Array]:
    """Each token's log-probability and entropy, within `notes["support"]` if there is one."""
    sequence = MaskedSequence(
        tokens=rows.prompts.tokens, mask=rows.prompts.mask, places=rows.notes["places"]
    )
    logits, tokens = sequence.logits(model), rows.tokens
    if (support := rows.notes.get("support")) is not None:
        logits = jnp.take_along_axis(logits, jnp.maximum(support, 0), axis=-1)
        logits = jnp.where(support < 0, -1e30, logits)
        tokens = (support == tokens[..., None]).argmax(-1)
    return chosen_and_entropy(sampling.log_probs(logits), tokens)
