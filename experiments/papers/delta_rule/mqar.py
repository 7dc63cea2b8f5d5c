"""Multi-query associative recall (Arora et al., 2023): pairs of tokens, then their keys again."""

import functools
import time
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from jaxrl.core import Config, Record
from jaxrl.kernels import DeltaBlock, DeltaLayer
from jaxrl.kernels.delta.layers import Rule

_NUM_BLOCKS, _NUM_HEADS = 2, 2
_GAP_POWER = -0.99
_WEIGHT_DECAY, _WARM_UP_SHARE = 0.1, 0.05
_EVALUATIONS, _TEST_BATCHES = 10, 16
# At the usual 0.02 for embeddings and weights, a narrow model stays at chance for long.
_INIT = nn.initializers.variance_scaling(0.3, "fan_in", "normal")


class Mqar(Config):
    """A size of the task, with the model and the budget for it."""

    vocabulary: int
    length: int
    pairs: int
    width: int
    key_size: int
    mlp_size: int
    batch_size: int
    updates: int


class Quiz(Record):
    """A sequence, the places where a key comes back, and the value that belongs to each."""

    tokens: jax.Array
    places: jax.Array
    answers: jax.Array


def draw_quiz(key: jax.Array, sizes: Mqar) -> Quiz:
    """Keys are the vocabulary's lower half, and values its upper. Early places are likelier."""
    key_key, value_key, gap_key, filler_key = jax.random.split(key, 4)
    half, pairs = sizes.vocabulary // 2, sizes.pairs

    def distinct(key: jax.Array, log_weights: jax.Array) -> jax.Array:
        return jax.lax.top_k(log_weights + jax.random.gumbel(key, log_weights.shape), pairs)[1]

    keys = 1 + distinct(key_key, jnp.zeros(half - 1))
    values = half + distinct(value_key, jnp.zeros(half))
    gaps = distinct(gap_key, _GAP_POWER * jnp.log1p(jnp.arange(sizes.length // 2 - pairs)))
    places = 2 * pairs + 2 * gaps
    tokens = jax.random.randint(filler_key, (sizes.length,), 0, sizes.vocabulary)
    tokens = tokens.at[: 2 * pairs].set(jnp.stack([keys, values], 1).ravel())
    return Quiz(tokens=tokens.at[places].set(keys), places=places, answers=values)


class _Model(nn.Module):
    sizes: Mqar
    rule: Rule

    @nn.compact
    def __call__(self, quiz: Quiz) -> jax.Array:
        """The logits at the places that count."""
        sizes = self.sizes
        embed = nn.Embed(sizes.vocabulary, sizes.width, embedding_init=nn.initializers.normal(1.0))
        x = embed(quiz.tokens)
        for _ in range(_NUM_BLOCKS):
            mixer = DeltaLayer(
                _NUM_HEADS, sizes.key_size, rule=self.rule, output_gate=False, kernel_init=_INIT
            )
            x, _ = DeltaBlock(mixer, sizes.mlp_size / sizes.width)(x)
        x = nn.RMSNorm()(jnp.take_along_axis(x, quiz.places[..., None], 1))
        return embed.attend(x) / sizes.width**0.5


@functools.cache
def num_parameters(sizes: Mqar, rule: Rule) -> int:
    """Those of the whole model."""
    params, _ = _init.eval_shape(_Model(sizes, rule), jax.random.key(0))
    return sum(x.size for x in jax.tree.leaves(params))


def train(sizes: Mqar, rule: Rule, rate: float, seed: int) -> dict[str, Any]:
    """One run on ever new sequences, with its accuracy on others as it goes."""
    began, model = time.perf_counter(), _Model(sizes, rule)
    init_key, train_key, test_key = jax.random.split(jax.random.key(seed), 3)
    state = _init(model, init_key)
    stops = sorted({sizes.updates * part // _EVALUATIONS for part in range(_EVALUATIONS + 1)})
    accuracies = []
    for start, stop in zip([0, *stops], stops, strict=False):
        state = _descend(model, train_key, state, rate, start, stop)
        accuracies.append(float(_accuracy(model, test_key, state[0])))
    seconds = time.perf_counter() - began
    return {"seed": seed, "updates": stops, "accuracies": accuracies, "seconds": seconds}


def _batch(key: jax.Array, sizes: Mqar) -> Quiz:
    return jax.vmap(lambda key: draw_quiz(key, sizes))(jax.random.split(key, sizes.batch_size))


def _optimizer(sizes: Mqar, rate: Any) -> Any:
    shape = optax.warmup_cosine_decay_schedule(
        0.0, 1.0, int(_WARM_UP_SHARE * sizes.updates), sizes.updates
    )
    adam = optax.adamw(
        lambda count: rate * shape(count),
        weight_decay=_WEIGHT_DECAY,
        mask=functools.partial(jax.tree.map, lambda x: x.ndim > 1),
    )
    return optax.chain(optax.clip_by_global_norm(1.0), adam)


@jax.jit(static_argnums=0)
def _init(model: _Model, key: jax.Array) -> tuple[Any, Any]:
    params = model.init(key, _batch(key, model.sizes))
    return params, _optimizer(model.sizes, 0.0).init(params)


@jax.jit(static_argnums=0)
def _descend(model: _Model, key: jax.Array, state: Any, rate: Any, start: Any, stop: Any) -> Any:
    def loss(params: Any, quiz: Quiz) -> jax.Array:
        logits = model.apply(params, quiz)
        return optax.softmax_cross_entropy_with_integer_labels(logits, quiz.answers).mean()

    def update(index: jax.Array, state: Any) -> Any:
        params, optimizer_state = state
        gradients = jax.grad(loss)(params, _batch(jax.random.fold_in(key, index), model.sizes))
        steps, optimizer_state = _optimizer(model.sizes, rate).update(
            gradients, optimizer_state, params
        )
        return optax.apply_updates(params, steps), optimizer_state

    return jax.lax.fori_loop(start, stop, update, state)


@jax.jit(static_argnums=0)
def _accuracy(model: _Model, key: jax.Array, params: Any) -> jax.Array:
    def on_batch(key: jax.Array) -> jax.Array:
        quiz = _batch(key, model.sizes)
        return jnp.mean(jnp.asarray(model.apply(params, quiz)).argmax(-1) == quiz.answers)

    return jax.lax.map(on_batch, jax.random.split(key, _TEST_BATCHES)).mean()
