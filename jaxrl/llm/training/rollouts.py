"""How prompts become rows."""

from typing import Any, ClassVar

import jax

from jaxrl.core import ConfigError, Faults, Metrics, option
from jaxrl.llm.generation.unmasking import ORDER, Order, Unmasking
from jaxrl.llm.models.decoder import Decoder
from jaxrl.llm.training import episodes
from jaxrl.llm.training.components import GRPOConfig, Rollout
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.decoding import complete
from jaxrl.llm.training.rows import Prompts, Rows


class SingleTurn(Rollout):
    """One completion for each row."""

    def check(self, dataset: TokenizedDataset, grpo: GRPOConfig) -> None:
        dataset.task.require_single_turn()

    def __call__(self, *arguments: Any, **options: Any) -> Rows:
        return complete(*arguments, **options)


class Infilling(Unmasking, Rollout):
    """One completion of a diffusion model for each row. The notes have each token's step."""

    # In any other order, the revealed tokens do not follow the probabilities that are recorded.
    order: Order = option("random", ORDER)

    def check(self, dataset: TokenizedDataset, grpo: GRPOConfig) -> None:
        self.plan(dataset.max_new_tokens)

    def __call__(self, *arguments: Any, **options: Any) -> Rows:
        return complete(*arguments, unmasking=self, **options)


class MultiTurn(Rollout):
    """Plays episodes in the task's environment. Each turn is a row, with its episode's return.

    The rows are in the order [prompt, episode, turn], and those after an episode's end are masked.
    """

    method: ClassVar[str] = "multi_turn"
    shares_prompts: ClassVar[bool] = False
    reads_text: ClassVar[bool] = True

    def check(self, dataset: TokenizedDataset, grpo: GRPOConfig) -> None:
        if not dataset.task.environment:
            raise ConfigError(
                f"{dataset.task.name} has a single turn. Use KeyDoor or Sokoban, or give your data "
                "an environment."
            )
        episodes.check_template(dataset)

    def prompt_length(self, dataset: TokenizedDataset) -> int:
        return episodes.prompt_width(dataset)

    def describe(self, rows: Rows) -> Metrics:
        # Counted by turn, a few long episodes would outweigh many that fail at once.
        is_first = rows.turn == 0
        faults = Faults(count=(is_first & ~rows.is_live).sum(), attempts=is_first.sum())
        scores = {f"train/{name}": x for name, x in episodes.episode_scores(rows).items()}
        return {"nonfinite/episodes": faults, **scores}

    def __call__(
        self,
        key: jax.Array,
        model: Decoder,
        dataset: TokenizedDataset,
        prompts: Prompts,
        **options: Any,
    ) -> Rows:
        return episodes.play(key, model, dataset, prompts, self.prompt_length(dataset), **options)
