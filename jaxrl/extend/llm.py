"""What it takes to write a method for language models."""

from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.step_context import StepContext
from jaxrl.llm.training.trainer import LanguageTrainer

__all__ = ["LanguageTrainer", "StepContext", "TokenizedDataset"]
