"""Settings for language models. They depend mostly on the model's size."""

from collections.abc import Callable
from typing import Any

from jaxrl.core import Algorithm
from jaxrl.experiments.presets.method import Method, Preset, Target
from jaxrl.llm.models.checkpoint import read_architecture
from jaxrl.llm.models.source import Source
from jaxrl.llm.training.sizing import is_tiny

FROM_SCRATCH = {"batch_size": 64, "learning_rate": 3e-3, "ramp_steps": 6_400}
"""For supervised training of a tiny model."""
LORA_RANK = 16

_EVALUATIONS_OF_A_LARGE_MODEL = 4
_ACCELERATOR_SCALE = 4


def trainer(
    kind: Callable[..., Algorithm],
    *,
    tiny_steps: int,
    large_steps: int,
    tiny: Callable[[Target], dict[str, Any]] = lambda target: {},
    large: Callable[[int], dict[str, Any]] = lambda steps: {},
) -> Method:
    """Without a checkpoint, a tiny model reads bytes. A large model gets adapters.

    `tiny` gives a tiny model's options, and `large` a large one's for its budget, which is
    `large_steps` on a CPU and more on an accelerator.
    """

    def preset(target: Target) -> Preset:
        model = target.model
        if model is None or is_tiny(read_architecture(Source(model, target.revision))):
            return Preset(algorithm=kind(model=model, **tiny(target)), steps=tiny_steps)
        scale = 1 if target.on_cpu else _ACCELERATOR_SCALE
        adapters = {"lora_rank": LORA_RANK, "batch_size": 8 * scale, "learning_rate": 2e-4}
        steps = scale * large_steps
        algorithm = kind(model=model, **adapters | large(steps))
        return Preset(algorithm=algorithm, steps=steps, evaluations=_EVALUATIONS_OF_A_LARGE_MODEL)

    return Method(defaults=kind, preset=preset, takes_model=True)
