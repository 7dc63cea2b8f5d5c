"""The log-probabilities and entropies of tokens that are given, a block of logits at a time.

A block has every position and a stretch of the vocabulary, and the softmax is accumulated as in
flash attention. So each row of the output table is read, or gathered from a mesh, once a pass, and
its gradient is one product that is written once.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.sharding import Mesh

from jaxrl.core import Record, hardware, static
from jaxrl.llm.generation.token_distribution import Sampling, chosen_and_entropy
from jaxrl.llm.models import sharding
from jaxrl.llm.models.architecture import Architecture
from jaxrl.llm.models.decoder import Decoder

_PLAIN_LOGITS = 1 << 20
"""So few need no loop."""
_CPU_STRETCH = 1024
_ACCELERATOR_STRETCH = 4096
_NO_LOGIT = -1e30


def scores_of(
    model: Decoder,
    hidden: jax.Array,
    tokens: jax.Array,
    sampling: Sampling,
    support: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Both have the shape of `tokens`, each of which follows the state in `hidden`, [..., D].

    With `support`, [..., k], the distributions are over those tokens, of which -1 is none.
    """
    is_plain = _is_plain(tokens.size, model.architecture.vocab_size)
    if support is not None:
        kept, places = jnp.maximum(support, 0), (support == tokens[..., None]).argmax(-1)
        if is_plain:
            logits = jnp.take_along_axis(model.logits(hidden), kept, axis=-1)
        else:
            logits = _logits_within(_table(model), hidden, kept)
        logits = jnp.where(support < 0, _NO_LOGIT, logits)
        return chosen_and_entropy(sampling.log_probs(logits), places)
    if is_plain:
        return chosen_and_entropy(sampling.log_probs(model.logits(hidden)), tokens)
    flat = sharding.split_rows(model.mesh, (hidden.reshape(tokens.size, -1), tokens.ravel()))
    temperature = jnp.where(sampling.temperature > 0, sampling.temperature, 1).astype(jnp.float32)
    chosen, entropies = _scores(model.mesh, _table(model), *flat, temperature)
    return chosen.reshape(tokens.shape), entropies.reshape(tokens.shape)


def working_bytes(tokens: int, architecture: Architecture, with_gradient: bool = True) -> int:
    """What a call on so many tokens of one device holds, beside the table and its gradient."""
    vocabulary, width = architecture.vocab_size, architecture.hidden_size
    stretch = vocabulary if _is_plain(tokens, vocabulary) else _stretch()
    blocks, states = (3, 3) if with_gradient else (2, 1)
    return 4 * (tokens * (blocks * stretch + states * width) + 2 * stretch * width)


def _table(model: Decoder) -> Any:
    return model.params.get("head", model.params["embedding"])


def _is_plain(tokens: int, vocabulary: int) -> bool:
    return tokens * vocabulary <= _PLAIN_LOGITS or vocabulary <= _stretch()


def _stretch() -> int:
    """A CPU wants a block in its cache, and an accelerator wants products that outlast the sums."""
    return _CPU_STRETCH if hardware.platform() == "cpu" else _ACCELERATOR_STRETCH


def _logits_within(table: jax.Array, hidden: jax.Array, support: jax.Array) -> jax.Array:
    """One candidate of every position at a time, since k rows each could outgrow the logits."""

    @jax.checkpoint
    def logits(tokens: jax.Array) -> jax.Array:
        rows = table[tokens].astype(hidden.dtype)
        return (rows.astype(jnp.float32) * wide).sum(-1)

    wide = hidden.astype(jnp.float32)
    return jnp.moveaxis(jax.lax.map(logits, jnp.moveaxis(support, -1, 0)), 0, -1)


class _Blocks(Record):
    """Each shard of the vocabulary has its own sums, which stay on its devices until the end."""

    table: jax.Array
    """[shards, vocabulary / shards, D]"""
    hidden: jax.Array
    tokens: jax.Array
    mesh: Mesh | None = static()

    @classmethod
    def of(cls, mesh: Mesh | None, table: Any, hidden: Any, tokens: Any) -> "_Blocks":
        shards = mesh.shape.get("model", 1) if mesh else 1
        table = table.reshape(1 if len(table) % shards else shards, -1, table.shape[1])
        return cls(table=table, hidden=hidden, tokens=tokens, mesh=mesh)

    def placed(self, x: jax.Array, *axes: str) -> jax.Array:
        if self.mesh is None:
            return x
        wanted = sharding.sharding(self.mesh, x.shape, ("vocab", *axes))
        return jnp.asarray(jax.lax.with_sharding_constraint(x, wanted))

    def full(self, value: float, *width: int) -> jax.Array:
        """[shards, tokens, *width]"""
        shape = len(self.table), len(self.tokens), *width
        return self.placed(jnp.full(shape, value, jnp.float32), "batch")

    def sweep(self, add: Any, total: Any) -> Any:
        """Folds `add(total, start, rows, logits, places)` over the blocks, last first.

        `places` are the tokens' columns, which are out of range in other blocks. The last block
        overlaps the one before, and has no logits there.
        """
        shards, size, _ = self.table.shape
        count = math.ceil(size / _stretch())
        stretch = min(size, 128 * math.ceil(size / count / 128))
        in_shard = self.tokens - size * jnp.arange(shards)[:, None]

        def step(total: Any, first: jax.Array) -> tuple[Any, None]:
            start = jnp.minimum(first, size - stretch)
            rows = jax.lax.dynamic_slice_in_dim(self.table, start, stretch, axis=1)
            rows = self.placed(rows.astype(self.hidden.dtype))
            logits = self.placed(_product(self.hidden, rows, 1, 2).swapaxes(0, 1), "batch")
            if size % stretch:
                logits = jnp.where(start + jnp.arange(stretch) >= first, logits, _NO_LOGIT)
            places = jnp.where(in_shard >= first, in_shard - start, -1)
            return add(total, start, rows, logits, places), None

        return jax.lax.scan(step, total, jnp.arange(0, size, stretch), reverse=True)[0]


class _Softmax(Record):
    """Sums over part of the vocabulary, of w = exp((logit - top) / temperature)."""

    top: jax.Array
    mass: jax.Array
    """Of w."""
    moment: jax.Array
    """Of w (logit - top)."""
    chosen: jax.Array
    """The token's logit."""
    rows: jax.Array | None
    """Of w times the table's row, if a gradient wants it."""

    def under(self, top: jax.Array, temperature: jax.Array) -> "_Softmax":
        """The same for a top that is no lower."""
        shift = self.top - top
        scale = jnp.exp(shift / temperature)
        mass, rows = scale * self.mass, None if self.rows is None else scale[..., None] * self.rows
        return self.replace(
            top=top, mass=mass, moment=scale * self.moment + shift * mass, rows=rows
        )

    def scores(self, temperature: jax.Array) -> tuple[jax.Array, jax.Array]:
        log_mass, mean = jnp.log(self.mass), self.moment / self.mass
        return (self.chosen - self.top) / temperature - log_mass, log_mass - mean / temperature


def _product(x: jax.Array, y: jax.Array, x_axis: int, y_axis: int, shared: Any = ()) -> jax.Array:
    """In the dtype of `y`, summed in float32. `einsum` would transpose the blocks on a CPU."""
    axes = ((x_axis,), (y_axis,)), (shared, shared)
    return jax.lax.dot_general(x.astype(y.dtype), y, axes, preferred_element_type=jnp.float32)


def _softmax(blocks: _Blocks, temperature: jax.Array, with_rows: bool) -> _Softmax:
    def add(sums: _Softmax, start: Any, rows: Any, logits: Any, places: Any) -> _Softmax:
        sums = sums.under(jnp.maximum(sums.top, logits.max(-1)), temperature)
        shifted = logits - sums.top[..., None]
        w = jnp.exp(shifted / temperature)
        found = jnp.take_along_axis(logits, places[..., None], -1, mode="clip")[..., 0]
        return sums.replace(
            mass=sums.mass + w.sum(-1),
            moment=sums.moment + (w * shifted).sum(-1),
            chosen=jnp.where((places >= 0) & (places < logits.shape[-1]), found, sums.chosen),
            rows=None if sums.rows is None else sums.rows + _product(w, rows, 2, 1, (0,)),
        )

    zeros, rows = blocks.full(0), blocks.full(0, blocks.hidden.shape[1]) if with_rows else None
    empty = _Softmax(top=blocks.full(_NO_LOGIT), mass=zeros, moment=zeros, chosen=zeros, rows=rows)
    shards = blocks.sweep(add, empty)
    top = shards.top.max(0)
    whole: _Softmax = jax.tree.map(lambda x: x.sum(0), shards.under(top, temperature))
    return whole.replace(top=top)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _scores(mesh: Mesh | None, table: Any, hidden: Any, tokens: Any, temperature: Any) -> Any:
    return _softmax(_Blocks.of(mesh, table, hidden, tokens), temperature, False).scores(temperature)


def _forward(mesh: Mesh | None, *primals: Any) -> tuple[Any, Any]:
    table, hidden, tokens, temperature = inputs = [x.value for x in primals]
    is_frozen = not primals[0].perturbed
    sums = _softmax(_Blocks.of(mesh, table, hidden, tokens), temperature, is_frozen)
    return sums.scores(temperature), (inputs, sums)


def _backward(mesh: Mesh | None, kept: Any, cotangents: Any) -> tuple[Any, ...]:
    (table, hidden, tokens, temperature), sums = kept
    of_chosen, of_entropy = (None if isinstance(x, SymbolicZero) else x for x in cotangents)
    of_chosen = jnp.zeros_like(sums.top) if of_chosen is None else of_chosen
    if sums.rows is not None and of_entropy is None:
        # The gradient of a log-probability is its token's row less the expected row.
        gap = table[tokens].astype(hidden.dtype) - sums.rows / sums.mass[:, None]
        of_table, of_hidden = None, (of_chosen / temperature)[:, None] * gap
    else:
        blocks = _Blocks.of(mesh, table, hidden, tokens)
        of_table, of_hidden = _recomputed(blocks, temperature, sums, of_chosen, of_entropy)
        of_table = None if of_table is None else of_table.reshape(table.shape).astype(table.dtype)
    # The scores depend on hidden / temperature alone.
    of_temperature = -(of_hidden * hidden).sum() / temperature
    return of_table, of_hidden.astype(hidden.dtype), None, of_temperature


def _recomputed(
    blocks: _Blocks, temperature: Any, sums: _Softmax, of_chosen: Any, of_entropy: Any
) -> tuple[Any, jax.Array]:
    """The gradients of the table, unless it is frozen, and of the hidden states."""

    def add(total: Any, start: Any, rows: Any, logits: Any, places: Any) -> Any:
        shifted = logits - sums.top[:, None]
        p = jnp.exp(shifted / temperature) / sums.mass[:, None]
        of_z = of_chosen[:, None] * ((places[..., None] == jnp.arange(logits.shape[-1])) - p)
        if of_entropy is not None:
            spread = p * (shifted - (sums.moment / sums.mass)[:, None])
            of_z -= (of_entropy / temperature)[:, None] * spread
        of_logits, (of_table, of_hidden) = of_z / temperature, total
        if of_table is not None:
            of_rows = blocks.placed(_product(of_logits, blocks.hidden, 1, 0), "", "hidden")
            of_table = jax.lax.dynamic_update_slice_in_dim(of_table, of_rows, start, axis=1)
        return of_table, of_hidden + _product(of_logits, rows, 2, 1, (0,))

    of_table = None
    if sums.rows is None:
        of_table = blocks.placed(jnp.zeros(blocks.table.shape, jnp.float32), "", "hidden")
    of_table, of_hidden = blocks.sweep(add, (of_table, blocks.full(0, blocks.hidden.shape[1])))
    return of_table, of_hidden.sum(0)


_scores.defvjp(_forward, _backward, symbolic_zeros=True)
