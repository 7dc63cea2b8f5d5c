"""MFPO's settings. docs/methods/mfpo.md says how far each was tuned."""

from jaxrl.control import MFPO
from jaxrl.experiments.presets import off_policy
from jaxrl.experiments.presets.method import Method, Preset, Target
from jaxrl.nn.networks import LayerNormMLP

_CPU = {
    "time_features": 16,
    "policy_samples": 8,
    "gaussian_samples": 16,
    "num_atoms": 51,
    "clipped_double_q": False,  # The lower of two small critics is far below the true value.
}
_TUNED_ON_CPU = {
    "CartpoleSwingup": {
        "steps": 160_000,
        "learning_rate": 1e-3,
        "polyak_rate": 0.05,
        "policy_samples": 4,
        "gaussian_samples": 8,
    },
    # The entropy keeps several goals in use.
    "FourGoals": {"target_entropy_per_dim": 0.2, "initial_temperature": 0.1},
}


def _preset(target: Target) -> Preset:
    own = off_policy.value_support(target.task) | (_CPU if target.on_cpu else {})
    options, steps = off_policy.settings("MFPO", target, own, _TUNED_ON_CPU, episodes_in_sequence=2)
    sizes = options["actor"].hidden_sizes if target.on_cpu else LayerNormMLP().hidden_sizes
    options["actor"] = options["critic"] = LayerNormMLP(hidden_sizes=sizes)
    options["batch_size"] //= 2
    return Preset(algorithm=MFPO(**options), steps=steps)


mfpo = Method(defaults=MFPO, preset=_preset)
