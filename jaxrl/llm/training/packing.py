"""Given completions, scored and learned as trees of tokens of one size.

Padding and a shared system message are most of a batch of short examples. Packs have neither, and
one compiled program serves batches of any lengths. The results are those of `updates`.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import Metrics, hardware
from jaxrl.core.metrics import as_tallies, finite_mean
from jaxrl.llm.cache import derived
from jaxrl.llm.generation.token_distribution import Sampling
from jaxrl.llm.generation.token_scores import scores_of
from jaxrl.llm.models.architecture import Architecture
from jaxrl.llm.models.decoder import Decoder, is_concrete
from jaxrl.llm.training import sizing, updates
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.rows import Rows
from jaxrl.llm.training.token_trees import Layout, Size, TokenTree
from jaxrl.llm.training.updates import Totals, Trainable, UpdateOptions

_TRIAL_BATCHES = 24
_STEP = 32
# A pass costs as much as so many more tokens, since it reads every weight.
_OVERHEAD = {"cpu": 48}
_OVERHEAD_ON_AN_ACCELERATOR = 1024


def applies(model: Decoder, dataset: TokenizedDataset, rows: Rows) -> bool:
    """A delta rule cannot branch, a mesh splits rows, and a tiny model gains nothing."""
    a = model.architecture
    can_branch = a.causal and a.mixer == "attention" and model.mesh is None
    is_known = is_concrete(*jax.tree.leaves((model, rows)))
    return can_branch and is_known and bool(dataset.target_length) and not sizing.is_tiny(a)


def size_for(model: Decoder, dataset: TokenizedDataset, batch_size: int) -> Size:
    """That which wastes least on batches of these examples. The same data give the same size."""
    return _best_size(dataset, model.architecture, batch_size, sizing.packed_at_once(model))


def log_probs_of(model: Decoder, rows: Rows, size: Size, most_prompts: int) -> np.ndarray:
    """[rows, L], with no gradient."""
    log_probs = np.zeros(rows.mask.shape, np.float32)
    for tree, places in Layout(rows).packs(size, most_prompts):
        log_probs[places >= 0] = np.asarray(_log_probs(model, tree))[places[places >= 0]]
    return log_probs


def learn(
    weights: Trainable,
    frozen: Decoder,
    rows: Rows,
    options: UpdateOptions,
    size: Size,
    most_prompts: int,
) -> tuple[Trainable, Metrics]:
    """One step on all the rows. It uses `weights` up."""
    total = None
    # The prompts are in the trees, and their width would ask for other programs.
    bare = rows.replace(prompts=rows.prompts.replace(tokens=None, mask=None))
    for tree, places in Layout(rows).packs(size, most_prompts):
        part = _gradient(weights.params, frozen, tree, places, bare, options)
        total = part if total is None else _add(jax.block_until_ready(total), part)
    return _descend(weights, total, rows.mask.any(), options)


@derived
def _best_size(
    dataset: TokenizedDataset, architecture: Architecture, batch_size: int, most: int
) -> Size:
    # A large prime spreads the ids over a file that is sorted, with no generator to change.
    ids = np.arange(_TRIAL_BATCHES * batch_size) * 2_654_435_761 % dataset.train_size
    layouts = [Layout(dataset.targets(x)) for x in ids.reshape(_TRIAL_BATCHES, -1)]
    overhead = _OVERHEAD.get(hardware.platform(), _OVERHEAD_ON_AN_ACCELERATOR)
    block = 3 * architecture.mlp_size + 3 * architecture.hidden_size
    head = architecture.vocab_size / (architecture.num_layers * block)

    def cost(size: Size) -> float:
        """In tokens of the blocks' products, to which attention and the output layer add."""
        sizes = (own for layout in layouts for own, _ in layout.deal(size, batch_size))
        return sum(overhead + n * (1 + 4 * n / block) + head * scored for n, scored in sizes)

    step = _STEP * math.ceil(most / _STEP / 16)
    shares = (3 / 16, 5 / 16, 1 / 2, 3 / 4, 1)
    sizes = [Size(n, round(n * share)) for n in range(step, most + step, step) for share in shares]
    # Each larger pack is another program, so most prompts must fit where the memory allows.
    typical = np.quantile([x for layout in layouts for x in layout.sizes], 0.95, axis=0)
    return min([x for x in sizes if (x >= typical).all()] or sizes[-len(shares) :], key=cost)


def _scores(model: Decoder, tree: TokenTree) -> tuple[jax.Array, jax.Array]:
    hidden = model.hidden_of_trees(tree.tokens[None], tree.depths[None], tree.ends[None], True)
    return scores_of(model, hidden[0, tree.sources], jnp.asarray(tree.targets), Sampling())


@jax.jit
def _log_probs(model: Decoder, tree: TokenTree) -> jax.Array:
    return _scores(model, tree)[0]


@jax.jit
def _gradient(
    params: Any, frozen: Decoder, tree: TokenTree, places: Any, rows: Rows, options: UpdateOptions
) -> tuple[Any, jax.Array, Metrics]:
    """This pack's share of the batch's gradient, loss and metrics."""
    totals, own = Totals.of(rows.mask, options.length_limit), rows.replace(mask=places >= 0)

    def loss(params: Any) -> tuple[jax.Array, Any]:
        scores = _scores(updates.assemble(frozen, params), tree)
        log_probs, entropies = (jnp.where(own.mask, x[places], 0) for x in scores)
        return options.loss(log_probs, entropies, own, totals)

    (value, metrics), gradients = jax.value_and_grad(loss, has_aux=True)(params)
    return gradients, value, as_tallies(metrics)


@functools.partial(jax.jit, donate_argnums=0)
def _add(total: Any, part: Any) -> Any:
    return jax.tree.map(jnp.add, total, part)


@functools.partial(jax.jit, donate_argnums=0)
def _descend(
    weights: Trainable, total: Any, has_tokens: Any, options: UpdateOptions
) -> tuple[Trainable, Metrics]:
    gradients, value, metrics = total
    assert options.optimizer
    weights, norm = updates.descend(weights, gradients, options.optimizer, has_tokens)
    return weights, as_tallies({"loss": finite_mean(value), **metrics, **updates.of_norm(norm)})
