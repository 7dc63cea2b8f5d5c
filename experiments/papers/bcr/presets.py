"""BCR, which packs several problems into one prompt."""

from jaxrl import llm
from jaxrl.experiments.papers.grpo.presets import grpo
from jaxrl.experiments.presets.method import Change, variant

_OPTIONS = {"prompts": llm.Packing(), "reward": llm.PackReward(), "max_new_tokens": 256}

bcr = variant(grpo, Change(_OPTIONS))
