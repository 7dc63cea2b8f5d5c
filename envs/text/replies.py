"""Reads the answers that are lists of numbers, or expressions, out of a model's text."""

import re
from collections.abc import Callable
from typing import TypeVar

from jaxrl.llm.tasks.answers.arithmetic import Value
from jaxrl.llm.tasks.answers.marks import MAYBE, statement, without_thoughts
from jaxrl.llm.tasks.answers.markup import plain
from jaxrl.llm.tasks.answers.quantities import quantities, without_numbering

_Answer = TypeVar("_Answer")

_BETWEEN_ITEMS = re.compile(r"(?<=\d)[ -](?=\d)|[<≤\[\]]|->")
_FOUR_OPERATIONS = re.compile(r"(?:\\frac|[0-9]++(?! [0-9])|[-+*/(){}\[\] ])++")
_HEDGE = re.compile(rf"\d\W{{1,9}}{MAYBE}\D{{1,20}}\d|(?:\bnot|n't) \W{{0,3}}\d[^a-z\n]*+\Z", re.I)


def all_of(reply: str) -> str:
    """Its plain text, without thoughts."""
    return without_numbering(plain(without_thoughts(reply)))


def final(reply: str, read: Callable[[str], list[_Answer]]) -> list[_Answer]:
    """The answers that `read` finds in what a reply marks, or else in all of it. The last counts.

    There are none if it hedges: with `or`, with `not`, or with several answers in boxes.
    """
    said = statement(reply)
    text = said.text.split("\n\n")[0] if said.place == "start" else said.text
    found = read(text := without_numbering(plain(text)))
    if said.place == "whole" and any(x != found[0] for x in found):
        return []
    if not found:  # What is marked may be a remark, or only the value of an expression.
        found = read(text := all_of(reply))
    return [] if _HEDGE.search(text.rpartition("\n\n")[2]) else found


def numbers(text: str) -> list[Value | None]:
    """The items of the lists in a plain text. An expression that is not worked out is None."""
    if not re.search(r"\d[,;]? \d|\d\n\d", text) or re.search(r"\d,\d{1,2}\b|\d{4},\d", text):
        text = text.replace(",", ";")  # Nothing else separates the items, so these do.
    return [x.value for x in quantities(_BETWEEN_ITEMS.sub(" ; ", text))]


def expressions(text: str) -> list[tuple[Value | None, list[int]]]:
    """The value and the sorted operands of each calculation in a plain text.

    The steps that work one out, as in `2 + 4 * 3 = 2 + 12`, are none. Its value is None unless it
    is well formed, of whole numbers and the four operations.
    """
    found: list[tuple[Value | None, list[int]]] = []
    is_working = False
    for x in quantities(text):
        is_working = is_working and x.before.strip() == "="
        if x.numerals[1:] and not is_working:
            value = x.result if _FOUR_OPERATIONS.fullmatch(x.text) else None
            operands = [] if value is None else re.findall("[0-9]+", x.text)
            found.append((value, sorted(map(int, operands))))
            is_working = True
    return found
