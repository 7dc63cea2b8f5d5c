"""The budgets of self-rewarding."""

import functools

from jaxrl import llm
from jaxrl.experiments.presets.language import trainer

_trainer = functools.partial(trainer, tiny_steps=2_048, large_steps=512)

temporal_sr = _trainer(llm.SelfRewarding)
self_rewarding = _trainer(functools.partial(llm.SelfRewarding, anchored=False, looks_ahead=False))
