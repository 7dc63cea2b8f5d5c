"""Answers and conversations, as rows give them."""

import numpy as np
import pytest

from jaxrl import ConfigError, llm
from jaxrl.llm.tasks.examples import as_examples, read_example
from tests.llm.chats import said


class _Spelt(float):
    def __str__(self):
        return "2.50"


def test_answers_keep_their_order_and_spelling():
    listed = ["a", None, _Spelt(2.5), 0.00001, np.float64(1e16), 2.0, 7, True]
    example = read_example({"prompt": "Q", "answer": listed}, "row 1")
    assert example.answers == ("a", "2.50", "0.00001", "10000000000000000", "2.0", "7", "true")
    assert (example.answer, example.completion) == ("a", "a")
    assert read_example({"prompt": "Q", "answer": []}, "row 1").answers == ()
    with pytest.raises(ConfigError, match="row 1: answer must be text"):
        read_example({"prompt": "Q", "answer": [["a"]]}, "row 1")


def test_an_answer_is_no_completion_where_other_rows_have_one():
    rows = [{"prompt": "Q", "answer": "A"}, {"prompt": "R", "completion": "B"}]
    assert [x.completion for x in as_examples(rows, "example", 2)] == [None, "B"]


@pytest.mark.parametrize(
    ("chosen", "rejected", "prompt"),
    [
        ("a b c", "a b d", "a b"),
        ("a b", "a b c", "a"),
        ("a bc", "a bd", "a"),
        ("空は青", "空は黒", "空は"),
    ],
)
def test_the_prompt_of_two_texts_is_their_shared_words(chosen, rejected, prompt):
    example = read_example({"chosen": chosen, "rejected": rejected}, "row 1")
    assert example.prompt == prompt
    assert [prompt + x for x in example.pair] == [chosen, rejected]


@pytest.mark.parametrize(
    "row",
    [{"chosen": "yes", "rejected": "yet"}, {"prompt": "", "chosen": "a b", "rejected": "a c"}],
)
def test_a_pair_without_a_prompt_is_refused(row):
    with pytest.raises(ConfigError, match="there is no prompt"):
        read_example(row, "row 1")


def test_a_turn_that_answers_a_held_out_prompt_is_not_trained_on():
    train = [said("Q", "A", "R", "B"), said("S", "A"), said("S", "A", "X", "B"), said("U", "A")]
    held_out = [said("Q", "C"), said("S", "A", "T", "B")]
    task = llm.TextTask(*([{"messages": x} for x in side] for side in (train, held_out)))
    assert [x.origin for x in task.dropped] == ["example 0", "example 1"]
