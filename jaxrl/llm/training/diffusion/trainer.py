"""What the trainers of diffusion models share."""

from typing import Any, ClassVar

from jaxrl.core.config import option
from jaxrl.core.errors import ConfigError
from jaxrl.llm.generation.unmasking import Unmasking
from jaxrl.llm.models.architecture import Architecture
from jaxrl.llm.models.tokenizer import DEFAULT_GAP, with_gap_length
from jaxrl.llm.tasks.task import TextTask
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.policy import LanguagePolicy
from jaxrl.llm.training.trainer import LanguageState, LanguageTrainer


class DiffusionTrainer(LanguageTrainer):
    """Its model has `causal=False`, and its replies are always `max_new_tokens` long."""

    converts: ClassVar[bool] = False
    """Whether it may start from a causal checkpoint."""
    _takes_one_turn: ClassVar[bool] = True

    max_new_tokens: int | None = option(None, "The gap's length. [the model's, or 64]", minimum=1)
    decoding: Unmasking = Unmasking()

    def validate(self) -> None:
        super().validate()
        if self.eval_max_new_tokens is not None:
            raise ConfigError("A diffusion model fills one gap, so leave eval_max_new_tokens out.")

    @property
    def gap_length(self) -> int:
        """`max_new_tokens` with its default."""
        return self.max_new_tokens or self._tokenizer.gap_length or DEFAULT_GAP

    @property
    def mask_token(self) -> int:
        """The input that hides a token."""
        return self._architecture.mask_token

    def check(self, problem: Any) -> None:
        if self.model and not self.converts and self._start.architecture.causal:
            raise ConfigError(
                f"{self.model} is causal, and {self.label} needs a diffusion model. "
                "Make it one with --algo=denoising."
            )
        self.decoding.plan(self.gap_length)
        super().check(problem)

    def tokenized(self, task: TextTask, **changes: Any) -> TokenizedDataset:
        return super().tokenized(
            task, **{"max_new_tokens": self.gap_length, "has_gap": True} | changes
        )

    def rows_of_a_prompt(self, corpus: TokenizedDataset) -> tuple[int, int]:
        return 1, corpus.max_new_tokens + corpus.suffix_length

    def policy(self, state: LanguageState) -> LanguagePolicy:
        files = with_gap_length(self._tokenizer.files, self.gap_length)
        return super().policy(state).replace(tokenizer_files=tuple(files.items()))

    @property
    def _unmasking(self) -> Unmasking:
        return self.decoding

    @property
    def _architecture(self) -> Architecture:
        return super()._architecture.replace(causal=False)
