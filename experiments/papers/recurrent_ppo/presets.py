"""PPO's settings, in rollouts of 64 steps on an accelerator."""

import functools

from jaxrl.control import GRU, DeltaMemory, RecurrentPPO
from jaxrl.experiments.papers.ppo.presets import tuned
from jaxrl.experiments.presets.method import Method


def _method(untuned: RecurrentPPO) -> Method:
    preset = functools.partial(tuned, untuned, num_envs=512, unroll_length=64)
    return Method(defaults=untuned.replace, preset=preset)


ppo_gru = _method(RecurrentPPO(memory=GRU()))
ppo_delta = _method(RecurrentPPO(memory=DeltaMemory()))
