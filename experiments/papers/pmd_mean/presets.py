"""PMD-mean and PMD-part, two forms of policy mirror descent."""

from typing import Any

from jaxrl import llm
from jaxrl.experiments.papers.grpo.presets import grpo
from jaxrl.experiments.presets.method import Change, Method, variant

_STALE_UPDATES = 16  # With one update it would be plain RLOO.


def _stale(host: llm.GRPO, options: dict[str, Any]) -> dict[str, Any]:
    # An iteration's completions are sampled at once, which a large model has less room for.
    size = 1 if host.lora_rank else options.get("batch_size", host.batch_size)
    return options | {"batch_size": _STALE_UPDATES * size, "num_minibatches": _STALE_UPDATES}


def _with(advantage: llm.Advantage) -> Method:
    return variant(grpo, Change({"advantage": advantage, "loss": llm.PMDLoss()}, adapt=_stale))


pmd_mean = _with(llm.GroupAdvantage(standardize=False, leave_one_out=True))
pmd_part = _with(llm.PartitionAdvantage())
