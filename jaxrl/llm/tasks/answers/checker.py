"""Whether a reply gives an accepted answer."""

import functools
import re
from collections.abc import Collection, Sequence

from jaxrl.llm.tasks.answers import numbers, words
from jaxrl.llm.tasks.answers.marks import statement, without_exclamations, without_thoughts
from jaxrl.llm.tasks.answers.markup import plain
from jaxrl.llm.tasks.answers.quantities import Quantity, quantities, without_numbering


def final_answer(text: str) -> str:
    r"""What a text marks as its answer, or else all of it but its thoughts.

    The marks are `<answer>` tags, `\boxed{...}`, `####` and phrases such as `The answer is`.
    """
    said = statement(text)
    if said.place == "start":
        return words.first_sentence(without_exclamations(said).text)
    return said.text


def is_right(
    completion: str, accepted: Sequence[str], *, question: str = "", labels: Collection[str] = ()
) -> bool:
    """Whether the whole final answer of a completion is an accepted one. Nothing is executed.

    Args:
      completion: A model's reply.
      accepted: The right answers. Each may be a worked solution that marks its final answer.
      question: A calculation that is copied from it, such as `10/2`, is no answer.
      labels: All the answers of the task. A reply that spells one of them is taken for no other,
        so that `polish` is not `Polish`, nor `007` the number 7.
    """
    accepted = _as_texts(accepted)
    if any(completion.split() == x.split() for x in accepted):
        return True
    said, answers = statement(completion), [*map(_read, accepted)]
    if not any(re.search(r"\d!", answer) for answer, _ in answers):
        said = without_exclamations(said)
    given = functools.cache(lambda: numbers.final_number(said))
    for answer, number in answers:
        if number is None:
            written = words.spelling(said, answer)
        elif (found := given()) and numbers.is_same_number(found, number):
            is_echo = found.text != number.text and numbers.repeats_the_question(found, question)
            written = None if is_echo else found.text
        else:
            continue
        is_another = written in labels and written != answer and _read(written)[1] is None
        if written is not None and not is_another:
            return True
    return False


def has_answer(completion: str, accepted: Sequence[str]) -> bool:
    """Whether an accepted answer is anywhere in a completion but its thoughts, as a whole."""
    text = without_thoughts(completion)
    found = quantities(without_numbering(plain(text)))
    return is_right(completion, accepted) or any(
        any(numbers.is_same_number(x, number) for x in found)
        if number
        else words.occurs(text, answer)
        for answer, number in map(_read, _as_texts(accepted))
    )


def _as_texts(accepted: Sequence[str]) -> list[str]:
    """A lone answer is not to be taken for a list of its characters."""
    return [accepted] if isinstance(accepted, str) else [*map(str, accepted)]


@functools.lru_cache(maxsize=1024)
def _read(accepted: str) -> tuple[str, Quantity | None]:
    """The final answer, and the number that it is. Text after a phrase is kept to its end."""
    said, answer = statement(accepted), final_answer(accepted)
    if said.place == "start" and said.text.strip().removesuffix(".") != answer:
        answer = answer if numbers.as_number(answer) else said.text
    return answer, numbers.as_number(answer)
