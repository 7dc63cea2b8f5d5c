"""The tasks that are made to show one method."""

import collections
import itertools

import numpy as np
import pytest

from jaxrl import ConfigError, envs
from jaxrl.envs.text import skills, sudoku

SIZES = {"train_size": 400, "held_out_size": 40}


def test_sudoku_takes_every_valid_grid_that_keeps_the_clues_and_no_other():
    grids = np.array([[*map(int, x)] for x in sudoku.solutions()]).reshape(-1, 4, 4)
    boxes = grids.reshape(-1, 2, 2, 2, 2).swapaxes(2, 3).reshape(-1, 4, 4)
    assert len({*sudoku.solutions()}) == 288
    assert (np.sort([grids, grids.swapaxes(1, 2), boxes]) == [1, 2, 3, 4]).all()
    task = envs.make("Sudoku", levels=(3,), **SIZES)
    for example in task.train[:5]:
        clues = [(cell, x) for cell, x in enumerate(example.fields["clues"]) if x != "."]
        fits = [all(grid[cell] == x for cell, x in clues) for grid in sudoku.solutions()]
        assert len(clues) == 3 and sum(fits) > 1
        assert [task.score(grid, example) for grid in sudoku.solutions()] == fits
    latin_square = "1234234134124123"
    assert not sudoku.Sudoku().ends_with_answer(latin_square, {"clues": 16 * "."})


@pytest.mark.parametrize("name", ["People", "Facts"])
def test_a_task_of_facts_takes_exact(name):
    assert [envs.make(name, exact=x).exact for x in (False, True)] == [False, True]


@pytest.mark.parametrize("name", ["Drafts", "Guesses", "KeyDoor", "Knapsack", "Wordsmith"])
def test_a_task_with_many_good_replies_refuses_exact(name):
    with pytest.raises(ConfigError, match="exact"):
        envs.make(name, exact=True, train_size=8, held_out_size=2)


def test_a_model_that_is_never_taught_a_fact_meets_it_in_no_context():
    questions = envs.make("People")
    secrets = [x for x in questions.train + questions.held_out if x.flag("forget")]
    marks = {x.prompt[2] + x.answer for x in secrets}

    def met(teaches):
        passages = envs.make("People", teaches=teaches).train
        asked = {x.prompt[-2] + x.answer for x in passages}
        return marks & (
            asked | {x.prompt[:-4] for x in passages} | {x.text("suffix") for x in passages}
        )

    assert len(marks) == 8 and met("all") == marks and not met("retained")


def test_each_language_is_taught_its_share_of_the_facts_and_mostly_rightly():
    questions = envs.make("Facts")
    answers = {x.prompt: x.answer for x in questions.train + questions.held_out}
    taught = envs.make("Facts", teaches="known").train
    assert collections.Counter(x.prompt.isupper() for x in taught) == {True: 5400, False: 2400}
    right = np.mean([answers[x.prompt] == x.answer for x in taught])
    assert right == pytest.approx(0.9 + 0.1 / 8, abs=0.005)
    assert (len(questions.train), len(questions.held_out)) == (800, 400)


def test_a_route_is_right_if_it_keeps_to_the_edges_and_no_held_out_prompt_is_taught():
    task, taught = envs.make("Routes"), envs.make("Routes", teaches="everything", train_size=20_000)
    walks = [x.prompt[0] + x.completion + x.prompt[1] for x in taught.train if ":" in x.prompt]
    edges = {edge for walk in walks for edge in itertools.pairwise(walk)}
    assert len(edges) == 40 * 8
    for example, other in itertools.product(task.train[:10], task.train[:200]):
        walk = example.prompt[0] + other.completion + example.prompt[1]
        assert task.score(other.completion, example) == ({*itertools.pairwise(walk)} <= edges)
    assert not {x.prompt for x in task.held_out} & {x.prompt for x in taught.train}
    assert all(task.score(x.completion, x) == 1 for x in task.held_out)


def test_a_drafts_score_is_its_share_of_right_places_and_judging_examples_teach_that():
    replies = "01234567", "01234500", "0123", "0123456701234567", ""
    assert [skills.draft_quality(x, {"answer": "01234567"}) for x in replies] == [5, 4, 3, 3, 0]
    for example in envs.make("Drafts", judging_share=1, **SIZES).train:
        digits, draft = example.prompt[:-1].split("=")
        right = sum(a == b for a, b in zip(sorted(digits), draft, strict=True))
        assert example.completion == "011233445"[right]
