"""A denoiser's settings. A tiny one leaves a gap as long as its task's answers."""

from typing import Any

from jaxrl import llm
from jaxrl.experiments.presets.language import FROM_SCRATCH, trainer
from jaxrl.experiments.presets.method import Target

_GAPS = {"Sudoku": 16, "Countdown": 16, "People": 4}


def _tiny(target: Target) -> dict[str, Any]:
    return FROM_SCRATCH | ({"max_new_tokens": _GAPS[target.task]} if target.task in _GAPS else {})


denoising = trainer(llm.Denoising, tiny_steps=128_000, large_steps=2_048, tiny=_tiny)
