"""The registered changes to GRPO, which `+` combines: `--algo=dopr+pmd_mean`."""

from collections.abc import Callable

from jaxrl import llm
from jaxrl.errors import ConfigError, unknown_name
from jaxrl.llm.training.grpo import SEAMS

_STALE_UPDATES, _REPEATED_UPDATES = 16, 4


def _dopr(grpo: llm.GRPO) -> llm.GRPO:
    return grpo.replace(scheduler=llm.DoPR(), group_size=16)


def _pmd(grpo: llm.GRPO, advantage: llm.Advantage) -> llm.GRPO:
    """With one update for each rollout, PMD would be plain RLOO."""
    updates = {"batch_size": _STALE_UPDATES * grpo.batch_size, "num_minibatches": _STALE_UPDATES}
    if isinstance(grpo.scheduler, llm.DoPR):
        updates = {"num_epochs": _REPEATED_UPDATES}
    return grpo.replace(advantage=advantage, loss=llm.PMDLoss(), **updates)


# In the order of the parts that they replace, which is the order in which they are applied.
METHODS: dict[str, Callable[[llm.GRPO], llm.GRPO]] = {
    "dopr": _dopr,
    "pmd_mean": lambda x: _pmd(x, llm.GroupAdvantage(standardize=False, leave_one_out=True)),
    "pmd_part": lambda x: _pmd(x, llm.PartitionAdvantage()),
}


def with_methods(grpo: llm.GRPO, name: str) -> llm.GRPO:
    """Refuses two that replace the same part."""
    names, owners = name.split("+"), dict[str, str]()
    for one in names:
        if one not in METHODS:
            raise unknown_name("method that combines", one, METHODS)
        alone = METHODS[one](grpo)
        for seam in (x for x in SEAMS if getattr(alone, x) != getattr(grpo, x)):
            if seam in owners:
                raise ConfigError(f"{owners[seam]} and {one} both replace GRPO's {seam}.")
            owners[seam] = one
    for one in filter(names.__contains__, METHODS):
        grpo = METHODS[one](grpo)
    return grpo
