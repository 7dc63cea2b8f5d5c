"""Finds the numbers and expressions in a text, each of them whole."""

import dataclasses
import functools
import re

from jaxrl.llm.tasks.answers.arithmetic import MIXED_NUMBER, NUMERAL, SCALES, Value, value_of

_SCALE = rf"(?i: ?(?:{'|'.join(SCALES)})\b(?!/))"
_OPERAND = rf"(?:{MIXED_NUMBER}|{NUMERAL}{_SCALE}{{0,3}}|\\[a-zA-Z]++)"
_OPENING, _CLOSING = r"(?:[-+]?[({\[] ?){0,50}+[-+]?", r"(?: ?[)}\]]|!){0,50}+"
# An operator, a sign that makes a time or a version, or nothing, as in 2\pi and \frac{1}{2}.
_JOINT = r"(?:%? ?[-+*/^] ?|[:.,_]| ?(?=\\)|(?<=[a-z}]) (?=\{)|(?<=\\sqrt) |(?=[({\[])|(?<=[a-z]))"
_QUANTITY = re.compile(
    rf"(?:^- )?{_OPENING}{_OPERAND}{_CLOSING}(?:{_JOINT}{_OPENING}{_OPERAND}{_CLOSING})*+%?"
)
# A word runs into the digits, or they are the power of a unit.
_IN_A_NAME = re.compile(r"(?:[a-zA-Z]\d|[a-zA-Z]{2}-|(?:[a-zA-Z]{2}|[\d/] ?[ms])\^.)\Z")
_AFTER_AN_OPERATOR = re.compile(
    r"(?:[-+*/^_±<≤≥]|(?<![-=a-z])>|\\[a-zA-Z]+|\b(?:log|ln|sin|cos|tan|root of)) ?\Z|[)}]\Z"
)
_BEFORE_AN_OPERATOR = re.compile(
    r" ?[-+*/^=] ?(?:\Z|[(\\]|[a-gi-ln-rt-z]\b)| ?[\^±≤≥]| ?<(?![/|]|[a-z]{2})|[({]|\.\.\.\d"
    r"|(?![mgshlpLFCVWNJA])[a-zA-Z]\b| [inxyz]\.?\Z"
    r"|[ -](?:squared|cubed|factorial|halves|(?:third|fourth|fifth|tenth|hundredth)s)\b"
)
_UNIT = re.compile(r"(?:[ -]?[^\W\d_]+\b){0,3}")
_NOT_A_UNIT = re.compile(r"\b(?:a[st]|and|are|because|but|for|i[fns]|o[fnr]|since|so|to|which)\b.*")
_IS_ONE_TERM = re.compile(r"[-+]?(?:[^-+*/()]|(?<=[\^eE{(])[-+]|[()](?<!\d\()(?<!\)\())*+")
_ITEM = re.compile(r"^(?:#+ )?(?:(\d{1,2})[.)](?: |$)|[-•+>] )|\b(?:Step|Row) \d+\b", re.MULTILINE)
_CONTEXT = 40


@dataclasses.dataclass(frozen=True, kw_only=True)
class Quantity:
    """A number, or all of an expression, with the text between it and its neighbours."""

    text: str
    before: str
    after: str

    @functools.cached_property
    def result(self) -> Value | None:
        """What it comes to, or None if that is unknown or it is a piece of something longer."""
        is_argument = self.text[0] in "([{" and self.before[-1:].isalpha()
        if is_argument or _AFTER_AN_OPERATOR.search(self.before[-_CONTEXT:]):
            return None
        if _BEFORE_AN_OPERATOR.match(self.after) and self.after.strip() != "=":
            return None
        return value_of(self.text.removesuffix("%"))

    @property
    def value(self) -> Value | None:
        """The result, unless it is a sum or a product that is yet to be worked out."""
        is_one_term = _IS_ONE_TERM.fullmatch(self.text.replace("/", "", 1))
        return self.result if is_one_term or isinstance(self.result, float) else None

    @property
    def is_percentage(self) -> bool:
        return self.text.endswith("%")

    @property
    def unit(self) -> list[str]:
        """The few words that follow it."""
        words = _UNIT.match(self.after[:_CONTEXT])
        return _NOT_A_UNIT.sub("", words[0].lower()).replace("-", " ").split() if words else []

    @property
    def numerals(self) -> list[str]:
        return re.findall(NUMERAL, self.text)


def quantities(text: str) -> list[Quantity]:
    """Those of a plain text, in order. The digits of a name or a unit, as in H2O, are none."""
    spans = []
    for match in _QUANTITY.finditer(text):
        start, end = _without_stray_brackets(match)
        before = text[max(start - 4, 0) : start]
        if text[start] == "." and before[-1:].isalpha():  # A full stop with no space after it.
            spans.append((start + 1, end))
        elif re.search(r"\d|\\pi", match[0]) and not _IN_A_NAME.search(before + text[start]):
            spans.append((start + (text[start] in "-+" and before[-1:].isalnum()), end))
    edges = [(0, 0), *spans, (len(text), 0)]
    return [
        Quantity(text=text[start:end], before=text[last:start], after=text[end:following])
        for (_, last), (start, end), (following, _) in zip(edges, spans, edges[2:], strict=False)
    ]


def without_numbering(text: str) -> str:
    """A plain text without its bullets and the numbers of its steps, which count up from 1."""
    counted = {0} if len(re.findall(r"\d+", text)) > 1 else set()

    def removed(item: re.Match[str]) -> str:
        if item[1]:
            if int(item[1]) - 1 not in counted or (item[1] == "1" and item.end() == len(text)):
                return item[0]
            counted.add(int(item[1]))
        return ""

    return _ITEM.sub(removed, text)


def _without_stray_brackets(match: re.Match[str]) -> tuple[int, int]:
    """Those of the prose, as in `(5 apples)`. An expression that lacks one stays malformed."""
    text, (start, end) = match[0], match.span()
    surplus = sum(map(text.count, "([{")) - sum(map(text.count, ")]}"))
    if re.search(r"\d ?[-+*]", text):
        return start, end
    if surplus > 0 and text[0] in "([":
        return start + 1 + text.startswith(" ", 1), end
    return start, end - (surplus < 0 and text[-1] in ")]")
