"""The settings of unlearning. Beside a large model, the generator has adapters too."""

from jaxrl import llm
from jaxrl.experiments.presets.language import LORA_RANK, trainer

_LARGE = {"generator": llm.ContextGenerator(lora_rank=LORA_RANK)}

unlearning = trainer(llm.Unlearning, tiny_steps=800, large_steps=800, large=lambda steps: _LARGE)
gradient_ascent = trainer(llm.GradientAscent, tiny_steps=800, large_steps=800)
leak_attack = trainer(llm.LeakAttack, tiny_steps=400, large_steps=400, large=lambda steps: _LARGE)
