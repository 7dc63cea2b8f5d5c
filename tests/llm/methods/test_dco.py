import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl import envs, llm
from jaxrl.core.metrics import as_tallies, to_numbers
from jaxrl.llm.methods.dco import consistency
from jaxrl.llm.methods.dco.trainer import MarginLoss, draw_pairs, with_targets
from tests.llm.helpers import KEY, SMALL_MODEL, bare_rows, shaken
from tests.llm.methods.cases import ALIGNED

START = np.log(np.float32([[0.7, 0.2, 0.1], [0.2, 0.5, 0.3]]))
PAIRS = np.array(list(itertools.combinations(range(3), 2)))
DCO = llm.DCO(architecture=SMALL_MODEL)


def loss(log_probs, direction, pairs=PAIRS, start=START):
    def as_rows(table):
        return table[:, pairs].swapaxes(0, 1).reshape(-1, 1)

    rows = with_targets(bare_rows([1] * len(as_rows(start))), as_rows(start), direction, len(pairs))
    return MarginLoss()(as_rows(log_probs), None, rows, None)[0]


def solution(direction, start=START):
    adam = optax.adam(optax.linear_schedule(0.05, 0, 1500))

    def update(now, _):
        gradient = jax.grad(lambda x: loss(jax.nn.log_softmax(x), direction, start=start))(now[0])
        steps, moments = adam.update(gradient, now[1])
        return (now[0] + steps, moments), None

    return jax.nn.softmax(jax.lax.scan(update, (start, adam.init(start)), length=1500)[0][0])


@pytest.mark.parametrize(
    ("direction", "expected"),
    [
        (1.0, np.array([[14, 10, 3]] * 2) / 27),
        (2.0, [[0.3218, 0.5747, 0.1034], [0.3444, 0.4603, 0.1953]]),
    ],
)
def test_a_table_converges_to_the_optimum_of_the_on_policy_objective(direction, expected):
    found = solution(direction)
    np.testing.assert_allclose(found, expected, atol=3e-4)

    def objective(logits):
        log_probs, weights = jax.nn.log_softmax(logits), np.array([[direction], [1 / direction]])
        return (jnp.exp(log_probs) * (weights * START[::-1] - log_probs + START)).sum()

    assert np.abs(jax.grad(objective)(jnp.log(found))).max() < 3e-4
    assert np.abs(jax.grad(objective)(START)).max() > 0.1


def test_all_languages_converge_to_one_product():
    start = np.vstack([START, np.log(np.float32([0.1, 0.3, 0.6]))])
    np.testing.assert_allclose(solution(1.0, start), np.array([[14, 30, 18]] * 3) / 62, atol=3e-4)


def test_the_first_loss_and_the_symmetries():
    assert loss(START, 1.0, PAIRS[:1]) == pytest.approx(2.16905, abs=1e-5)
    now = np.random.default_rng(0).standard_normal((2, 3), np.float32)
    same = [
        loss(now, 3.0, PAIRS[:, ::-1]),
        loss(now[::-1], 1 / 3, start=START[::-1]),
        loss(now + np.float32([[5], [0]]), 3.0),
    ]
    np.testing.assert_allclose(same, loss(now, 3.0), 1e-5)


def test_rankc_of_the_worked_examples_also_with_padding():
    others = jnp.array([[3.0, 2, 1], [2, 3, 1], [1, 2, 3]])
    for scores in (others, jnp.pad(others, [(0, 0), (0, 2)], constant_values=-jnp.inf)):
        found = consistency.rank_consistency(scores[[0, 0, 0], :], scores)
        np.testing.assert_allclose(found, [1, 0.3348, 0.2124], atol=1e-4)


def test_a_step_draws_two_forms_that_exist_and_the_same_two_candidates_evenly():
    forms, candidates = draw_pairs(KEY, np.tile([4, -1, 6, 9], (9000, 1)), np.full(9000, 3), False)
    drawn, counts = np.unique(forms.reshape(-1, 2), axis=0, return_counts=True)
    assert drawn.tolist() == [[4, 6], [4, 9], [6, 9]] and counts.min() > 2850
    assert (candidates[::2] == candidates[1::2]).all()
    drawn, counts = np.unique(candidates[::2], axis=0, return_counts=True)
    assert (
        drawn.tolist() == [list(x) for x in itertools.permutations(range(3), 2)]
        and counts.min() > 1400
    )


@pytest.mark.parametrize("ranking", ["sum", "mean"])
def test_candidates_in_any_script_get_the_models_log_probabilities(ranking):
    task = llm.TextTask(ALIGNED)
    state, questions = DCO.init(KEY, task), DCO.questions(DCO.dataset(task))
    model = DCO.current_model(state).replace(params=shaken(state.weights.params))
    scores = consistency.candidate_scores(model, questions, np.arange(1), ranking)[1]
    assert questions.languages == ["en", "ru", "zh"]
    for language, (form, gap) in enumerate(zip(questions.forms[0], [" ", " ", ""], strict=True)):
        example, encode = questions.dataset.examples[form], questions.dataset.tokenizer.encode
        tokens = np.array(encode(example.prompt + gap + example.fields["candidates"][1]))
        each = jax.nn.log_softmax(model(tokens[None])[0])[np.arange(len(tokens) - 1), tokens[1:]]
        expected = (
            each.mean() if ranking == "mean" else each[len(encode(example.prompt)) - 1 :].sum()
        )
        assert scores[0, language, 1] == pytest.approx(float(expected), rel=1e-5)


@pytest.mark.slow(optimized=False)
def test_a_steps_targets_come_from_the_starting_model():
    rows = [row | {"candidates": row["candidates"][:2]} for row in ALIGNED]
    task, dco = llm.TextTask(rows), DCO.replace(languages=("ru", "en"), direction=2, batch_size=10)
    state, questions = dco.init(KEY, task), dco.questions(dco.dataset(task))
    state = state.replace(weights=state.weights.replace(params=shaken(state.weights.params)))
    now, start = (
        np.diff(consistency.candidate_scores(x, questions, np.arange(10))[0])[..., 0]
        for x in (dco.current_model(state), dco.context(task).base.starting(state))
    )
    expected = np.abs(now - start - [2, 0.5] * start[:, ::-1]).sum(1).mean()
    metrics = to_numbers(as_tallies(dco.step(KEY, task, state, np.int32(0))[1]))
    assert questions.train_size == 10 and metrics["loss"] == pytest.approx(expected, rel=1e-4)


def test_the_measures_count_each_pair_of_forms_and_skip_what_is_missing():
    sums = jnp.log(
        jnp.array([[[0.4, 0.1], [0.1, 0.3], [0, 0]], [[0.2, 0.1], [0.5, 0.1], [0.3, 0.1]]])
    )
    found = consistency.measure(sums, sums, np.array([[0, 0, -1], [-1, 0, 1]]), ("a", "b", "c"))
    found = {name: float(x.total / x.weight) for name, x in found.items()}
    assert (
        found["rankc"] == pytest.approx((3 + 1 / (1 + np.e)) / 4) and found["top_agreement"] == 0.75
    )
    assert [found[f"accuracy_{x}"] for x in "abc"] == [1, 0.5, 0]
    assert found["candidate_mass"] == pytest.approx(2.2 / 5)


def test_a_table_gives_the_same_questions_and_keeps_their_forms_together(tmp_path):
    lines = ["Question_ID;Language;Prompt;Answer;Candidate 2;Candidate 1;Candidate 3"]
    for row in ALIGNED[::-1]:
        first, second, *third = row["candidates"]
        cells = row["question_id"], f" {row['language'].upper()}", row["prompt"], row["answer"]
        lines.append(";".join(map(str, [*cells, second, first, *third])))
    (tmp_path / "a.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    tasks = llm.TextTask(ALIGNED), envs.make("Data", path=str(tmp_path / "a.csv"))
    policy = DCO.policy(DCO.init(KEY, tasks[0]))
    assert llm.measure_consistency(policy, tasks[1]) == pytest.approx(
        llm.measure_consistency(policy, tasks[0])
    )
    assert len({x.question for x in tasks[1].held_out}) == 2 and len(tasks[1].held_out) == 6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"language": ""}, "example 0: there is no language"),
        ({"language": "ru"}, "same question_id and language"),
        ({"candidates": ["a"]}, "2 to 64 candidates"),
        ({"candidates": ["one", "b", "c", "d"]}, "candidates, and 4 in example 0"),
        ({"answer": "two"}, "order must be the same in every language"),
        ({"answer": "none"}, "is none of the candidates"),
    ],
)
def test_a_bad_row_is_named(change, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        DCO.check(llm.TextTask([ALIGNED[0] | change, *ALIGNED[1:]]))


def test_a_language_of_one_row_is_pointed_out(caplog):
    rows = [ALIGNED[0] | {"language": "en."}, ALIGNED[1] | {"language": "\uff32U"}, *ALIGNED[2:]]
    DCO.check(llm.TextTask(rows))
    assert caplog.text.count("misspelt") == 1 and "in the language 'en.'" in caplog.text
