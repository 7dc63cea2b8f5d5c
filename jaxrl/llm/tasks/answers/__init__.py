"""Finds the final answer in a model's text, and says whether it is right. Nothing is executed."""

from jaxrl.llm.tasks.answers.checker import final_answer, has_answer, is_right

__all__ = ["final_answer", "has_answer", "is_right"]
