"""No held-out prompt is trained on."""

import dataclasses
import itertools
import json

import numpy as np
import pytest

import jaxrl
from jaxrl import envs, llm
from jaxrl.core.differences import differences
from jaxrl.llm.methods import tms
from jaxrl.llm.methods.dco import consistency
from jaxrl.llm.methods.unlearning import facts
from jaxrl.storage import migrations
from tests.llm.helpers import LETTERS
from tests.llm.methods.cases import ALIGNED


def said(**turns):
    return [{"role": role, "content": content} for role, content in turns.items()]


def prompts(examples):
    return [example.prompt for example in examples]


@pytest.mark.parametrize(
    ("trained", "held", "is_leak"),
    [
        ("Is é odd?", "Is é odd?", True),
        (" Is\u00a0é\r\n odd?\n", "Is é odd?", True),
        ("\ufeffIs e\u0301 odd?", "Is é odd?", True),
        (said(user="Is é odd? "), "Is é odd?", True),
        ([{"role": "user", "content": "Why?", "name": "Ann"}], said(user="Why?"), True),
        (said(system="Be brief.", user="Why?"), "Why?", True),
        ("Why?", said(system="Be brief.", user="Why?"), True),
        (said(system="One text", user="Sum it up"), said(system="Two", user="Sum it up"), False),
        ("Sort 1 23", "Sort 12 3", False),
        ("ak:", "AK:", False),
    ],
)
def test_a_held_out_prompt_leaves_the_training_set(trained, held, is_leak, caplog):
    task = llm.TextTask([{"prompt": trained}, {"prompt": "other"}], [{"prompt": held}])
    assert prompts(task.train) == [trained, "other"][is_leak:] and prompts(task.held_out) == [held]
    assert ("1 training examples are left out" in caplog.text) == is_leak


def test_the_automatic_split_keeps_no_twin_of_a_held_out_prompt():
    rows = [{"prompt": f"q{n}{gap}"} for n in range(50) for gap in ("", " ")]
    numbered = [{"prompt": f"q{n % 50}", "question_id": n} for n in range(100)]
    for task in map(llm.TextTask, (rows, numbered)):
        train, held = ({x.strip() for x in prompts(side)} for side in (task.train, task.held_out))
        assert task.dropped and not train & held and len(train | held) == 50


def test_a_task_that_holds_out_all_it_trains_on_is_refused_unless_told_and_then_says_so():
    with pytest.raises(jaxrl.ConfigError, match="Every training prompt is held out"):
        llm.TextTask(LETTERS, LETTERS)
    task = llm.TextTask(LETTERS[:10], LETTERS[7:], drop_overlap=False)
    for scored in (task, llm.Packing(size=1).prepare(task)):
        assert llm.SFT().dataset(scored).with_skipped({}, 500, {}) == {"eval/trained_on": 3}


def test_a_suffix_or_a_hidden_state_tells_equal_prompts_apart():
    class Guess(llm.TextEnvironment):
        def reset(self, example):
            return example["secret"], "Guess."

        def step(self, state, reply):
            return llm.Turn(state=state, observation="No.")

    for field, environment in {"suffix": None, "secret": Guess()}.items():
        rows = [{"prompt": "Go", "id": n, field: x} for n, x in enumerate("abb")]
        task = llm.TextTask(rows[:2], rows[2:], environment=environment)
        assert [example.fields["id"] for example in task.train] == [0]


@pytest.mark.parametrize("name", sorted(set(envs.names("text")) - {"Data", "ReasoningGym"}))
def test_a_generated_task_has_no_overlap_in_either_wording(name):
    sizes = {} if name in ("People", "Facts") else {"train_size": 200, "held_out_size": 50}
    task = envs.make(name, **sizes)
    trained = {example.terse_prompt for example in task.train}
    assert not task.dropped and trained.isdisjoint(x.terse_prompt for x in task.held_out)
    low, high = task.score_range
    replies = [(x, reply) for x in task.train[:20] for reply in (x.completion, "", "?")]
    assert task.environment or all(low <= task.score(y, x) <= high for x, y in replies)


@pytest.mark.parametrize("name", ["KeyDoor", "Sokoban"])
def test_no_training_episode_can_reach_a_held_out_start(name):
    def reached(**options):
        task = envs.make(name, size=3, walls=1, train_size=100, held_out_size=50, **options)
        seen = latest = {example.fields["grid"] for example in task.train}
        while latest:
            moves = itertools.product(latest, ("up", "down", "left", "right"))
            turns = itertools.starmap(task.environment.step, moves)
            latest = {turn.state for turn in turns if not turn.is_over} - seen
            seen = seen | latest
        return sum(example.fields["grid"] in seen for example in task.held_out)

    assert reached() == 0 < reached(split="start")


def test_an_older_run_continues_unless_it_leaked_and_is_then_told_how(tmp_path):
    def changes(held_out, **options):
        paths = {"path": LETTERS[:10], "held_out_path": held_out}
        for name, rows in paths.items():
            (tmp_path / f"{name}.json").write_text(json.dumps(rows))
        paths = {name: str(tmp_path / f"{name}.json") for name in paths}
        older = envs.make("Data", **paths, drop_overlap=False).describe()
        del older["options"]["drop_overlap"]
        now = envs.make("Data", **paths, **options).describe()
        found = differences((), migrations.completed_task(older), now)
        return [change.path[-1] for change in found]

    assert changes(LETTERS[10:]) == changes(LETTERS[8:], drop_overlap=False) == []
    assert changes(LETTERS[8:]) == ["train", "drop_overlap"]


def test_a_prompt_cannot_be_scored_in_one_role_and_trained_on_in_another():
    twin = LETTERS[0] | {"prompt": " a"}
    with pytest.raises(jaxrl.ConfigError, match=r"example 0: .*marked for retention"):
        tms.roles(llm.TextTask([*LETTERS[:9], twin | {"retention": True}], LETTERS[9:]))
    secret, other = twin | {"forget": True}, LETTERS[1] | {"forget": True}
    for train, held_out in ([secret, other], []), ([other], [secret]):
        with pytest.raises(jaxrl.ConfigError, match=r"held-out example 0: .*to be forgotten"):
            facts.roles(llm.TextTask(LETTERS[2:] + train, LETTERS[:1] + held_out))


def test_an_edit_that_makes_a_leak_is_refused():
    task = llm.TextTask(LETTERS)
    task.train.append(dataclasses.replace(task.held_out[0], origin="a copy"))
    with pytest.raises(jaxrl.ConfigError, match="trains on the held-out prompt"):
        llm.SFT().check(task)


def test_a_part_of_a_sorted_file_is_a_fair_sample_and_of_a_generated_task_its_start():
    rows = [{"prompt": f"q{n}", "answer": n // 100} for n in range(1000)]
    dataset = llm.SFT().dataset(llm.TextTask(LETTERS, rows))
    ids = np.hstack([ids[counts] for ids, counts in dataset.held_out_batches(200, 64)])
    classes = np.bincount([int(dataset.examples[index].answer) for index in ids], minlength=10)
    assert len(set(ids)) == 200 and classes.min() > 10
    assert list(ids[:4]) == [20, 21, 22, 23]  # Their replies are the ones that are shown.
    generated = llm.SFT().dataset(envs.make("Sorting", train_size=10, held_out_size=30))
    assert list(generated.held_out_sample(8)[0]) == list(range(10, 18))
    questions = llm.DCO().questions(llm.DCO().dataset(llm.TextTask(ALIGNED)))
    assert list(consistency.first_questions(questions, 3)["trained_"]) != [0, 1, 2]
