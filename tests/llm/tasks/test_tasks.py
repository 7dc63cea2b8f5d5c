"""The built-in tasks, and how they read a reply."""

import itertools
import random
from fractions import Fraction

import pytest

import jaxrl
from jaxrl import envs, llm
from jaxrl.envs.text import gym_tasks, replies
from jaxrl.envs.text.puzzles import Arithmetic, Countdown, Sorting

SIZES = {"train_size": 300, "held_out_size": 60}
TASKS = [
    ("Arithmetic", {"levels": (1, 2, 4), "operation": x}) for x in ("add", "subtract", "multiply")
] + [("Sorting", {"levels": (2, 5)}), ("Countdown", {"levels": (2, 3, 6), "max_number": 5})]


@pytest.mark.parametrize(("name", "options"), TASKS)
def test_an_answer_scores_one_and_its_near_miss_zero(name, options):
    task = envs.make(name, **SIZES, **options)
    assert (len(task.train), len(task.held_out)) == (300, 60)
    assert {x.level for x in task.held_out} == set(range(len(options["levels"])))
    for example in task.train + task.held_out:
        assert [task.score(reply, example) for reply in (*example.pair, "")] == [1, 0, 0]


def test_the_answers_are_right():
    for example in envs.make("Arithmetic", levels=(3,), operation="subtract", **SIZES).train:
        assert int(example.answer) == int(example.prompt[8:11]) - int(example.prompt[14:17])
    for example in envs.make("Sorting", **SIZES).train:
        assert example.answer.split() == sorted(example.prompt.split(": ")[1].split(", "))


@pytest.mark.parametrize("name", ["Arithmetic", "Sorting", "Countdown"])
def test_no_options_train_on_a_held_out_question_even_reordered(name):
    def essences(examples):
        return {tuple(sorted(replies.numbers(x.prompt))) for x in examples}

    level = {"Arithmetic": 1, "Sorting": 3, "Countdown": 2}[name]
    first = envs.make(name, levels=(level,), **SIZES)
    other = envs.make(name, levels=(level + 1, level), data_seed=1, train_size=900)
    assert essences(first.train) & essences(other.train)
    if name != "Countdown":  # There the target and a number can swap their roles.
        assert not essences(first.held_out) & essences(other.train)
    assert not {x.prompt for x in first.held_out} & {x.prompt for x in other.train}


def test_a_level_with_few_questions_gives_each_once():
    task = envs.make("Arithmetic", levels=(1,))
    assert sorted(x.terse_prompt for x in task.train + task.held_out) == [
        f"{a}+{b}=" for a, b in itertools.product(range(1, 10), repeat=2)
    ]


@pytest.mark.parametrize(
    ("recipe", "example", "reply", "last", "anywhere"),
    [
        (Arithmetic, {"answer": "46"}, "12 + 34 = **46**.", 1, 1),
        (Arithmetic, {"answer": "46"}, "It is 46.0, or maybe 47", 0, 1),
        (Arithmetic, {"answer": "46"}, "146, 4.6, -46 or 46.5", 0, 0),
        (Arithmetic, {"answer": "1234"}, "That makes 1,234.", 1, 1),
        (Arithmetic, {"answer": "-7"}, "12-19 is \N{MINUS SIGN}7", 1, 1),
        (Arithmetic, {"answer": "-19"}, "12-19", 0, 0),
        (Arithmetic, {"answer": "9"}, "9" * 100_000, 0, 0),
        (Sorting, {"answer": "2 5 8"}, "5, 2, 8 sorted is [2,5,8]", 1, 1),
        (Sorting, {"answer": "2 5 8"}, "1. 2\n2. 5\n3. 8\nThat is 3 numbers", 0, 1),
        (Sorting, {"answer": "2 5 8"}, "2, 5, 5, 8", 0, 0),
        (Sorting, {"answer": "31 51"}, "100, 31, 51", 0, 1),
        (Sorting, {"answer": "31 51"}, "51, 31, 51", 0, 1),
        (Sorting, {"answer": "31 51"}, "1, 2, 31, 51", 0, 1),
        (Countdown, {"numbers": [2, 4, 3], "target": 14}, "So **2 + 4 × 3** = 14", 1, 1),
        (Countdown, {"numbers": [2, 4, 3], "target": 14}, "(4+3)*2. Or 4+3+2", 0, 1),
        (Countdown, {"numbers": [2, 4, 3], "target": 14}, "4+4+3+3, 14, 2*7, (2+4*3", 0, 0),
        (Countdown, {"numbers": [2, 3], "target": 8}, "2**3 or pow(2, 3) or 2/(3-3)", 0, 0),
        (Countdown, {"numbers": [2, 3], "target": 5}, "(" * 100_000 + "2+3", 0, 0),
        (Countdown, {"numbers": [3, 3, 8, 8], "target": 24}, "8/(3-8/3)", 1, 1),
    ],
    ids=lambda x: str(x)[:20],
)
def test_a_reply_gets_one_guess_unless_scored_leniently(recipe, example, reply, last, anywhere):
    assert recipe().ends_with_answer(reply, example) == last
    assert recipe().has_answer(reply, example) == anywhere


def test_random_expressions_parse_to_their_values_and_noise_never_raises():
    rng = random.Random(0)

    def tree(depth):
        """Its text with as few brackets as will do, its value, and how tightly it binds."""
        if depth == 0:
            return str(n := rng.randint(1, 9)), Fraction(n), 2
        (a, x, left), (b, y, right) = tree(rng.randrange(depth)), tree(rng.randrange(depth))
        results = {"+": x + y, "-": x - y, "*": x * y} | ({"/": x / y} if y else {})
        binding = (sign := rng.choice(list(results))) in "*/"
        a, b = a if left >= binding else f"({a})", b if right > binding else f"({b})"
        return f"{a} {sign} {b}", results[sign], binding

    for _ in range(300):
        text, value, _ = tree(4)
        operands = [int(x) for x in text if x.isdigit()]
        assert replies.expressions(f"Try {text} = 7") == [(value, operands)]
        noise = "".join(rng.choices("0123+-*/(). ,\n٣²", k=30))
        assert all(len(used) > 1 for _, used in replies.expressions(noise))
        assert len(replies.numbers(noise)) <= 15


def test_repeats_of_a_prompt_stay_on_one_side_in_any_order():
    rows = [{"prompt": f"q{index % 30}", "answer": index} for index in range(90)]
    forward, backward = llm.TextTask(rows), llm.TextTask(rows[::-1])
    held = {x.prompt for x in forward.held_out}
    assert len(held) == 3 and len(forward.held_out) == 9
    assert held == {x.prompt for x in backward.held_out}


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Arithmetic", {"levels": ()}, "one or more levels"),
        ("Arithmetic", {"operation": "ad"}, "Did you mean add"),
        ("Sorting", {"levels": (12,)}, "max_number"),
        ("Data", {}, "needs a file"),
    ],
)
def test_bad_options_are_named(name, options, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        envs.make(name, **options)


@pytest.mark.parametrize(
    ("reply", "last", "anywhere"),
    [
        ("It is 42.", 1, 1),
        ("<answer>7</answer> <answer> 42 </answer> done", 1, 1),
        ("42 <answer>7</answer>", 0, 1),
        ("142, -42, 42.5, 1,42 and 0.42", 0, 0),
    ],
)
def test_a_reply_to_reasoning_gym_is_compared_as_text(reply, last, anywhere):
    example = {"answer": "42"}
    assert gym_tasks.ends_with_answer(reply, example) == last
    assert gym_tasks.has_answer(reply, example) == anywhere


def test_reasoning_gym_gives_its_own_questions():
    import reasoning_gym as gym  # It takes seconds to import.

    task = envs.make("ReasoningGym", size=50, dataset_options='{"max_terms": 3}')
    theirs = gym.create_dataset("chain_sum", size=50, seed=0, max_terms=3)
    ours = {(x.prompt, x.answer) for x in task.train + task.held_out}
    assert ours == {(x["question"], x["answer"]) for x in theirs}
    with pytest.raises(jaxrl.ConfigError, match="Did you mean chain_sum"):
        envs.make("ReasoningGym", dataset="chainsum")
