"""How the built-in tasks read a reply."""

import random
from fractions import Fraction

import pytest

from jaxrl import envs
from jaxrl.core.problem import as_stored
from jaxrl.envs.text import gym_tasks, preferences, replies
from jaxrl.envs.text.grids import KeyDoorGame
from jaxrl.envs.text.puzzles import Arithmetic, Countdown, Medley, RunningSum, Sorting
from jaxrl.envs.text.sudoku import Sudoku
from jaxrl.llm import TextTask
from jaxrl.llm.tasks.packs import PackedTask
from jaxrl.storage import migrations

FRAMES = [
    "{}",
    "So the answer is {}.",
    "I tried 97 + 98 first.\n#### {}",
    "Step 1: think.\nThus $\\boxed{{{}}}$, in 99 steps.",
    "<think>Is it 97 or 98?</think>**{}**",
    "<answer>{}</answer> That took 99 steps.",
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
        (Arithmetic, {"answer": "46"}, "12 + 34", 0, 0),
        (Arithmetic, {"answer": "5"}, "1/5, 2^5, .5", 0, 0),
        (Medley, {"answer": "9305"}, "$9{,}305$", 1, 1),
        (RunningSum, {"prompt": "3 + 4 + 8 + 5", "answer": "0"}, "751;750", 1, 1),
        (RunningSum, {"prompt": "3 + 4 + 8 + 5", "answer": "0"}, "20", 0, 0),
        (
            RunningSum,
            {"prompt": "3 + 4 + 8 + 5", "answer": "0"},
            "It is 20, which ends in 0.",
            1,
            1,
        ),
        (Arithmetic, {"answer": "9"}, "9" * 100_000, 0, 0),
        (Sorting, {"answer": "2 5 8"}, "5, 2, 8 sorted is [2,5,8]", 1, 1),
        (Sorting, {"answer": "2 5 8"}, "1. 2\n2. 5\n3. 8\nThat is 3 numbers", 0, 1),
        (Sorting, {"answer": "2 5 8"}, "2, 5, 5, 8", 0, 0),
        (Sorting, {"answer": "2 5 8"}, "2, 5, 8.5", 0, 0),
        (Sorting, {"answer": "2 5 8"}, "1/2, 5, 8", 0, 0),
        (Sorting, {"answer": "2 5 8"}, "5, 2, 8 or 2, 5, 8", 0, 1),
        (Sorting, {"answer": "2 5 8"}, "Of 3 numbers: \\boxed{2 < 5 < 8}", 1, 1),
        (Sorting, {"answer": "7 1200 30500"}, "7, 1,200, 30,500", 1, 1),
        (Sorting, {"answer": "7 120 305"}, "7,120,305", 1, 1),
        (Sorting, {"answer": "31 51"}, "100, 31, 51", 0, 1),
        (Sorting, {"answer": "31 51"}, "51, 31, 51", 0, 1),
        (Sorting, {"answer": "31 51"}, "1, 2, 31, 51", 0, 1),
        (Countdown, {"numbers": [2, 4, 3], "target": 14}, "So **2 + 4 × 3** = 14", 1, 1),
        (Countdown, {"numbers": [2, 4, 3], "target": 14}, "(4+3)*2. Or 4+3+2", 0, 1),
        (Countdown, {"numbers": [2, 4, 3], "target": 14}, "4+4+3+3, 14, 2*7, (2+4*3", 0, 0),
        (Countdown, {"numbers": [2, 3], "target": 8}, "2**3 or pow(2, 3) or 2/(3-3)", 0, 0),
        (Countdown, {"numbers": [2, 3], "target": 5}, "(" * 100_000 + "2+3", 0, 0),
        (Countdown, {"numbers": [2, 4, 3], "target": 14}, "2+4x3 = 2+12 = \\boxed{14}", 1, 1),
        (Countdown, {"numbers": [2, 4, 3], "target": 14}, "2+4+3 or 2+4*3", 0, 1),
        (Countdown, {"numbers": [2, 3], "target": 5}, "1.2+3, 7^2+3, 2+3.5, 2+3!, x-2+3", 0, 0),
        (Countdown, {"numbers": [8, 4, 3], "target": 6}, "\\frac{8}{4} \\cdot 3", 1, 1),
        (
            Sudoku,
            {"clues": "1" + 15 * "."},
            "Row 1: 1234\nRow 2: 3412\nRow 3: 2143\nRow 4: 4321",
            1,
            1,
        ),
        (Sudoku, {"clues": "1" + 15 * "."}, "4x4: 1234341221434321 has 16 digits", 1, 1),
        (Sudoku, {"clues": "1" + 15 * "."}, "41234341221434321", 0, 0),
        (Sudoku, {"clues": "1" + 15 * "."}, "1111111111111111 or 1234341221434321", 0, 1),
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
        operands = sorted(int(x) for x in text if x.isdigit())
        assert replies.expressions(f"Try {text} = 7") == [(value, operands)]
        noise = "".join(rng.choices("0123+-*/(). ,\n٣²", k=30))
        assert all(len(used) > 1 for x, used in replies.expressions(noise) if x is not None)
        assert len(replies.numbers(noise)) <= 15


@pytest.mark.parametrize(
    ("reply", "last", "anywhere"),
    [
        ("It is 42.", 1, 1),
        ("<answer>7</answer> <answer> 42 </answer> done", 1, 1),
        ("42 <answer>7</answer>", 0, 1),
        ("So $\\boxed{42}$, in 3 steps.", 1, 1),
        ("1/42 or 2^42", 0, 0),
        ("142, -42, 42.5, 1,42 and 0.42", 0, 0),
    ],
)
def test_a_reply_to_reasoning_gym_gets_one_guess(reply, last, anywhere):
    example = {"answer": "42"}
    assert gym_tasks.ends_with_answer(reply, example) == last
    assert gym_tasks.has_answer(reply, example) == anywhere


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Arithmetic", {"levels": (1, 3, 15), "operation": "multiply"}),
        ("Arithmetic", {"levels": (1, 5), "operation": "subtract"}),
        ("Sorting", {"levels": (2, 9), "max_number": 2000}),
        ("Countdown", {"levels": (2, 3, 8), "max_number": 1000}),
        ("Sudoku", {}),
        ("RunningSum", {"levels": (2, 6)}),
        ("Medley", {"levels": (1, 6)}),
    ],
)
def test_only_the_whole_final_answer_is_paid_in_any_frame(name, options):
    task, rng = envs.make(name, train_size=60, held_out_size=2, **options), random.Random(0)
    for example in task.train:
        (right, wrong), frame = example.pair, rng.choice(FRAMES)
        assert task.score(example.completion, example) == 1
        assert task.score(frame.format(right), example) == 1, frame.format(right)
        assert task.score(f"First {right} and then, \\boxed{{{wrong}}}", example, lenient=True) == 1
        spoilt = [wrong, f"{wrong} or {right}", f"{right}.5", f"97^{right}", f"not {right}"]
        failures = [*map(frame.format, spoilt), f"<think>{right}", f"{right}</think>{wrong}"]
        failures.append(f"\\boxed{{{wrong}}} \\boxed{{{right}}}")
        assert [x for x in failures if task.score(x, example)] == []


def test_the_tasks_for_tiny_models_read_the_final_answer_too():
    assert preferences.has_the_sum("no 5", {"answer": "5"}) == 1
    assert preferences.has_the_sum("no 1/5", {"answer": "5"}) == 0
    agreeing = [preferences.says_yes(x, {}) for x in ("<think>no</think>**Yes**", "yesterday")]
    assert agreeing == [1, 0]
    assert preferences.quality("Here: \\boxed{abcdefghijkl}", {"required": "abc"}) == 1
    assert KeyDoorGame().step(".A.\n...", "<answer>left</answer>, right?").state == "A..\n..."
    assert not KeyDoorGame().step(".A.\n...", "<think>left").is_valid


def test_a_pack_pays_no_hedge_and_no_thought_and_teaches_the_final_answer():
    rows = [
        {"prompt": f"Twice {x}?", "answer": f"Add {x} to itself.\n#### {2 * x}"} for x in (2, 3, 4)
    ]
    source = TextTask(rows[:2], rows[2:])
    task = PackedTask(source, [source.train], [source.held_out])
    pack, second = task.train[0], "\nAnswer 2: \\boxed{6.0}"
    assert pack.completion.endswith("#### 6\nAnswer 2: \\boxed{6}")
    assert task.marks("Answer 1: \\boxed{\\text{4}}" + second, pack.fields) == [1, 1]
    assert task.marks("Answer 1: \\boxed{4} or \\boxed{5}" + second, pack.fields) == [0, 1]
    assert task.marks("<think>Answer 1: \\boxed{4}</think>" + second, pack.fields) == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "dataset", ["chain_sum", "fraction_simplification", "prime_factorization", "spiral_matrix"]
)
def test_reasoning_gym_pays_its_own_answers_and_no_others(dataset):
    task = envs.make("ReasoningGym", dataset=dataset, size=30)
    for example, other in zip(task.train, task.train[1:], strict=False):
        for frame in FRAMES:
            assert task.score(frame.format(example.answer), example) == 1
            assert task.score(frame.format(other.answer), example) == (
                other.answer == example.answer
            )
        assert task.score(example.prompt, example) == 0


@pytest.mark.parametrize(
    ("name", "options", "model", "is_refused"),
    [
        ("Arithmetic", {}, None, False),
        ("Arithmetic", {}, "owner/name", True),
        ("Arithmetic", {"exact": True}, "owner/name", False),
        ("Arithmetic", {"packs": (2,)}, None, True),
        ("Countdown", {}, None, True),
        ("Wordsmith", {}, None, False),
        ("Wordsmith", {}, "owner/name", True),
    ],
)
def test_a_run_of_an_earlier_checker_is_known_unless_it_compared_tokens(
    name, options, model, is_refused
):
    task = as_stored(envs.make(name, train_size=4, held_out_size=2, **options).describe())
    now = {"env": task, "algorithm": {"name": "grpo", "model": model}, "sweep": {}}
    earlier = now | {"env": {k: x for k, x in task.items() if k != "checker"}}
    assert migrations.completed_task(earlier["env"]) == task
    assert any(migrations.corrected_checkers(earlier, now)) == is_refused
    assert not any(migrations.corrected_checkers(now, now))
