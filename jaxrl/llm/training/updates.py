"""Gradient steps on rows, a micro-batch at a time.

The loss always sees a whole minibatch. A pass differentiates it through the scores of its own rows
alone, so the passes' gradients add up to the minibatch's however the rows are split.
"""

import functools
from collections.abc import Mapping
from typing import Any, Literal, Protocol, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxrl.core import Faults, Mean, Metrics, Record, static, trees
from jaxrl.core.metrics import Tallies, as_tallies, finite_mean, summed
from jaxrl.llm.generation.token_distribution import Sampling
from jaxrl.llm.models import sharding
from jaxrl.llm.models.decoder import Decoder
from jaxrl.llm.training import micro_batches
from jaxrl.llm.training.micro_batches import Scores, token_scores
from jaxrl.llm.training.rows import Rows
from jaxrl.nn.optimizer import Optimizer

OF_SAMPLES = ("lowest_log_ratio", "sampler_gap")
"""The metrics that compare with the model that sampled the rows."""

Averaging = Literal["sequence", "token", "constant"]
Terms = Literal["rows", "prompts"] | None


class Totals(Record):
    """The denominators of a minibatch."""

    rows: jax.Array
    tokens: jax.Array
    length_limit: jax.Array | int

    @classmethod
    def of(cls, mask: jax.Array, length_limit: jax.Array | int) -> Self:
        """They are at least 1, so that a batch with nothing in it has a loss of 0."""
        rows, tokens = (jnp.maximum(x.sum(), 1) for x in (mask.any(1), mask))
        return cls(rows=rows, tokens=tokens, length_limit=length_limit)

    def average(self, values: jax.Array, mask: jax.Array, averaging: Averaging) -> jax.Array:
        """The minibatch's average of per-token values."""
        divisor = {
            "sequence": self.rows * jnp.maximum(mask.sum(1, keepdims=True), 1),
            "token": self.tokens,
            "constant": self.rows * self.length_limit,
        }[averaging]
        return jnp.where(mask, values / divisor, 0).sum()


class LossFunction(Protocol):
    """All that an update needs of a `Loss`."""

    @property
    def needs_reference(self) -> bool:
        """Whether it reads `rows.reference_log_probs`."""

    def __call__(
        self, log_probs: jax.Array, entropies: jax.Array, rows: Rows, totals: Totals
    ) -> tuple[jax.Array, dict[str, Mean]]:
        """The loss and what to log."""


class Trainable(Record):
    """What training changes: all of a model's weights, or its adapters."""

    params: Any
    moments: Any
    """The optimiser's state."""

    @classmethod
    def create(cls, params: Any, optimizer: Optimizer) -> Self:
        """Before any update."""
        moments = optimizer.init(params)
        if optimizer.rule != "adam":  # It may hold an array twice, which could not be donated.
            moments = jax.tree.map(jnp.copy, moments)
        return cls(params=params, moments=moments)


class LanguageState(Record):
    """A checkpoint's frozen weights are not in here, so they are neither copied nor saved."""

    weights: Trainable
    schedule: Any
    """The state of the prompt sampler, and of any scheduler."""
    reference: Any
    """The first weights of a model from scratch, if a component needs them."""
    reward: Any = None
    """The state of GRPO's reward."""


class UpdateOptions(Record):
    """How to learn from a batch of rows."""

    loss: LossFunction
    sampling: Sampling
    length_limit: int = static()
    rows_at_once: int = static()
    """The most padded rows whose activations are held at once."""
    optimizer: Optimizer | None = None
    """`gradient` needs none."""
    num_minibatches: int = static(default=1)
    num_epochs: int = static(default=1)
    shuffles: bool = static(default=True)

    def loss_of(self, scores: Scores, rows: Rows) -> tuple[jax.Array, dict[str, Mean]]:
        """That of a whole minibatch, and what to log."""
        return self.loss(scores[0], scores[1], rows, Totals.of(rows.mask, self.length_limit))


def terms_of(loss: LossFunction) -> Terms:
    """What it is a sum over, by the word of the class that computes it."""
    return cast(Terms, _computing_class(loss).get("sums_over"))


def ignored_by(loss: LossFunction, rows: Rows) -> np.ndarray:
    """[rows]: those whose scores change neither the loss nor its metrics."""
    is_weighted = _computing_class(loss).get("scales_with_advantages") and not loss.needs_reference
    is_zero = (np.asarray(rows.advantages) == 0).reshape(len(rows.mask), -1).all(1)
    return np.asarray(is_zero & bool(is_weighted))


def needs_all_scores(loss: LossFunction, passes: int, splits_a_prompt: bool) -> bool:
    """Whether a pass's gradient depends on the others' scores, which must then be found first."""
    return {"rows": False, "prompts": splits_a_prompt, None: passes > 1}[terms_of(loss)]


def _computing_class(loss: LossFunction) -> Mapping[str, Any]:
    return next(vars(kind) for kind in type(loss).__mro__ if "__call__" in vars(kind))


def assemble(frozen: Decoder, params: Any) -> Decoder:
    """The model that has these trained weights."""
    return frozen.replace(**{"adapters" if isinstance(params, list) else "params": params})


def trained(model: Decoder) -> Any:
    """The weights of a model that training changes."""
    return model.params if model.adapters is None else model.adapters


@functools.partial(jax.jit, donate_argnames="weights")
def learn(
    key: jax.Array, weights: Trainable, frozen: Decoder, rows: Rows, options: UpdateOptions
) -> tuple[Trainable, Metrics]:
    """A step on each minibatch of each epoch. Outside `jit`, it uses `weights` up.

    `sampler_gap` is the largest gap between `rows.log_probs` and the unchanged model's.
    """

    def update(weights: Trainable, minibatch: Rows) -> tuple[Trainable, Tallies]:
        gradients, metrics = gradient(weights.params, frozen, minibatch, options)
        assert options.optimizer
        weights, norm = descend(weights, gradients, options.optimizer, minibatch.mask.any())
        return weights, metrics | as_tallies(of_norm(norm))

    def epoch(weights: Trainable, key: jax.Array) -> tuple[Trainable, Any]:
        order = jax.random.permutation(key, len(rows.prompts.ids))
        dealt = rows.take(order) if options.shuffles and options.num_minibatches > 1 else rows
        return _scan(update, weights, dealt.split(options.num_minibatches))

    weights, steps = _scan(epoch, weights, jax.random.split(key, options.num_epochs))
    gap = jax.tree.map(lambda x: x[0, 0], steps["sampler_gap"])
    return weights, {**summed(summed(steps)), "sampler_gap": gap}


def gradient(
    params: Any, frozen: Decoder, rows: Rows, options: UpdateOptions
) -> tuple[Any, Tallies]:
    """That of the loss on all these rows, and its metrics."""
    parts = micro_batches.split(rows, options.rows_at_once, sharding.data_size(frozen.mesh))
    count, size = parts.tokens.shape[:2]
    scores = tuple(
        jnp.where(rows.mask, x, 0).astype(jnp.float32) for x in (rows.log_probs, rows.entropies)
    )
    if needs_all_scores(options.loss, count, size < rows.per_prompt):
        scores = micro_batches.scores_of_parts(assemble(frozen, params), parts, options.sampling)

    def loss(params: Any, scores: Scores, part: Rows, first: jax.Array) -> tuple[jax.Array, Scores]:
        own = token_scores(assemble(frozen, params), part, options.sampling)
        place = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=first, axis=0)
        joined = own if count == 1 else jax.tree.map(place, scores, own)
        return options.loss_of(joined, rows)[0], joined

    def accumulate(carry: tuple[Any, Scores], part: tuple[Rows, jax.Array]) -> tuple[Any, None]:
        gradients, scores = jax.grad(loss, has_aux=True)(params, carry[1], *part)
        return (like_weights(frozen, jax.tree.map(jnp.add, carry[0], gradients)), scores), None

    start, firsts = (trees.zeros_like(params), scores), size * jnp.arange(count)
    gradients, scores = _scan(accumulate, start, (parts, firsts))[0]
    return gradients, report(scores, rows, rows.mask, options)


def report(scores: Scores, rows: Rows, is_scored: Any, options: UpdateOptions) -> Tallies:
    """What to log of a minibatch. Where `is_scored` is false, `scores` are the sampler's."""
    value, metrics = options.loss_of(scores, rows)
    log_ratios = jnp.where(is_scored, scores[0] - rows.log_probs, 0)
    own = {
        "loss": value,
        "lowest_log_ratio": log_ratios.sum(1).min(),
        "sampler_gap": jnp.where(is_scored.any(), jnp.abs(log_ratios).max(), jnp.nan),
    }
    return as_tallies({name: finite_mean(x) for name, x in own.items()} | metrics)


def like_weights(frozen: Decoder, gradients: Any) -> Any:
    """Keeps them split over a mesh as the weights are."""
    if frozen.mesh is None:
        return gradients
    places = sharding.of_weights(frozen.mesh, frozen.architecture, gradients)
    return jax.lax.with_sharding_constraint(gradients, places)


def descend(
    weights: Trainable, gradients: Any, optimizer: Optimizer, has_tokens: Any = True
) -> tuple[Trainable, jax.Array]:
    """The new weights and the gradient's norm. Nothing moves without a finite norm and a token."""
    params, moments, _ = optimizer.update(weights.params, gradients, weights.moments)
    moved = Trainable(params=params, moments=moments)
    return trees.select(jnp.asarray(has_tokens), moved, weights), optax.tree.norm(gradients)


def of_norm(norm: jax.Array) -> Metrics:
    """What to log of a gradient's norm."""
    faults = Faults(count=~jnp.isfinite(norm), attempts=1)
    return {"grad_norm": finite_mean(norm), "nonfinite/updates": faults}


def _scan(function: Any, carry: Any, inputs: Any) -> tuple[Any, Any]:
    """With one input there is no loop, whose carry would be a copy of all the weights."""
    return jax.lax.scan(function, carry, inputs, unroll=len(jax.tree.leaves(inputs)[0]) == 1)
