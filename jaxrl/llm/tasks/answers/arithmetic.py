"""The value of a written expression, by a parser whose work is bounded. Nothing is executed."""

import math
import operator
import re
from fractions import Fraction

Value = Fraction | float
"""Exact, unless it has a root or π."""

SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
SCALES |= {"trillion": 10**12, "lakh": 10**5, "crore": 10**7, "k": 10**3, "bn": 10**9}

MIXED_NUMBER = r"\d++ \d++/\d++(?![.,]\d)"
NUMERAL = (
    r"(?:(?:[1-9]\d{0,2}(?:(?:,\d{3})++|(?: \d{3})++|(?:,\d\d){1,9},\d{3})(?!\d)|\d++)(?:\.\d++)?"
    r"|\.\d++)(?:[eE][-+]?\d++)?"
)

_SYMBOL = re.compile(rf"{MIXED_NUMBER}|{NUMERAL}|\\?[a-zA-Z]+|\S")
_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_BRACKETS = {"(": ")", "{": "}", "[": "]"}
_MOST_CHARACTERS, _MOST_SYMBOLS, _MOST_DIGITS, _LARGEST_FACTORIAL = 1000, 100, 3000, 1000


def value_of(expression: str) -> Value | None:
    """None if it is malformed, has an unknown in it, or is too long or too large."""
    if len(expression) > _MOST_CHARACTERS:
        return None
    unread = ["", *_SYMBOL.findall(expression)[::-1]]
    if len(unread) > _MOST_SYMBOLS:
        return None
    try:
        value = _sum(unread)
    except (ValueError, IndexError, ArithmeticError):
        return None
    is_finite = isinstance(value, Fraction) or math.isfinite(value)
    return value if unread == [""] and is_finite else None


def are_equal(first: Value, second: Value) -> bool:
    """Exactly, but a number whose decimals never end equals its rounding to six places or more."""
    endless = [x for x in (first, second) if isinstance(x, float) or 10**99 % x.denominator]
    gap, size = abs(Fraction(first) - Fraction(second)), abs(Fraction(first))
    if len(endless) == 1 and first % 1 and second % 1:
        return gap <= min(Fraction(1, 2 * 10**6), size / 10**5)
    return gap <= size / 10**14 if float in (type(first), type(second)) else not gap


def _sum(unread: list[str]) -> Value:
    """The next symbol is the last of `unread`."""
    value = _product(unread)
    while unread[-1] in ("+", "-"):
        value = _OPERATIONS[unread.pop()](value, _product(unread))
    return value


def _product(unread: list[str]) -> Value:
    value = _factor(unread)
    while unread[-1] in ("*", "/", "(") or unread[-1].startswith("\\"):
        sign = unread.pop() if unread[-1] in _OPERATIONS else "*"
        value = _OPERATIONS[sign](value, _factor(unread))
    return value


def _factor(unread: list[str]) -> Value:
    if unread[-1] in ("+", "-"):
        return -_factor(unread) if unread.pop() == "-" else _factor(unread)
    value = _atom(unread)
    if unread[-1] == "!":
        unread.pop()
        if value % 1 or value > _LARGEST_FACTORIAL:
            raise ValueError("It has no factorial that is worth computing.")
        value = Fraction(math.factorial(int(value)))
    if unread[-1] == "^":
        unread.pop()
        value = _power(value, _factor(unread))
    while unread[-1].lower() in SCALES:
        value *= SCALES[unread.pop().lower()]
    return value


def _atom(unread: list[str]) -> Value:
    if (symbol := unread.pop()) in _BRACKETS:
        value = _sum(unread)
        if unread.pop() != _BRACKETS[symbol]:
            raise ValueError("A bracket is left open.")
        return value
    if symbol == r"\frac":
        return _atom(unread) / _atom(unread)
    if symbol == r"\sqrt":
        degree = _atom(unread) if unread[-1] == "[" else Fraction(2)
        return _power(_atom(unread), 1 / degree)
    if symbol == r"\pi":
        return math.pi
    if "/" in symbol:
        whole, part = symbol.split()
        return int(whole) + Fraction(part)
    digits, _, exponent = symbol.replace(",", "").replace(" ", "").lower().partition("e")
    return Fraction(digits) * _power(Fraction(10), Fraction(exponent or 0))


def _power(base: Value, exponent: Value) -> Value:
    if isinstance(base, float) or isinstance(exponent, float) or exponent % 1:
        return math.pow(base, exponent)
    if abs(exponent) * math.log10(max(abs(base.numerator), base.denominator, 2)) > _MOST_DIGITS:
        raise OverflowError("The power is too large.")
    return base ** int(exponent)
