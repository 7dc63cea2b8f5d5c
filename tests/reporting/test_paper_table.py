"""Tables in Markdown and LaTeX, as their readers see them."""

import html
import math
import random
import re
import shutil
import string
import subprocess
from decimal import Decimal

import markdown
import pytest
from markdown_it import MarkdownIt
from scipy import stats

import jaxrl
from jaxrl.reporting import markup
from jaxrl.reporting.rounding import rounded
from jaxrl.reporting.statistics import Estimate
from tests.reporting.results import result, stopped

PARSERS = {
    "CommonMark": MarkdownIt("commonmark").enable(["table", "strikethrough"]).render,
    "Python-Markdown": markdown.Markdown(extensions=["tables", "attr_list"]).convert,
}
PIECES = [
    *string.punctuation,
    *("a", "1", " ", "--", "''", "!`", "\\\\", "**b**", "<b>", "&amp;", "[a](b)", "~~c~~"),
    *("\\input{x}", "^^5c", "{: .x}", "www.a.b", "a://b"),
]


def random_labels(count):
    rng = random.Random(0)
    texts = ("".join(rng.choices(PIECES, k=rng.randint(1, 5))).strip() for _ in range(count))
    return list(dict.fromkeys(filter(None, [*string.punctuation, *texts])))


def table(results, folder, parser="CommonMark", **options):
    """The cells and the notes, as HTML."""
    page = PARSERS[parser](jaxrl.report(results, folder / "a.md", **options).read_text("utf-8"))
    rows = re.findall("<tr>(.*?)</tr>", page, re.DOTALL)
    cells = [re.findall("<t[hd][^>]*>(.*?)</t[hd]>", row) for row in rows]
    return cells, "\n".join(re.findall("<li>(.*?)</li>", page))


def labelled(labels):
    results = [result("x", f"method{index}", [1, None]) for index in range(len(labels))]
    return results, {f"method{index}": label for index, label in enumerate(labels)}


def test_a_cell_is_the_mean_with_a_t_interval_and_notes_say_what_it_counts(tmp_path):
    scores = [101.0, 117.5, 93.25, 108.0]
    assert stats.sem(scores) * stats.t.ppf(0.975, 3) == pytest.approx(16.4, abs=0.05)
    results = [
        result("x", "a", scores),
        result("y", "a", [0.5, 0.6, None], score_range=(0, 1)),
        result("y", "b", [0.25], score_range=(0, 1)),
        result("x", "c", [..., ...]),
    ]
    cells, notes = table(results, tmp_path)
    assert cells == [
        ["Method", "x", "y"],
        ["a", "105 ± 16 (n = 4)", "0.37 ± 0.80 (n = 3) †"],
        ["c", "\N{EN DASH} †", "\N{EN DASH}"],
        ["b", "\N{EN DASH}", "0.25 (n = 1)"],
    ]
    for note in ("† a on y: 1 of 3 diverged.", "† c on x: 2 of 2 unfinished.", "counts as 0,"):
        assert note in notes
    assert "One seed gives no interval" in notes and "reaches past the range" in notes


def test_many_tasks_run_down_the_page_and_end_with_their_normalised_iqm(tmp_path):
    scores = {"a": [8, 8, 8], "b": [2, 2, 2]}
    results = [result(x, y, z, score_range=(0, 10)) for x in "xyz" for y, z in scores.items()]
    cells, notes = table(results, tmp_path)
    assert cells[:2] == [["Task", "a", "b"], ["x", "<strong>8 ± 0</strong>", "2 ± 0"]]
    assert cells[-1] == ["Normalised IQM", "<strong>0.8 ± 0</strong>", "0.2 ± 0"]
    assert "mean eval/return over 3 seeds" in notes


HIGH, LOW = [10, 11, 12], [1, 2, 3]  # Each has a margin of 2.484.


@pytest.mark.parametrize(
    ("first", "others", "bold"),
    [
        (result("x", "a", HIGH), [result("x", "b", LOW)], ["a"]),
        (result("x", "a", HIGH, minimized=True), [result("x", "b", LOW, minimized=True)], ["b"]),
        (result("x", "a", HIGH), [], []),
        (result("x", "a", HIGH), [result("x", "b", [6, 7, 8])], []),
        (result("x", "a", HIGH), [result("x", "b", [5.01, 6.01, 7.01])], []),  # Once rounded.
        (result("x", "a", HIGH), [result("x", "b", LOW), result("x", "c", [-9, 0, 9])], []),
        (result("x", "a", HIGH), [result("x", "b", [1])], []),
        (result("x", "a", HIGH), [result("x", "b", [1, 2, None])], []),
        (result("x", "a", HIGH, steps=18), [result("x", "b", LOW)], []),
        (result("x", "a", HIGH), [stopped(result("x", "b", LOW), 0, step=3)], []),
    ],
)
def test_only_a_clear_and_fair_win_is_bold(first, others, bold, tmp_path):
    cells, _ = table([first, *others], tmp_path)
    assert [name for name, cell in cells if "<strong>" in cell] == bold
    latex = jaxrl.report([first, *others], tmp_path / "a.tex").read_text()
    assert re.findall(r"(\w) & \{\\boldmath", latex) == bold


def test_budgets_are_unequal_unless_they_only_round_differently(tmp_path):
    results = [result("x", "a", HIGH, steps=1000), result("x", "b", LOW, steps=1024)]
    cells, notes = table(results, tmp_path)
    assert cells[0][1] == "x ‡" and "in environment steps: a 1,000; b 1,024." in notes
    results[1].config["steps"] = 1000
    assert "‡" not in str(table(results, tmp_path))
    results[1] = result("x", "b", LOW, steps=2048)
    results[1].config["steps"] = 1000
    assert "b 2,048" in table(results, tmp_path)[1]


@pytest.mark.parametrize(
    ("value", "margin", "digits"),
    [
        (56789.0, 1234.0, ("56800", "1200", 0)),
        (1.23456, 0.0996, ("1.23", "0.10", 0)),
        (-0.0004, 0.5, ("0.00", "0.50", 0)),
        (500.0, 1e-9, ("500.0000", "0.0001", 0)),
        (1.234e-8, 3.1e-9, ("1.23", "0.31", -8)),
        (499.73, math.nan, ("499.7", None, 0)),
        (0.0, 0.0, ("0", "0", 0)),
        (-math.inf, math.nan, ("-Infinity", None, 0)),
    ],
)
def test_rounding(value, margin, digits):
    assert rounded(Estimate(value=value, margin=margin)).digits() == digits


def test_a_value_and_its_margin_end_at_one_place_within_half_of_it():
    rng = random.Random(0)
    for _ in range(2000):
        margin = 10 ** rng.uniform(-12, 12)
        value = margin * rng.gauss(0, 1) * 10 ** rng.uniform(-3, 4)
        *texts, power = rounded(Estimate(value=value, margin=margin)).digits()
        assert len({len(text.partition(".")[2]) for text in texts}) == 1
        assert len(texts[1].replace(".", "").strip("0")) <= 2
        for text, exact in zip(texts, (value, margin), strict=True):
            assert abs(float(Decimal(text).scaleb(power)) - exact) <= 0.0503 * margin


@pytest.mark.parametrize("parser", PARSERS)
def test_any_label_reads_as_itself_in_markdown(parser, tmp_path):
    results, labels = labelled(random_labels(120))
    cells, notes = table(results, tmp_path, parser, labels=labels)
    assert "<" not in notes + "".join(cell for row in cells for cell in row)
    assert [html.unescape(name) for name, _ in cells[1:]] == list(labels.values())
    assert all(f"† {label} on x:" in html.unescape(notes) for label in labels.values())


def test_latex_text_holds_only_known_commands_and_reads_back():
    words = {"backslash": "\\", "asciitilde": "~", "asciicircum": "^", "less": "<", "greater": ">"}
    words |= {"bar": "|", "asciigrave": "`"}
    tokens = {rf"\text{name}{{}}": x for name, x in words.items()} | {r"\texttt{\char34}": '"'}
    tokens |= {f"\\{x}": x for x in "#$%&_{}"} | {f"{{{x}}}": x for x in "[]*"} | {"{}": ""}
    pattern = re.compile("|".join(map(re.escape, tokens)))
    for label in random_labels(500):
        text = markup.latex_text(label)
        assert pattern.sub(lambda found: tokens[found[0]], text) == label
        assert not re.search(r"""[][\\{}$&#^_%~<>|`"*]|--|''|,,""", pattern.sub(" ", text))
    assert markup.latex_text("λ ≥ 1\n\n%") == r"\ensuremath{\lambda} \ensuremath{\geq} 1  \%"


@pytest.mark.skipif(not all(map(shutil.which, ("pdflatex", "pdftotext"))), reason="It needs TeX.")
def test_tex_typesets_every_label_as_itself(tmp_path):
    # The default font draws these three as rules or accents, which extract as something else.
    legible = [x for x in random_labels(60) if not set(x) & set("_^~")]
    results, labels = labelled([*legible, "_^~ " + "".join(markup._MATH)])
    results += [result("y", "method0", [1e-8, 2e-8]), result("y", "method1", [900, 901])]
    jaxrl.report(results, tmp_path / "table.tex", labels=labels)
    preamble = r"\documentclass{article}\pdfpageheight=200cm\textheight=190cm\pdfpagewidth=60cm"
    body = r"\begin{document}\begin{table}\input{table}\end{table}\end{document}"
    (tmp_path / "paper.tex").write_text(preamble + body)
    for command in ("pdflatex -halt-on-error -no-shell-escape paper", "pdftotext -raw paper.pdf"):
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True, input=b"")
    text = (
        (tmp_path / "paper.txt").read_text("utf-8").replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    )
    lines = ["".join(line.split()) for line in text.splitlines()]
    names = [line.partition("\N{MINUS SIGN}∞")[0] for line in lines if "\N{MINUS SIGN}∞" in line]
    assert names[: len(legible)] == ["".join(label.split()) for label in legible]
