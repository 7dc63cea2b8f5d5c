"""GRPO's settings, which its variants start from."""

from jaxrl import llm
from jaxrl.experiments.presets.language import trainer

_TINY = {"batch_size": 16, "learning_rate": 1e-4}

grpo = trainer(llm.GRPO, tiny_steps=128_000, large_steps=9_600, tiny=lambda target: _TINY)
