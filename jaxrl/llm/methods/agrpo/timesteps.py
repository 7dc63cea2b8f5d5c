"""AGRPO's estimator: a few steps of a trajectory stand in for the mean over all of them."""

import jax
import jax.numpy as jnp

from jaxrl.core.record import Record, static
from jaxrl.llm.generation.masked_sequence import MaskedSequence
from jaxrl.llm.training.denoising import view
from jaxrl.llm.training.rows import Rows

_LEAST_ENTROPY = 1e-8


class StepEstimator(Record):
    """Turns each completion into `count` views, each of the state before one of its steps."""

    count: int = static()
    by_entropy: bool = static()
    stratified: bool = static()
    per_step: int = static()
    end_tokens: tuple[int, ...] = static()
    mask_token: int = static()

    def __call__(self, key: jax.Array, sequence: MaskedSequence, rows: Rows) -> Rows:
        """`sequence` has a row for each completion."""
        chances, live_steps = self.proposal(rows)
        shape = len(chances), self.count
        uniforms = stratified(key, shape) if self.stratified else jax.random.uniform(key, shape)
        steps, weights = draw_steps(uniforms, chances, live_steps)
        return self.views_at(sequence, rows, steps, weights)

    def proposal(self, rows: Rows) -> tuple[jax.Array, jax.Array]:
        """Each step's chance, and the number of steps up to the last that wrote any text."""
        revealed_at, steps = rows.notes["step"], jnp.arange(rows.tokens.shape[1] // self.per_step)
        is_text = ~jnp.isin(rows.tokens, jnp.array(self.end_tokens, jnp.int32))
        live_steps = jnp.where(is_text, revealed_at + 1, 0).max(1)
        chances = jnp.ones((len(is_text), len(steps)))
        if self.by_entropy:
            entropies = jnp.where(rows.is_live[:, None], rows.entropies, 0)
            by_step = jax.vmap(lambda x, at: jax.ops.segment_sum(x, at, len(steps)))
            chances = _LEAST_ENTROPY + by_step(jnp.maximum(entropies, 0), revealed_at)
        chances = jnp.where(steps < jnp.maximum(live_steps, 1)[:, None], chances, 0)
        return chances / chances.sum(1, keepdims=True), live_steps

    def views_at(
        self, sequence: MaskedSequence, rows: Rows, steps: jax.Array, weights: jax.Array
    ) -> Rows:
        """Of these steps, [rows, any number]."""
        count = steps.shape[1]
        rows, sequence = jax.tree.map(lambda x: x.repeat(count, 0), rows), sequence.repeat(count)
        revealed_at, step = rows.notes["step"], steps.reshape(-1, 1)
        columns = (revealed_at != step).argsort(1, stable=True)[:, : self.per_step]

        def revealed(x: jax.Array) -> jax.Array:
            return x[jnp.arange(len(x))[:, None], columns]

        before = sequence.filled(jnp.where(revealed_at < step, rows.tokens, self.mask_token))
        before = before.replace(places=revealed(before.places))
        advantages = jnp.broadcast_to(rows.advantages.reshape(len(step), -1), rows.tokens.shape)
        made = view(rows.ids, before, revealed(rows.tokens), revealed(advantages))
        support = {"support": revealed(rows.notes["support"])} if "support" in rows.notes else {}
        return made.replace(
            mask=made.mask & rows.is_live[:, None],
            log_probs=revealed(rows.log_probs),
            notes=made.notes | support | {"weight": weights.ravel()},
        )


def stratified(key: jax.Array, shape: tuple[int, int]) -> jax.Array:
    """N uniform numbers in a random order, one from each interval of width 1 / N."""
    (order_key, offset_key), size = jax.random.split(key), shape[0] * shape[1]
    offsets = jax.random.uniform(offset_key, (size,))
    return ((jax.random.permutation(order_key, size) + offsets) / size).reshape(shape)


def draw_steps(
    uniforms: jax.Array, chances: jax.Array, live_steps: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """By the inverse CDF, with the weights that make the mean unbiased. No text weighs 0."""
    steps = (chances.cumsum(1)[:, None] <= uniforms[..., None]).sum(2)
    # Rounding can leave the total below a uniform number. That gap belongs to no unlikely step.
    steps = jnp.where(steps < live_steps[:, None], steps, chances.argmax(1)[:, None])
    weights = 1 / (live_steps[:, None] * jnp.take_along_axis(chances, steps, axis=1))
    return steps, jnp.where(live_steps[:, None] > 0, weights, 0)
