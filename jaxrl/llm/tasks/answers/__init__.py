"""Finds the final answer in a model's text, and says whether it is right. Nothing is executed."""

import re
from collections.abc import Sequence

_MARKED = re.compile(r"####([^\n]*)|\\boxed\{([^{}]*)\}")


def final_answer(text: str) -> str:
    """What a worked solution marks as its answer, or else all of it."""
    return "".join([(text,), *_MARKED.findall(text)][-1]).strip()


def is_right(completion: str, accepted: Sequence[str]) -> bool:
    """Whether the final answer of a completion is one of those accepted."""
    return any(final_answer(completion).split() == final_answer(x).split() for x in accepted)
