"""A model's completions of a dataset's prompts, as rows."""

from typing import Any

import jax

from jaxrl.llm.generation.sampler import sample
from jaxrl.llm.generation.token_distribution import Sampling
from jaxrl.llm.generation.unmasking import Unmasking, unmask
from jaxrl.llm.models.decoder import Decoder
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.rows import Prompts, Rows


def complete(
    key: jax.Array,
    model: Decoder,
    dataset: TokenizedDataset,
    prompts: Prompts,
    *,
    group_size: int = 1,
    sampling: Sampling | None = None,
    max_new_tokens: int | None = None,
    unmasking: Unmasking | None = None,
    **options: Any,
) -> Rows:
    """From left to right, or by `unmasking`, in which case the notes have each token's step.

    `options` go to `sample`.
    """
    limit, sampling = max_new_tokens or dataset.max_new_tokens, sampling or Sampling()
    if unmasking:
        sequence, plan = dataset.masked(prompts).repeat(group_size), unmasking.plan(limit)
        drawn = unmask(key, model, sequence, dataset.tokenizer, plan, sampling)
        support = {} if drawn.support is None else {"support": drawn.support}
        return Rows.create(prompts, drawn).replace(notes={"step": drawn.step, **support})
    completions = sample(
        key,
        model,
        prompts.tokens,
        prompts.mask,
        max_new_tokens=limit,
        end_tokens=dataset.tokenizer.end_tokens,
        sampling=sampling,
        group_size=group_size,
        **options,
    )
    return Rows.create(prompts, completions)
