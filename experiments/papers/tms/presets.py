"""TMS's settings. A large teacher has half of any budget."""

from jaxrl import llm
from jaxrl.core import planned
from jaxrl.experiments.presets.language import trainer

tms = trainer(
    llm.TMS,
    tiny_steps=64_000,
    large_steps=4_096,
    large=lambda steps: {"teacher_steps": planned(steps // 2, steps=steps)},
)
