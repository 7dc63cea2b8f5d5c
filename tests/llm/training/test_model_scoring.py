"""Scores of checkpoints and policies, reply by reply."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import llm
from jaxrl.llm.training import evaluation, model_scoring, sizing
from jaxrl.llm.training.rows import Rows
from tests.llm.helpers import CHECKPOINTS, GREEDY

MODEL = CHECKPOINTS / "qwen2"
ROWS = [{"prompt": f"Say {'a ' * (k * 5 % 7)}{k}", "answer": str(k % 3)} for k in range(12)]


@pytest.fixture
def echo(monkeypatch):
    """Sample j of an example says j % 4, so no model runs. It lists each batch's ids."""
    batches, drawn = [], {}

    def complete(key, model, dataset, prompts, *, group_size, **_):
        ids = np.asarray(prompts.ids).repeat(group_size)
        batches.append(ids)
        tokens = []
        for example in (dataset.examples[x] for x in ids):
            drawn[example.origin] = sample = drawn.get(example.origin, -1) + 1
            (digit,) = dataset.tokenizer.encode(str(sample % 4), add_special_tokens=False)
            tokens.append([digit, dataset.tokenizer.end_token])
        return Rows.given(prompts, jnp.array(tokens))

    monkeypatch.setattr(evaluation, "complete", complete)
    monkeypatch.setattr(model_scoring.Subject, "model", property(lambda subject: subject))
    return batches


@pytest.mark.parametrize("at_once", [3, 64])
def test_every_prompt_gets_its_own_samples_however_they_are_batched(at_once, echo, monkeypatch):
    monkeypatch.setattr(sizing, "rows_at_once", lambda *_: at_once)
    monkeypatch.setattr(sizing, "is_tiny", lambda _: False)
    rows = [*ROWS[:10], {"prompt": "Say nine", "answer": "9"}]
    scores = llm.score_model(MODEL, llm.TextTask(rows), whole=True, num_samples=4)
    assert sorted(x.prompt for x in scores.prompts) == sorted(x["prompt"] for x in rows)
    for prompt in scores.prompts:
        assert prompt.replies == list("0123")
        assert prompt.scores["accuracy"] == [x == prompt.answers[0] for x in "0123"]
    assert scores.metrics["eval/accuracy"] == pytest.approx(10 / 44)
    assert scores.numbers()["eval/pass@2"] == pytest.approx(10 / 22)
    assert scores.pass_at(4).value == pytest.approx(10 / 11)
    assert len({len(ids) for ids in echo}) == 1 and len(echo[0]) <= at_once
    assert "eval/loss" not in scores.metrics and "all 11 examples" in str(scores)


def test_repeats_and_prompts_that_were_trained_on_are_counted(echo):
    rows = [*ROWS[:4], {"prompt": ROWS[0]["prompt"] + " ", "answer": "0"}]
    trained = llm.TextTask([ROWS[0], ROWS[1], ROWS[9]], [ROWS[2]])
    scores = llm.score_model(MODEL, llm.TextTask(ROWS[8:], rows), trained_on=trained)
    assert [x.is_trained_on for x in scores.prompts] == [True, True, False, False, True]
    assert "4 distinct" in str(scores) and "trained on 3 of these 5" in str(scores)
    some = llm.score_model(MODEL, llm.TextTask(ROWS[8:], rows), examples=2)
    assert "2 of the 5 held-out" in str(some) and "is not known" in str(some)


def test_a_long_example_and_a_failed_reward_count_at_the_worst_score(echo):
    def reward(reply, example):
        return 2 / int(example["answer"])

    rows = [*ROWS[:3], {"prompt": "long " * 400, "answer": "1"}]
    options = {"num_samples": 2, "skip_long": True}
    task = llm.TextTask(ROWS[8:], rows, reward=reward, score_range=(-1, 2))
    scores = llm.score_model(MODEL, task, **options)
    assert [x.scores["reward"] for x in scores.prompts] == [[-1, -1], [2, 2], [1, 1], [-1, -1]]
    assert scores.metrics["eval/reward"] == scores.estimates()["reward"].value == 0.25
    unranged = llm.score_model(MODEL, llm.TextTask(ROWS[8:], rows, reward=reward), **options)
    assert not unranged.estimates() and "There is no reward" in str(unranged)


def test_each_term_of_a_reward_has_its_estimate_and_the_answers_give_pass_at_k(echo):
    def size(reply, example):
        return int(reply) / 3

    size.score_range = 0, 1
    terms = {"reward": {"right": "answer", "size": size}, "reward_weights": [2, -1]}
    scores = llm.score_model(MODEL, llm.TextTask(ROWS[8:], ROWS[:3], **terms), num_samples=4)
    means = {"accuracy": 0.25, "reward": 0, "mean/right": 0.25, "mean/size": 0.5}
    passes = {"pass@1": 0.25, "pass@2": 0.5, "pass@4": 1}
    found = {name: x.value for name, x in scores.estimates().items()}
    assert found == pytest.approx(means | passes, abs=1e-6)
    assert scores.metrics["eval/reward/size"] == pytest.approx(-0.5)
    assert scores.ranges["reward"] == [-1, 2] and scores.ranges["mean/size"] == [0, 1]


def test_a_reward_is_known_by_its_code_and_a_prompt_by_its_answer(echo):
    def scored(threshold, rows=ROWS[:3]):
        def reward(reply, example):
            return float(len(reply) > threshold)

        return llm.score_model(MODEL, llm.TextTask(ROWS[8:], rows, reward=reward))

    assert jaxrl.paired_differences(scored(1), scored(1, ROWS[2::-1]))["reward"].value == 0
    with pytest.raises(jaxrl.ConfigError, match="rewards differ: code"):
        jaxrl.paired_differences(scored(1), scored(2))
    with pytest.raises(jaxrl.ConfigError, match="other answers"):
        jaxrl.paired_differences(scored(1), scored(1, [x | {"answer": "7"} for x in ROWS[:3]]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_samples": 2, "sampling": GREEDY}, "would be the same"),
        ({"num_samples": 0}, "num_samples=0"),
        ({"max_new_tokens": 0}, "max_new_tokens=0"),
        ({"max_new_tokens": 300}, "need more than 256"),
        ({"unmasking": llm.Unmasking()}, "diffusion"),
        ({"system": "Hi", "chat": False}, "chat turned off"),
    ],
)
def test_bad_options_are_refused_before_the_weights_are_read(options, message, monkeypatch):
    monkeypatch.delattr(model_scoring.Subject, "model")
    with pytest.raises(jaxrl.ConfigError, match=message):
        llm.score_model(MODEL, llm.TextTask(ROWS), **options)


@pytest.mark.slow
def test_replies_and_the_loss_are_those_of_the_checkpoint(monkeypatch):
    model, tokenizer = llm.load_model(MODEL), llm.load_tokenizer(MODEL)
    task, system = llm.TextTask(ROWS[:2], ROWS[2:]), {"role": "system", "content": "Be brief."}
    asked = [[{"role": "user", "content": row["prompt"]}] for row in ROWS[2:]]
    losses = []
    for messages, row in zip(asked, ROWS[2:], strict=True):
        quoted = f' "{row["answer"]}"'  # As this checkpoint's template writes a message.
        label = [*tokenizer.encode(quoted, add_special_tokens=False), tokenizer.end_token]
        logits = np.array(model(np.array([tokenizer.encode_chat(messages) + label]))[0], float)
        predicted = logits[-len(label) - 1 : -1]
        losses += [*np.log(np.exp(predicted).sum(1)) - predicted[range(len(label)), label]]
    plain = llm.evaluate(MODEL, task, max_new_tokens=6)
    monkeypatch.setattr(sizing, "is_tiny", lambda _: False)  # It packs the loss, and sorts prompts.
    assert llm.evaluate(MODEL, task, max_new_tokens=6) == pytest.approx(plain, rel=1e-4)
    assert plain["eval/loss"] == pytest.approx(np.mean(losses), rel=1e-4)
    scores = llm.score_model(MODEL, task, max_new_tokens=6, system=system["content"])
    told = [[system, *messages] for messages in asked]
    expected = llm.generate(model, tokenizer, told, max_new_tokens=6, sampling=GREEDY)
    assert [x.replies[0] for x in scores.prompts] == expected and len(set(expected)) > 1


@pytest.mark.slow
def test_episodes_give_pass_at_k_of_their_successes():
    class Parity(llm.TextEnvironment):
        max_turns, max_new_tokens = 2, 2

        def reset(self, example):
            return 0, "Go."

        def step(self, state, reply):
            has_won = sum(map(ord, reply)) % 3 == 0
            return llm.Turn(state=state, observation="No.", reward=5.0 * has_won, is_over=has_won)

    task = llm.TextTask(ROWS[:2], ROWS[2:5], environment=Parity())
    scores = llm.score_model(MODEL, task, num_samples=4)
    won = np.array([x.scores["success"] for x in scores.prompts])
    assert [x.scores["reward"] for x in scores.prompts] == (5 * won).tolist()
    assert 0 < won.mean() == pytest.approx(scores.metrics["eval/success"]) and won.mean() < 1
    assert scores.pass_at(4).value == pytest.approx(won.any(1).mean())
