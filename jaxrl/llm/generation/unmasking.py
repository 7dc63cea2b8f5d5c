"""Fills a gap a few tokens at a time, as one compiled program."""

import functools
import typing
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp

from jaxrl.core import Config, ConfigError, Record, option, static, trees
from jaxrl.core.batching import any_in_batch
from jaxrl.llm.generation.sampler import Completions
from jaxrl.llm.generation.token_distribution import Sampling, chosen_and_entropy
from jaxrl.llm.models import sharding
from jaxrl.llm.models.decoder import Decoder
from jaxrl.llm.models.tokenizer import Tokenizer

Order = Literal["random", "confidence", "entropy"]
ORDERS = typing.get_args(Order)
ORDER = "Which go first: any, the likeliest draws, or those of the lowest entropy."
MOST_LOGITS = 1 << 25
"""Those that a step holds at once, unless one position of every row is more."""


class MaskedSequence(Record):
    """Tokens [rows, T], whose mask is false on padding."""

    tokens: jax.Array
    mask: jax.Array
    places: jax.Array
    """[rows, L]: the columns to generate. Each must follow a token."""

    @classmethod
    def around(cls, before: Any, length: int, after: Any = None) -> Self:
        """A gap between two pairs of tokens and a mask, each padded anywhere."""
        rows, start = before[0].shape
        order = jnp.argsort(before[1], axis=1, stable=True)
        parts = [[jnp.take_along_axis(jnp.asarray(x), order, 1) for x in before]]
        parts.append([jnp.zeros((rows, length), jnp.int32), jnp.ones((rows, length), bool)])
        tokens, mask = map(jnp.hstack, zip(*parts, *[after] * (after is not None), strict=True))
        places = jnp.tile(start + jnp.arange(length, dtype=jnp.int32), (rows, 1))
        return cls(tokens=tokens, mask=mask, places=places)

    def filled(self, completion: Any) -> Self:
        """With these tokens in the gap."""
        rows = jnp.arange(len(self.tokens))[:, None]
        return self.replace(tokens=jnp.asarray(self.tokens).at[rows, self.places].set(completion))

    def repeat(self, times: int) -> Self:
        """Each row so many times over."""
        return jax.tree.map(lambda x: x.repeat(times, 0), self)

    def hidden(self, model: Decoder) -> jax.Array:
        """[rows, L, D]. As in a causal model, a token is predicted from the column before."""
        hidden = model.hidden(self.tokens, self.mask)[0]
        return jnp.take_along_axis(hidden, self.places[..., None] - 1, axis=1)


class Plan(Record):
    """An `Unmasking` as numbers, so that one program serves many."""

    per_step: Any
    block_length: Any
    order: Any
    window: int = static()
    """The positions whose logits a step computes. It holds any block."""


class Unmasking(Config):
    """The order in which a diffusion model reveals a completion. Revealed tokens never change."""

    steps: int | None = option(None, "Passes of the model. [one for each token]", minimum=1)
    block_length: int | None = option(None, "Blocks fill left to right. [one block]", minimum=1)
    order: Order = option("confidence", ORDER)

    def plan(self, length: int) -> Plan:
        """Refuses sizes that do not divide each other."""
        steps, block = self.steps or length, self.block_length or length
        for name, size in {"steps": steps, "block_length": block}.items():
            if length % size:
                raise ConfigError(f"{name}={size} must divide the completion's {length} tokens.")
        if steps % (blocks := length // block):
            raise ConfigError(f"steps={steps} must be a multiple of the {blocks} blocks.")
        order = ORDERS.index(self.order)
        return Plan(per_step=length // steps, block_length=block, order=order, window=block)


class Trajectory(Completions):
    """Every position of a gap, also after its first end token, with how it was revealed.

    `log_probs` and `entropies` are of the distribution that was drawn from, after its cuts.
    """

    step: jax.Array
    """When. It is the gap's length for an end token that was filled in without a draw."""
    support: jax.Array | None
    """With `top_k`, [rows, L, k]: the tokens that could be drawn, and -1 for others."""


def unmask(
    key: jax.Array,
    model: Decoder,
    sequence: MaskedSequence,
    tokenizer: Tokenizer,
    plan: Plan,
    sampling: Sampling,
) -> Trajectory:
    """It works inside `jit` and `vmap`."""
    ends = tuple(dict.fromkeys((tokenizer.end_token, *tokenizer.end_tokens)))
    return unmask_until(key, model, sequence, plan, sampling, ends)


@functools.partial(jax.jit, static_argnames="end_tokens")
def unmask_until(
    key: jax.Array,
    model: Decoder,
    sequence: MaskedSequence,
    plan: Plan,
    sampling: Sampling,
    end_tokens: tuple[int, ...],
) -> Trajectory:
    """A row stops once a whole block is end tokens. The first of those fills the rest."""
    (rows, length), mask_token = sequence.places.shape, model.architecture.mask_token
    ends, columns = jnp.array(end_tokens, jnp.int32), jnp.arange(length)

    def reveal(now: tuple[Any, jax.Array, Trajectory]) -> tuple[Any, jax.Array, Trajectory]:
        step, is_live, done = now
        draw_key, order_key = jax.random.split(jax.random.fold_in(key, step))
        block = step * plan.per_step // plan.block_length
        in_block = columns // plan.block_length == block
        start = jnp.minimum(block * plan.block_length, length - plan.window)

        def window(x: jax.Array) -> jax.Array:
            return jax.lax.dynamic_slice_in_dim(x, start, plan.window, axis=1)

        seen = sequence.filled(done.tokens).replace(places=window(sequence.places))
        drawn = _candidates_in_parts(draw_key, model, seen.hidden(model), sampling, step)
        is_open = window((done.tokens == mask_token) & in_block & is_live[:, None])
        chosen = is_open & (_ranks(order_key, drawn, is_open, plan.order) < plan.per_step)
        done = jax.tree.map(
            lambda x, new: jax.lax.dynamic_update_slice_in_dim(x, new, start, axis=1),
            done,
            trees.select(chosen, drawn, jax.tree.map(window, done)),
        )
        return step + 1, is_live & ~jnp.isin(done.tokens, ends).all(1, where=in_block), done

    def goes_on(now: tuple[Any, jax.Array, Trajectory]) -> jax.Array:
        return jnp.asarray((now[0] * plan.per_step < length) & any_in_batch(now[1]))

    logits = jax.ShapeDtypeStruct((rows, length, model.architecture.vocab_size), jnp.float32)
    blank = trees.zeros_like(jax.eval_shape(_candidates, key, logits, sampling, 0))
    blank = blank.replace(tokens=blank.tokens + mask_token, step=blank.step + length)
    done = jax.lax.while_loop(goes_on, reveal, (jnp.int32(0), jnp.ones(rows, bool), blank))[2]
    tokens = jnp.where(done.tokens == mask_token, end_tokens[0] if end_tokens else 0, done.tokens)
    is_end = jnp.isin(tokens, ends)
    done = done.replace(tokens=tokens, mask=is_end.cumsum(1) - is_end == 0)
    whole: Trajectory = sharding.replicated(model.mesh, done)
    return whole


def _candidates_in_parts(
    key: jax.Array, model: Decoder, hidden: jax.Array, sampling: Sampling, step: Any
) -> Trajectory:
    """A part has every row, since a mesh splits those, and some of the positions."""
    rows, length, width = hidden.shape
    count = -(-length // max(MOST_LOGITS // (rows * model.architecture.vocab_size), 1))
    if count == 1:
        return _candidates(key, model.logits(hidden), sampling, step)

    def part(key: jax.Array, hidden: jax.Array) -> Trajectory:
        return _candidates(key, model.logits(hidden), sampling, step)

    def joined(x: jax.Array) -> jax.Array:
        return jax.lax.collapse(x.swapaxes(0, 1), 1, 3)[:, :length]

    padded = jnp.pad(hidden, [(0, 0), (0, -length % count), (0, 0)])
    parts = padded.reshape(rows, count, -1, width).swapaxes(0, 1)
    drawn = jax.lax.map(lambda x: part(*x), (jax.random.split(key, count), parts))
    whole: Trajectory = jax.tree.map(joined, drawn)
    return whole


def _candidates(key: jax.Array, logits: jax.Array, sampling: Sampling, step: Any) -> Trajectory:
    """A draw at every position."""
    log_probs, support = sampling.log_probs(jax.lax.collapse(logits, 0, 2)), None
    if sampling.top_k is not None:
        log_probs, support = jax.lax.top_k(log_probs, min(sampling.top_k, logits.shape[-1]))
    kept = sampling.kept(jnp.exp(log_probs))
    log_probs = jnp.where(kept == 0, -jnp.inf, log_probs - jnp.log(kept.sum(1, keepdims=True)))
    tokens = sampling.draw_uncut(key, log_probs).clip(0, log_probs.shape[1] - 1)
    chosen, entropies = chosen_and_entropy(log_probs, tokens)
    if support is not None:
        tokens = jnp.take_along_axis(support, tokens[:, None], axis=1)[:, 0]
        support = jnp.where(kept == 0, -1, support)
    drawn = Trajectory(
        tokens=tokens,
        mask=jnp.ones(len(tokens), bool),
        log_probs=chosen,
        entropies=entropies,
        step=jnp.full(len(tokens), step, jnp.int32),
        support=support,
    )
    return jax.tree.map(lambda x: x.reshape(logits.shape[:2] + x.shape[1:]), drawn)


def _ranks(key: jax.Array, drawn: Trajectory, is_open: jax.Array, order: Any) -> jax.Array:
    """0 for the position to reveal first. Ties go to the left."""
    costs = jnp.stack([jax.random.uniform(key, is_open.shape), -drawn.log_probs, drawn.entropies])
    return jnp.where(is_open, jnp.nan_to_num(costs[order]), jnp.inf).argsort(1).argsort(1)
