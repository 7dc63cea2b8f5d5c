"""Which number a reply gives as its answer, and whether that is the right one."""

import re
from collections.abc import Sequence

from jaxrl.llm.tasks.answers.arithmetic import NUMERAL, are_equal
from jaxrl.llm.tasks.answers.marks import MAYBE, Statement
from jaxrl.llm.tasks.answers.markup import plain
from jaxrl.llm.tasks.answers.quantities import Quantity, quantities, without_numbering

_NAMED = r"(?:[^\W\d]\w{0,20} ?= ?)?"
_FILLER = re.compile(
    r"(?:\W|(?:about|approximately|around|exactly|roughly|just|simply|indeed|also|then|therefore"
    rf"|thus|equal to|a total of|that|the|either|between|USD|Rs)\b)*+{_NAMED}"
)
_CONTINUES = re.compile(r"(?:[ /]?[^\W\d]++){0,4}[ )]{0,2}(?:[-+*/]|\n?=)[ (]{0,2}")
_OR = re.compile(rf"(?: ?[^\W\d]++){{0,2}}?\W{{1,4}}{MAYBE}(?:[ ,][^\W\d]*+){{0,5}}[= ]*", re.I)
_NOT = re.compile(r"(?:\bnot|n't|\bcannot|\bnever|≠|!=)(?: be| equal(?: to)?)? ?\Z", re.IGNORECASE)
_BOUND = re.compile(r"(?:(?:more|less|fewer|greater) than|at (?:least|most)|over|under|up to) ")
_SMALLER_UNITS = {"hour": "minute", "minute": "second", "foot": "inch", "pound": "ounce"}
_SMALLER_UNITS |= {"dollar": "cent", "year": "month"}
_SAME_UNITS = (
    "meter m metre,kilometer km kilometre,centimeter cm centimetre,millimeter mm millimetre,"
    "gram g,kilogram kg,milligram mg,liter l litre,milliliter ml millilitre,second s sec,"
    "minute min,hour h hr,foot ft feet,inch inches,mile mi,pound lb,ounce oz,dollar usd"
)
_UNITS = {name: names.split()[0] for names in _SAME_UNITS.split(",") for name in names.split()}
_COUNTS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen twenty"
)
_COUNT = re.compile(rf"\A({_COUNTS.replace(' ', '|')})\.?\Z", re.IGNORECASE | re.ASCII)
_BOLD = re.compile(r"\*\*([^*\n]{1,60})\*\*(?:[^*=\n.]|\.\d){0,200}+\.?\Z")
_LONGEST_LINK = 80


def as_number(answer: str) -> Quantity | None:
    """A right answer that is one number, perhaps with a name and a unit. 007 is none."""
    found = quantities(plain(answer).removesuffix("."))
    if len(found) != 1 or (number := found[0]).value is None:
        return None
    is_code = re.search(r"(?<![\d.,eE+-])0\d|^[-+]0\d|\d \d{3}|\d[eE]\d{3}", number.text)
    has_only_a_unit = re.fullmatch(
        r"(?: [a-zA-Z]{1,2}\b|[ /]?[a-z]++){0,3}(?:\^.{1,3})?", number.after
    )
    return (
        number if re.fullmatch(_NAMED, number.before) and has_only_a_unit and not is_code else None
    )


def final_number(said: Statement) -> Quantity | None:
    """None if there is none, or if the reply offers several."""
    if said.place == "end":
        return _last_number(_in_digits(said.text))
    text = _in_digits(plain(said.text))
    if said.place == "whole":
        found = quantities(text)
        ends = [x for x in found if x is found[-1] or not _continues(x)]
        is_one = all(_agree(x, ends[0]) for x in ends[1:]) and not re.search(
            r"\b(not|or)\b\D*\Z", text
        )
        return ends[0] if ends and is_one and not _is_denied(ends[0]) else None
    found = quantities(without_numbering(text))
    if found and _FILLER.fullmatch(found[0].before):
        return _unless_hedged(found, _end_of_calculation(found, 0))
    if found and (_is_denied(found[0]) or _BOUND.fullmatch(found[0].before)):
        return None
    return _last_number(said.context)


def is_same_number(given: Quantity, right: Quantity) -> bool:
    """50% is both 50 and 0.5. Units count only if both have one."""
    units, wanted = (
        [_unit(word) for word in x.unit if word not in ("square", "sq", "cubic")]
        for x in (given, right)
    )
    return _agree(given, right) and not (units and wanted and wanted[0] not in units)


def repeats_the_question(given: Quantity, question: str) -> bool:
    """Whether it is a calculation that was asked for, such as 10/2, and not its result."""
    if re.fullmatch(rf"[-+]?{NUMERAL}%?", given.text):
        return False
    return any(
        x.numerals == given.numerals and _agree(x, given) for x in quantities(plain(question))
    )


def is_hedged(first: Quantity, second: Quantity) -> bool:
    """Whether two neighbours are alternatives, the ends of a range, or parts of one answer."""
    link = first.after
    if len(link) > _LONGEST_LINK or _agree(first, second):
        return False
    units = [_unit(x.unit[0]) if x.unit else "" for x in (first, second)]
    if _OR.fullmatch(link):  # In other units it is the same answer again.
        return not all(units) or units[0] == units[1]
    if link == " to ":
        return not first.before.endswith("from ")
    if _SMALLER_UNITS.get(units[0]) == units[1]:
        return bool(re.fullmatch(r" ?\w+,? (?:and )?", link))
    if units[0]:
        return units[0] == units[1] and bool(re.fullmatch(r" ?\w+, (?:and )?", link))
    is_listed = link in (" ", ", ", "; ") and not units[1] and not _is_an_aside(second)
    return is_listed or link in (" and ", ", and ")


def _in_digits(text: str) -> str:
    """A number in words counts only if it stands alone."""
    return _COUNT.sub(lambda x: str(_COUNTS.split().index(x[1].lower())), text)


def _last_number(text: str) -> Quantity | None:
    # A box that was cut off may have had more digits to come.
    text = re.sub(r"\\boxed\{[^{}]*+\Z", "", text).strip()
    found = quantities(without_numbering(plain(text)))
    places = [k for k, x in enumerate(found) if not (_is_denied(x) or (k and _is_an_aside(x)))]
    if bold := _BOLD.search(text[-300:]):
        stressed = [x.text for x in quantities(plain(bold[1]))]
        places = [k for k in places if [found[k].text] == stressed] or places
    return _unless_hedged(found, places[-1]) if places else None


def _end_of_calculation(found: Sequence[Quantity], place: int) -> int:
    while place + 1 < len(found) and _continues(found[place]):
        place += 1
    return place


def _continues(quantity: Quantity) -> bool:
    return bool(_CONTINUES.fullmatch(quantity.after))


def _unless_hedged(found: Sequence[Quantity], place: int) -> Quantity | None:
    near = found[max(place - 1, 0) : place + 2]
    is_unfinished = found[place].after.strip() == "="
    return None if is_unfinished or any(map(is_hedged, near, near[1:])) else found[place]


def _is_denied(quantity: Quantity) -> bool:
    return bool(_NOT.search(quantity.before[-_LONGEST_LINK:]))


def _is_an_aside(quantity: Quantity) -> bool:
    """As in `18 (9 * 2)`."""
    is_bracketed = quantity.text[0] + quantity.text[-1] == "()" and len(quantity.numerals) > 1
    return is_bracketed and bool(re.fullmatch(r"(?: [a-z]+){0,3} ", quantity.before))


def _agree(first: Quantity, second: Quantity) -> bool:
    if first.is_percentage < second.is_percentage:
        first, second = second, first
    if (x := first.value) is None or (y := second.value) is None:
        return False
    return are_equal(x, y) or (first.is_percentage > second.is_percentage and are_equal(x / 100, y))


def _unit(word: str) -> str:
    singular = word.removesuffix("s")
    return _UNITS.get(word) or _UNITS.get(singular, singular)
