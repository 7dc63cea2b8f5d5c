"""Group relative policy optimisation (Shao et al., 2024), as six replaceable components."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, cast

import jax
import jax.numpy as jnp

from jaxrl.core import ConfigError, Faults, Mean, Metrics, option
from jaxrl.core.evidence import Evidence, NoSignal
from jaxrl.llm.tasks.task import TextTask
from jaxrl.llm.training import signal, task_scores
from jaxrl.llm.training.components import (
    REWARD_FAULTS,
    Advantage,
    Component,
    GRPOConfig,
    Loss,
    PromptSampler,
    Reward,
    Rollout,
    Scheduler,
    StepContext,
)
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.losses import ClippedLoss
from jaxrl.llm.training.planner import Draw
from jaxrl.llm.training.prompt_samplers import Epochs
from jaxrl.llm.training.rollouts import SingleTurn
from jaxrl.llm.training.rows import (
    Rows,
    centered_rewards,
    group_sum,
    lowest,
    mean_of_all,
    reward_faults,
    token_mean,
)
from jaxrl.llm.training.trainer import LanguageTrainer
from jaxrl.llm.training.updates import LanguageState

_EPSILON = 1e-6
_SLOTS = ("prompts", "scheduler", "rollout", "reward", "advantage", "loss")


class Synchronous(Scheduler):
    """A fresh group for each of `batch_size` prompts."""

    def collect(
        self, key: jax.Array, state: Any, context: StepContext
    ) -> tuple[Any, Rows, Metrics]:
        (draw_key, play_key), grpo = jax.random.split(key), context.trainer
        state, prompts = context.draw(draw_key, state)
        rows = context.play(play_key, prompts, grpo.group_size)
        return grpo.prompts.observe(state, rows), rows, {REWARD_FAULTS: reward_faults(rows)}


class TaskReward(Reward):
    """The task's own score."""

    def check(self, dataset: TokenizedDataset, grpo: GRPOConfig) -> None:
        dataset.task.require_answers()

    def needs_host(self, dataset: TokenizedDataset) -> bool:
        return not dataset.is_exact

    def score_range(self, dataset: TokenizedDataset) -> tuple[float, float] | None:
        return dataset.task.score_range

    def __call__(self, key: jax.Array, dataset: TokenizedDataset, rows: Rows) -> jax.Array:
        return dataset.score(rows)

    def assess(self, key: jax.Array, context: StepContext, rows: Rows) -> Rows:
        # The terms are those of the task's score, which a subclass's `__call__` may change.
        if context.dataset.task.terms and type(self).__call__ is TaskReward.__call__:
            return task_scores.with_scores(context.dataset, rows)
        return super().assess(key, context, rows)


class GroupAdvantage(Advantage):
    """The reward minus its group's mean. Several objectives are added up first."""

    follows_rewards_alone: ClassVar[bool] = True

    standardize: bool = option(True, "Whether to divide by the group's standard deviation.")
    leave_one_out: bool = option(False, "Whether the mean is of the other rows alone.")

    def __call__(self, rows: Rows) -> jax.Array:
        centered = centered_rewards(rows)
        others = jnp.maximum(group_sum(rows, jnp.ones_like(centered)) - 1, 1)
        advantages = centered * (others + 1) / others if self.leave_one_out else centered
        if not self.standardize:
            return advantages
        return advantages / (jnp.sqrt(group_sum(rows, centered**2) / others) + _EPSILON)


class GRPO(GRPOConfig, LanguageTrainer):
    """Samples a group of completions of each prompt, and moves towards the better ones."""

    name: ClassVar[str] = "grpo"
    signal_metrics: ClassVar[tuple[str, ...]] = signal.METRICS

    prompts: PromptSampler = Epochs()
    scheduler: Scheduler = Synchronous()
    rollout: Rollout = SingleTurn()
    reward: Reward = TaskReward()
    advantage: Advantage = GroupAdvantage()
    loss: Loss = ClippedLoss()

    def validate(self) -> None:
        super().validate()
        for component in self._components:
            component.check_within(self)
        if self.batch_size % self.num_minibatches:
            raise ConfigError(
                f"num_minibatches={self.num_minibatches} must divide batch_size={self.batch_size}."
            )
        self.sampling.require_variety()

    def sources(self) -> list[dict[str, Any]]:
        return super().sources() + [
            source | {"option": f"{name}.{source['option']}"}
            for name, component in self._named_components.items()
            for source in component.sources()
        ]

    def check_components(self, task: TextTask) -> None:
        for component in self._components:
            component.check(self.dataset(task), self)

    @property
    def label(self) -> str:
        methods = [component.method for component in self._components if component.method]
        for name, members in (x for one in self._components for x in one.compounds.items()):
            if set(members) <= set(methods):
                methods = [name if method in members else method for method in methods]
        return "+".join(dict.fromkeys(methods)) or self.name

    @property
    def score_metric(self) -> str:  # type: ignore[override]
        return next((x.score_metric for x in self._components if x.score_metric), "eval/reward")

    @property
    def objective(self) -> Loss:
        return self.loss

    @property
    def needs_reference(self) -> bool:
        return any(component.needs_reference for component in self._components)

    @property
    def steps_per_iteration(self) -> int:
        return self.scheduler.rollouts(self.batch_size, self.group_size)

    def dataset(self, task: TextTask) -> TokenizedDataset:
        return super().dataset(self.prompts.prepare(task))

    def rows_of_a_prompt(self, dataset: TokenizedDataset) -> tuple[int, int]:
        shared = all(component.shares_prompts for component in self._components)
        growth = self.rollout.prompt_length(dataset) - dataset.prompt_length
        return self.group_size if shared else 1, growth + dataset.max_new_tokens

    def draws(self, dataset: TokenizedDataset) -> tuple[Draw, ...]:
        length = self.rows_of_a_prompt(dataset)[1]
        return *super().draws(dataset), Draw(self.batch_size, self.group_size, length)

    def held_bytes(self, dataset: TokenizedDataset, trained: int) -> int:
        return sum(component.held_bytes(dataset, trained) for component in self._components)

    def needs_host(self, dataset: TokenizedDataset) -> bool:
        return super().needs_host(dataset) or any(x.needs_host(dataset) for x in self._components)

    def init_components(
        self, key: jax.Array, problem: TextTask, state: LanguageState
    ) -> LanguageState:
        context = self.step_context(problem, state, jnp.int32(0))
        state = state.replace(reward=self.reward.init(jax.random.fold_in(key, 1), context))
        context = context.replace(reward_state=state.reward)
        return state.replace(schedule=self.scheduler.init(key, context))

    def step(
        self, key: jax.Array, problem: TextTask, state: LanguageState, iteration: jax.Array
    ) -> tuple[LanguageState, Metrics]:
        collect_key, learn_key = jax.random.split(key)
        context = self.step_context(problem, state, iteration)
        schedule, rows, collected = self.scheduler.collect(collect_key, state.schedule, context)
        rows = _with_advantages(self.advantage, rows)
        state, losses = self.update(learn_key, context, state, rows)
        state = state.replace(schedule=schedule, reward=self.reward.observe(state.reward, rows))

        dataset, drawn = context.dataset, cast(Faults, collected[REWARD_FAULTS]).attempts
        worst, ends = lowest(self.reward.score_range(dataset)), dataset.tokenizer.end_tokens
        described = _describe(self._components, self.reward, ends, worst, rows)
        described |= {
            **self.reward.means(dataset, rows),
            **task_scores.noted_means(dataset.task, rows),
        }
        return state, {**losses, **collected, **described, "train/replies": drawn}

    def update(
        self, key: jax.Array, context: StepContext, state: LanguageState, rows: Rows
    ) -> tuple[LanguageState, Metrics]:
        """The gradient steps of an iteration, on rows that have their advantages."""
        passes: dict[str, Any] = {x: getattr(self, x) for x in ("num_minibatches", "num_epochs")}
        return context.learn(key, state, rows, context.iteration, sampling=self.sampling, **passes)

    def evaluate(self, key: jax.Array, problem: TextTask, state: LanguageState) -> Metrics:
        context = self.step_context(problem, state, jnp.int32(0))

        def by_the_reward(rows: Rows) -> jax.Array:
            return self.reward.reported(self.reward.assess(key, context, rows))

        score = None if context.dataset.can_score else by_the_reward
        bounds = self.reward.score_range(context.dataset)
        metrics = context.evaluate(key, context.model, score, bounds)
        for slot in _SLOTS:
            metrics |= getattr(self, slot).evaluate(jax.random.fold_in(key, 2**30), context)
        return metrics

    def warnings(self, logged: Mapping[str, float]) -> dict[str, str]:
        return {name: x for one in self._components for name, x in one.warnings(logged).items()}

    def no_signal(self, problem: TextTask, evidence: Evidence) -> NoSignal | None:
        return signal.of_groups(self, self.dataset(problem), evidence, self.needs_reference)

    def release(self, problem: TextTask) -> None:
        self.scheduler.release(self.dataset(problem))

    def step_context(self, task: TextTask, state: LanguageState, iteration: Any) -> StepContext:
        """What the components are given."""
        context = self.context(task)
        return StepContext(
            **vars(context),
            model=context.base.current(state),
            origin=state.replace(weights=None, schedule=None, reward=None),
            reward_state=state.reward,
            iteration=iteration,
        )

    @property
    def _components(self) -> tuple[Component, ...]:
        return tuple(self._named_components.values())

    @property
    def _named_components(self) -> dict[str, Component]:
        return dict(x for slot in _SLOTS for x in _with_wrapped(slot, getattr(self, slot)))


def _with_wrapped(name: str, component: Component) -> Iterator[tuple[str, Component]]:
    for option_name, inner in vars(component).items():
        if isinstance(inner, Component):
            yield from _with_wrapped(f"{name}.{option_name}", inner)
    yield name, component


@jax.jit
def _with_advantages(advantage: Advantage, rows: Rows) -> Rows:
    return rows.replace(advantages=advantage(rows))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _describe(
    components: tuple[Component, ...],
    reward: Reward,
    end_tokens: tuple[int, ...],
    worst: float | None,
    rows: Rows,
) -> Metrics:
    live, played, written = rows.is_live, rows.was_played, rows.as_written(end_tokens)
    is_flat = group_sum(rows, jnp.abs(centered_rewards(rows))) == 0
    share = live / jnp.maximum(group_sum(rows, jnp.ones(len(live))), 1)  # Of its group.
    return {
        "train/reward": mean_of_all(reward.reported(rows), played, worst),
        "train/length": token_mean(written.mask.sum(1), played),
        "train/truncated": token_mean(written.is_cut_short(end_tokens), played),
        "train/equal_rewards": Mean(total=(is_flat * share).sum(), weight=share.sum()),
        "entropy": token_mean(rows.entropies, rows.mask),
        **{name: x for component in components for name, x in component.describe(rows).items()},
    }
