"""How many rows are decoded at once, and the shapes and the memory that follow."""

import dataclasses
import functools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jaxrl.core import ConfigError, hardware, trees
from jaxrl.llm.generation.pages import empty_pages, tile_shape
from jaxrl.llm.models import sharding
from jaxrl.llm.models.architecture import (
    Architecture,
    Mixer,
    delta_layer,
    describe_weights,
    is_in_delta_layer,
)
from jaxrl.llm.models.decoder import Decoder, Precision

_SHORTEST_BUCKET = 32
_PAGE = 16
# A hybrid keeps a state for each page of a prompt, and reads those pages one after another.
_LARGEST_PAGE_OF_A_HYBRID = 256
# Beyond these, lengths are rounded up to their multiples and not to powers of two.
_PROMPT_STEP, _REPLY_STEP = 256, 64
# The slots may fill a quarter of a device's memory, and weights that are gathered a third.
_SLOTS_SHARE, _GATHERED_SHARE = 1 / 4, 1 / 3
_COPIES_OF_LOGITS = 3
DELTA_ARRAYS = 20
"""The float32 arrays as large as its queries that a delta rule holds without a gradient."""


@dataclasses.dataclass(frozen=True)
class _Sizes:
    most_slots: int
    """Where the products stop getting faster."""
    narrow: int
    """Fewer rows than this take about as long, since reading the weights is most of the time."""
    reads: tuple[int, int]
    """The tokens of a pass over prompts, when few wait and when many do."""
    blocks: int
    """The most in one program. More take longer to compile, and need fewer launches."""


_CPU = _Sizes(most_slots=64, narrow=8, reads=(64, 512), blocks=1)
_ACCELERATOR = _Sizes(most_slots=1024, narrow=64, reads=(512, 4096), blocks=4)


@dataclasses.dataclass(frozen=True)
class Layout:
    """The shapes of a sampler's programs. A lane is the work of one device along `data`."""

    lanes: int
    slots: int
    """The rows that a lane decodes at once."""
    page: int
    """The tokens in a page."""
    prompt_pages: int
    reply_pages: int
    pages: int
    """Those of a lane."""
    reads: tuple[int, int]
    """The pages of prompts that a lane reads in a pass, when few wait and when many do."""
    blocks: int
    """Those in one program."""
    has_states: bool
    """Whether a block has a delta rule. A prompt's short page is then its first, not its last."""

    @classmethod
    def create(cls, model: Decoder, slots: int, prompts: int, width: int, limit: int) -> Self:
        """For so many slots in all, and prompts of up to `width` tokens. It needs no weights."""
        a, sizes, lanes = model.architecture, _sizes(), sharding.data_size(model.mesh)
        slots, width = -(-slots // lanes), _rounded(width, _PROMPT_STEP)
        page = min(width, _LARGEST_PAGE_OF_A_HYBRID) if a.has_delta_rule else _PAGE
        reply_pages = -(-_rounded(limit, _REPLY_STEP) // page)
        if not a.has_attention:
            page, reply_pages = width, 1
        own, prompt_pages = min(-(-prompts // lanes) + 1, prompts), width // page
        few, many = (min(max(x // page, 1), own * prompt_pages) for x in sizes.reads)
        if a.has_delta_rule and prompt_pages > 1:  # A page needs the state after the one before.
            few = many = 1
        # Each slot may be at another prompt. The rest are read ahead, to fill a pass.
        held = min(own, slots + 1 + -(-few // prompt_pages))
        pages = 1 + slots * reply_pages + held * prompt_pages
        blocks = max(x for x in range(1, sizes.blocks + 1) if a.num_layers % x == 0)
        shapes = page, prompt_pages, reply_pages, pages
        return cls(lanes, slots, *shapes, (few, many), blocks, a.has_delta_rule)

    @property
    def states(self) -> int:
        """Those of a lane, in a block with a delta rule: a page has one, but a reply only one."""
        return self.pages - self.slots * (self.reply_pages - 1)

    @property
    def columns(self) -> int:
        """Those of a row's table."""
        return self.prompt_pages + self.reply_pages

    def batch_for(self, rows: int) -> int:
        """The batch that decodes so many of a lane's rows. Each size is compiled when first met."""
        if rows == 1 and hardware.platform() == "cpu":
            return 1
        step = max(_sizes().narrow, bucket(rows) // 4)
        return min(-(-rows // step) * step, self.slots)


def empty_cache(model: Decoder, layout: Layout, mixer: Mixer) -> Any:
    """One block's pages or states, for all lanes."""
    if mixer == "attention":
        return empty_pages(model, layout.lanes * layout.pages, layout.page)
    states = delta_layer(model.architecture, mixer).empty_cache(layout.lanes * layout.states)
    return sharding.split_rows(model.mesh, states)


def bucket(length: int) -> int:
    """Lengths with the same bucket share a compiled program."""
    return max(_SHORTEST_BUCKET, 1 << (length - 1).bit_length())


def count_slots(
    model: Decoder, rows: int, prompts: int, width: int, limit: int, asked: int | None = None
) -> int:
    """The rows to decode at once: `asked`, or as many as pay and fit. It needs no weights."""
    lanes, memory = sharding.data_size(model.mesh), hardware.usable_memory()
    slots = min(asked or _sizes().most_slots * lanes, rows)

    def needed(slots: int) -> int:
        return _slots_bytes(model, Layout.create(model, slots, prompts, width, limit))

    while not asked and slots > lanes and needed(slots) > _SLOTS_SHARE * memory:
        own = -(-slots // lanes) - 1
        slots = lanes * (own - own % (1 << max(own.bit_length() - 3, 0)))
    weights = _weights_bytes(model) // (model.mesh.size if model.mesh else 1)
    if (total := weights + needed(slots)) > memory:
        raise ConfigError(
            f"Sampling {slots:,} rows of {width + limit:,} tokens at once takes "
            f"{total / 1e9:,.1f} GB on a device with the weights, and there are "
            f"{memory / 1e9:,.1f}. Use {'a smaller batch, or ' * (slots > lanes)}fewer tokens."
        )
    return slots


def working_bytes(model: Decoder, slots: int, prompts: int, width: int, limit: int) -> int:
    """What sampling adds to each device, beside the model. `model` may have shapes for weights."""
    weights, layout = decoding_weights(model), Layout.create(model, slots, prompts, width, limit)
    pairs = zip(*map(jax.tree.leaves, (model.params, weights)), strict=True)
    copies = sum(_own_bytes(new) for old, new in pairs if needs_copy(old, new))
    if model.adapters is not None:  # A delta layer forms its adapters' products, and adds them in.
        mixers = (jax.tree.leaves(block.get("mixer")) for block in weights["layers"])
        copies += 2 * layout.blocks * max(sum(map(_own_bytes, own)) for own in mixers)
    return copies + _slots_bytes(model, layout)


def decoding_weights(model: Decoder) -> Any:
    """The shapes of the weights as decoding wants them, so that no step casts or gathers any."""

    def wanted(path: Any, x: Any) -> jax.ShapeDtypeStruct:
        is_cast = x.ndim == 2 and not is_in_delta_layer(path)
        return jax.ShapeDtypeStruct(x.shape, model.dtype if is_cast else x.dtype)

    def gathered(place: NamedSharding) -> NamedSharding:
        return place.update(spec=PartitionSpec(*(None if x == "data" else x for x in place.spec)))

    shapes = jax.tree.map_with_path(wanted, model.params)
    if model.mesh is None:
        return shapes
    places = sharding.of_weights(model.mesh, model.architecture, shapes)
    whole = _weights_bytes(model) // model.mesh.shape.get("model", 1)
    if whole <= _GATHERED_SHARE * hardware.usable_memory():
        places = jax.tree.map(gathered, places)
    return jax.tree.map(lambda x, place: x.update(sharding=place), shapes, places)


def needs_copy(weight: Any, wanted: jax.ShapeDtypeStruct) -> bool:
    """Whether a weight differs from what `decoding_weights` gives for it."""
    place = getattr(weight, "sharding", None)
    is_placed = not wanted.sharding or (
        place and wanted.sharding.is_equivalent_to(place, weight.ndim)
    )
    return weight.dtype != wanted.dtype or not is_placed


def _slots_bytes(model: Decoder, layout: Layout) -> int:
    """The cache, and the temporaries of the largest program."""
    a, size = model.architecture, jnp.dtype(model.dtype).itemsize
    parts = model.mesh.shape.get("model", 1) if model.mesh else 1
    sizes = {mixer: _entry_bytes(a, mixer, model.dtype, layout.page) for mixer in a.pattern}
    page = sizes.get("attention", 0) // (parts if a.key_heads % parts == 0 else 1)
    state = max((size for mixer, size in sizes.items() if mixer != "attention"), default=0)

    def of_block(rows: int, length: int) -> int:
        height, span = tile_shape(rows, layout.columns, layout.page)
        tile = 2 * page + 8 * length * a.num_heads * layout.page
        rule = 4 * state + 4 * DELTA_ARRAYS * length * a.num_heads * a.head_width
        mixer = max(a.has_attention * height * span * tile, a.has_delta_rule * rows * rule)
        channel = rows * length * size
        return 6 * channel * a.hidden_size + max(2 * channel * a.mlp_size, mixer)

    draw = layout.slots * a.vocab_size * 4 * _COPIES_OF_LOGITS
    passes = draw + of_block(layout.slots, 1), of_block(layout.reads[1], layout.page)
    held = (layout.pages * page if x == "attention" else layout.states * sizes[x] for x in a.mixers)
    return sum(held) + max(passes)


@functools.lru_cache(maxsize=64)
def _entry_bytes(architecture: Architecture, mixer: Mixer, dtype: Precision, page: int) -> int:
    """Of a page, or of a state."""
    model = Decoder(params={}, architecture=architecture, dtype=dtype)
    if mixer == "attention":
        return trees.size_in_bytes(jax.eval_shape(lambda: empty_pages(model, 1, page)))
    return trees.size_in_bytes(
        jax.eval_shape(lambda: delta_layer(architecture, mixer).empty_cache(1))
    )


def _weights_bytes(model: Decoder) -> int:
    weights = jax.tree.leaves_with_path(describe_weights(model.architecture))
    size = jnp.dtype(model.dtype).itemsize
    return sum(math.prod(x.shape) * (4 if is_in_delta_layer(k) else size) for k, x in weights)


def _own_bytes(x: jax.ShapeDtypeStruct) -> int:
    shape = x.sharding.shard_shape(x.shape) if x.sharding else x.shape
    return int(math.prod(shape) * x.dtype.itemsize)


def _rounded(length: int, step: int) -> int:
    return min(bucket(length), -(-length // step) * step)


def _sizes() -> _Sizes:
    return _CPU if hardware.platform() == "cpu" else _ACCELERATOR
