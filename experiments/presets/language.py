"""Budgets for language models. A trainer's own defaults suit a pretrained checkpoint."""

from collections.abc import Callable
from typing import Any

from jaxrl.core import hardware
from jaxrl.experiments.presets.method import Method, Preset, Target
from jaxrl.llm.tasks.task import TextTask
from jaxrl.llm.training.defaults import architecture_of, fine_tuning, is_pretrained

FROM_SCRATCH = {"batch_size": 64, "learning_rate": 3e-3, "ramp_steps": 6_400}
"""For supervised training of a tiny model."""

_FEWEST_STEPS = 256
_MOST_STEPS_ON_A_CPU = 8_192
_MOST_STEPS = 262_144
_ACCELERATOR_SCALE = 4
_EVALUATED_ON_AN_ACCELERATOR = 500


def trainer(
    kind: Callable[..., Any],
    *,
    tiny_steps: int,
    large_steps: int = _MOST_STEPS_ON_A_CPU,
    tiny: Callable[[Target], dict[str, Any]] = lambda target: {},
) -> Method:
    """`tiny` gives the options of a tiny model, which without a checkpoint reads bytes.

    A pretrained model's budget is the trainer's epochs if it has any, and else `large_steps` on a
    CPU and more on an accelerator.
    """

    def preset(target: Target) -> Preset:
        if target.model is not None:
            architecture_of(target.model, target.revision)  # Refuses what is no checkpoint.
        algorithm = kind(model=target.model, revision=target.revision if target.model else None)
        if not is_pretrained(target.model, target.revision):
            algorithm = algorithm.with_usual(**tiny(target))  # A sweep may yet name a model.
        elif not target.on_cpu:
            dtype = "bfloat16" if hardware.has_bfloat16() else "float32"
            algorithm = algorithm.replace(eval_examples=_EVALUATED_ON_AN_ACCELERATOR, dtype=dtype)

        def steps_for(final: Any, task: Any) -> int:
            if not is_pretrained(final.model, final.revision):
                return tiny_steps
            if (epochs := fine_tuning(type(final)).epochs) is None:
                return large_steps * (1 if target.on_cpu else _ACCELERATOR_SCALE)
            most = _MOST_STEPS_ON_A_CPU if target.on_cpu else _MOST_STEPS
            # Without a text task, the budget is the largest. Training refuses any other problem.
            examples = len(task.train) if isinstance(task, TextTask) else most
            return min(max(round(epochs * examples), _FEWEST_STEPS), most)

        return Preset(algorithm=algorithm, steps=steps_for(algorithm, None), steps_for=steps_for)

    return Method(defaults=kind, preset=preset, takes_model=True)
