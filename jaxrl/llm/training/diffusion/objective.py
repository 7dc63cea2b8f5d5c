"""The denoising loss on a corpus's completions."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core.metrics import Tallies, add_tallies, as_tallies
from jaxrl.llm.generation.masked_sequence import MaskedSequence
from jaxrl.llm.generation.token_distribution import Sampling
from jaxrl.llm.models.decoder import Decoder
from jaxrl.llm.training import evaluation, updates
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.diffusion import views
from jaxrl.llm.training.losses import token_mean
from jaxrl.llm.training.means import with_skipped
from jaxrl.llm.training.rows import Rows


def denoising_rows(
    key: jax.Array,
    corpus: TokenizedDataset,
    ids: Any,
    mask_token: int,
    canvas: MaskedSequence | None = None,
) -> Rows:
    """Rows whose `WeightedSum` is the mean L_diff of these examples."""
    canvas = canvas or corpus.canvas(corpus.prompts(ids))
    shape = corpus.max_new_tokens, corpus.tokenizer.end_token, mask_token
    rows: Rows = _noised(key, ids, canvas, corpus.target_tokens(ids), *shape)
    return rows


def held_out_loss(
    model: Decoder, corpus: TokenizedDataset, count: int, micro_batch_size: int
) -> Tallies:
    """Its masks are always the same, so that evaluations can be compared."""
    total: Tallies = {}
    batches = evaluation.held_out_batches(corpus, count, evaluation.TARGETS_AT_ONCE)
    for index, (ids, counts) in enumerate(batches):
        rows = denoising_rows(jax.random.key(index), corpus, ids, model.architecture.mask_token)
        log_probs = updates.log_probs_of(model, rows, Sampling(), micro_batch_size)
        losses = -len(ids) * (rows.advantages * log_probs).sum(1)
        total = add_tallies(total, as_tallies({"eval/loss": token_mean(losses, counts)}))
    return with_skipped(total, corpus, count, {})


@functools.partial(jax.jit, static_argnums=4)
def _noised(
    key: jax.Array,
    ids: Any,
    canvas: MaskedSequence,
    tokens: Any,
    length: int,
    end: int,
    mask_token: int,
) -> Rows:
    """End tokens fill the gap, and are trained like any other."""
    tokens = jnp.pad(tokens, [(0, 0), (0, length)], constant_values=-1)[:, :length]
    rows = views.noised(key, ids, canvas, jnp.where(tokens < 0, end, tokens), mask_token)
    return rows.replace(advantages=rows.advantages / len(ids))
