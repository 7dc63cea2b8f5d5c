"""TD3's settings. docs/methods/td3.md says how far each was tuned."""

from jaxrl.control import TD3
from jaxrl.experiments.presets import off_policy
from jaxrl.experiments.presets.method import Method, Preset, Target

_TUNED_ON_CPU = {
    "CartpoleSwingup": {
        "steps": 700_000,
        "activation": "silu",
        "learning_rate": 2e-3,
        "polyak_rate": 0.04,
        "exploration_std": 0.5,
    },
}


def _preset(target: Target) -> Preset:
    options, steps = off_policy.settings("TD3", target, {"exploration_std": 0.2}, _TUNED_ON_CPU)
    return Preset(algorithm=TD3(**options), steps=steps)


td3 = Method(defaults=TD3, preset=_preset)
