"""The interfaces of GRPO's six components, and the context through which they use each other.

The other modules of this folder have the usual implementation of each.
"""

from __future__ import annotations

import abc
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxrl.core import Config, ConfigError, Mean, Metrics, option
from jaxrl.llm.generation.token_distribution import Sampling
from jaxrl.llm.models.decoder import Decoder
from jaxrl.llm.tasks.task import TextTask
from jaxrl.llm.training import sizing
from jaxrl.llm.training.config import TrainerConfig
from jaxrl.llm.training.context import TrainingContext
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.rows import Prompts, Rows, total_rewards, with_rewards
from jaxrl.llm.training.updates import LanguageState, Terms, Totals

REWARD_FAULTS = "nonfinite/rewards"
"""Every scheduler reports this of all that it rolled out, used or not."""


class Component(Config):
    """A piece of a trainer that can be replaced. Each of these methods is optional."""

    method: ClassVar[str | None] = None
    """The name that it gives to runs, if it makes GRPO another method."""
    compounds: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """Other names for runs, each with the `method`s that it stands for when they come together."""
    score_metric: ClassVar[str | None] = None
    """One of its own, to lead reports."""
    shares_prompts: ClassVar[bool] = True
    """Whether it leaves each prompt with one whole group of rows."""
    reads_text: ClassVar[bool] = False
    """Whether it `needs_host` on every dataset."""
    follows_rewards_alone: ClassVar[bool] = False
    """Whether an advantage or a loss teaches nothing from equal rewards. It is not inherited."""

    @property
    def needs_reference(self) -> bool:
        """Whether it reads `context.start`, or as a loss `rows.reference_log_probs`."""
        return False

    def needs_host(self, dataset: TokenizedDataset) -> bool:
        """Whether it runs Python, so that the trainer cannot be compiled whole."""
        return self.reads_text

    def held_bytes(self, dataset: TokenizedDataset, trained: int) -> int:
        """What its models and copies take on a device, where the trained weights take `trained`."""
        return 0

    def sources(self) -> list[dict[str, Any]]:
        """The outside files that its own options name, as for `Algorithm.sources`."""
        return []

    def check_within(self, grpo: GRPOConfig) -> None:
        """Raises `ConfigError` if it makes no sense beside the other components and options."""

    def check(self, dataset: TokenizedDataset, grpo: GRPOConfig) -> None:
        """Raises `ConfigError` if it cannot serve this task."""

    def describe(self, rows: Rows) -> Metrics:
        """What to log of the rows that an iteration learnt from."""
        return {}

    def warnings(self, logged: Mapping[str, float]) -> dict[str, str]:
        """What a run's logged metrics show to be wrong with its options, by option."""
        return {}

    def evaluate(self, key: jax.Array, context: StepContext) -> Metrics:
        """What to add to each evaluation. The names start with `eval/`."""
        return {}


class PromptSampler(Component, abc.ABC):
    """Chooses the examples. Its state is a pytree of arrays, which checkpoints hold."""

    follows_rewards: ClassVar[bool] = False
    """Whether what it draws depends on the rewards that it observes."""
    joins_examples: ClassVar[bool] = False
    """Whether one of its prompts may hold several of the task's examples."""

    @classmethod
    def prepare_for_scoring(cls, task: TextTask) -> TextTask:
        """The task on which `jaxrl eval` scores a policy that was trained with this sampler."""
        return task

    def prepare(self, task: TextTask) -> TextTask:
        """The task whose prompts it draws. It must give the same object each time."""
        return task

    @abc.abstractmethod
    def init(self, key: jax.Array, dataset: TokenizedDataset) -> Any:
        """The first state."""

    @abc.abstractmethod
    def draw(
        self, key: jax.Array, state: Any, dataset: TokenizedDataset, count: int
    ) -> tuple[Any, Prompts]:
        """The next state, and so many prompts."""

    def observe(self, state: Any, rows: Rows) -> Any:
        """The state after seeing some rewards."""
        return state


class Scheduler(Component, abc.ABC):
    """Decides what is rolled out. It drives the prompt sampler, whose state is within its own."""

    def init(self, key: jax.Array, context: StepContext) -> Any:
        """The first state."""
        return context.trainer.prompts.init(key, context.dataset)

    def rollouts(self, batch_size: int, group_size: int) -> int:
        """The completions that an iteration draws, which the budget counts."""
        return batch_size * group_size

    @abc.abstractmethod
    def collect(
        self, key: jax.Array, state: Any, context: StepContext
    ) -> tuple[Any, Rows, Metrics]:
        """The next state, the rows to learn from, and metrics of all that it rolled out."""

    def release(self, dataset: TokenizedDataset) -> None:
        """Stops anything that it has left running."""


class Rollout(Component, abc.ABC):
    """Lets a model act."""

    def prompt_length(self, dataset: TokenizedDataset) -> int:
        """The most tokens that a row's prompt can have."""
        return dataset.prompt_length

    @abc.abstractmethod
    def __call__(
        self,
        key: jax.Array,
        model: Decoder,
        dataset: TokenizedDataset,
        prompts: Prompts,
        *,
        group_size: int,
        sampling: Sampling,
        max_new_tokens: int,
    ) -> Rows:
        """Rows whose `log_probs` are those of `sampling`."""


class Reward(Component):
    """Scores rows. Define `__call__`, or `assess` if it needs a state or a model.

    One that reads text does so through `dataset.score_texts`.
    """

    def __call__(self, key: jax.Array, dataset: TokenizedDataset, rows: Rows) -> jax.Array:
        """[rows], or [rows, objectives]. NaN marks a row that could not be scored."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__ or assess.")

    def init(self, key: jax.Array, context: StepContext) -> Any:
        """Its first state: a pytree of arrays, which checkpoints hold."""

    def assess(self, key: jax.Array, context: StepContext, rows: Rows) -> Rows:
        """The rows with their rewards, and any notes. Its state is `context.reward_state`."""
        return rows.replace(rewards=self(key, context.dataset, rows))

    def observe(self, state: Any, rows: Rows) -> Any:
        """The state after an iteration that learnt from these rows."""
        return state

    def score_range(self, dataset: TokenizedDataset) -> tuple[float, float] | None:
        """Its lowest and highest. Without them, no mean is logged over rows that failed."""
        return None

    def reported(self, rows: Rows) -> jax.Array:
        """[rows]: what the means that are logged take of the rows that it has assessed."""
        return total_rewards(rows)

    def means(self, dataset: TokenizedDataset, rows: Rows) -> Metrics:
        """Like `describe`, for those that need the task's `score_range`."""
        return {}


class Advantage(Component, abc.ABC):
    """Turns rewards into what the loss weighs rows by."""

    @abc.abstractmethod
    def __call__(self, rows: Rows) -> jax.Array:
        """[rows], or one for each token. Rows that are not live must count for nothing."""


class Loss(Component, abc.ABC):
    """From the model's scores of a minibatch's rows to its loss.

    The two facts below save work. They count only in the class that defines `__call__`.
    """

    sums_over: ClassVar[Terms] = None
    """`rows` if each of its terms reads one row's scores, or `prompts` if one prompt's."""
    scales_with_advantages: ClassVar[bool] = False
    """Whether, unless it `needs_reference`, a row with no advantage adds nothing at all."""

    @abc.abstractmethod
    def __call__(
        self, log_probs: jax.Array, entropies: jax.Array, rows: Rows, totals: Totals
    ) -> tuple[jax.Array, dict[str, Mean]]:
        """The loss and what to log. Only `log_probs` and `entropies`, [rows, L], have gradients."""


class GRPOConfig(TrainerConfig):
    """The options of GRPO, as its components see them."""

    batch_size: int = option(8, "The prompts of an iteration.", minimum=1)
    group_size: int = option(8, "Completions sampled for each prompt.", minimum=2)
    num_minibatches: int = option(1, "Updates in one pass over a batch.", minimum=1)
    num_epochs: int = option(1, "Passes over each batch.", minimum=1)
    learning_rate: float = option(1e-4, "The optimiser's step size.", minimum=0)
    sampling: Sampling = Sampling()
    prompts: PromptSampler
    scheduler: Scheduler
    rollout: Rollout
    reward: Reward
    advantage: Advantage
    loss: Loss

    def require_single_turn(self, reason: str) -> None:
        """On behalf of a reward that would replace an environment's."""
        if not self.rollout.shares_prompts:
            raise ConfigError(f"{reason}, so it does not combine with several turns.")


class StepContext(TrainingContext):
    """GRPO as it stands during one iteration, an evaluation or its start."""

    trainer: GRPOConfig
    model: Decoder
    origin: LanguageState
    """Only its `reference` is there."""
    reward_state: Any
    iteration: Any

    @property
    def start(self) -> Decoder | None:
        """The starting model. One from scratch is kept only if a component `needs_reference`."""
        return self.base.starting(self.origin)

    def draw(self, key: jax.Array, state: Any) -> tuple[Any, Prompts]:
        """The prompt sampler's next state, and `batch_size` prompts."""
        return self.trainer.prompts.draw(key, state, self.dataset, self.trainer.batch_size)

    def roll_out(
        self, key: jax.Array, prompts: Prompts, group_size: int, sampling: Sampling | None = None
    ) -> Rows:
        """So many completions of each prompt, from the current weights."""
        rows = self.trainer.rollout(
            key,
            self.model,
            self.dataset,
            prompts,
            group_size=group_size,
            sampling=sampling or self.trainer.sampling,
            max_new_tokens=self.dataset.max_new_tokens,
        )
        return rows.replace(version=jnp.full_like(rows.version, self.iteration))

    def play(self, key: jax.Array, prompts: Prompts, group_size: int) -> Rows:
        """The same with their rewards. Those that could not be scored are masked."""
        rollout_key, reward_key = jax.random.split(key)
        rows = self.roll_out(rollout_key, prompts, group_size)
        rows = self.trainer.reward.assess(reward_key, self, rows)
        return with_rewards(rows, rows.rewards)

    def play_groups(self, key: jax.Array, ids: jax.Array) -> Rows:
        """A group for each example, along a new first axis. Their shapes never change."""
        rows = self.play(key, self.dataset.prompts(ids), self.trainer.group_size)
        width = self.trainer.rollout.prompt_length(self.dataset)
        return rows.replace(prompts=rows.prompts.widened(width)).split(len(ids))

    def held_out(
        self, key: jax.Array, count: int, group_size: int = 1, sampling: Sampling | None = None
    ) -> Iterator[Rows]:
        """Completions of so many held-out prompts, in batches and without rewards."""
        at_once = max(sizing.rows_at_once(self.model, self.dataset) // group_size, 1)
        for index, (ids, counts) in enumerate(self.dataset.held_out_batches(count, at_once)):
            prompts = self.dataset.prompts(ids)
            rows = self.roll_out(jax.random.fold_in(key, index), prompts, group_size, sampling)
            yield rows.replace(mask=rows.mask & counts.repeat(len(rows.mask) // len(ids))[:, None])
