"""The budgets of unlearning."""

from jaxrl import llm
from jaxrl.experiments.presets.language import trainer

unlearning = trainer(llm.Unlearning, tiny_steps=800, large_steps=800)
gradient_ascent = trainer(llm.GradientAscent, tiny_steps=800, large_steps=800)
leak_attack = trainer(llm.LeakAttack, tiny_steps=400, large_steps=400)
