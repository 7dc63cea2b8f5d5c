"""Rows for a denoiser, and its loss on a dataset's completions.

Each row is a view: a partly masked text, and the tokens to predict in it. The whole text is the
row's prompt, and `notes["places"]` has the columns of its tokens.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core.metrics import Tallies, add_tallies, as_tallies
from jaxrl.llm.generation.sampler import Completions
from jaxrl.llm.generation.unmasking import MaskedSequence
from jaxrl.llm.models.decoder import Decoder
from jaxrl.llm.training import evaluation, packing
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.rows import Prompts, Rows, token_mean

_LOWEST_RATE = 0.001


def view(ids: jax.Array, sequence: MaskedSequence, tokens: jax.Array, weights: Any = 0.0) -> Rows:
    """Asks for these tokens at the sequence's places. The weights become the advantages."""
    zeros = jnp.zeros(tokens.shape, jnp.float32)
    asked = Completions(tokens=tokens, mask=zeros == 0, log_probs=zeros, entropies=zeros)
    rows = Rows.create(Prompts(ids=ids, tokens=sequence.tokens, mask=sequence.mask), asked)
    return rows.replace(advantages=zeros + weights, notes={"places": sequence.places})


def noised(
    key: jax.Array, ids: jax.Array, sequence: MaskedSequence, completion: jax.Array, mask_token: int
) -> Rows:
    """Masks each token at its row's rate. A row's weighted log-likelihood is then -L_diff."""
    rate_key, mask_key = jax.random.split(key)
    rates = jax.random.uniform(rate_key, (len(completion), 1), minval=_LOWEST_RATE)
    is_masked = jax.random.uniform(mask_key, completion.shape) < rates
    sequence = sequence.filled(jnp.where(is_masked, mask_token, completion))
    return view(ids, sequence, completion, is_masked / (rates * completion.shape[1]))


def denoising_rows(
    key: jax.Array,
    dataset: TokenizedDataset,
    ids: Any,
    mask_token: int,
    sequence: MaskedSequence | None = None,
) -> Rows:
    """Rows whose `WeightedSum` is the mean L_diff of these examples."""
    sequence = sequence or dataset.masked(dataset.prompts(ids))
    shape = dataset.max_new_tokens, dataset.tokenizer.end_token, mask_token
    return _noised(key, ids, sequence, dataset.target_tokens(ids), *shape)


def held_out_loss(
    model: Decoder, dataset: TokenizedDataset, count: int, room: packing.Room
) -> Tallies:
    """Its masks are always the same, so that evaluations can be compared."""
    total: Tallies = {}
    batches = dataset.held_out_batches(count, evaluation.TARGETS_AT_ONCE)
    for index, (ids, counts) in enumerate(batches):
        rows = denoising_rows(jax.random.key(index), dataset, ids, model.architecture.mask_token)
        log_probs = packing.log_probs(model, dataset, rows, room)
        losses = -len(ids) * (rows.advantages * log_probs).sum(1)
        total = add_tallies(total, as_tallies({"eval/loss": token_mean(losses, counts)}))
    return dataset.with_skipped(total, count, {})


@functools.partial(jax.jit, static_argnums=4)
def _noised(
    key: jax.Array,
    ids: Any,
    sequence: MaskedSequence,
    tokens: Any,
    length: int,
    end: int,
    mask_token: int,
) -> Rows:
    """End tokens fill the gap, and are trained like any other."""
    tokens = jnp.pad(tokens, [(0, 0), (0, length)], constant_values=-1)[:, :length]
    rows = noised(key, ids, sequence, jnp.where(tokens < 0, end, tokens), mask_token)
    return rows.replace(advantages=rows.advantages / len(ids))
