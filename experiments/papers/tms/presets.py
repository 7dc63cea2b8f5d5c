"""TMS's budgets. The teacher has half of any."""

from jaxrl import llm
from jaxrl.experiments.presets.language import trainer

tms = trainer(llm.TMS, tiny_steps=64_000, large_steps=4_096)
