import copy

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import envs, llm
from jaxrl.envs.text.preferences import quality
from jaxrl.llm.generation.text import encode_prompt
from jaxrl.llm.methods.tsrl import anchors, judges
from jaxrl.llm.models.tokenizer import byte_tokenizer
from tests.llm.helpers import KEY, bare_context, logits_of, rows_saying, tiny

ANCHORS = ["1", "2", "3", "4"]


def perfect(prompts, rubrics, firsts, seconds):
    return np.heaviside(np.float32(firsts) - np.float32(seconds), 0.5)


def assessed(judge, replies, anchors=ANCHORS, **options):
    rows = [{"prompt": x, "anchors": anchors} for x in "ab"]
    context = bare_context(llm.GRPO(), llm.TextTask(rows[:1], rows[1:]))
    tournament = llm.Tournament(judge=judge, **options)
    return tournament.assess(KEY, context, rows_saying(context.dataset, replies))


@pytest.mark.parametrize("both_orders", [True, False])
def test_a_perfect_judge_gives_the_share_of_anchors_beaten(both_orders):
    rows = assessed(perfect, ["0", "2", "2.5", "5"], both_orders=both_orders)
    assert rows.rewards.tolist() == [0, 0.375, 0.5, 1]
    assert rows.notes["asked"].tolist() == [4 + 4 * both_orders] * 4


def test_a_judge_that_sees_only_the_position_teaches_nothing():
    rows = assessed(lambda prompts, *others: [1] * len(prompts), ["0", "5"])
    assert rows.rewards.tolist() == [0.5, 0.5] and not llm.GroupAdvantage()(rows).any()


def test_independent_judgments_have_the_variance_of_their_sum():
    rng, chances = np.random.default_rng(0), {"1": 0.9, "2": 0.5, "3": 0.3, "4": 0.1}

    def judge(prompts, rubrics, firsts, seconds):
        first = [chances.get(b) or 1 - chances[a] for a, b in zip(firsts, seconds, strict=True)]
        return rng.random(len(first)) < first

    rewards = assessed(judge, ["x"] * 4000, both_orders=False).rewards
    assert rewards.var() == pytest.approx((0.09 + 0.25 + 0.21 + 0.09) / 16, 0.06)


def test_flipped_verdicts_shrink_the_reward_towards_a_half():
    rng = np.random.default_rng(0)

    def judge(*columns):
        return abs(perfect(*columns) - (rng.random(len(columns[0])) < 0.2))

    means = assessed(judge, ["0", "1.5", "5"] * 600).rewards.reshape(-1, 3).mean(0)
    np.testing.assert_allclose(means, 0.2 + 0.6 * np.array([0, 0.25, 1]), atol=0.015)


def test_a_reward_depends_neither_on_its_group_nor_on_the_order_of_anchors_which_stay():
    def meddling(*columns):
        verdicts = perfect(*columns)
        for column in columns:
            column.clear()
        return verdicts

    given = copy.copy(ANCHORS[::-1])
    assert (
        assessed(meddling, ["3.5"], given).rewards[0] == assessed(perfect, ["9", "3.5"]).rewards[1]
    )
    assert given == ANCHORS[::-1]


def test_replies_that_were_judged_never_become_anchors():
    rows = [{"prompt": x, "anchors": ANCHORS} for x in "ab"]
    context = bare_context(llm.GRPO(), llm.TextTask(rows[:1], rows[1:]))
    tournament = llm.Tournament(judge=perfect)
    found = [
        tournament.assess(KEY, context, rows_saying(context.dataset, [x])).rewards[0]
        for x in ("3.5", "9", "3.5")
    ]
    assert found == [0.75, 1, 0.75]


def test_failed_judgments_are_left_out_and_counted(caplog):
    def judge(prompts, rubrics, firsts, seconds):
        verdicts = perfect(prompts, rubrics, firsts, seconds)
        return [
            7 if pair == ("4", "2.5") else x
            for x, *pair in zip(verdicts, firsts, seconds, strict=True)
            for pair in [tuple(pair)]
        ]

    rows = assessed(judge, ["2.5", "junk", "5"])
    np.testing.assert_allclose(rows.rewards, [2 / 3, np.nan, 1], 1e-6)
    faults = llm.Tournament().describe(rows)["nonfinite/judgments"]
    assert (faults.count, faults.attempts) == (10, 24)  # One order that fails voids the other.
    assert caplog.text.count("raised ValueError") == 1 and "returned 7 (not between" in caplog.text


def test_anchors_are_read_from_lists_cells_or_columns_and_count_in_the_checksum(tmp_path):
    files = {
        "a.jsonl": '{"prompt": "p", "anchors": ["x", "y", "x"]}\n{"prompt": "q", "anchors": ["z"]}',
        "b.csv": 'prompt,anchors\np,"[""x"", ""y""]"\nq,"[""z""]"',
        "c.csv": "\ufeffPrompt;Anchor 1;Anchor_2\r\np;x;y\r\nq;z;\r\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
        task = envs.make("Data", path=str(tmp_path / name))
        found = sorted(map(anchors.anchors_of, (*task.train, *task.held_out)))
        assert found == [["x", "y"], ["z"]]
    (tmp_path / "c.csv").write_text("prompt,anchor 1\np,other\nq,other")
    assert envs.make("Data", path=str(tmp_path / "c.csv")).describe() != task.describe()
    (tmp_path / "c.csv").write_text("prompt,anchors\np,x\nq,z")
    with pytest.raises(jaxrl.ConfigError, match=r"In line \d of .* anchors must list completions"):
        llm.GRPO(reward=llm.Tournament(judge=perfect)).check(
            envs.make("Data", path=str(tmp_path / "c.csv"))
        )


def test_new_anchors_are_distinct_and_spread_over_the_judges_ranking(monkeypatch):
    monkeypatch.setattr(anchors, "generate", lambda *_: [*"30172645", *"11111112"])
    assert llm.make_anchors(None, None, ["p", "q"], perfect, count=2) == [["2", "6"], ["1", "2"]]


def test_a_model_judges_by_the_logits_of_its_two_labels():
    model, tokenizer = tiny(vocab_size=257, num_layers=1, max_length=200), byte_tokenizer()
    firsts = ["zz", "?" * 40, "long" * 50, "\n", "é"]
    found = llm.ModelJudge(model, tokenizer)(["p"] * 5, ["r"] * 5, firsts, ["b"] * 5)
    questions = [
        judges._QUESTION.format(rubric="r", prompt="p", first=x, second="b") for x in firsts
    ]
    batch = llm.pad_left([encode_prompt(tokenizer, f"{x}\nAnswer:", None) for x in questions])
    logits = jax.device_get(logits_of(model, *batch))[:, -1, tokenizer.encode("AB")]
    np.testing.assert_array_equal(
        found, np.where(np.arange(5) == 2, np.nan, logits[:, 0] > logits[:, 1])
    )


def test_wordsmiths_quality():
    scores = [
        quality(x, {"required": "cab"})
        for x in ("cabdefghijkl", "bacdefghijkl", "cccccccccccc", "")
    ]
    np.testing.assert_allclose(scores, [1, 2 / 3, (1 / 3 + 1 / 12) / 3, 0])
