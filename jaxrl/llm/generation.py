"""Replies to prompts, from text to text."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.config import checked
from jaxrl.errors import ConfigError, JaxrlError
from jaxrl.llm.chat_template import Conversation
from jaxrl.llm.decoder import Decoder
from jaxrl.llm.sampler import check_lengths, sample
from jaxrl.llm.token_distribution import Sampling
from jaxrl.llm.tokenizer import Tokenizer


def generate(
    model: Decoder,
    tokenizer: Tokenizer,
    prompts: Sequence[str | Conversation],
    *,
    max_new_tokens: int = 256,
    sampling: Sampling | None = None,
    seed: int = 0,
    chat: bool | None = None,
    batch_size: int = 32,
) -> list[str]:
    """A reply to each prompt.

    Text is a user's message if `chat` is true, and is continued as it is if false. By default it
    is a message wherever there is a chat template.
    """
    if isinstance(prompts, str):
        raise ConfigError("prompts must be a list. Put a single prompt in brackets.")
    key = jax.random.key(checked("seed", seed, int, minimum=0))
    batch_size = checked("batch_size", batch_size, int, minimum=1)
    limit = checked("max_new_tokens", max_new_tokens, int, minimum=1)
    encoded = [encode_prompt(tokenizer, prompt, chat) for prompt in prompts]
    check_lengths(model.architecture, map(len, encoded), limit)

    # Prompts of like lengths share a batch, to pad less.
    order = sorted(range(len(encoded)), key=lambda index: len(encoded[index]))
    replies: dict[int, str] = {}
    for start in range(0, len(order), batch_size):
        chosen = order[start : start + batch_size]
        # Repeats fill the last batch, so that it needs no program of its own.
        rows = np.resize(chosen, min(batch_size, len(order)))
        completions = sample(
            jax.random.fold_in(key, start),
            model,
            *pad_left([encoded[index] for index in rows]),
            max_new_tokens=limit,
            end_tokens=tokenizer.end_tokens,
            sampling=sampling,
        )
        if np.isnan(completions.log_probs).any():
            raise JaxrlError("The model's logits are NaN or infinite, so its weights are unusable.")
        texts = texts_of(tokenizer, completions.tokens, completions.mask)
        replies |= zip(chosen, texts, strict=False)
    return [replies[index] for index in range(len(encoded))]


def encode_prompt(tokenizer: Tokenizer, prompt: str | Conversation, chat: bool | None) -> list[int]:
    """The tokens that a reply follows."""
    if not isinstance(prompt, str):
        return tokenizer.encode_chat(prompt)
    if tokenizer.has_chat_template if chat is None else chat:
        return tokenizer.encode_chat([{"role": "user", "content": prompt}])
    return tokenizer.encode(prompt)


def pad_left(rows: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """Rows of unequal lengths as tokens [B, T], and the mask that is false on their padding."""
    lengths = np.array([len(row) for row in rows], int)
    mask = np.arange(lengths.max(initial=0), 0, -1) <= lengths[:, None]
    tokens = np.zeros(mask.shape, np.int32)
    tokens[mask] = [token for row in rows for token in row]
    return tokens, mask


def texts_of(tokenizer: Tokenizer, tokens: Any, mask: Any) -> list[str]:
    """Completions as text, without their end tokens."""
    tokens = np.asarray(tokens)
    kept = np.asarray(mask) & ~np.isin(tokens, tokenizer.end_tokens)
    return [tokenizer.decode(row[x]) for row, x in zip(tokens, kept, strict=True)]
