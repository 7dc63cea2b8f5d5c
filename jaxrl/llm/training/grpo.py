"""Group relative policy optimisation (Shao et al., 2024), as six parts that can be replaced."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxrl.core.config import option
from jaxrl.core.errors import ConfigError
from jaxrl.core.metrics import Mean, Metrics, finite_mean
from jaxrl.llm.generation.token_distribution import Sampling
from jaxrl.llm.tasks.task import TextTask
from jaxrl.llm.training import advantages
from jaxrl.llm.training.advantages import Advantage, GroupAdvantage
from jaxrl.llm.training.components import Component
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.losses import ClippedLoss, Loss, token_mean
from jaxrl.llm.training.means import lowest, mean_of_all
from jaxrl.llm.training.rewards import Reward, TaskReward
from jaxrl.llm.training.rollouts import Rollout, SingleTurn
from jaxrl.llm.training.rows import Rows
from jaxrl.llm.training.schedulers import REWARD_FAULTS, Scheduler, Synchronous
from jaxrl.llm.training.step_context import StepContext
from jaxrl.llm.training.trainer import LanguageState, LanguageTrainer

SEAMS = ("prompts", "scheduler", "rollout", "reward", "advantage", "loss")


class GRPO(LanguageTrainer):
    """Samples a group of replies to each prompt, and moves towards the better ones."""

    name: ClassVar[str] = "grpo"
    slots: ClassVar[tuple[str, ...]] = SEAMS
    """The options that hold its components."""

    batch_size: int = option(8, "The prompts of an iteration.", minimum=1)
    group_size: int = option(8, "The replies to each.", minimum=2)
    num_minibatches: int = option(1, "The updates of one pass over them.", minimum=1)
    num_epochs: int = option(1, "The passes.", minimum=1)
    learning_rate: float = option(1e-4, "AdamW's.", minimum=0)
    sampling: Sampling = Sampling()
    scheduler: Scheduler = Synchronous()
    rollout: Rollout = SingleTurn()
    reward: Reward = TaskReward()
    advantage: Advantage = GroupAdvantage()
    loss: Loss = ClippedLoss()

    def validate(self) -> None:
        super().validate()
        for part in self._parts:
            part.check_within(self)
        if self.batch_size % self.num_minibatches:
            raise ConfigError(
                f"num_minibatches={self.num_minibatches} must divide batch_size={self.batch_size}."
            )
        self.sampling.require_variety()

    def sources(self) -> list[dict[str, Any]]:
        return super().sources() + [
            source | {"option": f"{name}.{source['option']}"}
            for name, part in self._named_parts.items()
            for source in part.sources()
        ]

    def check(self, problem: Any) -> None:
        if isinstance(problem, TextTask):
            problem.refresh()
            for part in self._parts:
                part.check(self.corpus(problem), self)
        super().check(problem)

    @property
    def label(self) -> str:
        methods = [part.method for part in self._parts if part.method]
        for name, members in (x for part in self._parts for x in part.compounds.items()):
            if set(members) <= set(methods):
                methods = [name if method in members else method for method in methods]
        return "+".join(dict.fromkeys(methods)) or self.name

    @property
    def score_metric(self) -> str:  # type: ignore[override]
        return next((x.score_metric for x in self._parts if x.score_metric), "eval/reward")

    @property
    def objective(self) -> Loss:
        return self.loss

    @property
    def needs_reference(self) -> bool:
        return any(part.needs_reference for part in self._parts)

    @property
    def steps_per_iteration(self) -> int:
        return self.scheduler.rollouts(self.batch_size, self.group_size)

    def corpus(self, task: TextTask) -> TokenizedDataset:
        return super().corpus(self.prompts.prepare(task))

    def rows_of_a_prompt(self, corpus: TokenizedDataset) -> tuple[int, int]:
        shared = all(part.shares_prompts for part in self._parts)
        growth = self.rollout.prompt_length(corpus) - corpus.prompt_length
        return self.group_size if shared else 1, growth + corpus.max_new_tokens

    def needs_host(self, corpus: TokenizedDataset) -> bool:
        return super().needs_host(corpus) or any(x.needs_host(corpus) for x in self._parts)

    def with_parts(self, key: jax.Array, problem: TextTask, state: LanguageState) -> LanguageState:
        workshop = self.workshop(problem, state, jnp.int32(0))
        state = state.replace(reward=self.reward.init(jax.random.fold_in(key, 1), workshop))
        workshop = workshop.replace(reward_state=state.reward)
        return state.replace(schedule=self.scheduler.init(key, workshop))

    def step(
        self, key: jax.Array, problem: TextTask, state: LanguageState, iteration: jax.Array
    ) -> tuple[LanguageState, Metrics]:
        corpus, (collect_key, learn_key) = self.corpus(problem), jax.random.split(key)
        workshop = self.workshop(problem, state, iteration)
        schedule, rows, collected = self.scheduler.collect(collect_key, state.schedule, workshop)
        rows = _with_advantages(self.advantage, rows)
        passes = {"num_minibatches": self.num_minibatches, "num_epochs": self.num_epochs}
        state, losses, gap = self.learn(
            learn_key, state, corpus, rows, iteration, self.sampling, **passes
        )
        worst, ends = lowest(self.reward.score_range(corpus)), corpus.tokenizer.end_tokens
        described = _describe(self._parts, self.reward, ends, worst, rows, gap)
        described |= self.reward.means(corpus, rows)
        drawn: Any = collected[REWARD_FAULTS]
        state = state.replace(schedule=schedule, reward=self.reward.observe(state.reward, rows))
        return state, {**losses, **collected, **described, "train/replies": drawn.attempts}

    def evaluate(self, key: jax.Array, problem: TextTask, state: LanguageState) -> Metrics:
        workshop = self.workshop(problem, state, jnp.int32(0))

        def by_the_reward(rows: Rows) -> jax.Array:
            return self.reward.reported(self.reward.assess(key, workshop, rows))

        score = None if workshop.corpus.can_score else by_the_reward
        bounds = self.reward.score_range(workshop.corpus)
        metrics = dict(self.judge_replies(key, workshop.corpus, state, score, bounds))
        for seam in SEAMS:
            metrics |= getattr(self, seam).evaluate(jax.random.fold_in(key, 2**30), workshop)
        return metrics

    def warnings(self, logged: Mapping[str, float]) -> dict[str, str]:
        return {name: x for part in self._parts for name, x in part.warnings(logged).items()}

    def release(self, problem: Any = None) -> None:
        self.scheduler.release()

    def workshop(self, task: TextTask, state: LanguageState, iteration: Any) -> StepContext:
        """What the parts are given."""
        return StepContext(
            grpo=self,
            corpus=self.corpus(task),
            model=self.current_model(state),
            start=self.starting_model(state),
            reward_state=state.reward,
            iteration=iteration,
        )

    @property
    def _parts(self) -> tuple[Component, ...]:
        return tuple(self._named_parts.values())

    @property
    def _named_parts(self) -> dict[str, Component]:
        return dict(x for seam in SEAMS for x in _with_wrapped(seam, getattr(self, seam)))


def _with_wrapped(name: str, part: Component) -> Iterator[tuple[str, Component]]:
    for slot, inner in vars(part).items():
        if isinstance(inner, Component):
            yield from _with_wrapped(f"{name}.{slot}", inner)
    yield name, part


@jax.jit
def _with_advantages(advantage: Advantage, rows: Rows) -> Rows:
    return rows.replace(advantages=advantage(rows))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _describe(
    parts: tuple[Component, ...],
    reward: Reward,
    end_tokens: tuple[int, ...],
    worst: float | None,
    rows: Rows,
    gap: jax.Array,
) -> Metrics:
    live, played, written = rows.is_live, rows.was_played, rows.as_written(end_tokens)
    is_flat = advantages.group_sum(rows, jnp.abs(advantages.centered_rewards(rows))) == 0
    share = live / jnp.maximum(advantages.group_sum(rows, jnp.ones(len(live))), 1)  # Of its group.
    return {
        "train/reward": mean_of_all(reward.reported(rows), played, worst),
        "train/length": token_mean(written.mask.sum(1), played),
        "train/truncated": token_mean(written.is_cut_short(end_tokens), played),
        "train/equal_rewards": Mean(total=(is_flat * share).sum(), weight=share.sum()),
        "entropy": token_mean(rows.entropies, rows.mask),
        "sampler_gap": finite_mean(gap),
        **{name: x for part in parts for name, x in part.describe(rows).items()},
    }
