"""Writes a paper's table as LaTeX or Markdown. Users' text stays text in both."""

import re
import unicodedata

from jaxrl.reporting.paper_table import FAULTS, UNEQUAL, Cell, PaperTable
from jaxrl.reporting.rounding import Rounded

_NOT_RUN = "\N{EN DASH}"


def _greek(letter: str) -> str:
    name = unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")
    return name.capitalize() if letter.isupper() else name


_MATH = {letter: _greek(letter) for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"} | {
    "±": "pm",
    "×": "times",
    "≤": "leq",
    "≥": "geq",
    "≈": "approx",
    "≠": "neq",
    "∞": "infty",
    "↓": "downarrow",
    "↑": "uparrow",
    "→": "rightarrow",
    "ϵ": "epsilon",
    FAULTS: "dagger",
    UNEQUAL: "ddagger",
}
_LATEX = str.maketrans(
    {x: f"\\{x}" for x in "#$%&_{}"}
    # After the end of a row, these would be taken for its options.
    | {x: f"{{{x}}}" for x in "[]*"}
    | {x: rf"\ensuremath{{\{name}}}" for x, name in _MATH.items()}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",  # The default text font has none.
        "\N{MINUS SIGN}": r"\ensuremath{-}",
    }
)
_LIGATURE = re.compile(r"([-,'])(?=\1)")
_MARKDOWN = str.maketrans(
    {x: f"\\{x}" for x in "\\`*_[]{}#!"}
    # Not every dialect lets a backslash escape these.
    | {x: f"&#{ord(x)};" for x in "|~$^@"}
    | {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
)
_START_OF_A_LINK_OR_EMOJI = re.compile(r":(?=\S)|(?<=www)\.", re.IGNORECASE)


def latex_text(text: str) -> str:
    """What typesets as this text. pdfLaTeX still lacks most scripts but Latin and Greek."""
    return _LIGATURE.sub(r"\1{}", _one_line(text).translate(_LATEX))


def markdown_text(text: str) -> str:
    """What reads as this text, anywhere but at the start of a line."""
    escaped = _one_line(text).translate(_MARKDOWN)
    return _START_OF_A_LINK_OR_EMOJI.sub(lambda found: f"&#{ord(found[0])};", escaped)


def as_latex(table: PaperTable) -> str:
    """A tabular and its notes, to `\\input` in a table environment. It needs no package."""
    rows = [list(map(latex_text, table.headings))]
    rows += [[latex_text(name), *map(_latex_cell, cells)] for name, cells in table.rows]
    header, *body = (" & ".join(row) + r" \\" for row in rows)
    rules = (rf"\providecommand{{\{x}rule}}{{\hline}}" for x in ("top", "mid", "bottom"))
    lines = [
        r"% Written by jaxrl report. Put \input{...} of this file in a table environment.",
        "{% With booktabs it has that package's rules. With graphicx it shrinks to fit the line.",
        "".join(rules) + "%",
        rf"\sbox0{{\begin{{tabular}}{{l{'r' * (len(table.headings) - 1)}}}",
        *(r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}}%",
        r"\ifdefined\resizebox\ifdim\wd0>\linewidth",
        r"\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi",
        r"\noindent\usebox0\par}",
        r"\smallskip{\footnotesize\raggedright",
        *map(latex_text, table.notes),
        r"\par}",
    ]
    return "\n".join(lines) + "\n"


def as_markdown(table: PaperTable) -> str:
    """A pipe table, and its notes as a list."""
    rows = [list(map(markdown_text, table.headings)), ["---"] + ["---:"] * len(table.headings[1:])]
    rows += [[markdown_text(name), *map(_markdown_cell, cells)] for name, cells in table.rows]
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([*lines, "", *(f"- {markdown_text(note)}" for note in table.notes)]) + "\n"


def _one_line(text: str) -> str:
    return "".join(x if x.isprintable() else " " for x in text).strip()


def _latex_cell(cell: Cell | str | None) -> str:
    if isinstance(cell, str):
        return latex_text(cell)
    if cell is None or cell.number is None:
        return "--" + (latex_text(f" {cell.mark}").rstrip() if cell else "")
    number = _formula(cell.number, r"\pm", r"\infty", r"({}) \times 10^{{{}}}")
    number = rf"{{\boldmath${number}$}}" if cell.is_bold else f"${number}$"
    seeds = rf" {{\scriptsize($n = {cell.seeds}$)}}" if cell.seeds else ""
    return number + seeds + (rf"$^\{_MATH[cell.mark]}$" if cell.mark else "")


def _markdown_cell(cell: Cell | str | None) -> str:
    if isinstance(cell, str):
        return markdown_text(cell)
    if cell is None:
        return _NOT_RUN
    number = _formula(cell.number, "±", "∞", "({})e{}") if cell.number else _NOT_RUN
    seeds = f"(n = {cell.seeds})" if cell.seeds else ""
    return " ".join(filter(None, [f"**{number}**" if cell.is_bold else number, seeds, cell.mark]))


def _formula(number: Rounded, plus_or_minus: str, infinity: str, scaled: str) -> str:
    value, margin, power = number.digits()
    text = f"{value} {plus_or_minus} {margin}" if margin else value.replace("Infinity", infinity)
    if power and not margin:
        scaled = scaled.replace("({})", "{}")
    return scaled.format(text, power) if power else text
