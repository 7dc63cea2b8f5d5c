"""SAMPO, for tasks of several turns."""

from jaxrl import llm
from jaxrl.experiments.papers.grpo.presets import grpo
from jaxrl.experiments.presets.method import Change, variant

_PARTS = (
    Change({"scheduler": llm.GroupFilter()}),
    Change({"rollout": llm.MultiTurn()}),
    Change({"advantage": llm.StepAdvantage()}),
    # Its clipping range is narrower than bfloat16's rounding of a ratio.
    Change({"loss": llm.SequenceClippedLoss(), "num_minibatches": 4, "dtype": "float32"}),
)

group_filter, multi_turn, step_advantage, sequence_clip = (variant(grpo, x) for x in _PARTS)
sampo = variant(grpo, *_PARTS)
