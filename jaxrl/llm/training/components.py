"""What the six parts of GRPO have in common."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import jax

from jaxrl.core.config import Config
from jaxrl.core.metrics import Metrics
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.rows import Rows

if TYPE_CHECKING:
    from jaxrl.llm.training.step_context import StepContext

# Methods that have a name of their own when these others come together.
COMPOUNDS = {
    "gas": ("curriculum", "asynchronous"),
    "sampo": ("group_filter", "multi_turn", "step_advantage", "sequence_clip"),
    "pmd_part": ("pmd_part", "pmd_mean"),
}


class Component(Config):
    """One that can be replaced. None of these methods has to be."""

    method: ClassVar[str | None] = None
    """The name that it gives to runs, if it makes GRPO another method."""
    compounds: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """Other names for runs, each with the `method`s that it stands for when they come together."""
    score_metric: ClassVar[str | None] = None
    """One of its own, to lead reports."""
    shares_prompts: ClassVar[bool] = True
    """Whether it leaves each prompt with one whole group of rows."""

    @property
    def needs_reference(self) -> bool:
        """Whether it reads `workshop.start`, or as a loss `rows.reference_log_probs`."""
        return False

    def needs_host(self, corpus: TokenizedDataset) -> bool:
        """Whether it runs Python, so that the trainer cannot be compiled whole."""
        return False

    def sources(self) -> list[dict[str, Any]]:
        """The outside files that its own options name, as for `Algorithm.sources`."""
        return []

    def check_within(self, grpo: Any) -> None:
        """Raises `ConfigError` if it makes no sense beside the other parts and options."""

    def check(self, corpus: TokenizedDataset, grpo: Any) -> None:
        """Raises `ConfigError` if it cannot serve this task."""

    def describe(self, rows: Rows) -> Metrics:
        """What to log of the rows that an iteration learnt from."""
        return {}

    def warnings(self, logged: Mapping[str, float]) -> dict[str, str]:
        """What a run's logged metrics show to be wrong with its options, by option."""
        return {}

    def evaluate(self, key: jax.Array, workshop: "StepContext") -> Metrics:
        """What to add to each evaluation. The names start with `eval/`."""
        return {}
