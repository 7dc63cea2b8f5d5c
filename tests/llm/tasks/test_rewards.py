"""The default check of answers, and sums of named rewards."""

import collections
import json
import math
import random

import numpy as np
import pytest

import jaxrl
from jaxrl import envs, llm
from jaxrl.core.behaviour import comparison, fingerprints
from jaxrl.core.metrics import to_numbers
from jaxrl.experiments import cli
from jaxrl.llm.training import task_scores
from jaxrl.llm.training.rows import with_rewards
from jaxrl.storage import migrations
from tests.llm.helpers import CHECKPOINTS, KEY, LETTERS, bare_context, rows_saying

SUMS = [{"prompt": f"{x} + {x}?", "answer": f"{x} + {x}\n#### {2 * x}"} for x in range(36, 46)]
CODE = """
def length(reply, example): return len(reply)
def worth(reply, example): return float(example["worth"])
"""


def length(reply, example):
    return len(reply)


def shouts(reply, example):
    return float(reply.isupper()) if reply != "?" else None


shouts.score_range = (0, 1)


def scores_of(task, *replies):
    example = next(x for x in (*task.train, *task.held_out) if x.origin == "example 0")
    return [task.score(reply, example) for reply in replies]


def test_the_final_answer_counts_unless_the_whole_reply_is_asked_for():
    replies = "So the answer is 72.", "#### 72", "\\boxed{72}", "#### 27", "36 +  36 #### 72"
    assert scores_of(llm.TextTask(SUMS), *replies) == [1, 1, 1, 0, 1]
    assert scores_of(llm.TextTask(SUMS, answer_match="whole"), *replies) == [0, 0, 0, 0, 1]


@pytest.mark.parametrize("match", ["final", "whole"])
def test_any_answer_of_a_list_is_right_for_any_model_and_beside_a_function(match):
    rows = [row | {"answer": ["Paris", "Lutetia"]} for row in SUMS]
    dataset = llm.GRPO().dataset(llm.TextTask(rows, answer_match=match))
    assert dataset.score(rows_saying(dataset, ["Paris", "Lutetia", "Rome"])).tolist() == [1, 1, 0]
    own = llm.TextTask(rows, reward=lambda reply, example: example["answer"].index(reply))
    assert scores_of(own, "Lutetia") == [1]
    with pytest.raises(jaxrl.ConfigError, match="one answer"):
        llm.TextTask(rows, exact=True)


def test_the_default_limit_holds_the_worked_answers_as_far_as_the_context_does():
    def limit(words, **options):
        rows = [row | {"answer": "x" * words + "\n#### 1"} for row in SUMS]
        task = llm.TextTask(rows, exact=False, **options)
        return llm.GRPO(max_length=200).dataset(task).max_new_tokens

    assert [limit(x) for x in (0, 56, 57, 300)] == [64, 64, 128, 200 - len("36 + 36?")]
    assert limit(57, answer_match="whole") == 64


def test_the_terms_add_up_and_their_range_is_that_of_the_sum():
    rng = random.Random(0)
    for _ in range(20):
        a, b = rng.uniform(-2, 2), rng.uniform(-2, 2)
        task = llm.TextTask(LETTERS, reward=["answer", shouts], reward_weights=[a, b])
        row = task.train[0]
        found = task.scores(row.answer, row)
        assert found["reward"] == pytest.approx(found["reward/answer"] + found["reward/shouts"])
        assert (found["reward/shouts"], found["mean/shouts"], found["accuracy"]) == (b, 1, 1)
        assert task.score_range == pytest.approx((min(0, a, b, a + b), max(0, a, b, a + b)))
        assert found.keys() == task.worst_scores.keys()
    assert llm.TextTask(LETTERS, reward=["answer", length]).score_range is None


def test_a_term_that_fails_spoils_only_itself_and_the_sum_that_needs_it(caplog):
    def logged(weight):
        task = llm.TextTask(LETTERS, reward=["answer", shouts], reward_weights={"shouts": weight})
        context = bare_context(llm.GRPO(), task)
        rows = rows_saying(context.dataset, [task.train[0].answer, "?"])
        rows = context.trainer.reward.assess(KEY, context, rows)
        means = task_scores.noted_means(task, with_rewards(rows, rows.rewards))
        return rows.rewards.tolist(), to_numbers(means)

    rewards, means = logged(-2)
    assert rewards[0] == -1 and math.isnan(rewards[1])
    assert (means["train/reward/shouts"], means["train/accuracy"]) == (-2, 0.5)
    assert "teach nothing" in caplog.text
    caplog.clear()
    rewards, means = logged(0)
    assert "weight is 0" in caplog.text and "teach nothing" not in caplog.text
    assert rewards == [1, 0] and means["train/mean/shouts"] == 0.5


def test_each_term_is_an_objective_of_copro_for_one_call():
    calls = collections.Counter()

    def counted(reply, example):
        calls[reply] += 1
        return len(reply)

    task = llm.TextTask(
        LETTERS, reward={"a": counted, "b": shouts, "c": length}, reward_weights=[-1, 2, 0]
    )
    reward = llm.VectorReward(num_objectives=2, num_constraints=0)
    context = bare_context(llm.GRPO(reward=reward), task)
    rows = reward.assess(KEY, context, rows_saying(context.dataset, ["AB", "abc"]))
    assert rows.rewards.tolist() == [[-2, 2], [-3, 0]] and calls == {"AB": 1, "abc": 1}
    with pytest.raises(jaxrl.ConfigError, match=r"num_objectives=2 and reward\.num_constraints=0"):
        llm.GRPO(reward=llm.VectorReward()).check(task)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward": [length, length]}, "Two rewards are named length"),
        ({"reward": {"a": "answer", "b": "answer"}}, "given twice"),
        ({"reward": []}, "empty"),
        ({"reward": "answers"}, "or answer for the check"),
        ({"reward": {"<b>": length}}, "has the name"),
        ({"reward": [length, shouts], "reward_weights": [1]}, "in order: length, shouts"),
        ({"reward": [length], "reward_weights": {"size": 1}}, "names 'size'"),
        ({"reward": [length, shouts], "reward_weights": [0, 0]}, "is 0"),
        ({"reward": [length], "reward_weights": [math.nan]}, "finite"),
        ({"reward": ["answer", length], "exact": True}, "takes no reward"),
        ({"reward": ["answer", length], "held_out": [{"prompt": "?"}]}, "no answer for the reward"),
        ({"answer_match": "last"}, "answer_match"),
    ],
)
def test_bad_rewards_are_refused_by_name(options, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        llm.TextTask(LETTERS, **options)


def test_a_run_knows_each_weight_and_the_code_of_each_term():
    first, *others = (
        llm.TextTask(LETTERS, reward={"a": "answer", "b": function}, reward_weights=[1, weight])
        for function, weight in [(length, 1), (length, 2), (shouts, 1)]
    )
    assert first.describe() != others[0].describe()
    changes = comparison.task_changes(*map(fingerprints.of_task, (first, others[1])))
    assert changes == ["the code of reward b has changed"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(CODE)
    (tmp_path / "sums.jsonl").write_text("\n".join(json.dumps(x | {"worth": 3}) for x in SUMS))
    return tmp_path


@pytest.mark.parametrize(
    ("algorithm", "options", "is_refused"),
    [
        ({"name": "grpo", "model": "hub/model"}, {}, True),
        ({"name": "grpo", "model": "hub/model"}, {"answer_match": "whole"}, False),
        ({"name": "grpo", "model": "hub/model"}, {"reward_function": "mine.py:length"}, False),
        ({"name": "grpo", "model": None}, {}, False),
        ({"name": "grpo", "model": None}, {"exact": False}, True),
        ({"name": "grpo", "model": None}, {"packs": (1,)}, True),
        ({"name": "bcr", "model": None}, {}, True),
    ],
)
def test_a_run_that_compared_whole_replies_does_not_go_on_with_final_answers(
    folder, algorithm, options, is_refused
):
    current = json.loads(json.dumps(envs.make("Data", path="sums.jsonl", **options).describe()))
    old = {name: x for name, x in current.items() if name != "answer_match"}
    old["options"] = {name: x for name, x in old["options"].items() if name != "answer_match"}
    stored = {"algorithm": algorithm, "sweep": {}, "env": old}
    assert (migrations.upgraded(stored, {"env": current})["env"] != current) == is_refused
    if is_refused:
        assert migrations.upgraded(stored)["env"]["options"]["answer_match"] == "whole"


@pytest.mark.slow
def test_the_command_line_logs_continues_and_scores_several_rewards(folder, capsys):
    rewards = ["--reward=answer", "--reward=size=mine.py:length", "--reward=mine.py:worth"]
    settings = "lora_rank=2 batch_size=2 group_size=4 max_new_tokens=4 reward_weights=1,-0.5,2"
    first = ["--algo=grpo", "--data=sums.jsonl", f"--model={CHECKPOINTS / 'llama'}"]
    first += ["--iterations=1", *(f"--set={x}" for x in settings.split())]
    train = ["train", "--workdir=run", "--compilation_cache="]
    assert cli.run([*train, *first, *rewards]) == 0
    for command in (train, ["eval", "run"]):
        assert cli.run(command) == 2 and " ".join(rewards) in capsys.readouterr().err
        assert cli.run([*command, *reversed(rewards)]) == 2
    assert cli.run([*train, *rewards, "--iterations=2"]) == 0
    final = jaxrl.load_result("run").runs[0].final
    for side in ("train", "eval"):
        assert final[f"{side}/reward/worth"] == 6 and final[f"{side}/accuracy"] == 0
        np.testing.assert_allclose(final[f"{side}/reward"], 6 - final[f"{side}/mean/size"] / 2)
    capsys.readouterr()
    assert cli.run(["eval", "run", "--json", "--compilation_cache=", *rewards]) == 0
    assert json.loads(capsys.readouterr().out)["eval/reward/size"] == final["eval/reward/size"]
