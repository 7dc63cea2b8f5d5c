"""Completions of prompts, from text to text."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.core import ConfigError, JaxrlError, checked
from jaxrl.llm.generation.sampler import Completions, check_lengths, is_cut_short, sample
from jaxrl.llm.generation.token_distribution import Sampling
from jaxrl.llm.generation.unmasking import MaskedSequence, Plan, Unmasking, unmask
from jaxrl.llm.models.architecture import Architecture
from jaxrl.llm.models.decoder import Decoder
from jaxrl.llm.models.messages import Conversation, read_template_kwargs
from jaxrl.llm.models.tokenizer import DEFAULT_GAP, Tokenizer
from jaxrl.llm.tasks.conversations import as_messages
from jaxrl.llm.tasks.examples import Example, naming

DIFFUSION_BATCH_SIZE = 32

_USUAL_LIMIT = 256


def generate(
    model: Decoder,
    tokenizer: Tokenizer,
    prompts: Sequence[str | Conversation | Example],
    *,
    max_new_tokens: int | None = None,
    sampling: Sampling | None = None,
    seed: int = 0,
    chat: bool | None = None,
    batch_size: int | None = None,
    unmasking: Unmasking | None = None,
    suffixes: Sequence[str] | None = None,
    tools: Sequence[Mapping[str, Any]] | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> list[str]:
    """A completion of each prompt, of up to 256 tokens unless `max_new_tokens` is given.

    Text is a user's message if `chat` is true, and is continued as it is if false. By default it
    is a message wherever there is a chat template. Messages that end with the assistant's first
    words are continued, and the completion is what follows those. `tools` and
    `chat_template_kwargs` go to the template. `batch_size` replies are written at once, by default
    as many as pay and fit.

    A diffusion model fills a gap of the length that it was trained on, in the order of
    `unmasking`. Each of the `suffixes` is the text that follows one prompt's gap.
    """
    if isinstance(prompts, str):
        raise ConfigError("prompts must be a list. Put a single prompt in brackets.")
    key = jax.random.key(checked("seed", seed, int, minimum=0))
    batch_size = checked("batch_size", batch_size, int | None, minimum=1)
    sampling = checked("sampling", Sampling() if sampling is None else sampling, Sampling)
    limit = reply_limit(model.architecture, tokenizer, max_new_tokens)
    kwargs = read_template_kwargs(chat_template_kwargs) | read_template_kwargs({"tools": tools})
    encoded, after, plan = read_request(
        model.architecture, tokenizer, prompts, limit, chat, unmasking, suffixes, kwargs
    )
    how = plan, limit, sampling, batch_size
    return complete(key, model, tokenizer, encoded, after, *how)[0] if encoded else []


def complete(
    key: jax.Array,
    model: Decoder,
    tokenizer: Tokenizer,
    before: Sequence[list[int]],
    after: Sequence[list[int]],
    plan: Plan | None,
    limit: int,
    sampling: Sampling,
    batch_size: int | None,
    first_row: int = 0,
    progress: Callable[[int], None] = lambda count: None,
) -> tuple[list[str], list[bool]]:
    """A reply to each prompt that `read_request` gives, and whether the limit cut it short."""

    def sampled() -> Iterator[tuple[Sequence[int], Completions]]:
        options: dict[str, Any] = {"batch_size": batch_size, "progress": progress}
        options |= {"max_new_tokens": limit, "end_tokens": tokenizer.end_tokens}
        ids = first_row + np.arange(len(before))
        drawn = sample(key, model, *pad_left(before), sampling=sampling, row_ids=ids, **options)
        yield range(len(before)), drawn

    def unmasked(plan: Plan, size: int) -> Iterator[tuple[Sequence[int], Completions]]:
        # Prompts of like lengths share a batch, to pad less.
        order = sorted(range(len(before)), key=lambda index: len(before[index]))
        for start in range(0, len(order), size):
            chosen = order[start : start + size]
            # Repeats fill the last batch, so that it needs no program of its own.
            rows = np.resize(chosen, min(size, first_row + len(order)))
            # A delta rule takes padding only at a row's ends.
            suffixes = [x[:, ::-1] for x in _padded([after[row][::-1] for row in rows])]
            sequence = MaskedSequence.around(_padded([before[x] for x in rows]), limit, suffixes)
            own_key = jax.random.fold_in(key, first_row + start)
            yield chosen, unmask(own_key, model, sequence, tokenizer, plan, sampling)
            progress(len(chosen))

    texts, is_cut = [""] * len(before), [False] * len(before)
    for rows, drawn in unmasked(plan, batch_size or DIFFUSION_BATCH_SIZE) if plan else sampled():
        if np.isnan(drawn.log_probs).any():
            raise JaxrlError("The model's logits are NaN or infinite, so its weights are unusable.")
        written = texts_of(tokenizer, drawn.tokens, drawn.mask)
        cuts = is_cut_short(drawn.tokens, drawn.mask, tokenizer.end_tokens).tolist()
        for row, text, cut in zip(rows, written, cuts, strict=False):
            texts[row], is_cut[row] = text, cut
    return texts, is_cut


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
    prompts: Sequence[str | Conversation | Example],
    limit: int,
    chat: bool | None,
    unmasking: Unmasking | None,
    suffixes: Sequence[str] | None,
    kwargs: Mapping[str, Any] | None = None,
) -> tuple[list[list[int]], list[list[int]], Plan | None]:
    """The tokens around each completion, and a diffusion model's plan. It needs no weights."""
    unmasking = checked_unmasking(architecture, unmasking)
    if suffixes is not None and architecture.causal:
        raise ConfigError("Only a diffusion model can read a suffix. This one is causal.")
    if suffixes is not None and (isinstance(suffixes, str) or len(suffixes) != len(prompts)):
        raise ConfigError(f"suffixes must be a list of {len(prompts)} texts, one for each prompt.")
    before = [
        encode_example(tokenizer, x, chat, kwargs=kwargs)
        if isinstance(x, Example)
        else encode_prompt(tokenizer, x, chat, kwargs)
        for x in prompts
    ]
    after = [tokenizer.encode(x, add_special_tokens=False) for x in suffixes or [""] * len(before)]
    lengths = [len(x) and len(x) + len(y) for x, y in zip(before, after, strict=True)]
    check_lengths(architecture, lengths, limit)
    return before, after, unmasking.plan(limit) if unmasking else None


def encode_prompt(
    tokenizer: Tokenizer,
    prompt: str | Conversation,
    chat: bool | None,
    kwargs: Mapping[str, Any] | None = None,
) -> list[int]:
    """The tokens that a completion follows. `kwargs` go to the chat template."""
    if _is_chat(tokenizer, prompt, chat, kwargs):
        return tokenizer.encode_chat(as_messages(prompt), **kwargs or {})
    return tokenizer.encode(str(prompt))


def encode_example(
    tokenizer: Tokenizer,
    example: Example,
    chat: bool | None,
    prompt: str | Conversation | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> list[int]:
    """The same for an example's prompt, or another in its place, with its tools and options."""
    prompt = example.prompt if prompt is None else prompt
    with naming(example.origin):
        if tokenizer.is_legacy:
            if not (isinstance(prompt, str) or tokenizer.has_chat_template):
                raise ConfigError(
                    "version 0.1.0 read no messages here. Its run needs env.legacy_rows=true."
                )
            return encode_prompt(tokenizer, prompt, chat)
        chat = is_chat(tokenizer, example, chat, prompt)
        return encode_prompt(tokenizer, prompt, chat, {**(kwargs or {}), **example.template_kwargs})


def is_chat(
    tokenizer: Tokenizer, example: Example, chat: bool | None, prompt: str | Conversation
) -> bool:
    """Whether an example goes through the chat template. Refuses one that has to and cannot."""
    if example.is_plain and chat:
        raise ConfigError("with chat set, chosen and rejected need a prompt, or to be messages.")
    has_system = example.given("system") is not None and not isinstance(prompt, str)
    if has_system and (chat is False or not tokenizer.has_chat_template):
        raise ConfigError(
            "the field system needs a chat template. Put its text in the prompt, or rename it."
        )
    chat = False if example.is_plain else chat
    if chat is None and isinstance(prompt, str) and tokenizer.is_rendered(prompt):
        raise ConfigError(
            "the prompt is in the chat template's form already, and would be wrapped again. Set "
            "chat to false, or give it as messages."
        )
    return _is_chat(tokenizer, prompt, chat, example.template_kwargs)


def _is_chat(
    tokenizer: Tokenizer,
    prompt: str | Conversation,
    chat: bool | None,
    kwargs: Mapping[str, Any] | None,
) -> bool:
    if not isinstance(prompt, str) or (tokenizer.has_chat_template if chat is None else chat):
        return True
    if kwargs:
        raise ConfigError(
            f"{', '.join(kwargs)} would need a chat template, and this is plain text."
        )
    return False


def pad_left(rows: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """Rows of unequal lengths as tokens [B, T], and the mask that is false on their padding."""
    lengths = np.array([len(row) for row in rows], int)
    mask = np.arange(lengths.max(initial=0), 0, -1) <= lengths[:, None]
    tokens = np.zeros(mask.shape, np.int32)
    tokens[mask] = [token for row in rows for token in row]
    return tokens, mask


def _padded(rows: Sequence[Sequence[int]]) -> list[np.ndarray]:
    """On the left to a power of two, so that few programs serve many batches."""
    width = max(map(len, rows))
    more = (1 << (width - 1).bit_length()) - width if width else 0
    return [np.pad(x, [(0, 0), (more, 0)]) for x in pad_left(rows)]


def texts_of(tokenizer: Tokenizer, tokens: Any, mask: Any) -> list[str]:
    """Completions as text, without their end tokens."""
    tokens = np.asarray(tokens)
    kept = np.asarray(mask) & ~np.isin(tokens, tokenizer.end_tokens)
    return [tokenizer.decode(row[x]) for row, x in zip(tokens, kept, strict=True)]
