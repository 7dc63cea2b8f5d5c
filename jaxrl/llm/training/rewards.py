"""What a row is worth."""

import jax

from jaxrl.core.errors import ConfigError
from jaxrl.llm.tasks.task import TextTask
from jaxrl.llm.training.components import GRPOConfig, Reward
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.rows import Rows


class TaskReward(Reward):
    """The task's own score."""

    def check(self, dataset: TokenizedDataset, grpo: GRPOConfig) -> None:
        require_answers(dataset.task)

    def needs_host(self, dataset: TokenizedDataset) -> bool:
        return not dataset.is_exact

    def score_range(self, dataset: TokenizedDataset) -> tuple[float, float] | None:
        return dataset.task.score_range

    def __call__(self, key: jax.Array, dataset: TokenizedDataset, rows: Rows) -> jax.Array:
        return dataset.score(rows)


def require_answers(task: TextTask) -> None:
    """Refuses a task that cannot score completions."""
    for example in () if task.reward or task.environment else (*task.train, *task.held_out):
        if example.answer is None:
            raise ConfigError(
                f"In {example.origin}: there is no answer, and no reward function either."
            )


def require_single_turn(grpo: GRPOConfig, reason: str) -> None:
    """On behalf of a reward that would replace an environment's."""
    if not grpo.rollout.shares_prompts:
        raise ConfigError(f"{reason}, so it does not combine with several turns.")
