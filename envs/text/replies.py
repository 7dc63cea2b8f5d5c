"""Reads numbers and arithmetic out of a model's text. Nothing in it is executed."""

import operator
import re
from fractions import Fraction

_NUMBER = re.compile(r"(?:(?<![\w)])-)?[0-9]{1,40}(?:\.[0-9]{1,40})?")
_THOUSANDS = re.compile(r"(?<=[0-9]),(?=[0-9]{3}(?![0-9]))")
_LIST_MARKER = re.compile(r"^[ \t]*(?:[0-9]+[.)]|-)[ \t]+(?=[0-9])", re.MULTILINE)
_ARITHMETIC = re.compile(r"[0-9(][0-9+\-*/() \t]*")
_SYMBOLS = str.maketrans("×x÷\N{MINUS SIGN}", "**/-")
_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_LONGEST_EXPRESSION = 200


def numbers(text: str, *, thousands: bool = False) -> list[Fraction]:
    """In order, without the markers of a list. With `thousands`, 1,234 is one number."""
    text = _LIST_MARKER.sub("", text.replace("\N{MINUS SIGN}", "-"))
    return [Fraction(x) for x in _NUMBER.findall(_THOUSANDS.sub("", text) if thousands else text)]


def expressions(text: str) -> list[tuple[Fraction, list[int]]]:
    """The value and the operands of each well-formed expression that has an operator."""
    found = []
    for stretch in _ARITHMETIC.findall(text.translate(_SYMBOLS)):
        if len(stretch) > _LONGEST_EXPRESSION:
            continue
        symbols = re.findall(r"[0-9]+|\S", stretch.rstrip("* \t"))
        operands, unread = [int(x) for x in symbols if x.isdecimal()], symbols[::-1]
        try:
            value = _chain(unread, "+-")
        except (ValueError, IndexError, ZeroDivisionError):
            continue
        if operands[1:] and not unread:
            found.append((value, operands))
    return found


def _chain(unread: list[str], operators: str) -> Fraction:
    """A sum of products, or a product of factors. The next symbol is the last of `unread`."""

    def operand() -> Fraction:
        return _chain(unread, "*/") if operators == "+-" else _factor(unread)

    value = operand()
    while unread and unread[-1] in operators:
        value = _OPERATIONS[unread.pop()](value, operand())
    return value


def _factor(unread: list[str]) -> Fraction:
    if (symbol := unread.pop()) != "(":
        return Fraction(int(symbol))
    value = _chain(unread, "+-")
    if unread.pop() != ")":
        raise ValueError("A bracket is left open.")
    return value
