"""V0, which allocates rollouts by a value model."""

from jaxrl import llm
from jaxrl.experiments.papers.grpo.presets import grpo
from jaxrl.experiments.presets.method import Change, variant

v0 = variant(grpo, Change({"scheduler": llm.Allocation()}))
