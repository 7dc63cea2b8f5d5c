"""Tells a run that has nothing to learn from apart from one that has learnt, or is only slow."""

import logging
import math
from collections.abc import Mapping

from jaxrl.core import ConfigError
from jaxrl.core.evidence import Evidence, NoSignal
from jaxrl.llm.training.components import GRPOConfig
from jaxrl.llm.training.dataset import TokenizedDataset

METRICS = (
    *("grad_norm", "entropy", "train/reward", "train/equal_rewards", "train/truncated"),
    *("train/invalid", "train/success"),
)

# A model that is right once in 100 times gives 1,000 wrong completions in 4 of 100,000 runs. They
# must span many groups, since a few easy prompts may hold all of its chances.
_COMPLETIONS, _GROUPS = 1000, 100
_CUT_OFF_COMPLETIONS, _ITERATIONS = 128, 8
_MOST, _NEARLY_ALL = 0.75, 0.95
_BY_CHANCE = 0.05
"""The share of unfinished texts whose last words may happen to be the answer."""
_NO_ENTROPY = 1e-3
_logger = logging.getLogger("jaxrl")


def of_groups(
    grpo: GRPOConfig, dataset: TokenizedDataset, evidence: Evidence, needs_reference: bool
) -> NoSignal | None:
    """For GRPO and its variants, which learn from the differences within groups."""
    whole, recent, counts = evidence.whole, evidence.recent, evidence.counts
    worst, best = grpo.reward.score_range(dataset) or (None, None)
    groups = round(counts.get("train/equal_rewards", 0))
    is_long = evidence.iterations >= _ITERATIONS
    needed = groups_needed(grpo.group_size)
    rewards_alone = not needs_reference and all(
        vars(type(x)).get("follows_rewards_alone") for x in (grpo.advantage, grpo.loss)
    )
    # A completion that must be the answer token for token, or that fills a gap, has enough room.
    cut_off = whole.get("train/truncated", 0) if not (dataset.is_exact or grpo.unmasking) else 0

    def is_still(means: Mapping[str, float]) -> bool:
        return rewards_alone or (means.get("grad_norm") == 0 and not needs_reference)

    def is_flat(means: Mapping[str, float]) -> bool:
        is_equal = _is(means, "train/equal_rewards", 1)
        return is_equal and (is_still(means) or needs_reference)

    is_luck = dataset.task.is_verifiable and whole.get("train/reward", 1) < _BY_CHANCE
    if cut_off >= _NEARLY_ALL and is_luck and (rewards_alone or is_flat(whole)):
        drawn = round(counts["train/truncated"])
        return NoSignal(
            f"Of its first {drawn:,} completions, {whole['train/reward']:.0%} were right. "
            f"{_too_short(cut_off, dataset)}",
            is_certain=is_long and drawn >= _CUT_OFF_COMPLETIONS,
            may_stop=is_still(whole),
        )
    has_learnt = _is(whole, "train/reward", best) or _is(whole, "train/success", 1)
    if is_flat(whole) and not has_learnt:
        return NoSignal(
            f"In each of its first {groups:,} groups, all completions had the same reward. "
            f"{_cause(whole, cut_off, worst, dataset)}",
            is_certain=is_long and groups >= needed,
            may_stop=is_still(whole),
        )
    # Equal rewards above the worst may be those of a policy that has converged.
    if is_flat(recent) and _is(recent, "train/reward", worst) and is_long and groups >= 4 * needed:
        return NoSignal(
            f"Since iteration {evidence.iterations // 2:,}, every completion has had the lowest "
            "reward. Lower learning_rate if the policy has collapsed, or else start from a model "
            "that is right more often.",
            is_certain=True,
            may_stop=is_still(recent),
        )
    # What is left may be real, since a reward of the user's need not wait for a reply to end.
    is_rare = whole.get("train/equal_rewards", 0) >= _MOST and not dataset.task.is_verifiable
    if cut_off >= _NEARLY_ALL and is_rare and not has_learnt:
        reason = (
            f"In most groups, all completions had the same reward. {_too_short(cut_off, dataset)}"
        )
        return NoSignal(reason, is_certain=is_long and groups >= _GROUPS, may_stop=False)
    return None


def groups_needed(size: int) -> float:
    """So many groups of equal rewards are no accident."""
    return max(_GROUPS, _COMPLETIONS / size)


def check_pairs(dataset: TokenizedDataset) -> None:
    """A pair whose sides are the same has no gradient."""
    examples = dataset.examples[: dataset.train_size]
    same = [x for x in examples if (sides := x.pair_turns or x.pair) and sides[0] == sides[1]]
    if same and len(same) == len(examples):
        raise ConfigError(
            f"In every training example, such as {same[0].origin}, chosen and rejected are the "
            "same, so there is no preference to learn. Check those two columns."
        )
    if same:
        _logger.warning(
            "%d of %d training pairs teach nothing, because chosen and rejected are the same, as "
            "in %s.",
            *(len(same), len(examples), same[0].origin),
        )


def _is(means: Mapping[str, float], name: str, value: float | None) -> bool:
    if value is None or name not in means:
        return False
    return math.isclose(means[name], value, rel_tol=1e-6, abs_tol=1e-9)


def _too_short(share: float, dataset: TokenizedDataset) -> str:
    return (
        f"The limit of {dataset.max_new_tokens:,} new tokens cut off {share:.0%} of them. Raise "
        "max_new_tokens, or teach the model by SFT to end its replies."
    )


def _cause(
    means: Mapping[str, float], cut_off: float, worst: float | None, dataset: TokenizedDataset
) -> str:
    if cut_off > 0.5:
        return _too_short(cut_off, dataset)
    if means.get("train/invalid", 0) >= _NEARLY_ALL:
        return "The environment could not read them as actions. Teach their form by SFT first."
    if means.get("entropy", 1) < _NO_ENTROPY:
        return "The completions of a prompt are identical. Raise sampling.temperature."
    if _is(means, "train/reward", worst):
        columns = " Check answer_column and answer_match too." * dataset.task.checks_answers
        return (
            "It was always the lowest. Start from a model that is sometimes right, as after SFT, "
            f"or use easier prompts.{columns}"
        )
    return (
        "The reward must depend on the completion. If all had the best score, state its "
        "score_range."
    )
