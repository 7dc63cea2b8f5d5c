"""The settings of self-rewarding. A large model's budget is four rounds."""

import functools

from jaxrl import llm
from jaxrl.experiments.presets.language import trainer

_trainer = functools.partial(
    trainer, tiny_steps=2_048, large_steps=512, large=lambda steps: {"round_prompts": steps // 4}
)

temporal_sr = _trainer(llm.SelfRewarding)
self_rewarding = _trainer(functools.partial(llm.SelfRewarding, anchored=False, looks_ahead=False))
