"""The checker on written cases, and on random ones."""

import pathlib
import random
import re
from fractions import Fraction

import pytest

from jaxrl.llm.tasks.answers import final_answer, has_answer, is_right
from jaxrl.llm.tasks.answers.marks import MAX_CHARACTERS

SOLUTION = "Ann has 40 + 8 = <<40+8=48>>48 pens.\nWith Bo's 24 that is <<48+24=72>>72.\n#### 72"
FRAMES = [
    "{}",
    "So the answer is {}.",
    "First 3 + 4 = 7.\n#### {}",
    "Step 1: take 17.\nThus $\\boxed{{{}}}$, in 2 steps.",
    "<think>It is \\boxed{{13}}.</think>\n<answer>{}</answer>",
    "**Final Answer:** {}\n\nI checked it 3 times.",
    "We start with 11, and what remains is {}.",
]
# For each accepted answer, the replies that are right and those that are wrong.
CASES = {
    SOLUTION: (
        [
            *(
                "72.0",
                "$72.00",
                "\\$72",
                "**72**",
                "*72*",
                "__72__",
                "`72`",
                "x = 72",
                "+72",
                "72%",
            ),
            *(
                "72 pens",
                "72kg",
                "72m",
                "72 cm^2",
                "72 m²",
                "72°",
                "$72/hour",
                "(72 pens)",
                "\uff17\uff12",
            ),
            *("\\boxed{72 \\text{ pens}}", "\\boxed{\\textbf{72}}", "\\boxed{72^\\circ}"),
            *("\\boxed{48 + 24 = 72}", "\\boxed{\\boxed{72}}", "\\boxed{72} and \\boxed{72.0}"),
            *("\\boxed{70}. Wait, I missed two, so \\boxed{72}", "72. That is all.", "144/2"),
            *("The answer is 72, since she had 48 and got 24.", "It is 72, not 70."),
            *(
                "Answer: 48 pens + 24 pens = 72 pens, in 2 boxes",
                "The answer is\n\\[\n72\n\\]\n1 more",
            ),
            *("Answer: She had 48 and got 24, so she has 72.", "She has **72 pens** in 2 boxes."),
            *("#### 1. Add them\n48 + 24 = 72\n#### Done", "1. Add.\n2. We get 72.\n3. Then we"),
            *("After day 3, 72 remain.", "3 days, or 72 hours", '{"answer": 72, "steps": 2}'),
            *(
                "I put it in \\boxed{}: 72",
                "70?</think>72",
                "- Total: 72",
                "Her share(72 pens), and",
                "It is 72 (8 × 9).",
                "The answer is 72 (8 × 9)",
                "72 m/s^2",
                "Done.72",
            ),
            *("\\boxed{70}\nNo. The final answer is 72.", "\\begin{align*}x &= 72\\end{align*}"),
        ],
        [
            *(
                "",
                "720",
                "7.2",
                "72 or 73",
                "71 or 72",
                "71, or maybe 72",
                "The answer is 72 or 73",
            ),
            *(
                "71 pens or 72 pens",
                "between 71 and 72",
                "71 to 72",
                "71-72",
                "70, 71, 72",
                "71 72",
            ),
            *("\\boxed{71} \\boxed{72}", "$\\boxed{72}$ or $\\boxed{71}$", "\\boxed{71, 72}"),
            *("\\boxed{71}\n\n\\boxed{72}", "\\boxed{72} or 71", "71 or \\boxed{72}", "not 72"),
            *("The answer is not 72.", "It isn't \\boxed{72}", "x \\neq 72", "x > 72", "\\pm 72"),
            *("<answer>71</answer> or <answer>72</answer>", "The answer is 72. Or maybe 71."),
            *("<think>So it is \\boxed{72}", "<think>72</think>", "\\boxed{72", "48 + 24", "72 +"),
            *(
                "8 \\times 9",
                "8(9)",
                "\\boxed{72 x}",
                "71 pens, 72 pens",
                "The answer is less than 72",
                "2 to the power of 72",
                "72 =",
                "\\boxed{70}, from 72",
                "\\boxed{x=71, y=72}",
            ),
            *("The answer is 72 hours and 30 minutes", "72 (or 71)", "x = 71 or x = 72"),
        ],
    ),
    "5": (
        ["five", "The answer is five.", "\\sqrt{25}", "\\frac{10}{2}", "5e0", "a 5-year plan"],
        [
            *("1/5", "2^5", "2**5", "2⁵", ".5", "-5", "\N{MINUS SIGN}5", "5!", "\\sqrt{5}", "√5"),
            *("5:30", "3:5", "5 million", "5k", "5x", "x + 5", "x-5", "x^5", "x_5", "5\\pi", "5½"),
            *(
                "\\frac{x}{5}",
                "\\frac{5}{x}",
                "\\log 5",
                "f(5)",
                "1.2.5",
                "1,5",
                "B5",
                "negative 5",
            ),
            *("5 and a half", "5 squared", "1e5", "-$5", "$-5", "\\boxed{- 5}", "sqrt(5)", "5 1/2"),
            *("2 times 5", "3 pens + 5 pens", "0.\\overline{5}", "(3, 5)", "5^x", "5 - x", "e^{5}"),
        ],
    ),
    "So the answer is 4!": (
        [
            *("So the answer is 4!", "She has **4**!", "It is **4!**", "It is $4$!", "It's $4!!"),
            *("We get 4! Well done.", "Answer: 4! 🎉", "Answer: 4!\n\n\\[2 + 2\\]", "\\boxed{4}!"),
            *("**4**!", "She has 2+2=<<2+2=4>>4 pens."),
        ],
        [
            *("So \\boxed{4!}", "It is $4!$.", "It is \\( 4! \\)", "It is\n\\[\n4!\n\\]", "24"),
            *("There are 4! ways.", "The answer is 4! = 24", "So\n#### 4!", "It is 2! * 4!"),
        ],
    ),
    "4!": (["24", "The answer is 4!", "So $4!$"], ["4"]),
    "20": (["It is 5!/3!", "It is 5!/3! = 20!"], ["It is 5!/3"]),
    "5 square feet": (["5 sq ft", "5"], ["5 square meters"]),
    "#### 9,305": (
        ["9305", "9{,}305", "9\\,305", "9,\\!305", "9 305", "9\u202f305", "9.305 \\times 10^3"],
        ["305", "9.305", "9, 305", "19,305", "9,3050"],
    ),
    "-7": (
        ["\N{MINUS SIGN}7", "12 - 19 = -7", "-\\$7", "minus 7", "= (-7)", "\\boxed{- 7}"],
        ["7", "12-7"],
    ),
    "2.50": (["2.5", "5/2", "2 1/2", "2½", "2\\frac{1}{2}", "\\dfrac52"], ["2.05", "250", "1/2"]),
    "0.00001": (["1e-05", "10^{-5}", "1 × 10⁻⁵"], ["0", "0.000011"]),
    "5000000": (["5 million", "$5 Million", "50,00,000"], ["5", "5 billion"]),
    "So $\\boxed{\\frac{1}{3}}$.": (["1/3", "2/6", "0.333333"], ["0.33", "3", "1"]),
    "2\\sqrt{3}": (["\\sqrt{12}", "2√3", "3.464102", "2*sqrt(3)"], ["2", "3", "3.46"]),
    "\\frac{\\pi}{2}": (["π/2", "0.5\\pi"], ["\\pi", "2"]),
    "50%": (["50", "0.5", "50 percent", "50\\%"], ["0.5%", "5"]),
    "5 km": (["5", "5 kilometres", "5km in all"], ["5 miles", "6 km"]),
    "123456789012345678901": (["123,456,789,012,345,678,901"], ["123456789012345678900"]),
    "007": (["The code is 007.", "It is 007!", "\\boxed{007}"], ["7", "0007"]),
    "2024-01-05": (["It was 2024-01-05."], ["2018", "2024-01-06"]),
    "5:30": (["The answer is 5:30."], ["5", "15:30"]),
    "x^{2} + 1": (
        ["\\boxed{x^2+1}", "We get $x^2 + 1$.", "y = x²+1"],
        ["1", "2x^2+1", "3 - x^2+1"],
    ),
    "(1, 2)": (["\\boxed{\\left(1,2\\right)}"], ["(2, 1)", "[1, 2]", "2"]),
    "1 2\n3 4": (
        ["The grid:\n1 2\n3 4", "<answer>\n1 2\n3 4\n</answer>"],
        ["0 0\n1 2\n3 4", "12\n34"],
    ),
    "B": (
        [
            *("b", "(B)", "B) Paris", "B. Paris", "The answer is (B).", "\\boxed{\\text{B}}"),
            *("Answer: B because A is a river.", "The correct option is **B**.", "Option B"),
        ],
        [
            "A",
            "A or B",
            "B or C",
            "B, C",
            "(B) and (C)",
            "A) Rome\nB) Paris",
            "not B",
            "B is wrong",
        ],
    ),
    "A": (["A.", "It is (A)"], ["A dog", "The answer is a river.", "A) Rome\nB) Paris"]),
    "yes": (
        ["Yes.", "Yes, it has no end."],
        ["yesterday", "Yes or no", "No. It is yes", "Yes, no."],
    ),
    "card_arrival": (
        [
            *(
                " Card_Arrival.",
                '"card_arrival"',
                "**card_arrival**",
                "Intent: card_arrival",
                '{"answer": "card_arrival"}',
            ),
            *(
                "The intent is `card_arrival`.",
                "\\boxed{\\text{card\\_arrival}}",
                "#### card_arrival",
            ),
            "Answer: card_arrival\nThe customer is waiting.",
        ],
        [
            *("not card_arrival", "card_arrival or card_linking", "card_linking, card_arrival"),
            *("card_linking\ncard_arrival", "card_arrival_late", "card_arrival?", "card arrival"),
            *("It is card_linking or it is card_arrival", "I don't think it is card_arrival"),
            *("Answer: card_linking. It is card_arrival", "Answer: card_arrival. Or card_linking"),
        ],
    ),
    "lost_or_not_working?": (["lost_or_not_working", "It is lost_or_not_working?"], ["lost"]),
    "C++": (["c++"], ["C", "C#"]),
    "St. Louis": (["The answer is St. Louis.", "st. louis"], ["Louis", "East St. Louis"]),
    "12 Angry Men": (["12 angry men"], ["12"]),
    "caf\u00e9": (["cafe\u0301"], ["cafe"]),
    "*": (["*"], ["", "$"]),
}


@pytest.mark.parametrize("answer", CASES, ids=lambda x: x[-20:])
def test_the_whole_final_answer_counts_in_any_spelling(answer):
    right, wrong = CASES[answer]
    assert [x for x in right if not (is_right(x, [answer]) and has_answer(x, [answer]))] == []
    assert [x for x in wrong if is_right(x, [answer])] == []


def test_any_accepted_answer_will_do_and_a_lone_one_is_no_list():
    assert is_right("NYC", ["New York", "NYC"]) and is_right("0.5", ["half", "1/2"])
    assert is_right("72", "72") and not is_right("7", "72") and not is_right("7", [])


def test_a_reply_that_spells_another_label_is_that_label():
    labels = {"Polish", "polish", "7", "007", "1,000", "1000"}
    assert not is_right("It is polish.", ["Polish"], labels=labels)
    assert not is_right("007", ["7"], labels=labels)
    assert is_right("It is Polish.", ["Polish"], labels=labels)
    assert is_right("1,000", ["1000"], labels=labels)


@pytest.mark.parametrize(
    ("question", "echo", "answer"),
    [
        ("What is 10 / 2?", "\\frac{10}{2}", "5"),
        ("Find 2^5.", "2^{5}", "32"),
        ("6/8?", "6/8", "3/4"),
    ],
)
def test_the_question_is_not_its_own_answer(question, echo, answer):
    assert is_right(echo, [answer]) and not is_right(echo, [answer], question=question)
    assert is_right(f"{echo} = {answer}", [answer], question=question)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (SOLUTION, "72"),
        ("So $\\boxed{\\frac{1}{2}}$ of it.", "\\frac{1}{2}"),
        ("The answer is Paris. It is large.", "Paris"),
        ("<think>Hm.</think> card_arrival\n", "card_arrival"),
        ("#### Notes\nNone.", "#### Notes\nNone."),
    ],
)
def test_the_final_answer_is_what_is_marked(text, expected):
    assert final_answer(text) == expected


def spellings(rng):
    """A random number, and ways to write it."""
    whole, sign = rng.randrange(1, 10 ** rng.randint(1, 12)), rng.choice(["", "-"])
    if rng.random() < 0.3:
        below = rng.choice([3, 4, 7, 8])
        above = whole % 50 * below + (part := rng.randrange(1, below))
        forms = [f"{above}/{below}", f"\\frac{{{above}}}{{{below}}}", f"{2 * above}/{2 * below}"]
        forms += [f"{whole % 50} {part}/{below}", f"{whole % 50}\\tfrac{part}{below}"]
        return Fraction(f"{sign}{above}/{below}"), [sign + x for x in forms]
    cents = rng.choice(["", ".25", ".07"])
    forms = [f"{whole:,}".replace(",", x) + cents for x in ("", ",", "{,}", "\\,")]
    forms += [f"\\${forms[1]}", f"{forms[0]}{'0' if cents else '.00'}", f"{forms[0]}\\text{{ kg}}"]
    forms += [f"{whole}{cents[1:] or '00'}e-2", f"{whole}{cents[1:] or '00'} \\cdot 10^{{-2}}"]
    return Fraction(f"{sign}{whole}{cents}"), [sign + x for x in forms]


def test_a_number_in_any_spelling_and_frame_is_itself_and_no_other():
    rng = random.Random(0)
    for _ in range(400):
        value, forms = spellings(rng)
        reply = rng.choice(FRAMES).format(rng.choice(forms))
        assert is_right(reply, [str(value)]), reply
        assert is_right(reply, [rng.choice(FRAMES[:5]).format(rng.choice(forms))]), reply
        others = (-value, value + 1, value * 10, value / 1000, value + Fraction(1, 100))
        assert not is_right(reply, [str(x) for x in others]), reply


def test_no_piece_of_an_expression_and_no_side_of_a_hedge_is_paid():
    rng = random.Random(1)
    shapes = ["{}/{}", "{}^{}", "{}.{}", "{}:{}", "{} + {}", "{}-{}", "{} \\times {}", "{}e{}"]
    shapes += ["\\frac{{{}}}{{{}}}", "{}\\sqrt{{{}}}", "{} or {}", "{}, {}", "{} (or maybe {})"]
    for _ in range(400):
        pair = rng.sample([11, 13, 17, 19, 23, 29, 31, 37], 2)
        reply = rng.choice(FRAMES).format(rng.choice(shapes).format(*pair))
        assert not is_right(reply, [str(x) for x in pair]), reply


def test_noise_never_raises_and_gets_one_guess():
    rng = random.Random(2)
    pieces = [
        *"0127 \n.,:=+-*/^!%(){}[]$#_\\eé²½٣İ\u017f",
        "\\boxed{",
        "\\frac",
        "\\sqrt",
        "\\pi",
        " or ",
    ]
    pieces += [
        "#### ",
        "answer is ",
        "<answer>",
        "</answer>",
        "</think>",
        "\u017fix",
        " million",
        "B",
    ]
    for _ in range(600):
        noise = "".join(rng.choices(pieces, k=rng.randint(1, 12)))
        assert sum(is_right(noise, [x]) for x in ("1", "2", "7", "12", "-1")) <= 1, noise
        assert is_right(noise, [noise]) and has_answer("x", [noise]) in (True, False)


@pytest.mark.parametrize(
    "reply", ["9^9^9", "9^{9^{9^9}}", "999999999!", "1e999999999", "1/0", "\\sqrt{-9}", "9" * 5000]
)
def test_what_is_too_large_or_undefined_is_wrong(reply):
    assert not is_right(f"\\boxed{{{reply}}}", ["9", "1", "0"])
    assert is_right(f"\\boxed{{{reply}}}", [reply])


def test_a_reply_is_not_run(tmp_path):
    assert not is_right(f"\\boxed{{open('{tmp_path}/made', 'w').write('12345')}}", ["5"])
    assert not list(tmp_path.iterdir())


RUNS = [*'9({-* \n#_\\a.!"', "9,", "9 ", "1+", "9^", "\\boxed{", "\\boxed{1}", "\\frac{", "\\text{"]
RUNS += [
    "<answer>",
    "answer is ",
    "answer to ",
    "#### 1\n",
    "1 or ",
    "1. ",
    "111,",
    "111 ",
    "1=",
    "a 1! ",
    "² ",
]


@pytest.mark.slow
@pytest.mark.parametrize("run", RUNS)
def test_long_runs_are_read_to_their_end(run):
    """Work that grew with the square of the length would not finish."""
    text = run * (MAX_CHARACTERS // len(run) - 20)
    for reply in (text, f"The answer is 3 {text}", f"\\boxed{{{text}}}"):
        assert not is_right(reply, ["72", "B", "card_arrival"])
    assert is_right(f"{text}\nSo, \\boxed{{72}}", ["72"])


def test_the_manual_s_tables_hold():
    page = (pathlib.Path(__file__).parents[4] / "docs/guides/answers.md").read_text()
    tables = re.findall(r"\| Accepted \|.*\n.*\n((?:\|.*\n)+)", page)
    assert len(tables) == 2
    for row in "".join(tables).splitlines():
        accepted, right, wrong = (re.findall("`(.*?)`", x) for x in row.strip("|").split("|"))
        assert [x for x in right + wrong if is_right(x, accepted)] == right
