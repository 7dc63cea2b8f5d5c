"""SAC's settings. docs/methods/sac.md says how far each was tuned."""

from jaxrl.control import SAC
from jaxrl.experiments.presets import off_policy
from jaxrl.experiments.presets.method import Method, Preset, Target

# The entropy keeps several goals in use.
_TUNED_ON_CPU = {"FourGoals": {"target_entropy_per_dim": 0.2}}


def _preset(target: Target) -> Preset:
    options, steps = off_policy.settings("SAC", target, {"initial_temperature": 0.1}, _TUNED_ON_CPU)
    return Preset(algorithm=SAC(**options), steps=steps)


sac = Method(defaults=SAC, preset=_preset)
