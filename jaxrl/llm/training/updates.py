"""Gradient steps on rows, a micro-batch at a time."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax

from jaxrl.core import trees
from jaxrl.core.metrics import Faults, Metrics, as_tallies, finite_mean, summed
from jaxrl.core.record import Record, static
from jaxrl.llm.generation.token_distribution import Sampling
from jaxrl.llm.models.decoder import Decoder
from jaxrl.llm.training.likelihood import token_scores
from jaxrl.llm.training.losses import Loss, Totals
from jaxrl.llm.training.rows import Rows

_LOWEST_LOG_RATIO = "lowest_log_ratio"  # Of a whole reply, to the model that sampled it.
_ADAM = optax.scale_by_adam()


class Trainable(Record):
    """What training changes: all of a model's weights, or its adapters."""

    params: Any
    moments: Any

    @classmethod
    def create(cls, params: Any) -> Self:
        """Adam's moments are kept leaf by leaf, so that they are sharded as the weights are."""
        return cls(params=params, moments=_ADAM.init(params))


class Descent(Record):
    """AdamW's options."""

    learning_rate: Any
    weight_decay: Any = 0.0
    max_grad_norm: Any = 1.0


class Lesson(Descent):
    """How to learn from a batch of rows."""

    loss: Loss
    sampling: Sampling
    length_limit: int = static()
    micro_batch_size: int = static()
    """The most prompts whose activations are held at once."""
    num_minibatches: int = static(default=1)
    num_epochs: int = static(default=1)
    shuffles: bool = static(default=True)


def assemble(frozen: Decoder, params: Any) -> Decoder:
    """The model that has these trained weights."""
    return frozen.replace(**{"adapters" if isinstance(params, list) else "params": params})


def trained(model: Decoder) -> Any:
    """The weights of a model that training changes."""
    return model.params if model.adapters is None else model.adapters


@functools.partial(jax.jit, donate_argnames="weights")
def learn(
    key: jax.Array, weights: Trainable, frozen: Decoder, rows: Rows, lesson: Lesson
) -> tuple[Trainable, Metrics, jax.Array]:
    """A step on each minibatch of each epoch. Outside `jit`, it uses `weights` up.

    The last result is the largest gap between `rows.log_probs` and the unchanged model's.
    """

    def update(weights: Trainable, minibatch: Rows) -> tuple[Trainable, Any]:
        gradients, metrics, gap = gradient(weights.params, frozen, minibatch, lesson)
        weights, norm = descend(weights, gradients, lesson, minibatch.mask.any())
        faults = Faults(count=~jnp.isfinite(norm), attempts=1)
        metrics = {**metrics, "grad_norm": finite_mean(norm), "nonfinite/updates": faults}
        return weights, (as_tallies(metrics), gap)

    def epoch(weights: Trainable, key: jax.Array) -> tuple[Trainable, Any]:
        order = jax.random.permutation(key, len(rows.prompts.ids))
        dealt = rows.take(order) if lesson.shuffles and lesson.num_minibatches > 1 else rows
        weights, (metrics, gaps) = _scan(update, weights, dealt.split(lesson.num_minibatches))
        return weights, (summed(metrics), gaps[0])

    weights, (metrics, gaps) = _scan(epoch, weights, jax.random.split(key, lesson.num_epochs))
    return weights, summed(metrics), gaps[0]


def gradient(
    params: Any, frozen: Decoder, rows: Rows, lesson: Lesson
) -> tuple[Any, Metrics, jax.Array]:
    """That of the loss on all these rows, with its metrics and the largest gap."""
    totals = Totals.of(rows.mask, lesson.length_limit)

    def loss(params: Any, part: Rows) -> tuple[jax.Array, Any]:
        log_probs, entropies = token_scores(assemble(frozen, params), part, lesson.sampling)
        value, metrics = lesson.loss(log_probs, entropies, part, totals)
        gap = jnp.where(part.mask, jnp.abs(log_probs - part.log_probs), 0).max()
        log_ratios = jnp.where(part.mask, log_probs - part.log_probs, 0).sum(1)
        return value, (value, metrics, gap, log_ratios.min())

    def accumulate(total: Any, part: Rows) -> tuple[Any, Any]:
        gradients, outputs = jax.grad(loss, has_aux=True)(params, part)
        return jax.tree.map(jnp.add, total, gradients), outputs

    parts = micro_batches(rows, lesson.micro_batch_size)
    gradients, (values, metrics, gaps, lows) = _scan(accumulate, trees.zeros_like(params), parts)
    metrics = {
        "loss": finite_mean(values.sum()),
        _LOWEST_LOG_RATIO: finite_mean(lows.min()),
        **summed(metrics),
    }
    return gradients, metrics, gaps.max()


def of_given_text(metrics: Metrics) -> dict[str, Any]:
    """Without what has a meaning only for sampled replies."""
    return {name: x for name, x in metrics.items() if name != _LOWEST_LOG_RATIO}


@functools.partial(jax.jit, static_argnums=3)
def log_probs_of(
    model: Decoder, rows: Rows, sampling: Sampling, micro_batch_size: int
) -> jax.Array:
    """[rows, L], with no gradient."""
    parts = micro_batches(rows, micro_batch_size)
    stacked = jax.lax.map(lambda part: token_scores(model, part, sampling)[0], parts)
    return jax.lax.collapse(stacked, 0, 2)


def micro_batches(rows: Rows, most: int) -> Rows:
    """Equal parts of at most so many prompts, along a new first axis."""
    count = len(rows.prompts.ids)
    size = max(size for size in range(1, min(most, count) + 1) if count % size == 0)
    return rows.split(count // size)


def descend(
    weights: Trainable, gradients: Any, lesson: Descent, has_tokens: jax.Array
) -> tuple[Trainable, jax.Array]:
    """AdamW with clipping. Nothing moves if the gradient is not finite, or is of no token."""
    norm = optax.tree.norm(gradients)
    clipped = optax.tree.scale(jnp.minimum(1.0, lesson.max_grad_norm / norm), gradients)
    directions, moments = _ADAM.update(clipped, weights.moments)

    def move(x: jax.Array, direction: jax.Array) -> Any:
        decay = lesson.weight_decay * x if x.ndim > 1 else 0
        return x - lesson.learning_rate * (direction + decay)

    moved = Trainable(params=jax.tree.map(move, weights.params, directions), moments=moments)
    return trees.select(jnp.isfinite(norm) & has_tokens, moved, weights), norm


def _scan(function: Any, carry: Any, inputs: Any) -> tuple[Any, Any]:
    """With one input there is no loop, whose carry would be a copy of all the weights."""
    return jax.lax.scan(function, carry, inputs, unroll=len(jax.tree.leaves(inputs)[0]) == 1)
