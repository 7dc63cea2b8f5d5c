"""Supervised fine-tuning."""

from jaxrl import llm
from jaxrl.experiments.presets.language import FROM_SCRATCH, trainer

sft = trainer(llm.SFT, tiny_steps=128_000, tiny=lambda target: FROM_SCRATCH)
