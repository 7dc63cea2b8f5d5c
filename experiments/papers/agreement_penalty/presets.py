"""The agreement penalty, and the reward model that it corrects."""

from typing import Any

from jaxrl import llm
from jaxrl.experiments.papers.grpo.presets import grpo
from jaxrl.experiments.presets.method import Change, variant

_RLOO = {
    "advantage": llm.GroupAdvantage(standardize=False, leave_one_out=True),
    "loss": llm.ClippedLoss(averaging="constant"),
}


def _penalized(host: llm.GRPO, options: dict[str, Any]) -> dict[str, Any]:
    """The penalty wraps whichever reward the other methods leave."""
    return options | {"reward": llm.AgreementPenalty(base=options.get("reward", host.reward))}


reward_model = variant(grpo, Change({"reward": llm.RewardModel()}))
agreement_penalty = variant(grpo, Change(_RLOO, adapt=_penalized))
