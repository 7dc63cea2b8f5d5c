"""DoPR, which trains on one chosen prompt a step."""

from typing import Any

from jaxrl import llm
from jaxrl.experiments.papers.grpo.presets import grpo
from jaxrl.experiments.presets.method import Change, variant


def _in_epochs(host: llm.GRPO, options: dict[str, Any]) -> dict[str, Any]:
    """One prompt cannot be cut into another method's minibatches, so its group is repeated."""
    if options.pop("num_minibatches", None):
        return options | {"batch_size": host.batch_size, "num_epochs": 4}
    return options


_OPTIONS = {"scheduler": llm.DoPR(), "group_size": 16}

dopr = variant(grpo, Change(_OPTIONS, adapt=_in_epochs, adapts_last=True))
