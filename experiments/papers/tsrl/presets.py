"""TSRL, which rewards win rates in a tournament."""

from typing import Any

from jaxrl import llm
from jaxrl.experiments.papers.grpo.presets import grpo
from jaxrl.experiments.presets.method import Change, variant


def _with_kl(host: llm.GRPO, options: dict[str, Any]) -> dict[str, Any]:
    """Unless another method brings its own loss."""
    return {"loss": llm.ClippedLoss(kl_weight=0.01)} | options


tsrl = variant(grpo, Change({"reward": llm.Tournament()}, adapt=_with_kl))
