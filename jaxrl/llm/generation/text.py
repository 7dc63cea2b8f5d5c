"""Completions of prompts, from text to text."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.core import ConfigError, JaxrlError, checked
from jaxrl.llm.generation.sampler import Completions, check_lengths, sample
from jaxrl.llm.generation.token_distribution import Sampling
from jaxrl.llm.generation.unmasking import MaskedSequence, Plan, Unmasking, unmask
from jaxrl.llm.models.architecture import Architecture
from jaxrl.llm.models.chat_template import Conversation
from jaxrl.llm.models.decoder import Decoder
from jaxrl.llm.models.tokenizer import DEFAULT_GAP, Tokenizer
from jaxrl.llm.tasks.examples import Example

_USUAL_LIMIT = 256


def generate(
    model: Decoder,
    tokenizer: Tokenizer,
    prompts: Sequence[str | Conversation],
    *,
    max_new_tokens: int | None = None,
    sampling: Sampling | None = None,
    seed: int = 0,
    chat: bool | None = None,
    batch_size: int = 32,
    unmasking: Unmasking | None = None,
    suffixes: Sequence[str] | None = None,
) -> list[str]:
    """A completion of each prompt, of up to 256 tokens unless `max_new_tokens` is given.

    Text is a user's message if `chat` is true, and is continued as it is if false. By default it
    is a message wherever there is a chat template.

    A diffusion model fills a gap of the length that it was trained on, in the order of
    `unmasking`. Each of the `suffixes` is the text that follows one prompt's gap.
    """
    if isinstance(prompts, str):
        raise ConfigError("prompts must be a list. Put a single prompt in brackets.")
    key = jax.random.key(checked("seed", seed, int, minimum=0))
    batch_size = checked("batch_size", batch_size, int, minimum=1)
    sampling = checked("sampling", Sampling() if sampling is None else sampling, Sampling)
    limit = reply_limit(model.architecture, tokenizer, max_new_tokens)
    encoded, after, plan = read_request(
        model.architecture, tokenizer, prompts, limit, chat, unmasking, suffixes
    )

    def complete(key: jax.Array, rows: np.ndarray) -> Completions:
        before, ends = pad_left([encoded[x] for x in rows]), tokenizer.end_tokens
        if plan is None:
            return sample(
                key, model, *before, max_new_tokens=limit, end_tokens=ends, sampling=sampling
            )
        sequence = MaskedSequence.around(before, limit, pad_left([after[x] for x in rows]))
        return unmask(key, model, sequence, tokenizer, plan, sampling)

    # Prompts of like lengths share a batch, to pad less.
    order = sorted(range(len(encoded)), key=lambda index: len(encoded[index]))
    texts: dict[int, str] = {}
    for start in range(0, len(order), batch_size):
        chosen = order[start : start + batch_size]
        # Repeats fill the last batch, so that it needs no program of its own.
        rows = np.resize(chosen, min(batch_size, len(order)))
        completions = complete(jax.random.fold_in(key, start), rows)
        if np.isnan(completions.log_probs).any():
            raise JaxrlError("The model's logits are NaN or infinite, so its weights are unusable.")
        written = texts_of(tokenizer, completions.tokens, completions.mask)
        texts |= zip(chosen, written, strict=False)
    return [texts[index] for index in range(len(encoded))]


def reply_limit(architecture: Architecture, tokenizer: Tokenizer, given: int | None) -> int:
    """`max_new_tokens` with its default."""
    usual = _USUAL_LIMIT if architecture.causal else tokenizer.gap_length or DEFAULT_GAP
    return int(checked("max_new_tokens", usual if given is None else given, int, minimum=1))


def checked_unmasking(architecture: Architecture, given: Unmasking | None) -> Unmasking | None:
    """None for a causal model, which must be given none."""
    if architecture.causal and given is not None:
        raise ConfigError("steps, block_length and order are for diffusion models. This is causal.")
    return None if architecture.causal else checked("unmasking", given or Unmasking(), Unmasking)


def read_request(
    architecture: Architecture,
    tokenizer: Tokenizer,
    prompts: Sequence[str | Conversation],
    limit: int,
    chat: bool | None,
    unmasking: Unmasking | None,
    suffixes: Sequence[str] | None,
) -> tuple[list[list[int]], list[list[int]], Plan | None]:
    """The tokens around each completion, and a diffusion model's plan. It needs no weights."""
    unmasking = checked_unmasking(architecture, unmasking)
    if suffixes is not None and architecture.causal:
        raise ConfigError("Only a diffusion model can read a suffix. This one is causal.")
    if suffixes is not None and (isinstance(suffixes, str) or len(suffixes) != len(prompts)):
        raise ConfigError(f"suffixes must be a list of {len(prompts)} texts, one for each prompt.")
    before = [encode_prompt(tokenizer, prompt, chat) for prompt in prompts]
    after = [tokenizer.encode(x, add_special_tokens=False) for x in suffixes or [""] * len(before)]
    lengths = [len(x) and len(x) + len(y) for x, y in zip(before, after, strict=True)]
    check_lengths(architecture, lengths, limit)
    return before, after, unmasking.plan(limit) if unmasking else None


def encode_prompt(tokenizer: Tokenizer, prompt: str | Conversation, chat: bool | None) -> list[int]:
    """The tokens that a completion follows."""
    if not isinstance(prompt, str):
        return tokenizer.encode_chat(prompt)
    if tokenizer.has_chat_template if chat is None else chat:
        return tokenizer.encode_chat([{"role": "user", "content": prompt}])
    return tokenizer.encode(prompt)


def encode_example(
    tokenizer: Tokenizer,
    example: Example,
    chat: bool | None,
    prompt: str | Conversation | None = None,
) -> list[int]:
    """The same for an example's prompt, or another in its place, with its tools and options."""
    try:
        return encode_prompt(tokenizer, example.prompt if prompt is None else prompt, chat)
    except ConfigError as error:
        raise ConfigError(f"In {example.origin}: {error}") from error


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
