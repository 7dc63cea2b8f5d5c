"""The third part: how prompts become rows."""

import abc

import jax

from jaxrl.llm.decoder import Decoder
from jaxrl.llm.sampler import sample
from jaxrl.llm.token_distribution import Sampling
from jaxrl.llm.training.corpus import Corpus
from jaxrl.llm.training.parts import Part
from jaxrl.llm.training.rows import Prompts, Rows


class Rollout(Part, abc.ABC):
    """Lets a model act."""

    @abc.abstractmethod
    def __call__(
        self,
        key: jax.Array,
        model: Decoder,
        corpus: Corpus,
        prompts: Prompts,
        *,
        group_size: int,
        sampling: Sampling,
        max_new_tokens: int,
    ) -> Rows:
        """Rows whose `log_probs` are those of `sampling`."""


class SingleTurn(Rollout):
    """One reply for each row."""

    def __call__(
        self,
        key: jax.Array,
        model: Decoder,
        corpus: Corpus,
        prompts: Prompts,
        *,
        group_size: int,
        sampling: Sampling,
        max_new_tokens: int,
    ) -> Rows:
        completions = sample(
            key,
            model,
            prompts.tokens,
            prompts.mask,
            max_new_tokens=max_new_tokens,
            end_tokens=corpus.tokenizer.end_tokens,
            sampling=sampling,
            group_size=group_size,
        )
        return Rows.create(prompts, completions)
