"""Turns the many spellings of LaTeX, Markdown and Unicode into one."""

import re
import unicodedata
from collections.abc import Callable

_Rule = tuple[str, str | Callable[[re.Match[str]], str]]

_SIGNS = str.maketrans(
    dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{HYPHEN}\N{NON-BREAKING HYPHEN}", "-")
    | dict.fromkeys("\N{FRACTION SLASH}\N{DIVISION SLASH}÷", "/")
    | dict.fromkeys("\N{LEFT SINGLE QUOTATION MARK}\N{RIGHT SINGLE QUOTATION MARK}", "'")
    | dict.fromkeys("“”", '"')
    | dict.fromkeys("×·⋅", r"\times ")
    | {"√": r"\sqrt ", "π": r"\pi ", "∞": r"\infty ", "≈": "=", "。": ".", "\r": ""}
)
_COMMANDS = {
    **dict.fromkeys(("left", "right", "displaystyle", "big", "Big", "bigl", "bigr"), ""),
    **dict.fromkeys(("quad", "qquad", "therefore"), " "),
    **dict.fromkeys(("Rightarrow", "implies", "rightarrow", "to"), "→"),
    **dict.fromkeys(("times", "cdot"), "*"),
    **dict.fromkeys(("dfrac", "tfrac", "cfrac"), r"\frac"),
    **dict(zip(("div", "approx", "pm", "lt", "gt"), "/=±<>", strict=True)),
    **dict(zip(("le", "leq", "ge", "geq", "ne", "neq"), "≤≤≥≥≠≠", strict=True)),
    **dict.fromkeys(("dots", "ldots"), "..."),
}
_OPERATORS = {"plus": "+", "minus": "-", "times": "*", "x": "*", "divided by": "/", "over": "/"}
_OPERATORS |= {"multiplied by": "*", "to the power of": "^"}
_STYLED = r"\\(?:text(?:bf|it|rm|tt|normal)?|math(?:bf|it|rm)|mbox|boxed|fbox) ?\{([^{}]*+)\}"


def _compiled(*rules: _Rule) -> list[tuple[re.Pattern[str], str | Callable[[re.Match[str]], str]]]:
    return [(re.compile(pattern, re.MULTILINE), new) for pattern, new in rules]


# These come before Unicode's normal form, which would turn both 2⁵ and 2½ into other numbers.
_UNICODE = _compiled(
    ("[⁺⁻]?[⁰¹²³⁴-⁹]+", r"^{\g<0>}"),
    ("[₀-₉]+", r"_{\g<0>}"),
    (r"(?<=\d)[¼-¾⅐-⅞]", r" \g<0>"),
)
_RULES = _compiled(
    (r"<<[-+*/=().,\d ]{3,100}>>", ""),  # A note for a calculator, as in GSM8K's solutions.
    (r"\\\\|\\(?:begin|end)\{[a-z]+\*?\}|```[a-z]*$", "\n"),
    (r"(?<=\d)\\[,;: ] ?(?=\d{3}(?!\d))", ","),
    (r"\{([,.])\} ?", r"\1"),
    (r"\\! ?|\\[()\[\]]|\\?[$€£¥₹]|`", ""),
    (r"\\[,;: ]|~|&(?==)|(?<==)&", " "),
    (r"\\([%_#&])", r"\1"),
    (r"[^\S\n]+", " "),
    (r"(?<=[\d)])(?:\*\*| \*\* )(?=-?[\d(])", "^"),
    # An asterisk multiplies if it has an operand on each side, and else it is emphasis.
    (r"((?<=[\w)}%])\*(?=[\w(\\]|[-.]\d)|(?<=\S) \* )|\*+", r"\1"),
    (r"(?<!\w)_{1,2}([^_\n]{1,200})_{1,2}(?!\w)", r"\1"),
    (r"\^ ?(?:\\circ|\{\\circ\})|\\degree|°", " degrees "),
    *[(rf"(?<=\d)(?={_STYLED})(?!\\\w+ ?\{{[,.]\}})", " "), (_STYLED, r"\1"), (_STYLED, r"\1")],
    (r"\\([a-zA-Z]+)", lambda x: _COMMANDS.get(x[1], x[0])),
    (r" {2,}", " "),
    (r"^ | $", ""),
    (r"\\frac ?(\d|\{[^{}]*+\}) ?(\d|\{[^{}]*+\})", lambda x: _fraction(x[1], x[2])),
    (r"(?<=\d) ?\\frac\{(\d+)\}\{(\d+)\}", r" \1/\2"),
    (r"(?<=\d) and (?:a|one)[ -]half\b", " 1/2"),
    (r"(?<=\d) and (?=\d{1,3}/\d)", " "),
    (rf"(?<=[\d)]) ?({'|'.join(_OPERATORS)}) ?(?=[\d(])", lambda x: f" {_OPERATORS[x[1]]} "),
    (r"\b(?:[Nn]egative|[Mm]inus) (?=\.?\d)", "-"),
    (r"\bsqrt(?<!\\sqrt)(?=\()", r"\\sqrt"),
    (r"(?:(?<=\d)|(?<=\d[ *]))pi\b", r"\\pi"),
    (r"(?<=\d) ?\* ?10\^(?:\{([-+]?\d+)\}|\(([-+]?\d+)\)|([-+]?\d+))", r"e\1\2\3"),
    (r"(?<=\d) ?(?:per ?cent|pct)\b|(?<=\d) %(?! ?\d)", "%"),
)


def plain(text: str) -> str:
    r"""Without styles, currencies or the delimiters of maths. `\frac`, `\sqrt` and `\pi` stay."""
    if not text.isascii():
        for pattern, new in _UNICODE:
            text = pattern.sub(new, text)
        text = unicodedata.normalize("NFKC", text)
    text = text.translate(_SIGNS)
    for pattern, new in _RULES:
        text = pattern.sub(new, text)
    return text.strip()


def _fraction(*parts: str) -> str:
    return "\\frac{{{}}}{{{}}}".format(*(part.strip("{ }") for part in parts))
