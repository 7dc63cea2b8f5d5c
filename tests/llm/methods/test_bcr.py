import collections
import random

import numpy as np
import pytest

import jaxrl
from jaxrl import envs, llm
from jaxrl.llm.tasks.packs import PackedTask, boxed_answers, deal
from tests.helpers import assert_trees_equal
from tests.llm.helpers import KEY, SMALL_MODEL, bare_context, rows_saying

TASK = llm.TextTask(
    [{"prompt": f"Half of {2 * x}?", "answer": x, "level": f"Level {x % 3}"} for x in range(30)],
    [{"prompt": f"Twice {x}?", "answer": 2 * x} for x in range(4)],
)
PACKS = PackedTask(TASK, [TASK.train[4:7]], [TASK.held_out])


def score(reply):
    return PACKS.score(reply, PACKS.train[0])


def box(label, answer):
    return f"Answer {label}: \\boxed{{{answer}}}"


@pytest.mark.parametrize("padding", ["", "Let me think. " * 500])
def test_two_of_three_are_worth_two_thirds_however_wordy(padding):
    assert score(padding.join([box(1, 4), box(2, 0), box(3, 6), ""])) == pytest.approx(2 / 3)


@pytest.mark.parametrize(("tokens", "expected"), [(40, [1, 1, 0]), (30, [1, 1, 1])])
def test_a_wordy_solver_loses_the_last_problem_and_keeps_the_others(tokens, expected):
    bcr = llm.GRPO(prompts=llm.Packing(), reward=llm.PackReward(), max_new_tokens=100)
    context = bare_context(bcr, TASK)
    answers = [x.answer for x in context.dataset.examples[0].fields["problems"]]
    reply = "".join(box(k, x).rjust(tokens) for k, x in enumerate(answers, 1))
    rows = rows_saying(context.dataset, [reply])
    rows = bcr.reward.assess(
        KEY, context, rows.replace(mask=rows.mask & (np.arange(rows.mask.shape[1]) < 100))
    )
    assert rows.notes["marks"][0].tolist() == expected and rows.rewards == pytest.approx(
        np.mean(expected)
    )


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (box(1, "\\frac{A{1}}{2}"), {1: "\\frac{A{1}}{2}"}),
        (box(1, 4) + box(2, 5)[:-1], {1: "4"}),
        (box(1, 3) + box(1, 4) + box(1, 5)[:-1], {1: "4"}),
        (box(10, 4), {10: "4"}),
        ("}{ \\boxed{4} **answer #2:** $\\boxed {5}$", {2: "5"}),
        ("A750;750A{0}B1B{1}C{", {1: "0", 2: "1"}),
        ("A{1B{2}C{3}", {2: "2", 3: "3"}),
        (box(1, 4) + " since $A{=}3$ and class B{}", {1: "4"}),
    ],
)
def test_the_last_complete_box_of_a_label_is_its_answer(reply, expected):
    assert boxed_answers(reply) == expected


def test_swapped_labels_and_an_echo_of_the_prompt_score_nothing():
    assert score(box(2, 4) + box(3, 5) + box(1, 6)) == score(PACKS.train[0].prompt) == 0
    assert score(PACKS.train[0].completion) == 1


def test_boxes_are_found_among_any_other_text():
    rng = random.Random(0)
    for _ in range(300):
        answers = {
            k: "".join(rng.choices(["1", "{x}", "{{}}"], k=3)) for k in rng.sample(range(1, 13), 3)
        }
        noise = ["".join(rng.choices(["{", "}", "1", " ", "boxed", "é\n"], k=9)) for _ in answers]
        assert (
            boxed_answers("".join(x + box(*y) for x, y in zip(noise, answers.items(), strict=True)))
            == answers
        )


def test_a_pass_uses_each_problem_once_and_a_pack_each_stratum():
    packs = deal(TASK.train, (3, 3))
    for one in (packs[:10], packs[10:]):
        assert sorted(int(x.answer) for pack in one for x in pack) == list(range(30))
    orders = [tuple(int(x.answer) % 3 for x in pack) for pack in packs]
    assert (
        all(sorted(x) == [0, 1, 2] for x in orders)
        and len(set(orders)) > 3
        and packs[:10] != packs[10:]
    )
    uneven = collections.Counter(x.answer for pack in deal(TASK.train, (4,)) for x in pack)
    assert len(uneven) == 28 and set(uneven.values()) == {1}
    with pytest.raises(jaxrl.ConfigError, match="A pack of 5 needs more than these 4"):
        llm.GRPO(prompts=llm.Packing(eval_sizes=(5,))).check(TASK)


def test_what_sft_teaches_of_a_pack_earns_the_whole_reward():
    task = envs.make("RunningSum", packs=(1, 4), train_size=8, held_out_size=4)
    assert [len(x.fields["problems"]) for x in task.train] == [1] * 8 + [4] * 2
    assert all(
        task.score(y, x) == 1 for x in task.train for y in (x.completion, x.terse_completion)
    )
    problem = task.train[0].fields["problems"][0]
    assert int(problem.answer) == sum(map(int, problem.terse_prompt[:-1])) % 10


class Recited(llm.Rollout):
    def __call__(self, key, model, dataset, prompts, **options):
        answer = dataset.examples[prompts.ids[0]].fields["problems"][0].answer
        rows = rows_saying(
            dataset, [box(1, answer), box(1, 77), "no", box(1, answer) + "!"], prompts.ids
        )
        return rows.replace(log_probs=rows.log_probs - np.log(257))


@pytest.mark.slow(optimized=False)
def test_with_packs_of_one_the_update_is_grpos_on_the_same_text():
    grpo = llm.GRPO(architecture=SMALL_MODEL, batch_size=1, group_size=4, rollout=Recited())
    bcr = grpo.replace(prompts=llm.Packing(size=1), reward=llm.PackReward())
    (ours, metrics), (theirs, _) = (
        x.step(KEY, task, x.init(KEY, task), 0)
        for x, task in ((bcr, TASK), (grpo, bcr.prompts.prepare(TASK)))
    )
    assert metrics["train/reward"].total == 2 and metrics["grad_norm"].total > 0.01
    assert_trees_equal(ours.weights, theirs.weights)
