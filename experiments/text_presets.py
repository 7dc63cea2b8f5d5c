"""Settings for language models. They depend mostly on the model's size."""

import dataclasses
from typing import Any

from jaxrl import llm
from jaxrl.core.config import planned
from jaxrl.llm.models.checkpoint import read_architecture
from jaxrl.llm.models.source import Source
from jaxrl.llm.training.sizing import is_tiny
from jaxrl.llm.training.trainer import LanguageTrainer

_FROM_SCRATCH = {"batch_size": 64, "learning_rate": 3e-3, "ramp_steps": 6_400}
_ADAPTERS = {"lora_rank": 16, "batch_size": 8, "learning_rate": 2e-4}


@dataclasses.dataclass(frozen=True)
class _Settings:
    tiny: dict[str, Any]
    tiny_steps: int
    pretrained_steps: int
    stages: dict[str, int] = dataclasses.field(default_factory=dict)
    """Options in steps, which grow with a pretrained model's budget."""
    halves: tuple[str, ...] = ()
    """Those that are half of any budget."""


_SETTINGS: dict[type[LanguageTrainer], _Settings] = {
    llm.SFT: _Settings(_FROM_SCRATCH, 128_000, 2_048),
    llm.DPO: _Settings({"batch_size": 32, "learning_rate": 1e-4}, 16_000, 2_048),
    llm.GRPO: _Settings({"batch_size": 16, "learning_rate": 1e-4}, 128_000, 9_600),
    llm.Denoising: _Settings(_FROM_SCRATCH, 128_000, 2_048),
    llm.AGRPO: _Settings({}, 12_800, 9_600),
    llm.DiffuGRPO: _Settings({}, 12_800, 9_600),
    llm.Unlearning: _Settings({}, 800, 800),
    llm.GradientAscent: _Settings({}, 800, 800),
    llm.LeakAttack: _Settings({}, 400, 400),
    llm.TMS: _Settings({}, 64_000, 4_096, halves=("teacher_steps",)),
    llm.SelfRewarding: _Settings({}, 2_048, 512, {"round_prompts": 128}),
    llm.DCO: _Settings({}, 32_000, 2_048),
}
TRAINERS = tuple(_SETTINGS)

_GAPS = {"Sudoku": 16, "Countdown": 16, "People": 4}
_EVALUATIONS_OF_A_LARGE_MODEL = 4
_ACCELERATOR_SCALE = 4


def from_scratch(
    kind: type[LanguageTrainer], task: str, on_accelerator: bool
) -> tuple[LanguageTrainer, int]:
    """A tiny model that reads bytes."""
    settings = _SETTINGS[kind]
    gap = {"max_new_tokens": _GAPS[task]} if kind is llm.Denoising and task in _GAPS else {}
    options: dict[str, Any] = settings.tiny | gap
    return kind(**options), settings.tiny_steps


def from_checkpoint(
    tiny: LanguageTrainer, model: str, on_accelerator: bool, revision: str | None = None
) -> tuple[LanguageTrainer, int, int | None]:
    """The settings, the steps, and the number of evaluations. A large model gets adapters."""
    settings = _SETTINGS[type(tiny)]
    if is_tiny(read_architecture(Source(model, revision))):
        return tiny.replace(model=model), settings.tiny_steps, None
    scale = _ACCELERATOR_SCALE if on_accelerator else 1
    options: dict[str, Any] = _ADAPTERS | {"batch_size": scale * _ADAPTERS["batch_size"]}
    steps = scale * settings.pretrained_steps
    options |= {name: scale * stage for name, stage in settings.stages.items()}
    options |= {name: planned(steps // 2, steps=steps) for name in settings.halves}
    if hasattr(tiny, "generator"):
        options["generator"] = llm.ContextGenerator(lora_rank=options["lora_rank"])
    return type(tiny)(model=model, **options), steps, _EVALUATIONS_OF_A_LARGE_MODEL
