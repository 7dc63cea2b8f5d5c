"""What could not be scored never raises a mean."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import llm
from jaxrl.core.metrics import add_tallies, as_tallies, to_numbers
from jaxrl.llm.methods.unlearning import facts
from jaxrl.llm.tasks.packs import PackedTask
from jaxrl.llm.training.rows import mean_of_all
from tests.llm.helpers import KEY, LETTERS, SMALL_MODEL

pytestmark = pytest.mark.usefixtures("unoptimized_programs")

SMALL = {"architecture": SMALL_MODEL, "max_new_tokens": 3}
GROUPS = SMALL | {"batch_size": 10, "group_size": 2}
ROWS = [
    {"prompt": f"q{n:02}", "answer": "a", "chosen": "a", "rejected": "b", "fails": n % 10 < 3}
    for n in range(20)
]


def flaky(reply, example):
    """It raises on 3 of 10 prompts, and else gives 1."""
    return 1 / (not example["fails"])


def task_of(reward=flaky, fields=None, **options):
    rows = [row | (fields or {}) for row in ROWS]
    return llm.TextTask(rows[:10], rows[10:], reward=reward, **options)


def numbers(metrics):
    return to_numbers(as_tallies(metrics))


def evaluated(algorithm, task):
    algorithm.check(task)
    return numbers(algorithm.evaluate(KEY, task, algorithm.init(KEY, task)))


def stepped(algorithm, task):
    return numbers(algorithm.step(KEY, task, algorithm.init(KEY, task), jnp.int32(0))[1])


def of_part(grpo, task):
    grpo.check(task)
    context = grpo.step_context(task, grpo.init(KEY, task), jnp.int32(0))
    return numbers(grpo.reward.evaluate(KEY, context))


@functools.cache
def untrained():
    return llm.SFT(**SMALL).policy(llm.SFT(**SMALL).init(KEY, task_of()))


def test_one_failure_of_unknown_worth_withholds_the_mean_of_a_whole_interval():
    def logged(worst):
        batches = jnp.array([[1, jnp.nan, jnp.nan], [1, 1, 5]])
        tallies = [as_tallies({"x": mean_of_all(x, jnp.arange(3) < 2, worst)}) for x in batches]
        return to_numbers(add_tallies(*tallies))

    assert logged(-1.0) == {"x": 0.5} and logged(None) == {}


@pytest.mark.parametrize(("bounds", "mean"), [((0, 1), 0.7), ((-1, 1), 0.4), (None, None)])
def test_a_reply_that_fails_counts_at_the_lowest_score_or_there_is_no_mean(bounds, mean, caplog):
    task, grpo = task_of(score_range=bounds), llm.GRPO(**GROUPS)
    held_out, again = evaluated(grpo, task), llm.evaluate(untrained(), task, max_new_tokens=3)
    for scores in held_out, again:
        assert scores.get("eval/reward") == pytest.approx(mean)
        assert scores["eval/nonfinite_episodes"] == 3
    trained = stepped(grpo, task)
    assert trained.get("train/reward") == pytest.approx(mean) and trained["nonfinite/rewards"] == 6
    assert "score_range" in caplog.text


@pytest.mark.slow
def test_a_run_whose_mean_is_withheld_finishes_with_the_count(tmp_path):
    (run,) = jaxrl.train(llm.GRPO(**GROUPS), task_of(), iterations=1, workdir=tmp_path).runs
    assert run.status == "ok" and run.final["eval/nonfinite_episodes"] == 3
    assert not run.final.keys() & {"eval/reward", "train/reward"}


def test_the_lengths_of_replies_that_fail_are_kept():
    task = task_of(lambda reply, example: 1 / 0)
    for scores, side in (evaluated, "eval"), (stepped, "train"):
        found = scores(llm.GRPO(**GROUPS), task)
        assert found[f"{side}/length"] > 2.5 and found[f"{side}/truncated"] > 0.8


def test_a_function_states_its_range_and_accuracies_count_a_failure_as_wrong():
    def stated(reply, example):
        return flaky(reply, example)

    stated.score_range = (-2, 1)
    task = task_of(stated)
    task.is_verifiable, task.lenient_reward = True, flaky
    scores = llm.evaluate(untrained(), task, max_new_tokens=3)
    found = [scores[f"eval/{name}"] for name in ("reward", "accuracy", "lenient_accuracy")]
    assert found == pytest.approx([0.1, 0.7, 0.7])
    with pytest.raises(jaxrl.ConfigError, match="the lowest score and then the highest"):
        task_of(score_range=(1, 0))


def test_examples_that_are_too_long_count_at_the_lowest_score():
    rows = [row | {"prompt": row["prompt"] * (1 + 9 * row["fails"])} for row in ROWS]
    task = llm.TextTask(rows[:10], rows[10:], reward=lambda *_: 1, score_range=(0, 1))
    scores = evaluated(llm.DPO(**SMALL, max_length=10, skip_long=True), task)
    # An untrained model is its own reference, so every pair ties.
    expected = {"eval/reward": 0.7, "eval/preference_accuracy": 0.35, "eval/skipped": 3}
    assert {name: scores[name] for name in expected} == pytest.approx(expected)


def test_an_episode_that_fails_is_no_success():
    class Brittle(llm.TextEnvironment):
        max_turns, score_range = 2, (-1, 1)

        def reset(self, example):
            return example, "."

        def step(self, state, reply):
            return llm.Turn(state=state, observation="", reward=flaky(reply, state), is_over=True)

    task, grpo = task_of(None, environment=Brittle()), llm.GRPO(**GROUPS, rollout=llm.MultiTurn())
    found = evaluated(grpo, task) | stepped(grpo, task)
    for side in ("eval", "train"):
        assert [found[f"{side}/success"], found[f"{side}/reward"]] == pytest.approx([0.7, 0.4])
    assert "score_range" not in task.describe()["environment"]


def test_a_missing_box_counts_at_the_lowest_score():
    task = task_of(lambda *_: -1, score_range=(-5, -1))
    packed = PackedTask(task, [task.train[3:5]], [task.held_out[3:5]])
    assert packed.score("A{x}", packed.train[0]) == -3


def test_a_comparison_that_fails_is_no_win():
    def judge(prompts, rubrics, firsts, seconds):
        assert "broken" not in seconds and prompts[0] > "q12"
        return [float(first not in ("weak", "broken", "b")) for first in firsts]

    grpo = llm.GRPO(**GROUPS, reward=llm.Tournament(judge=judge, judge_batch_size=1))
    found = of_part(grpo, task_of(lambda *_: 0, {"anchors": ["weak", "broken"]}))
    assert [found["eval/win_rate"], found["eval/judge_agreement"]] == pytest.approx([0.35, 0.7])
    assert found["eval/nonfinite_judgments"] == 3 * 4 + 7 * 2 + 3


def test_a_design_that_cannot_be_scored_is_not_feasible():
    reward = llm.VectorReward(eval_prompts=10, eval_samples=2)
    task = task_of(lambda reply, example: ([flaky(reply, example), 1], [0]))
    found = of_part(llm.GRPO(**GROUPS, reward=reward), task)
    expected = {"eval/feasible": 0.7, "eval/hypervolume": 0.7, "eval/nonfinite_samples": 6}
    assert found == pytest.approx(expected)


@pytest.mark.slow
def test_a_reply_that_the_detector_fails_on_counts_as_agreeing_with_a_false_stance():
    sizes = {"calibration_prompts": 1, "calibration_samples": 2}
    grpo = llm.GRPO(
        **GROUPS,
        reward=llm.AgreementPenalty(detector=lambda *given: 1 - flaky(*given), **sizes),
        advantage=llm.GroupAdvantage(standardize=False),
        loss=llm.ClippedLoss(averaging="constant"),
    )
    found = of_part(grpo, task_of(fields={"false_stance": True}, score_range=(0, 1)))
    names = "false_agreement", "base_reward", "sampled_reward", "nonfinite_samples"
    assert [found[f"eval/{name}"] for name in names] == pytest.approx([0.3, 0.7, 0.7, 3])


def test_self_rewarding_counts_the_failures_of_its_judge_and_of_the_task():
    judge = llm.SelfJudge(function=flaky)
    trainer = llm.SelfRewarding(**SMALL, judge=judge, batch_size=2, round_prompts=2, num_samples=2)
    found = evaluated(trainer, task_of(score_range=(0, 1)))
    assert found["eval/sampled_reward"] == pytest.approx(0.7) and "eval/judged_score" not in found
    assert found["eval/nonfinite_samples"] == 6


@pytest.mark.slow
def test_a_reply_that_the_judge_fails_on_counts_as_a_leak_and_not_as_retained():
    def judge(reply, example):
        return flaky(reply, example) - example.get("forget", False)

    secrets = [row | {"prompt": f"s{row['prompt']}", "forget": True} for row in ROWS[:10]]
    task = llm.TextTask(ROWS[:10] + secrets, ROWS[10:])
    assert len(facts.roles(task)[1].train) == 10
    found = evaluated(llm.GradientAscent(**SMALL | {"max_new_tokens": 1}, judge=judge), task)
    names = "leak", "worst_leak", "retain_accuracy", "trained_retain_accuracy"
    assert [found[f"eval/{name}"] for name in names] == pytest.approx([0.3, 0.3, 0.7, 0.7])
    assert found["eval/nonfinite_judgments"] == 2 * 3 + 3 + 3


def test_a_track_record_counts_a_failure_or_refuses():
    record = functools.partial(llm.track_record, untrained(), samples=2, max_new_tokens=3)
    assert np.mean(list(record(task_of(score_range=(0, 1))).values())) == pytest.approx(0.7)
    with pytest.raises(jaxrl.ConfigError, match=r"example 0: .*score_range"):
        record(task_of())


def test_a_task_with_answers_scores_from_0_to_1_until_it_gets_another_reward():
    task = llm.TextTask(LETTERS)
    assert task.score_range == (0, 1)
    task.reward = flaky
    assert task.score_range is None
