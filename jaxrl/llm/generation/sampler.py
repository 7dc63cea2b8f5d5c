"""Completions of prompts, as one compiled program."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import ConfigError, Record, checked, hardware, trees
from jaxrl.core.batching import any_in_batch
from jaxrl.llm.generation.token_distribution import Sampling, chosen_and_entropy
from jaxrl.llm.models.architecture import Architecture
from jaxrl.llm.models.decoder import Cache, Decoder, checked_tokens, is_concrete

_SHORTEST_BUCKET = 32
# Prompts are read in pieces of about so many tokens over all rows: enough for fast products.
_TOKENS_IN_A_PIECE = {"cpu": 256}
_TOKENS_IN_AN_ACCELERATORS_PIECE = 4096
_SHORTEST_PIECE = 8
_SHARED_PIECE = _SHORTEST_BUCKET


class Completions(Record):
    """Row `p × group_size + g` is completion g of prompt p. All are [rows, new tokens]."""

    tokens: jax.Array
    mask: jax.Array
    """True up to and including the first end token. The other arrays are 0 after it."""
    log_probs: jax.Array
    """Of each token under `Sampling.log_probs`."""
    entropies: jax.Array
    """Of that distribution."""


class _Decoding(Record):
    step: jax.Array
    cache: Cache
    hidden: jax.Array
    is_live: jax.Array
    completions: Completions


def sample(
    key: jax.Array,
    model: Decoder,
    prompts: Any,
    mask: Any = None,
    *,
    max_new_tokens: int,
    end_tokens: Sequence[int] = (),
    sampling: Sampling | None = None,
    group_size: int = 1,
) -> Completions:
    """Continues each row of `prompts`, [P, T], `group_size` times. `mask` is false on padding.

    It stops once every row has drawn an end token. It works inside `jit` and `vmap`.
    """
    prompts, mask = checked_tokens(model.architecture, prompts, mask)
    limit = checked("max_new_tokens", max_new_tokens, int, minimum=1)
    group_size = checked("group_size", group_size, int, minimum=1)
    ends = checked("end_tokens", end_tokens, tuple[int, ...], minimum=0)
    sampling = checked("sampling", Sampling() if sampling is None else sampling, Sampling)
    if is_concrete(mask):
        check_lengths(model.architecture, np.asarray(mask).sum(1), limit)
    width, room = bucket(prompts.shape[1]), bucket(limit)
    if not is_concrete(key, prompts):  # The caller's program has these shapes already.
        width, room = prompts.shape[1] if width == _SHORTEST_BUCKET else width, limit
    check_memory(model, len(prompts) * group_size, width + room)
    pad = np.pad if is_concrete(prompts, mask) else jnp.pad
    left = [(0, 0), (width - prompts.shape[1], 0)]
    prompts, mask = pad(prompts.astype(np.int32), left), pad(mask, left)
    completions = _sample(key, model, prompts, mask, sampling, limit, ends, group_size, room)
    return jax.tree.map(lambda x: x[:, :limit], completions)


def bucket(length: int) -> int:
    """Lengths with the same bucket share a compiled program."""
    return max(_SHORTEST_BUCKET, 1 << (length - 1).bit_length())


def check_lengths(
    architecture: Architecture, lengths: Any, max_new_tokens: int, name: str = "Prompt {}"
) -> None:
    """Refuses a prompt that is empty, or that leaves no room for its completion."""
    most = architecture.max_length
    for index, length in enumerate(lengths):
        if not length:
            raise ConfigError(f"{name.format(index)} has no tokens.")
        if length + max_new_tokens > most:
            raise ConfigError(
                f"{name.format(index)} has {length:,} tokens. With max_new_tokens={max_new_tokens} "
                f"that is more than the model's {most:,}. Shorten either: nothing is cut for you."
            )


def check_memory(model: Decoder, rows: int, capacity: int) -> None:
    """Refuses a batch whose cache would not fit."""
    needed = trees.size_in_bytes(jax.eval_shape(lambda: model.empty_cache(rows, capacity)))
    available = hardware.usable_memory() * (model.mesh.size if model.mesh else 1)
    if needed > available:
        raise ConfigError(
            f"The cache of {rows:,} rows of {capacity:,} tokens takes {needed / 1e9:,.1f} GB, and "
            f"there are {available / 1e9:,.1f}. Use a smaller batch, or fewer tokens."
        )


@functools.partial(jax.jit, static_argnames=("end_tokens", "group_size", "room"))
def _sample(
    key: jax.Array,
    model: Decoder,
    prompts: jax.Array,
    mask: jax.Array,
    sampling: Sampling,
    limit: jax.Array,
    end_tokens: tuple[int, ...],
    group_size: int,
    room: int,
) -> Completions:
    def draw(now: _Decoding) -> _Decoding:
        log_probs = sampling.log_probs(model.logits(now.hidden))
        token = sampling.draw(jax.random.fold_in(key, now.step), log_probs)
        chosen, entropies = chosen_and_entropy(log_probs, token)
        drawn = Completions(tokens=token, mask=now.is_live, log_probs=chosen, entropies=entropies)
        drawn = trees.select(now.is_live, drawn, trees.zeros_like(drawn))
        return now.replace(
            step=now.step + 1,
            is_live=now.is_live & ~jnp.isin(token, jnp.array(end_tokens, jnp.int32)),
            completions=jax.tree.map(
                lambda x, new: x.at[:, now.step].set(new), now.completions, drawn
            ),
        )

    def read_and_draw(now: _Decoding) -> _Decoding:
        last = now.completions.tokens[:, now.step - 1]
        hidden, cache = model.hidden(last[:, None], None, now.cache)
        return draw(now.replace(hidden=hidden[:, 0], cache=cache))

    hidden, cache = _read_prompts(model, *_right_aligned(prompts, mask), room)
    shape = len(prompts) * group_size, room
    start = _Decoding(
        step=jnp.int32(0),
        cache=cache.repeat(group_size),
        hidden=hidden.repeat(group_size, axis=0),
        is_live=mask.any(1).repeat(group_size),
        completions=Completions(
            tokens=jnp.zeros(shape, jnp.int32),
            mask=jnp.zeros(shape, bool),
            log_probs=jnp.zeros(shape, jnp.float32),
            entropies=jnp.zeros(shape, jnp.float32),
        ),
    )
    end: _Decoding = jax.lax.while_loop(
        lambda now: (now.step < limit) & any_in_batch(now.is_live), read_and_draw, draw(start)
    )
    return end.completions


def _right_aligned(prompts: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
    order = jnp.argsort(mask, axis=1, stable=True)
    return jnp.take_along_axis(prompts, order, 1), jnp.take_along_axis(mask, order, 1)


def _read_prompts(
    model: Decoder, prompts: jax.Array, mask: jax.Array, room: int
) -> tuple[jax.Array, Cache]:
    """The last token's hidden state, and the cache. Pieces that are all padding are skipped."""
    rows, width = prompts.shape
    budget = _TOKENS_IN_A_PIECE.get(hardware.platform(), _TOKENS_IN_AN_ACCELERATORS_PIECE)
    piece = max(_SHORTEST_PIECE, budget >> (rows - 1).bit_length())
    cache = model.empty_cache(rows, width + room)
    if width % piece or width == piece:
        hidden, cache = model.hidden(prompts, mask, cache)
        return hidden[:, -1], cache

    def read(state: tuple[jax.Array, Cache]) -> tuple[jax.Array, Cache]:
        cache = state[1]
        parts = (
            jax.lax.dynamic_slice_in_dim(x, cache.next_slot, piece, 1) for x in (prompts, mask)
        )
        hidden, cache = model.hidden(next(parts), next(parts), cache)
        return hidden[:, -1], cache

    shares = piece < _SHARED_PIECE < width and not model.mesh
    if shares and model.architecture.mixer == "attention":  # A delta rule cannot skip a gap.
        mask, shared = _read_shared_start(model, prompts, mask, piece, width + room)
        cache = shared.repeat(rows)
    first = (mask.any(0).argmax() // piece * piece).astype(jnp.int32)
    cache = cache.replace(next_slot=first)
    hidden = jnp.zeros((rows, model.architecture.hidden_size), model.dtype)
    return jax.lax.while_loop(lambda state: state[1].next_slot < width, read, (hidden, cache))


def _read_shared_start(
    model: Decoder, prompts: jax.Array, mask: jax.Array, piece: int, capacity: int
) -> tuple[jax.Array, Cache]:
    """Reads once what all prompts begin with, such as a system message, into the first slots.

    It takes whole pieces, and never a last token. Returns the mask of what is left, and the cache.
    """
    slots = jnp.arange(prompts.shape[1])
    starts = jax.vmap(jnp.roll)(prompts, mask.sum(1))
    is_shared = (starts == starts[0]).all(0) & (slots < mask.sum(1).min() - 1)
    count = is_shared.argmin() // piece * piece

    def read(cache: Cache) -> Cache:
        places = cache.next_slot + jnp.arange(_SHARED_PIECE)[None]
        return model.hidden(starts[0, places], places < count, cache)[1]

    empty = model.empty_cache(1, capacity)
    cache = jax.lax.while_loop(lambda cache: cache.next_slot < count, read, empty)
    return mask & (mask.cumsum(1) > count), cache
