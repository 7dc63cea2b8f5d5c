"""The checker beside math-verify, an independent one. Importing that takes seconds."""

import random

import pytest

from jaxrl.llm import is_right
from tests.llm.tasks.answers.test_checker import spellings

pytestmark = pytest.mark.slow


def theirs(reply, answer):
    import math_verify

    return math_verify.verify(math_verify.parse(f"${answer}$"), math_verify.parse(reply))


def test_boxed_numbers_get_the_same_verdicts():
    rng, paid = random.Random(0), 0
    for _ in range(100):
        value, forms = spellings(rng)
        # It misreads these, as the last test shows.
        form = rng.choice([x for x in forms if not any(y in x for y in ("{,}", "\\,", "e-", " "))])
        reply, answer = f"With 3 steps, $\\boxed{{{form}}}$.", str(value + rng.randrange(2))
        assert is_right(reply, [answer]) == theirs(reply, answer), (reply, answer)
        paid += is_right(reply, [answer])
    assert 30 < paid < 70


def test_the_same_number_is_chosen_from_unmarked_prose():
    rng = random.Random(1)
    sentences = ["She has {} pens.", "It costs ${}.", "Then {} + {} = {}.", "That is {} in all."]
    sentences += ["He ran {}.5 km and rested.", "We need {},000 more, and", "So **{}** are left."]
    for _ in range(100):
        chosen = rng.choices(sentences, k=4) + ["The answer is {}."] * rng.randrange(2)
        numbers = rng.sample(range(2, 999), 13)
        reply = "\n".join(rng.sample(chosen, len(chosen))).format(*numbers)
        candidates = [f"{x}{end}" for x in numbers for end in ("", ".5", "000")]
        (ours,) = [x for x in candidates if is_right(reply, [x])]
        assert theirs(reply, ours), reply


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("$\\sqrt{12}$", "2\\sqrt{3}"),
        ("$\\boxed{0.5\\pi}$", "\\frac{\\pi}{2}"),
        ("$\\boxed{2^{10}}$", "1024"),
        ("$\\boxed{5!}$", "120"),
        ("$\\boxed{x = 5}$", "5"),
        ("It is 50%.", "50"),
        ("It is 50%.", "0.5"),
        ("0.333333", "\\frac{1}{3}"),
    ],
)
def test_both_take_an_equal_value(reply, answer):
    assert is_right(reply, [answer]) and theirs(reply, answer)


@pytest.mark.parametrize(
    ("reply", "answer", "is_truly_right"),
    [
        ("It is 9{,}305.", "9305", True),
        ("$\\boxed{9\\,305}$", "9305", True),
        ("It is 1e-2.", "0.01", True),
        ("It is 2 1/2.", "2.5", True),
        ("It is \N{MINUS SIGN}7.", "-7", True),
        ("1. Add them.\n2. That makes 72.\n3. Now", "72", True),
        ("To answer, take 48 and then 24.\nThat makes 72.", "72", True),
        ("It is 5 million.", "5", False),
        ("It is at 5:30.", "5", False),
        ("It is 5x.", "5", False),
        ("It is 4 or 5.", "5", False),
        ("It is not 5.", "5", False),
        ("<think>Maybe 5", "5", False),
        ("What is 12 + 34 ", "46", False),
    ],
)
def test_where_math_verify_is_wrong_for_a_reward(reply, answer, is_truly_right):
    assert is_right(reply, [answer]) == is_truly_right != theirs(reply, answer)
