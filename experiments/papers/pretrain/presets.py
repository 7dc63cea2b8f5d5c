"""Pretraining. A CPU's settings are the class's own."""

from jaxrl import llm
from jaxrl.core import hardware
from jaxrl.experiments.presets.method import Method, Preset, Target
from jaxrl.llm.training.defaults import architecture_of

_ITERATIONS_ON_A_CPU = 300
_ITERATIONS = 4_000
_SIZES = {"hidden_size": 512, "mlp_size": 1408, "num_layers": 8, "num_heads": 8}


def _preset(target: Target) -> Preset:
    algorithm = llm.Pretrain(model=target.model, revision=target.revision if target.model else None)
    architecture = algorithm.architecture.replace(**_SIZES)
    if target.model is not None:
        architecture = architecture_of(target.model, target.revision)
    if target.on_cpu:
        return Preset(
            algorithm=algorithm, steps=_ITERATIONS_ON_A_CPU * algorithm.steps_per_iteration
        )
    algorithm = algorithm.with_usual(learning_rate=1e-3).replace(
        architecture=algorithm.architecture if target.model else architecture,
        sequence_length=architecture.length_limit(1024),
        batch_size=64,
        eval_bytes=1_000_000,
        dtype="bfloat16" if hardware.has_bfloat16() else "float32",
    )
    return Preset(algorithm=algorithm, steps=_ITERATIONS * algorithm.steps_per_iteration)


pretrain = Method(defaults=llm.Pretrain, preset=_preset, takes_model=True)
