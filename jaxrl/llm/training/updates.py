"""A model's probabilities of rows, and gradient steps on them, a micro-batch at a time."""

import functools
from typing import Any, Literal, Protocol, Self

import jax
import jax.numpy as jnp
import optax

from jaxrl.core import Faults, Mean, Metrics, Record, static, trees
from jaxrl.core.metrics import as_tallies, finite_mean, summed
from jaxrl.llm.generation.token_distribution import Sampling, chosen_and_entropy
from jaxrl.llm.generation.unmasking import MaskedSequence
from jaxrl.llm.models.decoder import Decoder
from jaxrl.llm.training.rows import Rows
from jaxrl.nn.optimizer import Optimizer

OF_SAMPLES = ("lowest_log_ratio", "sampler_gap")
"""The metrics that compare with the model that sampled the rows."""

Averaging = Literal["sequence", "token", "constant"]


class Totals(Record):
    """The denominators of a whole minibatch, so that its micro-batches' losses add up."""

    rows: jax.Array
    tokens: jax.Array
    length_limit: jax.Array | int

    @classmethod
    def of(cls, mask: jax.Array, length_limit: jax.Array | int) -> Self:
        """They are at least 1, so that a batch with nothing in it has a loss of 0."""
        rows, tokens = (jnp.maximum(x.sum(), 1) for x in (mask.any(1), mask))
        return cls(rows=rows, tokens=tokens, length_limit=length_limit)

    def average(self, values: jax.Array, mask: jax.Array, averaging: Averaging) -> jax.Array:
        """These rows' share of the minibatch's average of per-token values."""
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
    micro_batch_size: int = static()
    """The most prompts whose activations are held at once."""
    optimizer: Optimizer | None = None
    """`gradient` needs none."""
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
    key: jax.Array, weights: Trainable, frozen: Decoder, rows: Rows, options: UpdateOptions
) -> tuple[Trainable, Metrics]:
    """A step on each minibatch of each epoch. Outside `jit`, it uses `weights` up.

    `sampler_gap` is the largest gap between `rows.log_probs` and the unchanged model's.
    """

    def update(weights: Trainable, minibatch: Rows) -> tuple[Trainable, Any]:
        gradients, metrics, gap = gradient(weights.params, frozen, minibatch, options)
        assert options.optimizer
        weights, norm = descend(weights, gradients, options.optimizer, minibatch.mask.any())
        return weights, (as_tallies({**metrics, **of_norm(norm)}), gap)

    def epoch(weights: Trainable, key: jax.Array) -> tuple[Trainable, Any]:
        order = jax.random.permutation(key, len(rows.prompts.ids))
        dealt = rows.take(order) if options.shuffles and options.num_minibatches > 1 else rows
        weights, (metrics, gaps) = _scan(update, weights, dealt.split(options.num_minibatches))
        return weights, (summed(metrics), gaps[0])

    weights, (metrics, gaps) = _scan(epoch, weights, jax.random.split(key, options.num_epochs))
    return weights, {**summed(metrics), "sampler_gap": finite_mean(gaps[0])}


def gradient(
    params: Any, frozen: Decoder, rows: Rows, options: UpdateOptions
) -> tuple[Any, Metrics, jax.Array]:
    """That of the loss on all these rows, with its metrics and the largest gap."""
    totals = Totals.of(rows.mask, options.length_limit)

    def loss(params: Any, part: Rows) -> tuple[jax.Array, Any]:
        log_probs, entropies = token_scores(assemble(frozen, params), part, options.sampling)
        value, metrics = options.loss(log_probs, entropies, part, totals)
        gap = jnp.where(part.mask, jnp.abs(log_probs - part.log_probs), 0).max()
        log_ratios = jnp.where(part.mask, log_probs - part.log_probs, 0).sum(1)
        return value, (value, metrics, gap, log_ratios.min())

    def accumulate(total: Any, part: Rows) -> tuple[Any, Any]:
        gradients, outputs = jax.grad(loss, has_aux=True)(params, part)
        return jax.tree.map(jnp.add, total, gradients), outputs

    parts = micro_batches(rows, options.micro_batch_size)
    gradients, (values, metrics, gaps, lows) = _scan(accumulate, trees.zeros_like(params), parts)
    own = {"loss": finite_mean(values.sum()), "lowest_log_ratio": finite_mean(lows.min())}
    return gradients, {**own, **summed(metrics)}, gaps.max()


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


def token_scores(model: Decoder, rows: Rows, sampling: Sampling) -> tuple[jax.Array, jax.Array]:
    """Each token's log-probability and entropy, [rows, L], as the sampler has them."""
    if model.architecture.causal:
        log_probs = sampling.log_probs(model.logits(_hidden_before_each_token(model, rows)))
        chosen, entropy = chosen_and_entropy(log_probs, jnp.where(rows.mask, rows.tokens, 0))
    else:
        chosen, entropy = view_scores(model, rows, sampling)
    return jnp.where(rows.mask, chosen, 0), jnp.where(rows.mask, entropy, 0)


def _hidden_before_each_token(model: Decoder, rows: Rows) -> jax.Array:
    # A gap in the mask, such as a user's turn, is read and not learned.
    is_read = jnp.cumsum(rows.mask[:, ::-1], axis=1)[:, ::-1] > 0
    prompts, tokens, mask = rows.prompts, rows.tokens[:, :-1], is_read[:, :-1]
    count, width = prompts.tokens.shape
    if rows.per_prompt == 1:
        joined = jnp.hstack([prompts.tokens, tokens]), jnp.hstack([prompts.mask, mask])
        return model.hidden(*joined)[0][:, width - 1 :]
    # A prompt is read once. Its rows' gradients reach it through the cache.
    empty = model.empty_cache(count, width + tokens.shape[1])
    hidden, cache = model.hidden(prompts.tokens, prompts.mask, empty)
    first = hidden[:, -1:].repeat(rows.per_prompt, axis=0)
    if not tokens.size:
        return first
    return jnp.hstack([first, model.hidden(tokens, mask, cache.repeat(rows.per_prompt))[0]])


def view_scores(model: Decoder, rows: Rows, sampling: Sampling) -> tuple[jax.Array, jax.Array]:
    """Each token's log-probability and entropy, within `notes["support"]` if there is one."""
    sequence = MaskedSequence(
        tokens=rows.prompts.tokens, mask=rows.prompts.mask, places=rows.notes["places"]
    )
    logits, tokens = sequence.logits(model), rows.tokens
    if (support := rows.notes.get("support")) is not None:
        logits = jnp.take_along_axis(logits, jnp.maximum(support, 0), axis=-1)
        logits = jnp.where(support < 0, -1e30, logits)
        tokens = (support == tokens[..., None]).argmax(-1)
    return chosen_and_entropy(sampling.log_probs(logits), tokens)
