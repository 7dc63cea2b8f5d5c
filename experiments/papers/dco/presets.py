"""DCO, for consistency between languages."""

from jaxrl import llm
from jaxrl.experiments.presets.language import trainer

dco = trainer(llm.DCO, tiny_steps=32_000, large_steps=2_048)
