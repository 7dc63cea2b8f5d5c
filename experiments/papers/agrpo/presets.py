"""AGRPO and diffu-GRPO, for masked diffusion models."""

from jaxrl import llm
from jaxrl.experiments.presets.language import trainer

agrpo = trainer(llm.AGRPO, tiny_steps=12_800, large_steps=9_600)
diffu_grpo = trainer(llm.DiffuGRPO, tiny_steps=12_800, large_steps=9_600)
