"""The options that all trainers on text tasks have."""

import abc
import json
from typing import Any, ClassVar

from jaxrl.core import ConfigError, option
from jaxrl.llm.generation.unmasking import Unmasking
from jaxrl.llm.models.architecture import Architecture
from jaxrl.llm.models.messages import read_template_kwargs
from jaxrl.llm.models.tokenizer import BYTE_VOCABULARY
from jaxrl.llm.training import defaults, sizing
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.model_config import ModelConfig
from jaxrl.llm.training.planner import Draw
from jaxrl.llm.training.updates import LossFunction


class TrainerConfig(ModelConfig):
    """The options of a `LanguageTrainer`, and what it declares about its updates."""

    adaptive_options: ClassVar[tuple[str, ...]] = (
        *("lora_rank", "learning_rate", "batch_size", "eval_examples", "round_prompts"),
        *("ramp_steps", "decay_steps", "final_rate_fraction"),
    )
    derived_options: ClassVar[tuple[str, ...]] = ("legacy_tokens", "remat")

    lora_rank: int | None = option(
        None, "Train adapters of this rank. None trains all weights.", minimum=1
    )
    lora_alpha: float | None = option(
        None, "Adapters are scaled by alpha / rank. [the rank]", above=0
    )
    chat: bool | None = option(None, "Whether a prompt is a message. [if there is a template]")
    chat_template_kwargs: str | None = option(
        None, 'The chat template\'s options as JSON, such as {"enable_thinking": false}.'
    )
    legacy_tokens: bool | None = option(
        None, "Tokenize as version 0.1.0 did. [only to continue a run that did]", earlier=True
    )
    max_length: int | None = option(
        None, "The most tokens of a prompt and completion. [the model's]", minimum=2
    )
    skip_long: bool = option(False, "Whether to leave longer examples out, and count them.")
    max_new_tokens: int | None = option(
        None, "The most tokens of a completion. [64, or enough for the answers]", minimum=1
    )
    batch_size: int = option(32, "The prompts of an iteration.", minimum=1)
    micro_batch_size: int | None = option(
        None, "The most prompts in one pass. [by memory]", minimum=1
    )
    eval_examples: int = option(500, "The most held-out examples to score.", minimum=1)
    eval_max_new_tokens: int | None = option(
        None, "The same limit in evaluation. [max_new_tokens]", minimum=1
    )

    def __post_init__(self) -> None:
        if self.chat_template_kwargs is not None:  # As text, since options must be hashable.
            kwargs = read_template_kwargs(self.chat_template_kwargs)
            object.__setattr__(
                self, "chat_template_kwargs", json.dumps(dict(sorted(kwargs.items())))
            )
        super().__post_init__()

    def suitable_defaults(self, algorithm: Any) -> dict[str, Any]:
        return defaults.fine_tuning(type(self)).options(self)

    def validate(self) -> None:
        super().validate()
        if self.model is None:
            if self.lora_rank is not None:
                raise ConfigError("lora_rank applies to a checkpoint. Name one with model.")
            if self.architecture.vocab_size != BYTE_VOCABULARY:
                bytes_only = self.architecture.replace(vocab_size=BYTE_VOCABULARY)
                object.__setattr__(self, "architecture", bytes_only)
        if self.lora_alpha is not None and self.lora_rank is None:
            raise ConfigError("lora_alpha needs a lora_rank.")

    @property
    @abc.abstractmethod
    def objective(self) -> LossFunction:
        """What to minimise."""

    @abc.abstractmethod
    def rows_of_a_prompt(self, dataset: TokenizedDataset) -> tuple[int, int]:
        """How many a prompt has, and their greatest length."""

    @property
    def needs_reference(self) -> bool:
        """Whether anything reads the starting model."""
        return self.objective.needs_reference

    def draws(self, dataset: TokenizedDataset) -> tuple[Draw, ...]:
        """Its largest calls of the sampler, for the plan of memory."""
        count = min(self.eval_examples, dataset.held_out_size)
        limit = self.eval_max_new_tokens or dataset.max_new_tokens
        if self.unmasking:  # It has no slots, so an evaluation asks for a few rows at a time.
            architecture = self.checkpoint_architecture or self.architecture
            count = min(count, sizing.decoded_at_once(architecture, dataset.prompt_length, limit))
        return (Draw(count, 1, limit),) if dataset.can_score else ()

    def held_bytes(self, dataset: TokenizedDataset, trained: int) -> int:
        """What its further models and copies take on a device, where its weights take `trained`."""
        return 0

    @property
    def unmasking(self) -> Unmasking | None:
        """How a diffusion model is decoded in evaluations. None trains a causal model."""
        return None

    @property
    def steps_per_iteration(self) -> int:
        return self.batch_size

    @property
    def checkpoint_architecture(self) -> Architecture | None:
        """That of `model` as it is trained, read without its weights."""
        if self.model is None:
            return None
        architecture = defaults.architecture_of(self.model, self.revision)
        return architecture.replace(causal=False) if self.unmasking else architecture

    @property
    def logging_points(self) -> int:
        is_slow = defaults.is_pretrained(self.model, self.revision)
        return defaults.EVALUATIONS if is_slow else super().logging_points
