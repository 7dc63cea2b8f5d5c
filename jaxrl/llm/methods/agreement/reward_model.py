"""A Bradley-Terry reward model: the starting model with a scalar head, fitted to pairs."""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax

from jaxrl.core import Mean, Metrics, Record, option, trees
from jaxrl.core.defaults import Adaptive
from jaxrl.llm.models import sharding
from jaxrl.llm.models.decoder import Decoder
from jaxrl.llm.training import evaluation, micro_batches, updates
from jaxrl.llm.training.components import GRPOConfig, Reward, StepContext
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.defaults import REWARD_MODEL
from jaxrl.llm.training.eager import repeat_while
from jaxrl.llm.training.prompt_samplers import Epochs, deal
from jaxrl.llm.training.rows import Rows, token_mean
from jaxrl.nn.optimizer import Optimizer


class _Fitted(Record):
    params: Any
    """The `body`, which is all weights or adapters as the policy's are, and the `head`."""
    accuracy: Mean


class RewardModel(Reward, Adaptive):
    """It is fitted to the examples' `chosen` and `rejected` completions before training starts."""

    method: ClassVar[str] = "reward_model"
    adaptive_options: ClassVar[tuple[str, ...]] = ("learning_rate",)

    updates: int = option(300, "Updates that fit the reward model.", minimum=1)
    batch_size: int = option(32, "Pairs in each of those updates.", minimum=1)
    learning_rate: float = option(1e-3, "AdamW's step size, which falls linearly to 0.", minimum=0)

    def suitable_defaults(self, algorithm: Any) -> dict[str, Any]:
        return REWARD_MODEL.weights(algorithm)

    def check_within(self, grpo: GRPOConfig) -> None:
        grpo.require_single_turn("A reward model scores whole completions")

    def check(self, dataset: TokenizedDataset, grpo: GRPOConfig) -> None:
        dataset.variant(targets="pair")

    def held_bytes(self, dataset: TokenizedDataset, trained: int) -> int:
        """Its weights, and Adam's moments while it is fitted."""
        return 3 * trained

    def init(self, key: jax.Array, context: StepContext) -> _Fitted:
        pairs = context.dataset.variant(targets="pair")
        frozen, at_once = _without_trained(context.model), _rows_at_once(context, pairs)
        adam = Optimizer(learning_rate=self.learning_rate, max_grad_norm=1.0, per_leaf=True)

        def update(now: Any) -> Any:
            step, epoch, weights = now
            epoch, ids = deal(jax.random.fold_in(key, step), epoch, self.batch_size)
            falling = adam.replace(learning_rate=self.learning_rate * (1 - step / self.updates))
            rows = pairs.targets(ids).trimmed()
            return step + 1, epoch, _learn(weights, frozen, rows, falling, at_once)

        head = jnp.zeros(frozen.architecture.hidden_size, jnp.float32)
        params = {"body": jax.tree.map(jnp.copy, updates.trained(context.model)), "head": head}
        start = jnp.int32(0), Epochs().init(key, pairs), updates.Trainable.create(params, adam)
        params = repeat_while(lambda now: now[0] < self.updates, update, start)[2].params

        def measure(rows: Rows) -> dict[str, Mean]:
            margins = _margins(score(params, frozen, rows, at_once))
            return {"accuracy": token_mean(jnp.heaviside(margins, 0.5), rows.is_live[::2])}

        count, worst = context.trainer.eval_examples, {"eval/accuracy": 0.0}
        scores = evaluation.score_targets(measure, pairs, count, 128, worst)
        return _Fitted(params=params, accuracy=scores["eval/accuracy"])

    def assess(self, key: jax.Array, context: StepContext, rows: Rows) -> Rows:
        frozen, at_once = _without_trained(context.model), _rows_at_once(context, context.dataset)
        rewards = score(context.reward_state.params, frozen, rows.trimmed(), at_once)
        return rows.replace(rewards=rewards)

    def evaluate(self, key: jax.Array, context: StepContext) -> Metrics:
        return {"eval/reward_model_accuracy": context.reward_state.accuracy}


@functools.partial(jax.jit, static_argnums=3)
def score(params: Any, frozen: Decoder, rows: Rows, at_once: int) -> jax.Array:
    """The head's reading of each completion's last token."""
    model = updates.assemble(frozen, params["body"])

    @jax.checkpoint  # So that a gradient holds one micro-batch's activations at a time.
    def read(part: Rows) -> jax.Array:
        prompts = jax.tree.map(lambda x: x.repeat(part.per_prompt, 0), part.prompts)
        tokens = jnp.hstack([prompts.tokens, part.tokens])
        is_read = jnp.cumsum(part.mask[:, ::-1], 1)[:, ::-1] > 0  # With the others' turns.
        mask = jnp.hstack([prompts.mask, is_read])
        last = prompts.mask.shape[1] + is_read.sum(1) - 1
        hidden = model.hidden(tokens, mask)[0][jnp.arange(len(last)), last]
        return jnp.asarray(hidden.astype(jnp.float32) @ params["head"])

    parts = micro_batches.split(rows, at_once, sharding.data_size(model.mesh))
    return jnp.ravel(sharding.replicated(model.mesh, jax.lax.map(read, parts)))


@functools.partial(jax.jit, static_argnums=4, donate_argnames="weights")
def _learn(
    weights: updates.Trainable, frozen: Decoder, rows: Rows, adam: Optimizer, at_once: int
) -> updates.Trainable:
    def loss(params: Any) -> jax.Array:
        margins = _margins(score(params, frozen, rows, at_once))
        return optax.sigmoid_binary_cross_entropy(margins, jnp.ones_like(margins)).mean()

    moved = updates.descend(weights, jax.grad(loss)(weights.params), adam)[0]
    return trees.strongly_typed(moved)


def _margins(scores: jax.Array) -> jax.Array:
    return scores[::2] - scores[1::2]


def _without_trained(model: Decoder) -> Decoder:
    return model.replace(params={}) if model.adapters is None else model.replace(adapters=None)


def _rows_at_once(context: StepContext, dataset: TokenizedDataset) -> int:
    length = max(dataset.target_length, dataset.max_new_tokens)
    rows = context.base.plan(context.dataset, longest=dataset.prompt_length + length).rows
    return min(rows, context.trainer.micro_batch_size or rows)
