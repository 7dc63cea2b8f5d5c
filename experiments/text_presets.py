"""Settings for language models. They depend on the model's size, and not on the task."""

from typing import Any

from jaxrl.llm.checkpoint import read_architecture
from jaxrl.llm.source import Source
from jaxrl.llm.training.sizing import is_tiny
from jaxrl.llm.training.trainer import LanguageTrainer

_TINY: dict[str, tuple[dict[str, Any], int]] = {
    "sft": ({"batch_size": 64, "learning_rate": 3e-3, "ramp_steps": 6_400}, 128_000),
    "dpo": ({"batch_size": 32, "learning_rate": 1e-4}, 16_000),
    "grpo": ({"batch_size": 16, "learning_rate": 1e-4}, 128_000),
}
_ADAPTERS = {"lora_rank": 16, "batch_size": 8, "learning_rate": 2e-4}
_PRETRAINED_STEPS = {"sft": 2_048, "dpo": 2_048, "grpo": 9_600}
_EVALUATIONS_OF_A_LARGE_MODEL = 4
_ACCELERATOR_SCALE = 4


def from_scratch(
    kind: type[LanguageTrainer], task: str, on_accelerator: bool
) -> tuple[LanguageTrainer, int]:
    """A tiny model that reads bytes."""
    options, steps = _TINY[kind.name]
    return kind(**options), steps


def from_checkpoint(
    tiny: LanguageTrainer, model: str, on_accelerator: bool
) -> tuple[LanguageTrainer, int, int | None]:
    """The settings, the steps, and the number of evaluations. A large model gets adapters."""
    if is_tiny(read_architecture(Source(model))):
        return tiny.replace(model=model), _TINY[tiny.name][1], None
    scale = _ACCELERATOR_SCALE if on_accelerator else 1
    options: dict[str, Any] = _ADAPTERS | {"batch_size": scale * _ADAPTERS["batch_size"]}
    steps = scale * _PRETRAINED_STEPS[tiny.name]
    return type(tiny)(model=model, **options), steps, _EVALUATIONS_OF_A_LARGE_MODEL
