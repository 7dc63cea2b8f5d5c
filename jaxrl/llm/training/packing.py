"""Rows that are scored and learned as trees of tokens, a pass at a time.

Padding and shared prompts are most of a batch. Packs have neither, and one compiled program serves
batches of any lengths. The results are those of `updates`.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import Metrics, lockstep
from jaxrl.core.metrics import Tallies
from jaxrl.llm.generation.token_distribution import Sampling
from jaxrl.llm.generation.token_scores import scores_of
from jaxrl.llm.models import sharding
from jaxrl.llm.models.attention import prefers_sequences
from jaxrl.llm.models.decoder import Decoder, is_concrete
from jaxrl.llm.training import micro_batches, sizing, updates
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.descent import descend
from jaxrl.llm.training.micro_batches import Scores
from jaxrl.llm.training.pack_sizes import BatchShape, best_size
from jaxrl.llm.training.rows import Rows
from jaxrl.llm.training.token_trees import Layout, Packing, Size, TokenTrees
from jaxrl.llm.training.updates import Trainable, UpdateOptions


@dataclasses.dataclass(frozen=True)
class Room:
    """What one pass may hold."""

    tokens: int
    """Of a pack, on each shard of the mesh's `data` axis."""
    rows: int
    """Of a padded micro-batch."""
    prompts: int | None = None

    def rows_of(self, rows: Rows) -> int:
        """How many of these go into a padded micro-batch."""
        return min(self.rows, (self.prompts or self.rows) * rows.per_prompt)


def applies(model: Decoder, rows: Rows) -> bool:
    """The host must be able to read the rows."""
    return sizing.is_packed(model.architecture) and is_concrete(*jax.tree.leaves((model, rows)))


def log_probs(
    model: Decoder,
    dataset: TokenizedDataset,
    rows: Rows,
    room: Room,
    sampling: Sampling | None = None,
) -> jax.Array:
    """[rows, L], with no gradient: from packs where they apply, and else from padded rows."""
    sampling = sampling or Sampling()
    if not applies(model, rows):
        return micro_batches.log_probs_of(model, rows, sampling, room.rows_of(rows))
    packing, branches = packing_for(model, dataset, rows, room)
    layout = Layout(rows, branches)
    passes = [layout.trees(x, packing.width) for x in layout.deal(packing)]
    return jnp.asarray(_all_scores(model, passes, sampling, rows.mask.shape)[0])


def learn(
    key: jax.Array,
    weights: Trainable,
    frozen: Decoder,
    dataset: TokenizedDataset,
    rows: Rows,
    options: UpdateOptions,
    room: Room,
) -> tuple[Trainable, Metrics]:
    """As `updates.learn`, driven from Python. It uses `weights` up."""
    rows, steps = jax.device_get(rows), list[Tallies]()
    assert options.optimizer
    is_shuffled = options.shuffles and options.num_minibatches > 1
    for epoch in range(options.num_epochs):
        order = np.arange(len(rows.prompts.ids))
        if is_shuffled:
            epoch_key = jax.random.split(key, options.num_epochs)[epoch]
            order = np.asarray(jax.random.permutation(epoch_key, len(order)))
        for prompts in np.split(order, options.num_minibatches):
            minibatch = rows.take(prompts)
            total, metrics = gradient(weights.params, frozen, dataset, minibatch, options, room)
            weights, of_norm = descend(weights, total, minibatch.mask.any(), options.optimizer)
            del total  # Or it would stay beside the next one.
            steps.append(jax.device_get(metrics | of_norm))
    summed = jax.tree.map(lambda *values: sum(values), *steps)
    return weights, summed | {"sampler_gap": steps[0]["sampler_gap"]}


def gradient(
    params: Any,
    frozen: Decoder,
    dataset: TokenizedDataset,
    rows: Rows,
    options: UpdateOptions,
    room: Room,
) -> tuple[Any, Tallies]:
    """That of the loss on all these rows, and its metrics."""
    model, terms = updates.assemble(frozen, params), updates.terms_of(options.loss)
    packing, branches = packing_for(model, dataset, rows, room, terms != "rows")
    is_read = rows.mask & ~updates.ignored_by(options.loss, rows)[:, None]
    layout = Layout(rows.replace(mask=is_read), branches)
    dealt = layout.deal(packing)
    passes = [layout.trees(x, packing.width) for x in dealt]
    scores: Any = tuple(np.where(rows.mask, x, 0) for x in (rows.log_probs, rows.entropies))
    if updates.needs_all_scores(options.loss, len(dealt), layout.splits_a_prompt(dealt)):
        scores = _all_scores(model, passes, options.sampling, rows.mask.shape)
    # Another width of prompts would ask for another program.
    width = max(rows.prompts.mask.shape[1], dataset.prompt_length)
    rows = rows.replace(prompts=rows.prompts.widened(width))
    everywhere = sharding.sharding(frozen.mesh, ()) if frozen.mesh else None
    rows, scores = jax.tree.map(lambda x: lockstep.put(x, everywhere), (rows, scores))
    total = jax.tree.map(jnp.zeros_like, params)
    for trees in passes:
        total, scores = add_gradient(total, scores, params, frozen, trees, rows, options)
        jax.block_until_ready(scores)  # A CPU would allocate for every pass that is queued.
    return total, _report(scores, rows, is_read, options)


def packing_for(
    model: Decoder, dataset: TokenizedDataset, rows: Rows, room: Room, keeps_prompts: bool = False
) -> tuple[Packing, bool]:
    """That for batches like these rows, and whether its trees branch."""
    width = sharding.data_size(model.mesh)
    packing = Packing(
        size=Size(room.tokens, room.tokens),
        most=room.tokens,
        width=width,
        most_prompts=room.prompts and max(room.prompts // width, 1),
        keeps_prompts=keeps_prompts,
    )
    are_targets = rows.per_prompt == {"completion": 1, "pair": 2}.get(str(dataset.encoding.targets))
    length = dataset.target_length if are_targets else rows.mask.shape[1]
    # Reading a prompt again for each row must add little, for a faster kernel to be worth it.
    branches = 4 * dataset.prompt_length > length or not prefers_sequences(
        model.architecture, dataset.prompt_length + length, model.dtype
    )
    branches &= not model.architecture.has_delta_rule  # It has one state for a row.
    shape = BatchShape(len(rows.prompts.ids), rows.per_prompt, None if are_targets else length)
    size = best_size(dataset, model.architecture, shape, packing, branches)
    return dataclasses.replace(packing, size=size), branches


@jax.jit
def tree_scores(model: Decoder, trees: TokenTrees, sampling: Sampling) -> Scores:
    """Each is [packs, scored]."""
    trees = sharding.split_rows(model.mesh, trees)
    hidden = model.hidden_of_trees(trees.tokens, trees.depths, trees.ends, trees.branches)
    hidden = jax.vmap(lambda states, sources: states[sources])(hidden, trees.sources)
    scores = scores_of(model, hidden, jnp.asarray(trees.targets), sampling)
    return tuple(sharding.replicated(model.mesh, scores))


@functools.partial(jax.jit, donate_argnames="total")
def add_gradient(
    total: Any,
    scores: Scores,
    params: Any,
    frozen: Decoder,
    trees: TokenTrees,
    rows: Rows,
    options: UpdateOptions,
) -> tuple[Any, Scores]:
    """Adds the gradient that flows through one pass's scores, and puts those among `scores`."""

    def loss(params: Any) -> tuple[jax.Array, Scores]:
        own = tree_scores(updates.assemble(frozen, params), trees, options.sampling)
        joined = jax.tree.map(
            lambda x, new: x.ravel().at[trees.places].set(new, mode="drop").reshape(x.shape),
            scores,
            own,
        )
        return options.loss_of(joined, rows)[0], joined

    gradients, scores = jax.grad(loss, has_aux=True)(params)
    total = updates.like_weights(frozen, jax.tree.map(jnp.add, total, gradients))
    return total, sharding.replicated(frozen.mesh, scores)


_report = jax.jit(updates.report)


def _all_scores(
    model: Decoder, passes: list[TokenTrees], sampling: Sampling, shape: tuple[int, ...]
) -> tuple[np.ndarray, ...]:
    scores = np.zeros((2, np.prod(shape) + 1), np.float32)
    for trees in passes:
        scores[:, trees.places] = jax.device_get(tree_scores(model, trees, sampling))
    return tuple(scores[:, :-1].reshape(2, *shape))
