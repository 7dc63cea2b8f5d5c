"""Direct preference optimisation."""

from jaxrl import llm
from jaxrl.experiments.presets.language import trainer

_TINY = {"batch_size": 32, "learning_rate": 1e-4}

dpo = trainer(llm.DPO, tiny_steps=16_000, tiny=lambda target: _TINY)
