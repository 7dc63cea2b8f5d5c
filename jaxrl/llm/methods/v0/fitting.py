"""Trains the value network on the track records of several policies."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxrl.core import Config, option
from jaxrl.llm.methods.v0.network import Context, Encoded, ValueNetwork
from jaxrl.rl.policy_gradient import masked_mean

MAX_PROMPTS = 8192

_TASKS_IN_AN_UPDATE, _PAIRS_IN_A_TASK = 4, 4
_WEIGHT_DECAY, _WARM_UP_SHARE = 0.01, 0.05
_CALIBRATION_TASKS, _CALIBRATION_QUERIES, _NEWTON_STEPS = 64, 32, 20


class ValueFit(Config):
    """A task of the fit is one policy, a context of its results, and some other prompts."""

    num_queries: int = option(8, "Pooling queries; each gives 6 features.", minimum=1, maximum=1024)
    context_size: int = option(256, "The results that describe a policy.", minimum=2, maximum=4096)
    updates: int = option(500, "Updates of the fit, each on 4 tasks of 4 pairs.", minimum=1)
    learning_rate: float = option(2e-4, "AdamW's peak step size, on a cosine schedule.", minimum=0)
    ranking_weight: float = option(
        0.25, "The pairwise loss's share; the rest is cross-entropy.", minimum=0, maximum=1
    )

    def loss(self, scores: jax.Array, outcomes: jax.Array) -> jax.Array:
        """Both are [2, pairs]: prompts that a policy solves, and then some that it does not."""
        ranking = jax.nn.softplus(scores[1] - scores[0]).mean()
        entropy = optax.sigmoid_binary_cross_entropy(scores, outcomes).mean()
        return jnp.asarray(self.ranking_weight * ranking + (1 - self.ranking_weight) * entropy)

    @jax.jit
    def __call__(self, key: jax.Array, prompts: Encoded, outcomes: jax.Array) -> ValueNetwork:
        """`outcomes` are [policies, prompts], from 0 to 1, and NaN where unknown."""
        start_key, update_key, calibration_key = jax.random.split(key, 3)
        network = ValueNetwork.create(start_key, prompts.states.shape[-1], self.num_queries)
        warm_up = int(_WARM_UP_SHARE * self.updates)
        shape = optax.warmup_cosine_decay_schedule(0, 1, warm_up, self.updates + 1)
        adamw = optax.adamw(lambda n: self.learning_rate * shape(n), weight_decay=_WEIGHT_DECAY)
        optimizer = optax.chain(optax.clip_by_global_norm(1.0), adamw)

        def loss(network: ValueNetwork, keys: jax.Array) -> jax.Array:
            losses = jax.vmap(lambda key: self._task_loss(key, network, prompts, outcomes))(keys)
            return masked_mean(*losses)

        def update(now: Any, keys: jax.Array) -> tuple[Any, None]:
            steps, moments = optimizer.update(jax.grad(loss)(now[0], keys), now[1], now[0])
            return (optax.apply_updates(now[0], steps), moments), None

        keys = jax.random.split(update_key, (self.updates, _TASKS_IN_AN_UPDATE))
        (network, _), _ = jax.lax.scan(update, (network, optimizer.init(network)), keys)
        return self._calibrated(calibration_key, network, prompts, outcomes)

    def _task_loss(
        self, key: jax.Array, network: ValueNetwork, prompts: Encoded, outcomes: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """And whether the task counts, which it does if its context has both classes."""
        policy_key, query_key, context_key, dropout_key = jax.random.split(key, 4)
        own = jax.random.choice(policy_key, outcomes)
        classes = jnp.log(jnp.stack([own >= 0.5, own < 0.5]))
        asked = jax.random.categorical(query_key, classes[:, None], shape=(2, _PAIRS_IN_A_TASK))
        scores, context = self._score(
            context_key, network, prompts, own, asked.ravel(), dropout_key
        )
        loss = self.loss(scores.reshape(asked.shape), jnp.nan_to_num(own[asked]))
        return loss, context.has_both_classes()

    def _score(
        self,
        key: jax.Array,
        network: ValueNetwork,
        prompts: Encoded,
        own: jax.Array,
        asked: jax.Array,
        dropout_key: jax.Array | None = None,
    ) -> tuple[jax.Array, Context]:
        """Some prompts, from a random context that leaves them out."""
        may_show = jnp.isfinite(own).at[asked].set(False)
        lots = jnp.where(may_show, jax.random.uniform(key, own.shape), -1)
        shown = jax.lax.top_k(lots, min(self.context_size, len(own)))[1]
        chosen = jax.tree.map(lambda x: x[jnp.hstack([asked, shown])], prompts)
        ours, theirs = jnp.split(network.features(chosen, dropout_key), [len(asked)])
        context = Context(features=theirs, outcomes=own[shown], is_known=may_show[shown])
        return network.scores(ours, context), context

    def _calibrated(
        self, key: jax.Array, network: ValueNetwork, prompts: Encoded, outcomes: jax.Array
    ) -> ValueNetwork:
        """Balanced pairs pull the scores towards a half, so fit a line to unbalanced ones."""
        count = max(min(_CALIBRATION_QUERIES, outcomes.shape[1] // 4), 1)

        def task(key: jax.Array) -> tuple[jax.Array, jax.Array]:
            policy_key, query_key, context_key = jax.random.split(key, 3)
            own = jax.random.choice(policy_key, outcomes)
            asked = jax.random.categorical(query_key, jnp.log(jnp.isfinite(own)), shape=(count,))
            return self._score(context_key, network, prompts, own, asked)[0], own[asked]

        scores, targets = jax.lax.map(task, jax.random.split(key, _CALIBRATION_TASKS))

        def loss(line: jax.Array) -> jax.Array:
            losses = optax.sigmoid_binary_cross_entropy(line[0] * scores + line[1], targets)
            return jnp.asarray(losses.mean() + 1e-3 * line @ line)

        def newton_step(_: Any, line: jax.Array) -> jax.Array:
            return line - jnp.linalg.solve(jax.hessian(loss)(line), jax.grad(loss)(line))

        line = jax.lax.fori_loop(0, _NEWTON_STEPS, newton_step, jnp.zeros(2, jnp.float32))
        return network.replace(calibration=line)
