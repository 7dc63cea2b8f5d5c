"""The defaults for a pretrained checkpoint, which a tiny model's would ruin."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

from jaxrl.core import JaxrlError, planned
from jaxrl.llm.models.architecture import Architecture, is_tiny
from jaxrl.llm.models.checkpoint import read_architecture
from jaxrl.llm.models.source import Source


@dataclasses.dataclass(frozen=True, kw_only=True)
class FineTuning:
    """How one method trains a pretrained checkpoint."""

    lora_rank: int = 16
    adapter_rate: float = 2e-4
    tuned_width: int | None = None
    """That of the model on which that rate was tuned. A wider one gets less, in proportion."""
    full_rate: float = 1e-6
    """That of all weights."""
    batch_size: int = 8
    eval_examples: int = 64
    epochs: float | None = None
    """The command line's budget, if that follows the data's size."""
    others: dict[str, Any] = dataclasses.field(default_factory=dict)

    def weights(self, config: Any) -> dict[str, Any]:
        """The adapters and the rate, for a config that has a `model` and a `lora_rank`."""
        if not is_pretrained(config.model, revision := getattr(config, "revision", None)):
            return {}
        has_adapters = config.is_unset("lora_rank") or config.lora_rank is not None
        rate = self.adapter_rate if has_adapters else self.full_rate
        if has_adapters and self.tuned_width:
            width = architecture_of(config.model, revision).hidden_size
            rate = _scaled(rate, min(self.tuned_width / width, 1))
        return {"lora_rank": self.lora_rank, "learning_rate": rate}

    def options(self, config: Any) -> dict[str, Any]:
        """All of a trainer's."""
        sizes = {"batch_size": self.batch_size, "eval_examples": self.eval_examples}
        return (weights := self.weights(config)) and weights | sizes | self.others


_WARM_UP_AND_DECAY = {
    "ramp_steps": planned(400.0, steps=8_000, grows=False),
    "decay_steps": planned(8_000.0, steps=8_000),
    "final_rate_fraction": 0.1,  # At 0, a run that is extended would learn nothing more.
}
# By a trainer's name. Any other takes that of its nearest base class, or else `FineTuning()`.
_TRAINERS = {
    "sft": FineTuning(
        adapter_rate=3e-3, tuned_width=576, full_rate=2e-5, epochs=2, others=_WARM_UP_AND_DECAY
    ),
    "dpo": FineTuning(epochs=1),
    "grpo": FineTuning(eval_examples=128),
    "tms": FineTuning(full_rate=2e-5),
    "denoising": FineTuning(full_rate=2e-5),
    "temporal_sr": FineTuning(eval_examples=32, others={"round_prompts": 128}),
}
GENERATOR = FineTuning(adapter_rate=1e-4)
"""That which writes the contexts of unlearning."""
REWARD_MODEL = FineTuning(adapter_rate=1e-3, full_rate=1e-5)
EVALUATIONS = 4
"""After the one at the start."""


def fine_tuning(trainer: type) -> FineTuning:
    """That of a class of trainer."""
    names = (vars(base).get("name") for base in trainer.__mro__)
    return next((_TRAINERS[name] for name in names if name in _TRAINERS), FineTuning())


def is_pretrained(model: Any, revision: str | None = None) -> bool:
    """Whether it names a checkpoint that is not tiny. Training refuses one that cannot be read."""
    try:
        return isinstance(model, str) and not is_tiny(architecture_of(model, revision))
    except JaxrlError:  # An earlier run of the same program may be yet to write it.
        return False


def architecture_of(model: str, revision: str | None = None) -> Architecture:
    """It reads only the checkpoint's `config.json`, and asks the hub once for each name."""
    is_folder = Path(model).expanduser().is_dir()
    return read_architecture(Source(model)) if is_folder else _on_the_hub(model, revision)


@functools.lru_cache(maxsize=64)
def _on_the_hub(model: str, revision: str | None) -> Architecture:
    return read_architecture(Source(model, revision))


@functools.cache  # `Adaptive` knows a rate that it chose by its identity.
def _scaled(rate: float, share: float) -> float:
    return float(f"{rate * share:.2g}")
