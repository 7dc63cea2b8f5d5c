"""Finds where a text says that its answer is."""

import dataclasses
import re
from typing import Literal

MAX_CHARACTERS = 100_000

_THOUGHT = "(?:think|thinking|thought|reasoning)"
_THOUGHT_ENDS, _THOUGHT_STARTS = re.compile(f"</{_THOUGHT}>"), re.compile(f"<{_THOUGHT}>")
_TAG = re.compile(r"<answer>((?:(?!</?answer>).)*+)</answer>", re.DOTALL | re.IGNORECASE)
_BRACE = re.compile(r"\\(?:boxed|fbox)\s{0,9}\{|\\[{}]|[{}]")
_HASHES = re.compile(r"(?<![#\w])#### *+(?!#)(\S[^\n]*+)")
_NUMBER_FIRST = re.compile(r"[^\w\n]{0,9}\d(?!\d?[.)] +\W{0,3}\w)")
_PHRASE = re.compile(
    r"\b(final )?answer(?: (?:to|for) [^\n.:=]{1,60}?)?[*_\"} ]{0,4}"
    r"(?:(?:is|was|(?:would|will|should|must) be)\b(?:[*_ ]{0,4}:)?|[:=\n])"
    r"(?:[*_]{1,3}(?=\s)|\})?\s*+",
    re.IGNORECASE,
)
_GAP = r"[^\w\n]{0,9}"
MAYBE = r"(?:or|maybe|perhaps|possibly|alternatively|else)\b"
_BETWEEN_ALTERNATIVES = re.compile(
    rf"(?:\W|\\[a-z]+|and\b|{MAYBE})*+|[^\d\n.]*\bor\b[^\d\n.]*|\W*+{MAYBE}[^\d\n.]*", re.IGNORECASE
)
_OR_AFTER = re.compile(rf"(?:{_GAP}{MAYBE}){{1,3}} ([^\n]{{1,80}}?)(?:\.?$|\.\s)", re.I | re.M)
_OR_BEFORE = re.compile(rf"(\S*\d\S*) or(?: {MAYBE})?{_GAP}\Z")
_NOT_BEFORE = re.compile(r"(?:\bnot|n't)(?: be)? [$\\(\[* ]{0,9}\Z")
# It follows a number, and neither more of a formula nor the delimiter that closes one follows it.
_EXCLAMATION = re.compile(
    r"(\d[*_$)}\]\\]{0,6})!++(?=[*_\"']{0,4}"
    r"(?:\s*+\Z|<| *+\r?\n(?! *+(?:\$\$|\\[\])]|\\end))| ++[^-+*/^=×·÷$\\({\[)}\]\sa-z\d]))"
)
_AFTER_A_FACTORIAL = re.compile(r"\d![^a-zA-Z\n=]*+\Z")
_REACH = 100


@dataclasses.dataclass(frozen=True, kw_only=True)
class Statement:
    """The part of a text that holds its final answer."""

    text: str
    place: Literal["whole", "start", "end"]
    """Where in it the answer is: it fills a box, starts what follows a phrase, and ends prose."""
    context: str = ""
    """The text to read instead, if it turns out that a phrase is followed by no answer."""
    is_prose: bool = False


def without_thoughts(text: str) -> str:
    """What follows the last thought. One that was never closed has no answer in it."""
    text = _THOUGHT_STARTS.split(_THOUGHT_ENDS.split(text)[-1], maxsplit=1)[0]
    if len(text) > MAX_CHARACTERS:  # The cut must not make a shorter word or number.
        return "".join(text[-MAX_CHARACTERS:].split(maxsplit=1)[1:])
    return text


def statement(text: str) -> Statement:
    """The last tag is searched, or else all: for a box or `####`, and then for `answer is`."""
    text = without_thoughts(text)
    if tags := list(_TAG.finditer(text)):
        is_hedged = tags[1:] and re.fullmatch(
            rf"\W*+{MAYBE}\W*", text[tags[-2].end() : tags[-1].start()]
        )
        text = " or ".join(tag[1] for tag in tags[-2 if is_hedged else -1 :])
    found = {at: Statement(text=x, place="whole") for at, x in boxes(text).items()}
    for mark in _HASHES.finditer(text):
        # Markdown's headings have the same mark.
        is_last = not text[mark.end() : mark.end() + _REACH].strip()
        if (is_last or _NUMBER_FIRST.match(mark[1])) and "\\boxed" not in mark[1]:
            found[mark.end()] = Statement(text=mark[1], place="start", context=text)
    phrases = [x for x in _PHRASE.finditer(text) if x.end() < len(text)]
    if found:
        # Only a later final answer that is a number overrules a mark.
        last = max(found)
        phrases = [x for x in phrases if x[1] and x.start() > last]
        if not (phrases := [x for x in phrases if _NUMBER_FIRST.match(text, x.end())]):
            return found[last]
    if not phrases:
        has_words = re.search(r"(?<![\\\w])[^\W\d_]{2}", text)
        return Statement(text=text.strip(), place="end", is_prose=bool(has_words))
    direct = [x for x in phrases if x[1] or _NUMBER_FIRST.match(text, x.end())]
    start = (direct or phrases)[-1].end()
    return Statement(text=text[start:], place="start", context=text, is_prose=True)


def without_exclamations(said: Statement) -> Statement:
    """With a full stop for each `!` that ends a sentence of prose, and so is no factorial."""

    def stop(mark: re.Match[str]) -> str:
        before = mark.string[max(mark.start() - _REACH, 0) : mark.start()]
        may_be_one = said.is_prose or mark[1][-1] in "*_$"
        return f"{mark[1]}." if may_be_one and not _AFTER_A_FACTORIAL.search(before) else mark[0]

    text, context = (_EXCLAMATION.sub(stop, x) for x in (said.text, said.context))
    return dataclasses.replace(said, text=text, context=context)


def boxes(text: str) -> dict[int, str]:
    """What each complete box holds, by where that starts. Its alternatives are joined to it."""
    groups: list[list[tuple[int, int, int]]] = []
    for span in _box_spans(text):
        link = text[groups[-1][-1][2] + 1 : span[0]] if groups else None
        if link is not None and len(link) < _REACH and _BETWEEN_ALTERNATIVES.fullmatch(link):
            groups[-1].append(span)
        else:
            groups.append([span])
    found = {}
    for group in groups:
        held = ", ".join(dict.fromkeys(text[start:end].strip() for _, start, end in group))
        before, end = text[max(group[0][0] - _REACH, 0) : group[0][0]], group[-1][2] + 1
        others = _OR_BEFORE.search(before), _OR_AFTER.match(text[end : end + _REACH])
        held = " or ".join([held, *(x[1] for x in others if x)])
        found[group[0][1]] = f"not {held}" if _NOT_BEFORE.search(before) else held
    return found


def _box_spans(text: str) -> list[tuple[int, int, int]]:
    """Where each starts, and its content starts and ends. Of nested ones, the innermost."""
    spans: list[tuple[int, int, int]] = []
    opened: list[re.Match[str]] = []
    for brace in _BRACE.finditer(text):
        if brace[0] in ("\\{", "\\}"):
            continue
        if brace[0] != "}":
            opened.append(brace)
        elif opened and (box := opened.pop())[0] != "{":
            is_innermost = not spans or spans[-1][0] < box.start()
            # An empty one repeats the instruction to use a box.
            if is_innermost and text[box.end() : brace.start()].strip(". "):
                spans.append((box.start(), box.end(), brace.start()))
    return spans
