"""Group relative policy optimisation (Shao et al., 2024), as six parts that can be replaced."""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxrl.config import option
from jaxrl.errors import ConfigError
from jaxrl.llm.task import TextTask
from jaxrl.llm.token_distribution import Sampling
from jaxrl.llm.training import advantages
from jaxrl.llm.training.advantages import Advantage, GroupAdvantage
from jaxrl.llm.training.corpus import Corpus
from jaxrl.llm.training.losses import ClippedLoss, Loss, token_mean
from jaxrl.llm.training.rewards import Reward, TaskReward, with_rewards
from jaxrl.llm.training.rollouts import Rollout, SingleTurn
from jaxrl.llm.training.rows import Prompts, Rows
from jaxrl.llm.training.schedulers import Scheduler, Synchronous, Workshop
from jaxrl.llm.training.trainer import LanguageState, LanguageTrainer
from jaxrl.metrics import Metrics, finite_mean

SEAMS = ("prompts", "scheduler", "rollout", "reward", "advantage", "loss")


class GRPO(LanguageTrainer):
    """Samples a group of replies to each prompt, and moves towards the better ones."""

    name: ClassVar[str] = "grpo"
    score_metric: ClassVar[str] = "eval/reward"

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
        for seam in SEAMS:
            getattr(self, seam).check_within(self)
        if self.batch_size % self.num_minibatches:
            raise ConfigError(
                f"num_minibatches={self.num_minibatches} must divide batch_size={self.batch_size}."
            )
        if self.sampling.temperature == 0 or self.sampling.top_k == 1:
            raise ConfigError("With temperature=0 or top_k=1, a group's replies are all the same.")

    def check(self, problem: Any) -> None:
        super().check(problem)
        TaskReward().check(corpus := self.corpus(problem))  # Evaluation needs it.
        self.reward.check(corpus)
        self.scheduler.check(corpus, self.batch_size)

    @property
    def label(self) -> str:
        parts = [getattr(self, seam) for seam in SEAMS]
        replaced = {None, *(part.replaces for part in parts)}
        methods = dict.fromkeys(part.method for part in parts if part.method not in replaced)
        return "+".join(methods) or self.name

    @property
    def objective(self) -> Loss:
        return self.loss

    @property
    def steps_per_iteration(self) -> int:
        return self.scheduler.rollouts(self.batch_size, self.group_size)

    def rows_of_a_prompt(self, corpus: Corpus) -> tuple[int, int]:
        return self.group_size, corpus.max_new_tokens

    def needs_host(self, corpus: Corpus) -> bool:
        return super().needs_host(corpus) or self.reward.needs_host(corpus)

    def init_schedule(self, key: jax.Array, corpus: Corpus) -> Any:
        return self.scheduler.init(key, self.prompts, corpus)

    def step(
        self, key: jax.Array, problem: TextTask, state: LanguageState, iteration: jax.Array
    ) -> tuple[LanguageState, Metrics]:
        corpus, (collect_key, learn_key) = self.corpus(problem), jax.random.split(key)
        workshop = self._workshop(corpus, state, iteration)
        schedule, rows, collected = self.scheduler.collect(collect_key, state.schedule, workshop)
        rows = _with_advantages(self.advantage, rows)
        passes = {"num_minibatches": self.num_minibatches, "num_epochs": self.num_epochs}
        state, losses, gap = self.learn(
            learn_key, state, corpus, rows, iteration, self.sampling, **passes
        )
        metrics = {**losses, **collected, **_describe(corpus.tokenizer.end_tokens, rows, gap)}
        return state.replace(schedule=schedule), metrics

    def evaluate(self, key: jax.Array, problem: TextTask, state: LanguageState) -> Metrics:
        return self.judge_replies(key, self.corpus(problem), state)

    def _workshop(self, corpus: Corpus, state: LanguageState, iteration: jax.Array) -> Workshop:
        def play(key: jax.Array, prompts: Prompts, group_size: int) -> Rows:
            rollout_key, reward_key = jax.random.split(key)
            rows = self.rollout(
                rollout_key,
                self.current_model(state),
                corpus,
                prompts,
                group_size=group_size,
                sampling=self.sampling,
                max_new_tokens=corpus.max_new_tokens,
            )
            rows = rows.replace(version=jnp.full_like(rows.version, iteration))
            return with_rewards(rows, self.reward(reward_key, corpus, rows))

        sizes = {"batch_size": self.batch_size, "group_size": self.group_size}
        return Workshop(sampler=self.prompts, corpus=corpus, play=play, **sizes)


@jax.jit
def _with_advantages(advantage: Advantage, rows: Rows) -> Rows:
    return rows.replace(advantages=advantage(rows))


@functools.partial(jax.jit, static_argnums=0)
def _describe(end_tokens: tuple[int, ...], rows: Rows, gap: jax.Array) -> Metrics:
    rewards, live = advantages.total_rewards(rows), rows.is_live
    is_flat = advantages.group_sum(rows, jnp.abs(advantages.centered_rewards(rows))) == 0
    return {
        "train/reward": token_mean(rewards, live),
        "train/length": token_mean(rows.mask.sum(1), live),
        "train/truncated": token_mean(rows.is_cut_short(end_tokens), live),
        "train/equal_rewards": token_mean(is_flat, live),
        "entropy": token_mean(rows.entropies, rows.mask),
        "sampler_gap": finite_mean(gap),
    }
