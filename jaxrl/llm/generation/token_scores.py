"""The log-probabilities and entropies of tokens that are given."""

import jax

from jaxrl.llm.generation.token_distribution import Sampling, chosen_and_entropy
from jaxrl.llm.models.decoder import Decoder


def scores_of(
    model: Decoder, hidden: jax.Array, tokens: jax.Array, sampling: Sampling
) -> tuple[jax.Array, jax.Array]:
    """Both have the shape of `tokens`, each of which follows the state in `hidden`, [..., D]."""
    return chosen_and_entropy(sampling.log_probs(model.logits(hidden)), tokens)
