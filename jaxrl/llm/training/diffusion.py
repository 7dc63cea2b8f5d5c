"""Trainers of masked diffusion models, which have `causal=False` and fill a gap in any order."""

from typing import Any, ClassVar

import jax

from jaxrl.core import ConfigError, Metrics, option
from jaxrl.llm.generation.unmasking import Unmasking
from jaxrl.llm.models.tokenizer import DEFAULT_GAP, with_gap_length
from jaxrl.llm.tasks.task import TextTask
from jaxrl.llm.training.base_model import BaseModel
from jaxrl.llm.training.components import Loss
from jaxrl.llm.training.dataset import Targets, TokenizedDataset
from jaxrl.llm.training.denoising import denoising_rows, held_out_loss
from jaxrl.llm.training.losses import WeightedSum
from jaxrl.llm.training.policy import LanguagePolicy
from jaxrl.llm.training.trainer import LanguageTrainer
from jaxrl.llm.training.updates import LanguageState


class DiffusionTrainer(LanguageTrainer):
    """Its model has `causal=False`, and its completions are always `max_new_tokens` long."""

    converts: ClassVar[bool] = False
    """Whether it may start from a causal checkpoint."""
    is_single_turn: ClassVar[bool] = True

    max_new_tokens: int | None = option(None, "The gap's length. [the model's, or 64]", minimum=1)
    decoding: Unmasking = Unmasking()

    def validate(self) -> None:
        super().validate()
        if self.eval_max_new_tokens is not None:
            raise ConfigError("A diffusion model fills one gap, so leave eval_max_new_tokens out.")

    @property
    def unmasking(self) -> Unmasking:
        return self.decoding

    @property
    def gap_length(self) -> int:
        """`max_new_tokens` with its default."""
        return self.max_new_tokens or BaseModel(self).tokenizer.gap_length or DEFAULT_GAP

    @property
    def mask_token(self) -> int:
        """The input that hides a token."""
        return BaseModel(self).architecture.mask_token

    def check(self, problem: Any) -> None:
        pretrained = BaseModel(self).pretrained
        if pretrained and pretrained.architecture.causal and not self.converts:
            raise ConfigError(
                f"{self.model} is causal, and {self.label} needs a diffusion model. "
                "Make it one with --algo=denoising."
            )
        self.decoding.plan(self.gap_length)
        super().check(problem)

    def tokenized(self, task: TextTask, **changes: Any) -> TokenizedDataset:
        gap = {"max_new_tokens": self.gap_length, "has_gap": True}
        return super().tokenized(task, **gap | changes)

    def rows_of_a_prompt(self, dataset: TokenizedDataset) -> tuple[int, int]:
        return 1, dataset.max_new_tokens + dataset.suffix_length

    def policy(self, state: LanguageState) -> LanguagePolicy:
        policy = super().policy(state)
        files = with_gap_length(dict(policy.tokenizer_files), self.gap_length)
        return policy.replace(tokenizer_files=tuple(files.items()))


class Denoising(DiffusionTrainer):
    """Learns to restore a completion's masked tokens. It makes a checkpoint bidirectional."""

    name: ClassVar[str] = "denoising"
    score_metric: ClassVar[str] = "eval/loss"
    minimizes_score: ClassVar[bool] = True
    targets: ClassVar[Targets] = "completion"
    converts: ClassVar[bool] = True
    objective: ClassVar[Loss] = WeightedSum()

    def step(
        self, key: jax.Array, problem: TextTask, state: LanguageState, iteration: jax.Array
    ) -> tuple[LanguageState, Metrics]:
        context, (draw_key, mask_key, learn_key) = self.context(problem), jax.random.split(key, 3)
        dataset = context.dataset
        schedule, prompts = self.prompts.draw(draw_key, state.schedule, dataset, self.batch_size)
        rows = denoising_rows(mask_key, dataset, prompts.ids, self.mask_token)
        state, metrics = context.learn(learn_key, state, rows, iteration)
        return state.replace(schedule=schedule), metrics

    def evaluate(self, key: jax.Array, problem: TextTask, state: LanguageState) -> Metrics:
        context, model = self.context(problem), self.current_model(state)
        loss = held_out_loss(model, context.dataset, self.eval_examples, context.room)
        return loss | context.evaluate(key, model)
