"""Completions of prompts, from tokens to tokens."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import ConfigError, Record, checked, hardware, trees
from jaxrl.core.batching import any_in_batch
from jaxrl.llm.generation.layout import Layout, bucket, count_slots
from jaxrl.llm.generation.slots import sample_in_slots
from jaxrl.llm.generation.token_distribution import Sampling
from jaxrl.llm.models import sharding
from jaxrl.llm.models.architecture import Architecture, is_tiny
from jaxrl.llm.models.decoder import Cache, Decoder, checked_tokens, is_concrete

_BYTES_OF_A_TOKEN = 13
_MOST_BYTES_IN_ONE_PROGRAM = 1_000_000_000
# Prompts are read in pieces of about so many tokens over all rows: enough for fast products.
_TOKENS_IN_A_PIECE = {"cpu": 256}
_TOKENS_IN_AN_ACCELERATORS_PIECE = 4096
_SHORTEST_PIECE = 8
_SHARED_PIECE = bucket(1)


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
    batch_size: int | None = None,
    row_ids: Any = None,
    progress: Callable[[int], None] | None = None,
) -> Completions:
    """Continues each row of `prompts`, [P, T], `group_size` times. `mask` is false on padding.

    It decodes `batch_size` rows at once, or by default as many as pay and fit, and a row that ends
    gives its place to one that waits. Inside `jit` or `vmap` it decodes all rows at once.

    A row's draws follow from `key` and its entry of `row_ids`, which by default count from 0. A row
    whose id is negative stays empty. `progress` gets the number of rows that have just ended.
    """
    prompts, mask = checked_tokens(model.architecture, prompts, mask)
    limit = checked("max_new_tokens", max_new_tokens, int, minimum=1)
    group_size = checked("group_size", group_size, int, minimum=1)
    batch_size = checked("batch_size", batch_size, int | None, minimum=1)
    ends = checked("end_tokens", end_tokens, tuple[int, ...], minimum=0)
    sampling = checked("sampling", Sampling() if sampling is None else sampling, Sampling)
    if not model.architecture.causal:
        raise ConfigError("A model with causal=False has no cache, and no next token to draw.")
    if is_concrete(mask):
        check_lengths(model.architecture, np.asarray(mask).sum(1), limit)
    rows = len(prompts) * group_size
    _check_memory(f"{rows:,} replies of {limit:,} tokens", rows * limit * _BYTES_OF_A_TOKEN)
    row_ids = _checked_ids(row_ids, rows)
    # Within `jit`, even a constant is traced.
    arrays = jax.tree.leaves((key, model, prompts, mask, sampling, row_ids, jnp.zeros(())))
    width, room, is_traced = bucket(prompts.shape[1]), bucket(limit), not is_concrete(*arrays)
    if is_traced:  # The caller's program has these shapes already.
        width, room = prompts.shape[1] if width == bucket(1) else width, limit
        needed = _cache_bytes(model, rows, width + room)
        _check_memory(f"The caches of {rows:,} rows of {width + room:,} tokens", needed)
    elif batch_size or not _is_small(model, rows, width + room):
        sizes = len(prompts), prompts.shape[1], limit
        layout = Layout.create(model, count_slots(model, rows, *sizes, batch_size), *sizes)
        lists = [x[own].tolist() for x, own in zip(*map(np.asarray, (prompts, mask)), strict=True)]
        how = np.asarray(row_ids), layout, limit, ends, sampling, progress
        return Completions(**jax.device_put(sample_in_slots(key, model, lists, *how)))
    pad = np.pad if is_concrete(prompts, mask) else jnp.pad
    left = [(0, 0), (width - prompts.shape[1], 0)]
    prompts, mask = pad(prompts.astype(np.int32), left), pad(mask, left)
    completions = _sample(key, model, prompts, mask, row_ids, sampling, limit, ends, room)
    if progress and not is_traced:
        progress(int(np.asarray(completions.mask)[:, 0].sum()))
    return jax.tree.map(lambda x: x[:, :limit], completions)


def is_cut_short(tokens: Any, mask: Any, end_tokens: tuple[int, ...]) -> jax.Array:
    """Which rows reached the length limit without an end token."""
    return ~(jnp.isin(tokens, jnp.array(end_tokens, jnp.int32)) & mask).any(1)


def check_lengths(
    architecture: Architecture, lengths: Any, max_new_tokens: int, name: str = "Prompt {}"
) -> None:
    """Refuses a prompt that is empty, or that leaves no room for its completion."""
    most = architecture.max_length
    for index, length in enumerate(lengths):
        if not length:
            raise ConfigError(f"{name.format(index)} has no tokens.")
        if length + max_new_tokens > most and not architecture.is_recurrent:
            raise ConfigError(
                f"{name.format(index)} has {length:,} tokens. With max_new_tokens={max_new_tokens} "
                f"that is more than the model's {most:,}. Shorten either: nothing is cut for you."
            )


def _checked_ids(row_ids: Any, rows: int) -> Any:
    ids = np.arange(rows) if row_ids is None else row_ids
    ids = ids if isinstance(ids, jax.Array) else np.asarray(ids)
    if ids.shape != (rows,) or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ConfigError(f"row_ids must be {rows} integers, not {ids.dtype}{list(ids.shape)}.")
    if is_concrete(ids) and (np.asarray(ids) != np.asarray(ids).astype(np.int32)).any():
        raise ConfigError("row_ids must fit in 32 bits, so be below 2,147,483,648.")
    return ids.astype(np.int32)


def _is_small(model: Decoder, rows: int, capacity: int) -> bool:
    """Whether one program should do it all, since a step would take less than its launches."""
    most = min(hardware.usable_memory() // 4, _MOST_BYTES_IN_ONE_PROGRAM)
    return is_tiny(model.architecture) and _cache_bytes(model, rows, capacity) <= most


def _cache_bytes(model: Decoder, rows: int, capacity: int) -> int:
    """On each device, when all rows are decoded at once."""
    parts = sharding.data_size(model.mesh)
    own = rows if rows % parts else rows // parts
    return trees.size_in_bytes(jax.eval_shape(lambda: model.empty_cache(own, capacity)))


def _check_memory(what: str, needed: int) -> None:
    if needed > (available := hardware.usable_memory()):
        raise ConfigError(
            f"{what} take {needed / 1e9:,.1f} GB on a device, and there are "
            f"{available / 1e9:,.1f}. Use a smaller batch, or fewer tokens."
        )


@functools.partial(jax.jit, static_argnames=("end_tokens", "room"))
def _sample(
    key: jax.Array,
    model: Decoder,
    prompts: jax.Array,
    mask: jax.Array,
    row_ids: jax.Array,
    sampling: Sampling,
    limit: jax.Array,
    end_tokens: tuple[int, ...],
    room: int,
) -> Completions:
    """All rows at once, as one compiled program."""
    group_size = len(row_ids) // len(prompts)

    def draw(now: _Decoding) -> _Decoding:
        logits = model.logits(now.hidden)
        token, chosen, entropies = sampling.next_tokens(key, logits, row_ids, now.step[None])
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
        is_live=mask.any(1).repeat(group_size) & (row_ids >= 0),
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
    completions: Completions = sharding.replicated(model.mesh, end.completions)
    return completions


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
    if shares and not model.architecture.has_delta_rule:  # A delta rule cannot skip a gap.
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
