"""The built-in tasks."""

import itertools
import re

import pytest

import jaxrl
from jaxrl import envs, llm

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
        return {tuple(sorted(re.findall(r"\d+", x.prompt))) for x in examples}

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


def test_reasoning_gym_gives_its_own_questions():
    import reasoning_gym as gym  # It takes seconds to import.

    task = envs.make("ReasoningGym", size=50, dataset_options='{"max_terms": 3}')
    theirs = gym.create_dataset("chain_sum", size=50, seed=0, max_terms=3)
    ours = {(x.prompt, x.answer) for x in task.train + task.held_out}
    assert ours == {(x["question"], x["answer"]) for x in theirs}
    with pytest.raises(jaxrl.ConfigError, match="Did you mean chain_sum"):
        envs.make("ReasoningGym", dataset="chainsum")
