"""Compares a reply with an answer that is no number: a label, a choice, a formula or free text."""

import re

from jaxrl.llm.tasks.answers.marks import MAYBE, Statement
from jaxrl.llm.tasks.answers.markup import plain

_TOKEN = re.compile(r"\w+|\S")
_QUOTES, _STOPS = {'"', "'"}, {".", "!"}
_LEADS_IN = re.compile(
    r"(?:\A|(?:[:=→]|\b(?:is|are|was|be|it's|get|gives|as|so|thus|therefore|hence|choose),?)\s"
    r"|[:=]|[.!?]\s*\n|\w \w{3,}[.!?] )[\s\"']*\Z",
    re.IGNORECASE,
)
_DOUBTS = re.compile(rf"\b(?:not|never|neither|nor|either|cannot|{MAYBE})\b|n't\b", re.IGNORECASE)
_ENDS_AN_ANSWER = re.compile(
    r"(?:\" ?}|\", \"\w+\":|[\"']?(?:[.!]?[\"']?(?:\Z|\n)|[.!] |,? (?:because|since)\b))"
    rf"(?!\W*+{MAYBE})",
    re.IGNORECASE,
)
_LETTER = re.compile(r"\(?([A-J])\)?")
_OPENING_LETTER = re.compile(
    r"(?i:option |choice )?(?:[(\[]([A-Ja-j])[)\]]"
    r"|([A-J])(?=$|[.):,]| [-(]| (?:because|since|is)\b))",
    re.MULTILINE,
)
_OTHER_LETTER = re.compile(
    r"(?:^|\()([A-J])(?:[.):]|$)|\b([A-J])\)"
    rf"|(?:\A[),]*|(?i:{MAYBE}|and\b),?) \(?([A-J])\b(?! [a-z])",
    re.MULTILINE,
)
_VERDICTS = ("yes", "no", "true", "false")
_VERDICT = re.compile(rf"\b({'|'.join(_VERDICTS)})(?=$|[.,!:;]| -)", re.IGNORECASE | re.MULTILINE)
_REACH = 200


def spelling(said: Statement, answer: str) -> str | None:
    """How a statement writes the answer, or None if it gives another or hedges."""
    text, answer = _normal(said.text), _normal(answer)
    if (letter := _LETTER.fullmatch(answer)) and (opening := _OPENING_LETTER.match(text)):
        chosen, rest = opening[1] or opening[2], text[opening.end() :]
        others = {"".join(x) for x in _OTHER_LETTER.findall(rest)} - {chosen}
        is_denied = re.match(r" is (?:not|wrong|incorrect)", rest)
        return chosen if chosen.upper() == letter[1] and not others and not is_denied else None
    if answer.lower() in _VERDICTS and (opening := _VERDICT.match(text)):
        is_one = {x.lower() for x in _VERDICT.findall(text)} == {answer.lower()}
        return opening[1] if is_one else None
    for form in dict.fromkeys((answer, letter[1] if letter else answer)):
        for candidate in (text, _LETTER.sub(r"\1", text)) if letter else (text,):
            if found := _written(candidate, form, said.place):
                return found
    return None


def occurs(text: str, answer: str) -> bool:
    """Whether the answer's words and signs are anywhere in a text, in a row."""
    tokens, wanted = (" ".join(_TOKEN.findall(_normal(x).casefold())) for x in (text, answer))
    return bool(wanted) and f" {wanted} " in f" {tokens} "


def first_sentence(text: str) -> str:
    """Without its full stop."""
    return re.split(r"\.?\n|(?<![A-Z])(?<![A-Z][a-z])\. |\.\Z", text.strip(), maxsplit=1)[0]


def _normal(text: str) -> str:
    text = re.sub(r"([\^_])\{(\w+)\}", r"\1\2", plain(text))
    return re.sub(r"\\frac\{(\\?\w+)\}\{(\w+)\}", r"\1/\2", text)


def _written(text: str, answer: str, place: str) -> str | None:
    wanted = [x[0].casefold() for x in _trimmed(answer)]
    # A question mark that ends the answer may be left out, and none may be added.
    for words in (wanted, wanted[:-1]) if wanted[1:] and wanted[-1] == "?" else (wanted,):
        if place == "start":
            tokens = _trimmed(text)[: len(words)]
            if _spell(tokens, words) and _ENDS_AN_ANSWER.match(text, tokens[-1].end()):
                is_cut = "\n" in answer and re.match(r"\n.", text[tokens[-1].end() :])
                return None if is_cut else text[tokens[0].start() : tokens[-1].end()]
        part = first_sentence(text) if place == "start" else text
        is_hedged = re.match(rf"\W*+{MAYBE}", text[len(part) :], re.IGNORECASE)
        if _spell(tokens := _trimmed(part)[-len(words) :], words) and not is_hedged:
            lead = part[: tokens[0].start()]
            sentence = re.split(r"[.!?]\s", lead[-_REACH:])[-1]
            is_alone = not lead.strip("\"' ") or re.fullmatch(r"\w+ ?= ?", lead)
            is_led_in = place != "whole" and _LEADS_IN.search(lead[-_REACH:])
            if is_alone or (is_led_in and not _DOUBTS.search(sentence)):
                return part[tokens[0].start() : tokens[-1].end()]
    return None


def _spell(tokens: list[re.Match[str]], words: list[str]) -> bool:
    return bool(words) and [x[0].casefold() for x in tokens] == words


def _trimmed(text: str) -> list[re.Match[str]]:
    """Its words and signs, without the quotes around them or a full stop."""
    tokens = list(_TOKEN.finditer(text))
    while tokens[1:2] and tokens[-1][0] in _QUOTES | _STOPS:
        if tokens[-1][0] == "!" and tokens[-2][0].isdigit():
            break
        tokens.pop()
    return tokens[1:] if tokens[1:2] and tokens[0][0] in _QUOTES else tokens
