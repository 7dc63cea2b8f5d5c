"""GAS: asynchronous training with a curriculum."""

from jaxrl import llm
from jaxrl.experiments.papers.grpo.presets import grpo
from jaxrl.experiments.presets.method import Change, variant

curriculum = variant(grpo, Change({"prompts": llm.Curriculum()}))
asynchronous = variant(grpo, Change({"scheduler": llm.Asynchronous(), "batch_size": 4}))
gas = variant(grpo, *curriculum.changes, *asynchronous.changes)
