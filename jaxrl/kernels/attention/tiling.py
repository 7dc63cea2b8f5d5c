"""How the blockwise path cuts a call into tiles, and which of them it visits."""

import dataclasses
import math
from typing import Self

import jax
import jax.numpy as jnp

from jaxrl.core import hardware
from jaxrl.kernels.attention.mask import KeySpans, Pattern

# A GPU's host waits at each turn of a loop of unknown length. So a call of up to so many tiles
# a row visits them all, and a longer one asks whether it is done only after each burst.
_MOST_TILES_WITHOUT_A_WAIT = 16
_BURST = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tiling:
    """A tile is some `rows` by some `queries` by some `keys`, with every head."""

    batch: int
    length: int
    slots: int
    pattern: Pattern
    rows: int
    queries: int
    keys: int
    platform: str

    @classmethod
    def choose(cls, batch: int, length: int, slots: int, pattern: Pattern) -> Self:
        """For `length` queries and `slots` keys in each row, on the platform."""
        platform = hardware.platform()
        side, multiple = _side(platform, slots, pattern), 16 if platform == "cpu" else 128
        queries, keys = (_even_part(size, side, multiple) for size in (length, slots))
        room = side**2 // (queries * keys)
        return cls(
            batch=batch,
            length=length,
            slots=slots,
            pattern=pattern,
            rows=max(rows for rows in range(1, room + 1) if batch % rows == 0),
            queries=queries,
            keys=keys,
            platform=platform,
        )

    @property
    def query_blocks(self) -> int:
        """In a row."""
        return math.ceil(self.length / self.queries)

    @property
    def key_blocks(self) -> int:
        """In a row."""
        return math.ceil(self.slots / self.keys)

    @property
    def most_tiles(self) -> int:
        """No more can matter, since a causal query sees no key beyond the last slot it can have."""
        ahead = self.slots if self.pattern == "bidirectional" else self.slots - self.length
        ends = (self.queries * (i + 1) + ahead for i in range(self.query_blocks))
        in_a_row = sum(min(math.ceil(end / self.keys), self.key_blocks) for end in ends)
        return self.batch // self.rows * in_a_row

    @property
    def burst(self) -> int:
        """The tiles to visit between two decisions."""
        if self.platform != "gpu":
            return 1
        is_full = self.pattern in ("causal", "bidirectional")
        is_short = self.most_tiles <= _MOST_TILES_WITHOUT_A_WAIT * (self.batch // self.rows)
        return self.most_tiles if is_full or is_short else _BURST

    def schedule(self, first: jax.Array, end: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The tiles in which a query may see a key, in order before the rest, and their count."""
        shape = -1, 1, self.key_blocks
        first, end = first.min((1, 2)).reshape(shape), end.max((1, 2)).reshape(shape)
        starts = self.queries * jnp.arange(self.query_blocks, dtype=jnp.int32)[:, None]
        meet = (jnp.maximum(first, starts) < jnp.minimum(end, starts + self.queries)).ravel()
        numbers = jnp.arange(meet.size, dtype=jnp.int32)
        numbers = jnp.sort(jnp.where(meet, numbers, meet.size - 1), stable=False)
        return numbers, meet.sum(dtype=jnp.int32)

    def locate(self, number: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """A tile's block of queries, its block of keys, and its queries' places in their rows."""
        i, column = _divide(number, self.key_blocks)
        rows, in_row = _divide(i, self.query_blocks)
        queries = in_row * self.queries + jnp.arange(self.queries, dtype=jnp.int32)
        return i, rows * self.key_blocks + column, queries

    def split_queries(self, x: jax.Array, key_heads: int) -> jax.Array:
        """[B, T, heads, D] to [blocks, rows, key heads, heads of a group * queries, D]."""
        heads, width = x.shape[2:]
        x = _padded(self._operand(x), 1, self.query_blocks * self.queries)
        shape = self.rows, self.query_blocks, self.queries, key_heads, heads // key_heads, width
        x = x.reshape(-1, *shape).transpose(0, 2, 1, 4, 5, 3, 6)
        return x.reshape(-1, self.rows, key_heads, heads // key_heads * self.queries, width)

    def join_queries(self, x: jax.Array) -> jax.Array:
        """The inverse."""
        key_heads, stacked, width = x.shape[2:]
        shape = self.query_blocks, self.rows, key_heads, stacked // self.queries, self.queries
        x = x.reshape(-1, *shape, width).transpose(0, 2, 1, 5, 3, 4, 6)
        return x.reshape(self.batch, self.query_blocks * self.queries, -1, width)[:, : self.length]

    def split_keys(self, x: jax.Array) -> jax.Array:
        """[B, key heads, S, D] to [blocks, rows, key heads, keys, D]."""
        _, heads, _, width = x.shape
        x = _padded(self._operand(x), 2, self.key_blocks * self.keys)
        x = x.reshape(-1, self.rows, heads, self.key_blocks, self.keys, width)
        return x.transpose(0, 3, 1, 2, 4, 5).reshape(-1, self.rows, heads, self.keys, width)

    def join_keys(self, x: jax.Array) -> jax.Array:
        """The inverse."""
        heads, _, width = x.shape[2:]
        x = x.reshape(-1, self.key_blocks, *x.shape[1:]).transpose(0, 2, 3, 1, 4, 5)
        return x.reshape(self.batch, heads, -1, width)[:, :, : self.slots]

    def split_spans(self, spans: KeySpans) -> tuple[jax.Array, jax.Array]:
        """Each as [blocks, rows, keys]. The keys that fill the last block are seen by none."""

        def split(x: jax.Array, fill: int) -> jax.Array:
            x = _padded(x, 1, self.key_blocks * self.keys, fill)
            x = x.reshape(-1, self.rows, self.key_blocks, self.keys).swapaxes(1, 2)
            return x.reshape(-1, self.rows, self.keys)

        return split(spans.first, self.length), split(spans.end, 0)

    def _operand(self, x: jax.Array) -> jax.Array:
        """A CPU multiplies in float32, and would convert each tile again."""
        return x.astype(jnp.float32) if self.platform == "cpu" else x


def _side(platform: str, slots: int, pattern: Pattern) -> int:
    """The most queries, and the most keys, in a tile."""
    if platform != "cpu":
        # An accelerator's tile must outlast the launch of its kernels.
        return 1024 if platform == "gpu" else 512
    if pattern in ("trees", "sequences") and slots < 2048:
        # Most of a small pack's scores are hidden, and small tiles skip more of them.
        return 32
    # Large tiles keep several cores busy, but waste more along the diagonal.
    return min(512, 64 * math.ceil(slots / 512))


def _divide(number: jax.Array, by: int) -> tuple[jax.Array, jax.Array]:
    """Without `divmod`'s care for signs, which is slow to compile."""
    return jax.lax.div(number, jnp.int32(by)), jax.lax.rem(number, jnp.int32(by))


def _even_part(size: int, most: int, multiple: int) -> int:
    """The side of the fewest equal blocks that cover `size`."""
    return multiple * math.ceil(size / math.ceil(size / most) / multiple)


def _padded(x: jax.Array, axis: int, size: int, fill: int = 0) -> jax.Array:
    widths = [(0, size - x.shape[axis] if at == axis else 0, 0) for at in range(x.ndim)]
    return jax.lax.pad(x, jnp.asarray(fill, x.dtype), widths)
