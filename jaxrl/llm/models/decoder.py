"""A language model as a pytree of its weights."""

import functools
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrl.core import ConfigError, Record, checked, static
from jaxrl.kernels import DeltaCache
from jaxrl.kernels.delta.arguments import segment_starts
from jaxrl.kernels.delta.dispatch import Implementation
from jaxrl.llm.models import sharding, stack
from jaxrl.llm.models.architecture import (
    Architecture,
    Mixer,
    delta_layer,
    describe_weights,
    is_tiny,
)
from jaxrl.llm.models.attention import KeyValues, SequenceView, View
from jaxrl.llm.models.delta import DeltaView
from jaxrl.llm.models.layers import Adapter, Block, project, rms_norm

Precision = Literal["float32", "bfloat16"]
_Shapes = tuple[tuple[str, tuple[int, ...]], ...]

_INITIAL_SCALE = 0.02
_ADAPTED_IN_DELTA_LAYER = ("qkv", "output")


class Cache(Record):
    """What a causal model remembers of the tokens so far."""

    layers: list[Any]
    filled: jax.Array
    """[B, capacity]: the slots that hold a token, and not padding. Only attention has slots."""
    next_slot: jax.Array

    def repeat(self, times: int) -> Self:
        """Each row so many times over, for the completions of one prompt."""
        layers, filled = jax.tree.map(lambda x: x.repeat(times, 0), (self.layers, self.filled))
        return self.replace(layers=layers, filled=filled)


class Decoder(Record):
    """`logits = model(tokens, mask)`. It passes through `jit`, `grad` and `vmap`."""

    params: dict[str, Any]
    architecture: Architecture = static()
    adapters: list[dict[str, Adapter]] | None = None
    """LoRA's weights, for each block."""
    dtype: Precision = static(default="float32")
    """That of the activations. Norms, attention's softmax and the logits are float32."""
    remat: bool = static(default=False)
    """Whether a gradient recomputes each block, to store less."""
    mesh: Mesh | None = static(default=None)
    delta_implementation: Implementation | None = static(default=None)
    """How delta rules read several tokens at once. It suits a device, so it is never saved."""

    def __post_init__(self) -> None:
        checked("architecture", self.architecture, Architecture)
        checked("remat", self.remat, bool)
        checked("delta_implementation", self.delta_implementation, Implementation | None)
        object.__setattr__(self, "dtype", checked_precision(self.dtype))

    @classmethod
    def create(cls, key: jax.Array, architecture: Architecture, **options: Any) -> Self:
        """A model with random float32 weights. `options` are further fields, such as `dtype`."""
        checked("architecture", architecture, Architecture)
        return cls(params=draw_weights(key, architecture), architecture=architecture, **options)

    def __call__(self, tokens: Any, mask: Any = None) -> jax.Array:
        """The logits, [B, T, vocabulary], of tokens [B, T]. `mask` is false on padding."""
        return self.logits(self.hidden(tokens, mask)[0])

    def hidden(
        self, tokens: Any, mask: Any = None, cache: Cache | None = None
    ) -> tuple[jax.Array, Any]:
        """The last block's normalised outputs, [B, T, D], and the cache after these tokens."""
        a = self.architecture
        tokens, mask = checked_tokens(a, tokens, mask)
        length, view = tokens.shape[1], None
        filled, start, memories = mask, jnp.int32(0), None
        if cache is not None:
            filled, start, memories = cache.filled, cache.next_slot, cache.layers
        if a.has_attention:
            if cache is not None:
                _check_room(cache, tokens.shape)
                filled = jax.lax.dynamic_update_slice_in_dim(filled, mask, start, axis=1)
            view = SequenceView.create(a, filled, start, length, self.mesh)
        x, layers = self._read(tokens, mask, view, memories)
        if cache is None:
            return x, None
        if a.has_attention:  # One that overflows under `jit` would give plausible numbers.
            x = jnp.where(start + length <= filled.shape[1], x, jnp.nan)
        return x, Cache(layers=layers, filled=filled, next_slot=start + length)

    def hidden_of_documents(self, tokens: Any, segment_ids: Any) -> jax.Array:
        """The same outputs, of rows in which a new document starts wherever the id changes.

        Both arrays are [B, T]. A document's outputs are those that it has alone.
        """
        tokens, _ = checked_tokens(self.architecture, tokens, None)
        starts, length = jnp.asarray(segment_starts(segment_ids, *tokens.shape)), tokens.shape[1]
        places = jnp.arange(length)
        depths = places - jax.lax.cummax(jnp.where(starts, places, 0), axis=1)
        is_last = jnp.roll(starts, -1, axis=1)
        ends = jax.lax.cummin(jnp.where(is_last, places + 1, length), axis=1, reverse=True)
        return self.hidden_of_trees(tokens, depths, ends, branches=False)

    def hidden_of_trees(self, tokens: Any, depths: Any, ends: Any, branches: bool) -> jax.Array:
        """The same, of sequences that share their starts.

        The arrays are [B, nodes], in depth-first order, and `ends` is one past each node's last
        descendant. Without `branches`, a row is whole sequences, one after another.
        """
        a = self.architecture
        if not a.causal:
            raise ConfigError("A model with causal=False reads one sequence in a row.")
        if branches and a.has_delta_rule:
            raise ConfigError("A delta rule has one state for a row, so its trees cannot branch.")
        view = SequenceView.of_trees(a, depths, ends, branches, self.mesh)
        segment_ids = jnp.cumsum(depths == 0, axis=1)
        return self._read(tokens, jnp.ones(tokens.shape, bool), view, None, segment_ids)[0]

    def _read(
        self,
        tokens: jax.Array,
        mask: jax.Array,
        view: View | None,
        memories: list[Any] | None,
        segment_ids: jax.Array | None = None,
    ) -> tuple[jax.Array, list[Any]]:
        """With attention's view, if there is attention. Also what each block then remembers."""
        a, blocks, is_step = self.architecture, self.blocks(), tokens.shape[1] == 1
        in_order = DeltaView(mask=mask, segment_ids=segment_ids)
        if not is_step:
            in_order = in_order.replace(implementation=self.delta_implementation, mesh=self.mesh)
        views: Any = {mixer: view if mixer == "attention" else in_order for mixer in a.pattern}
        # Unrolled blocks take longer to compile, and are faster for one token.
        is_looped = not is_step and (self.remat or not is_tiny(a)) and stack.are_alike(blocks)
        x = self._embed(jnp.where(mask, tokens, 0)).astype(self.dtype)
        apply = stack.looped if is_looped else stack.unrolled
        memories = memories or [None] * len(blocks)
        x, memories = apply(a, self.mesh, self.remat, blocks, x, views, memories)
        return rms_norm(x, self.params["final_norm"], a.norm_eps), memories

    def blocks(self) -> list[Block]:
        """Each layer's weights, with its adapters."""
        layers = self.params["layers"]
        parts = zip(
            layers, self.adapters or [{}] * len(layers), self.architecture.mixers, strict=True
        )
        return [Block(weights=own, adapters=added, mixer=mixer) for own, added, mixer in parts]

    def logits(self, hidden: jax.Array) -> jax.Array:
        """The output layer alone."""
        return project(hidden, self.params.get("head", self.params["embedding"]), jnp.float32)

    def empty_cache(self, batch_size: int, capacity: int) -> Cache:
        """Room for `capacity` tokens a row, padding included. Without attention, for any number."""
        if not self.architecture.causal:
            raise ConfigError("A model with causal=False has no cache, and no next token to draw.")
        layers = [
            self._empty_block_cache(x, batch_size, capacity) for x in self.architecture.mixers
        ]
        filled = jnp.zeros((batch_size, capacity if self.architecture.has_attention else 0), bool)
        return Cache(layers=layers, filled=filled, next_slot=jnp.int32(0))

    def with_lora(self, key: jax.Array, rank: int, alpha: float | None = None) -> Self:
        """The same function, with new `adapters` that count `alpha / rank` times, or once."""
        if self.adapters is not None:
            raise ConfigError("This model already has adapters. Use merge_lora() first.")
        rank = checked("rank", rank, int, minimum=1)
        scale = 1.0 if alpha is None else checked("alpha", alpha, float, above=0) / rank
        shapes = [_adapted_shapes(layer) for layer in self.params["layers"]]
        grid = len(shapes), max(map(len, shapes))
        adapters = [_draw_adapters(key, k, grid, own, rank, scale) for k, own in enumerate(shapes)]
        return self.replace(adapters=adapters)

    def merge_lora(self) -> Self:
        """The same function without adapters. Their matrices are new, and float32."""
        layers = [block.merged() for block in self.blocks()]
        return self.replace(params=self.params | {"layers": layers}, adapters=None)

    def shard(self, mesh: Mesh) -> Self:
        """The same function, spread over a mesh with the axes `data`, `model` or both."""
        mesh = sharding.checked_mesh(mesh)
        placed: Self = jax.device_put(self, sharding.of_weights(mesh, self.architecture, self))
        return placed.replace(mesh=mesh)

    def _empty_block_cache(
        self, mixer: Mixer, batch_size: int, capacity: int
    ) -> KeyValues | DeltaCache:
        """What a block remembers before the first token."""
        if mixer != "attention":
            return delta_layer(self.architecture, mixer).empty_cache(batch_size)
        shape = batch_size, self.architecture.key_heads, capacity, self.architecture.head_width
        return KeyValues(keys=jnp.zeros(shape, self.dtype), values=jnp.zeros(shape, self.dtype))

    def _embed(self, tokens: jax.Array) -> jax.Array:
        table = self.params["embedding"]
        if self.architecture.causal:
            return jnp.take(table, tokens, axis=0)
        # The mask token is the mean of the others, so a checkpoint needs no new weights for it.
        is_masked = tokens == self.architecture.mask_token
        x = jnp.take(table, jnp.where(is_masked, 0, tokens), axis=0)
        return jnp.where(is_masked[..., None], table.mean(0, jnp.float32).astype(x.dtype), x)


def checked_precision(dtype: Any) -> Any:
    """The name of a dtype that a model can have."""
    name = dtype if isinstance(dtype, str) else getattr(dtype, "__name__", str(dtype))
    return checked("dtype", name, Precision)


def checked_tokens(architecture: Architecture, tokens: Any, mask: Any) -> tuple[Any, Any]:
    """Tokens and their mask as arrays. Their values are checked unless they are traced."""
    arrays = jax.Array, np.ndarray
    try:
        tokens = tokens if isinstance(tokens, arrays) else np.asarray(tokens)
    except ValueError:
        raise ConfigError("The rows of tokens differ in length. Pad them, with a mask.") from None
    if tokens.ndim != 2 or not tokens.size or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise ConfigError(
            f"tokens must be integers [B, T], not {tokens.dtype}{list(tokens.shape)}."
        )
    mask = np.ones(tokens.shape, bool) if mask is None else mask
    mask = (mask if isinstance(mask, arrays) else np.asarray(mask)).astype(bool)
    if mask.shape != tokens.shape:
        raise ConfigError(f"mask is {list(mask.shape)}, but tokens are {list(tokens.shape)}.")
    if is_concrete(tokens, mask):
        used = np.asarray(tokens)[np.asarray(mask)]
        highest = architecture.vocab_size - 1 if architecture.causal else architecture.mask_token
        if (outside := used[(used < 0) | (used > highest)]).size:
            raise ConfigError(
                f"Token {outside[0]} is outside the vocabulary of {architecture.vocab_size}."
            )
    return tokens, mask


def is_concrete(*arrays: Any) -> bool:
    """Whether their values are known now."""
    return not any(isinstance(x, jax.core.Tracer) for x in arrays)


@functools.partial(jax.jit, static_argnums=1)
def draw_weights(key: jax.Array, architecture: Architecture) -> dict[str, Any]:
    """Normal matrices, unit gains and zero biases."""
    tree = describe_weights(architecture)
    for layer in tree["layers"]:
        layer.pop("mixer", None)
    described, structure = jax.tree.flatten_with_path(tree)
    keys = iter(jax.random.split(key, len(described) + architecture.num_layers))

    def draw(path: Any, shape: tuple[int, ...]) -> jax.Array:
        if len(shape) == 2:
            return _INITIAL_SCALE * jax.random.normal(next(keys), shape, jnp.float32)
        return jnp.full(shape, path[-1].key.endswith("norm"), jnp.float32)

    params = jax.tree.unflatten(structure, [draw(path, x.shape) for path, x in described])
    token = jnp.zeros((1, 1, architecture.hidden_size), jnp.float32)
    for layer, mixer in zip(params["layers"], architecture.mixers, strict=True):
        if mixer != "attention":
            layer["mixer"] = delta_layer(architecture, mixer).init(next(keys), token)["params"]
    return dict(params)


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _draw_adapters(
    key: jax.Array, layer: int, grid: tuple[int, int], shapes: _Shapes, rank: int, scale: float
) -> dict[str, Adapter]:
    """Those of one block. `grid` is the number of blocks, and the most adapters in one."""
    keys = jax.random.split(key, grid)[layer]
    return {name: Adapter.create(keys[k], x, rank, scale) for k, (name, x) in enumerate(shapes)}


def _adapted_shapes(layer: dict[str, Any]) -> _Shapes:
    shapes = {name: x.shape for name, x in layer.items() if name != "mixer" and x.ndim == 2}
    if mixer := layer.get("mixer"):
        shapes |= {name: mixer[name]["kernel"].shape[::-1] for name in _ADAPTED_IN_DELTA_LAYER}
    return tuple(sorted(shapes.items()))


def _check_room(cache: Cache, shape: tuple[int, ...]) -> None:
    rows, capacity = cache.filled.shape
    used = int(cache.next_slot) if is_concrete(cache.next_slot) else 0
    if rows != shape[0] or used + shape[1] > capacity:
        raise ConfigError(
            f"The cache has room for [{rows}, {capacity - used}] tokens, not {list(shape)}."
        )
