"""A cache in pages, which rows may share, and a block's way to read and write it.

A row's table lists its prompt's pages and then its reply's. A place counts tokens along that table.
Each device along `data` has its own pages, and a table numbers those of the row's device.
"""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from jaxrl.core import Record, hardware, static
from jaxrl.llm.models import sharding
from jaxrl.llm.models.architecture import Architecture
from jaxrl.llm.models.attention import View
from jaxrl.llm.models.decoder import Decoder

# Attention works on tiles of at most so many rows, and about so many keys over those rows.
_TILE = {"cpu": (16, 2048)}
_ACCELERATORS_TILE = 256, 32_768
# Wide tiles waste work on short rows, and each tile has a fixed cost.
_TILES_IN_A_TABLE, _FEWEST_PAGES_IN_A_TILE = 4, 2
_HIDDEN = -1e30


class Pass(Record):
    """What some rows read next: one token each, or one whole page each."""

    tokens: Any
    """[B, T], with -1 for padding."""
    tables: Any
    """[B, pages]. A row that only fills the batch has page 0, which no other reads."""
    places: Any
    """[B]: that of the first token."""
    gaps: Any
    """[B]: where the prompt's short page ends. The rest of that page is unused."""


class Pages(Record):
    """One block's keys, [pages, heads, head size, page size], and values, with those two swapped.

    Each is then the right operand of its product as it lies.
    """

    keys: jax.Array
    values: jax.Array


class PagedView(View):
    """Its work follows the lengths of the rows, which should be in order, and not the capacity."""

    rows: Pass
    mesh: Mesh | None = static()

    @classmethod
    def create(cls, architecture: Architecture, rows: Pass, page: int, mesh: Mesh | None) -> Self:
        """For pages of so many tokens."""
        first = rows.places - -rows.gaps % page
        positions = first[:, None] + jnp.arange(rows.tokens.shape[1])
        return cls.at(architecture, positions, rows=rows, mesh=mesh)

    def mix(self, q: jax.Array, k: jax.Array, v: jax.Array, cache: Pages) -> tuple[Any, Any]:
        """All rows write first, so one may read the page of another in the same pass."""
        by_row, heads = mesh_axes(self.mesh, k.shape[2])
        new, old = PartitionSpec(by_row, None, heads), PartitionSpec(by_row, heads)
        specs = (PartitionSpec(by_row), new, new, new, old), (new, old)
        mixed, cache = on_each_device(self.mesh, _mix, *specs)(self.rows, q, k, v, cache)
        return mixed, cache


def empty_pages(model: Decoder, count: int, page: int) -> Any:
    """Those of one block of attention."""
    a, mesh = model.architecture, model.mesh
    # A CPU would convert a whole array of bfloat16 to write or read a part, so it keeps the bits.
    dtype = "uint16" if (model.dtype, hardware.platform()) == ("bfloat16", "cpu") else model.dtype
    values = jnp.zeros((count, a.key_heads, page, a.head_width), dtype)
    pages = Pages(keys=values.swapaxes(2, 3), values=values)
    if mesh is None:
        return pages
    places = sharding.sharding(mesh, values.shape, ("batch", "kv_heads"))
    return jax.lax.with_sharding_constraint(pages, places)


def tile_shape(rows: int, columns: int, page: int) -> tuple[int, int]:
    """The rows and the pages of each that attention takes at once, from tables of this shape."""
    most_rows, keys = _TILE.get(hardware.platform(), _ACCELERATORS_TILE)
    span = max(columns // _TILES_IN_A_TABLE, _FEWEST_PAGES_IN_A_TILE)
    if columns <= _TILES_IN_A_TABLE:  # So short a table is one tile, which needs no loop.
        span, most_rows = columns, max(keys // (columns * page), 1)
    height = -(-rows // -(-rows // most_rows))
    return height, max(min(keys // (height * page), span), 1)


def _mix(rows: Pass, q: jax.Array, k: jax.Array, v: jax.Array, cache: Pages) -> Any:
    (batch, length, heads, width), cache = k.shape, _written(rows, k, v, cache)
    height, span = tile_shape(batch, rows.tables.shape[1], cache.keys.shape[-1])

    def in_bands(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, -batch % height)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(-1, height, *x.shape[1:])

    q = q.reshape(batch, length, heads, -1, width).swapaxes(1, 2)
    bands = jax.tree.map(in_bands, (rows, q))
    mixed = jax.lax.map(lambda band: _attend(band[0], band[1], cache, span), bands)
    mixed = jax.lax.collapse(mixed, 0, 2)[:batch]
    return mixed.swapaxes(1, 2).reshape(batch, length, -1, width), cache


def _written(rows: Pass, k: jax.Array, v: jax.Array, cache: Pages) -> Pages:
    """It indexes only leading axes, since XLA would copy the cache to skip one."""
    (_, length, heads, width), page = k.shape, cache.keys.shape[-1]
    own, k, v = pages_at(rows, rows.places, page), k.transpose(0, 2, 3, 1), v.swapaxes(1, 2)
    k, v = k.view(cache.keys.dtype), v.view(cache.values.dtype)
    if length == page:
        return Pages(keys=cache.keys.at[own].set(k), values=cache.values.at[own].set(v))
    at, offsets = (own[:, None], jnp.arange(heads)), rows.places[:, None] % page
    values = cache.values.at[*at, offsets].set(v[:, :, 0])
    if hardware.platform() == "cpu":  # Only there is it quick to scatter single numbers.
        where = at[0][..., None], at[1][:, None], jnp.arange(width), offsets[..., None]
        return Pages(keys=cache.keys.at[where].set(k[..., 0]), values=values)
    k = jnp.where((jnp.arange(page) == offsets)[:, None, None], k, _take(cache.keys, own))
    return Pages(keys=cache.keys.at[own].set(k), values=values)


def _attend(rows: Pass, q: jax.Array, cache: Pages, span: int) -> jax.Array:
    """A running softmax over `span` pages at a time. `q` is [B, key heads, T, group, head size]."""
    (batch, heads, length, _, width), page = q.shape, cache.keys.shape[-1]
    last, gaps = rows.places[:, None, None] + jnp.arange(length)[:, None], rows.gaps[:, None, None]
    product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)

    def add(tile: jax.Array, sums: Any) -> Any:
        peak, total, mixed = sums
        places = tile * span * page + jnp.arange(span * page)
        pages = jnp.take(rows.tables, places[::page] // page, 1, mode="clip")
        keys = _take(cache.keys, pages).transpose(0, 2, 3, 1, 4).reshape(batch, heads, width, -1)
        values = _take(cache.values, pages).swapaxes(1, 2).reshape(batch, heads, -1, width)
        is_seen = (places <= last) & ((places < gaps) | (places >= gaps + -gaps % page))
        # An earlier row may have left a NaN, which a weight of 0 would not hide.
        values = jnp.where(is_seen[:, -1:, :, None], values, 0).view(q.dtype)
        scores = product("bhtgd,bhds->bhtgs", q, keys.view(q.dtype)) * width**-0.5
        scores = jnp.where(is_seen[:, None, :, None], scores, _HIDDEN)
        higher = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - higher), jnp.exp(peak - higher)
        added = product("bhtgs,bhsd->bhtgd", weights.astype(q.dtype), values)
        return higher, total * decay + weights.sum(-1, keepdims=True), mixed * decay + added

    zeros = jnp.zeros(q.shape, jnp.float32)
    start = zeros[..., :1] + _HIDDEN, zeros[..., :1], zeros
    tiles = 1 if span >= rows.tables.shape[1] else rows.places.max() // (span * page) + 1
    _, total, mixed = jax.lax.fori_loop(0, tiles, add, start)
    return jnp.asarray(mixed / total, q.dtype)


def _take(x: jax.Array, pages: jax.Array) -> jax.Array:
    return x.at[pages].get(mode="promise_in_bounds", wrap_negative_indices=False)


def pages_at(rows: Pass, places: jax.Array, page: int) -> jax.Array:
    """The page that holds one place of each row."""
    columns = (places // page).clip(0, rows.tables.shape[1] - 1)
    return jnp.take_along_axis(rows.tables, columns[:, None], 1, mode="clip")[:, 0]


def mesh_axes(mesh: Mesh | None, heads: int) -> tuple[str | None, str | None]:
    """Those of the mesh that split the rows, and so many heads."""
    if mesh is None:
        return None, None
    by_row, by_head = sharding.sharding(mesh, (mesh.size, heads), ("batch", "kv_heads")).spec
    return by_row, by_head


def on_each_device(mesh: Mesh | None, function: Callable[..., Any], given: Any, made: Any) -> Any:
    """The function of each device's part, if there is a mesh."""
    if mesh is None:
        return function
    return jax.shard_map(function, mesh=mesh, in_specs=given, out_specs=made, check_vma=False)
