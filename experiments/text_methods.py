"""The registered changes to GRPO, which `+` combines: `--algo=dopr+pmd_mean`."""

from typing import Any

from jaxrl import llm
from jaxrl.core.errors import ConfigError, unknown_name
from jaxrl.llm.training.components import COMPOUNDS
from jaxrl.llm.training.grpo import SEAMS

_LEAVE_ONE_OUT = llm.GroupAdvantage(standardize=False, leave_one_out=True)
_STALE_UPDATES, _REPEATED_UPDATES = 16, 4

# The parts that each method replaces, and other options that it sets.
_CHANGES: dict[str, dict[str, Any]] = {
    "bcr": {"prompts": llm.Packing(), "reward": llm.PackReward(), "max_new_tokens": 256},
    "curriculum": {"prompts": llm.Curriculum()},
    "asynchronous": {"scheduler": llm.Asynchronous(), "batch_size": 4},
    "dopr": {"scheduler": llm.DoPR(), "group_size": 16},
    "group_filter": {"scheduler": llm.GroupFilter()},
    "v0": {"scheduler": llm.Allocation()},
    "multi_turn": {"rollout": llm.MultiTurn()},
    "tsrl": {"reward": llm.Tournament()},
    "reward_model": {"reward": llm.RewardModel()},
    "agreement_penalty": {
        "advantage": _LEAVE_ONE_OUT,
        "loss": llm.ClippedLoss(averaging="constant"),
    },
    "copro": {
        "reward": llm.VectorReward(),
        "advantage": llm.ProjectedWeights(),
        "loss": llm.WeightedLikelihoodLoss(),
        "group_size": 16,
        "num_epochs": _REPEATED_UPDATES,
    },
    "step_advantage": {"advantage": llm.StepAdvantage()},
    "sequence_clip": {"loss": llm.SequenceClippedLoss(), "num_minibatches": 4},
    "pmd_mean": {"advantage": _LEAVE_ONE_OUT, "loss": llm.PMDLoss()},
    "pmd_part": {"advantage": llm.PartitionAdvantage(), "loss": llm.PMDLoss()},
}
_BUNDLES = {name: members for name, members in COMPOUNDS.items() if name not in _CHANGES}

NAMES = (*_CHANGES, *_BUNDLES)
METHODS = tuple(
    name for name in NAMES if name == "multi_turn" or not any(name in x for x in _BUNDLES.values())
)
"""Those that are listed as algorithms. The other names are parts of these."""


def with_methods(grpo: llm.GRPO, name: str) -> llm.GRPO:
    """Refuses two that replace the same part. The order of the names makes no difference."""
    owners: dict[str, str] = {}
    given: dict[str, str] = {}
    for method in name.split("+"):
        if method not in NAMES:
            raise unknown_name("method that combines", method, NAMES)
        given |= dict.fromkeys(_BUNDLES.get(method, (method,)), method)
    changes: dict[str, Any] = {}
    for member in (x for x in _CHANGES if x in given):
        for seam in filter(SEAMS.__contains__, _CHANGES[member]):
            if seam in owners:
                raise ConfigError(f"{owners[seam]} and {given[member]} both replace GRPO's {seam}.")
            owners[seam] = given[member]
        changes |= _CHANGES[member]
    return grpo.replace(**_in_concert(grpo, given, changes))


def _in_concert(grpo: llm.GRPO, given: dict[str, str], changes: dict[str, Any]) -> dict[str, Any]:
    """What depends on the other methods."""
    if "agreement_penalty" in given:
        changes["reward"] = llm.AgreementPenalty(base=changes.get("reward", grpo.reward))
    if "tsrl" in given:
        changes.setdefault("loss", llm.ClippedLoss(kl_weight=0.01))
    if isinstance(changes.get("loss"), llm.PMDLoss):  # With one update it would be plain RLOO.
        # All replies of an iteration are sampled at once, which a large model has less room for.
        size = 1 if grpo.lora_rank else changes.get("batch_size", grpo.batch_size)
        changes |= {"batch_size": _STALE_UPDATES * size, "num_minibatches": _STALE_UPDATES}
    if "dopr" in given and changes.pop("num_minibatches", None):
        changes |= {"batch_size": grpo.batch_size, "num_epochs": _REPEATED_UPDATES}
    return changes
