"""Shares an iteration's rollouts among its prompts by their predicted success."""

import functools
import logging
from pathlib import Path
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import ConfigError, Metrics, Record, checked, files, option
from jaxrl.llm.cache import derived
from jaxrl.llm.methods.v0.fitting import ValueFit
from jaxrl.llm.methods.v0.network import Context, ValueNetwork, encode
from jaxrl.llm.methods.v0.value_model import ValueModel, checked_outcomes
from jaxrl.llm.training.components import REWARD_FAULTS, GRPOConfig, Scheduler, StepContext
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.prompt_samplers import PromptHistory
from jaxrl.llm.training.rows import Rows, reward_faults, token_mean, total_rewards
from jaxrl.rl.policy_gradient import masked_mean

_TRACK_RECORD = "success:"
_logger = logging.getLogger("jaxrl")


def utility(chances: Any, counts: Any) -> jax.Array:
    """The expected number of failures among so many rollouts, where there is a success too."""
    return jnp.asarray(counts * (1 - chances) * (1 - (1 - chances) ** (counts - 1)))


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def allocate(chances: jax.Array, total: int, least: int, most: int) -> jax.Array:
    """The counts with this sum that have the highest utility. Greedy choices would miss them."""
    counts, spent = jnp.arange(least, most + 1), jnp.arange(total + 1)

    def add_prompt(best: jax.Array, chance: jax.Array) -> tuple[jax.Array, jax.Array]:
        before = spent[:, None] - counts
        values = jnp.where(before >= 0, best[before] + utility(chance, counts), -jnp.inf)
        return values.max(1), counts[values.argmax(1)]

    def trace_back(left: jax.Array, choices: jax.Array) -> tuple[jax.Array, jax.Array]:
        return left - choices[left], choices[left]

    start = jnp.where(spent == 0, 0, -jnp.inf).astype(chances.dtype)
    choices = jax.lax.scan(add_prompt, start, chances)[1]
    return jax.lax.scan(trace_back, spent[-1], choices, reverse=True)[1]


class _Allocating(Record):
    sampler: Any
    network: ValueNetwork | None
    context: Context
    """The latest results, the newest first."""
    history: PromptHistory | None


class Allocation(Scheduler):
    """Each prompt gets its own number of completions, which average `group_size`."""

    method: ClassVar[str] = "v0"
    shares_prompts: ClassVar[bool] = False

    predictor: Literal["v0", "average"] = option("v0", "V0, or each prompt's moving average.")
    value_model: str | None = option(
        None, "A saved value model. [fitted to the data's track records]"
    )
    fit: ValueFit = ValueFit()
    min_rollouts: int = option(2, "The fewest completions for a prompt.", minimum=2)
    max_rollouts: int | None = option(None, "The most for a prompt. [4 × group_size]", minimum=2)
    moving_rate: float = option(0.5, "A new result's weight in that average.", above=0, maximum=1)
    failure_reward: float = option(0.0, "The reward that counts as 0 in a success rate.")
    success_reward: float = option(1.0, "The reward that counts as 1 in a success rate.")

    @property
    def needs_reference(self) -> bool:
        return self.predictor == "v0"

    def validate(self) -> None:
        if self.success_reward <= self.failure_reward:
            raise ConfigError("success_reward must be above failure_reward.")
        if self.value_model and self.predictor != "v0":
            raise ConfigError(f"predictor={self.predictor} takes no value_model.")

    def sources(self) -> list[dict[str, Any]]:
        if not self.value_model:
            return []
        ValueModel.load(self.value_model)
        checksum = f"{files.checksum(Path(self.value_model).expanduser()):08x}"
        return [{"option": "value_model", "name": self.value_model, "files": {"content": checksum}}]

    def check_within(self, grpo: GRPOConfig) -> None:
        if not self.min_rollouts <= grpo.group_size <= (self.max_rollouts or grpo.group_size):
            raise ConfigError("group_size must lie between min_rollouts and max_rollouts.")
        if not grpo.rollout.shares_prompts:
            raise ConfigError("V0 allocates single completions, so it cannot play several turns.")

    def check(self, dataset: TokenizedDataset, grpo: GRPOConfig) -> None:
        if self.value_model is None:
            if self.predictor == "v0" and not _track_records(dataset):
                _logger.warning(
                    "V0 has no value_model, and the data no track records to fit one to. It "
                    "predicts from unfitted features."
                )
            return
        saved = ValueModel.load(self.value_model)
        name, _, checksum = saved.encoder
        if checksum != grpo.pinned().model_checksum or not saved.reads_with(dataset.tokenizer):
            raise ConfigError(
                f"{self.value_model} reads prompts with {name}, so training must start from that."
            )

    def init(self, key: jax.Array, context: StepContext) -> _Allocating:
        network = self._network(jax.random.fold_in(key, 2), context)
        size, width = self.fit.context_size, network.num_features if network else 0
        empty = Context(
            features=jnp.zeros((size, width), jnp.float32),
            outcomes=jnp.zeros(size, jnp.float32),
            is_known=jnp.zeros(size, bool),
        )
        history = None if network else PromptHistory.create(context.dataset.train_size)
        sampler = super().init(key, context)
        return _Allocating(sampler=sampler, network=network, context=empty, history=history)

    def collect(
        self, key: jax.Array, state: _Allocating, context: StepContext
    ) -> tuple[_Allocating, Rows, Metrics]:
        (draw_key, play_key), grpo = jax.random.split(key), context.trainer
        sampler, prompts = context.draw(draw_key, state.sampler)
        features = jnp.zeros((grpo.batch_size, 0), jnp.float32)
        if state.network:
            features = state.network.features(encode(context.start, prompts.tokens, prompts.mask))
        chances, owners = _plan(self, state, prompts.ids, features, grpo.group_size)
        rows = context.play(play_key, jax.tree.map(lambda x: x[owners], prompts), 1)
        rows = rows.replace(group=owners)
        state, metrics = _remember(self, state, prompts.ids, features, chances, rows)
        return state.replace(sampler=grpo.prompts.observe(sampler, rows)), rows, metrics

    def _network(self, key: jax.Array, context: StepContext) -> ValueNetwork | None:
        if self.predictor != "v0":
            return None
        if self.value_model:
            with jax.core.eval_context():  # Real arrays, even if the caller is being traced.
                return ValueModel.load(self.value_model).network
        if not (records := _track_records(context.dataset)):
            width = context.model.architecture.hidden_size
            return ValueNetwork.create(key, width, self.fit.num_queries)
        prompts = context.dataset.prompts(records[0])
        return self.fit(key, encode(context.start, prompts.tokens, prompts.mask), records[1])


@functools.partial(jax.jit, static_argnums=4)
def _plan(
    allocation: Allocation, state: _Allocating, ids: jax.Array, features: jax.Array, group_size: int
) -> tuple[jax.Array, jax.Array]:
    """Each prompt's chance, and the prompt of each rollout."""
    context, total = state.context, len(ids) * group_size
    if state.history:
        usual = masked_mean(context.outcomes, context.is_known)
        chances = jnp.where(state.history.is_visited[ids], state.history.mean[ids], usual)
    else:
        assert state.network
        chances = state.network.predict(features, context)
    most = min(allocation.max_rollouts or 4 * group_size, total)
    counts = allocate(chances, total, allocation.min_rollouts, most)
    is_informed = context.has_both_classes() & jnp.isfinite(chances).all()
    counts = jnp.where(is_informed, counts, group_size)
    places = jnp.arange(len(ids), dtype=jnp.int32)
    return chances, jnp.repeat(places, counts, total_repeat_length=total)


@jax.jit
def _remember(
    allocation: Allocation,
    state: _Allocating,
    ids: jax.Array,
    features: jax.Array,
    chances: jax.Array,
    rows: Rows,
) -> tuple[_Allocating, Metrics]:
    low, high = allocation.failure_reward, allocation.success_reward
    shares = jnp.clip((total_rewards(rows) - low) / (high - low), 0, 1)
    is_own = (rows.group == jnp.arange(len(ids))[:, None]) & rows.is_live
    rates, is_known = jax.vmap(masked_mean, (None, 0))(shares, is_own), is_own.any(1)
    latest = Context(features=features, outcomes=rates.astype(jnp.float32), is_known=is_known)
    context = jax.tree.map(
        lambda new, x: jnp.concatenate([new, x])[: len(x)], latest, state.context
    )
    seen = jnp.where(is_known, latest.outcomes, jnp.nan)
    history = state.history and state.history.observe(ids, seen, allocation.moving_rate)
    return state.replace(context=context, history=history), {
        REWARD_FAULTS: reward_faults(rows),
        "prediction_error": token_mean((chances - rates) ** 2, is_known),
        "largest_group": is_own.sum(1).max(),
    }


@derived
def _track_records(dataset: TokenizedDataset) -> tuple[np.ndarray, np.ndarray] | None:
    """The training examples with fields `success:POLICY`, and [policies, examples] of those."""
    found: dict[int, dict[str, float]] = {}
    for index, example in enumerate(dataset.examples[: dataset.train_size]):
        for name in example.fields:
            if str(name).startswith(_TRACK_RECORD) and example.given(name) is not None:
                rate = example.number(name)
                checked(f"In {example.origin}: {name}", rate, float, minimum=0, maximum=1)
                found.setdefault(index, {})[name] = rate
    if not (policies := sorted({name for rates in found.values() for name in rates})):
        return None
    outcomes = [[rates.get(name, np.nan) for rates in found.values()] for name in policies]
    return np.array(list(found), np.int32), checked_outcomes(outcomes)
