import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import llm
from jaxrl.core.metrics import as_tallies, to_numbers
from jaxrl.llm.methods.self_rewarding.pairs import Pairs, Scored
from jaxrl.llm.training.losses import PreferenceLoss
from tests.helpers import assert_trees_equal
from tests.llm.helpers import (
    KEY,
    LETTERS,
    SMALL_MODEL,
    bare_rows,
    loss_gradient,
    rows_saying,
    shaken,
)
from tests.llm.methods.cases import TURNS

TASK = llm.TextTask(LETTERS, reward=lambda reply, example: len(reply))
SIZES = {"batch_size": 2, "round_prompts": 4, "num_samples": 3, "max_new_tokens": 2}
TEMPORAL = llm.SelfRewarding(architecture=SMALL_MODEL, learning_rate=0.01, **SIZES)


def scored(scores, first_token):
    scores = jnp.atleast_2d(jnp.asarray(scores, jnp.float32))
    tokens = jnp.broadcast_to(first_token + jnp.arange(scores.shape[1]), scores.shape)
    return Scored(tokens=tokens[..., None], scores=scores)


def names(pairs):
    return int(pairs.chosen.tokens[0, 0]), int(pairs.rejected.tokens[0, 0])


def test_the_pairs_of_the_worked_example():
    plain = Pairs.of(scored([3, 4, 4], 10))
    first = plain.anchored(scored([1, 3, 2], 20))
    assert (names(plain), names(first)) == ((11, 10), (11, 20))
    assert names(first.guided(scored([4, 5, 2], 30), False)) == (31, 20)
    tied = scored([4, 4, 2], 30)
    assert [names(first.guided(tied, x))[0] for x in (False, True)] == [11, 30]
    level = Pairs.of(scored([3, 3], 10)).anchored(scored([3, 3], 20))
    assert not level.usable(True) and not level.guided(scored([3, 3], 30), True).usable(False)
    assert level.guided(scored([3, 3], 30), True).usable(True)


def test_a_reply_without_a_score_is_never_rejected():
    assert names(Pairs.of(scored([np.nan, 2, 4], 10)).anchored(scored([np.nan], 20))) == (12, 11)
    assert not Pairs.of(scored([np.nan, np.nan], 10)).anchored(scored([1], 20)).usable(True)


def test_each_phase_can_only_widen_the_gap():
    current, past, future = np.random.default_rng(0).integers(0, 6, (3, 500, 4))
    plain = Pairs.of(scored(current, 0))
    first = plain.anchored(scored(past, 10))
    second = first.guided(scored(future, 20), True)
    assert (second.gaps >= first.gaps).all() and (first.gaps >= plain.gaps).all()
    np.testing.assert_array_equal(
        second.gaps, np.maximum(current, future).max(1) - np.minimum(current, past).min(1)
    )


def test_anchoring_keeps_pairs_for_a_model_that_is_always_right():
    plain = Pairs.of(scored(np.full((20_000, 7), 5), 0))
    past = scored(5 * (np.random.default_rng(0).random((20_000, 7)) < 0.9), 10)
    assert not plain.usable(False).any()
    assert plain.anchored(past).usable(False).mean() == pytest.approx(1 - 0.9**7, abs=0.012)


@pytest.mark.parametrize(("tokens", "expected"), [([0, 2], [-0.05, 0, 0.05]), ([1, 1], [0, 0, 0])])
def test_the_first_gradient_on_a_table(tokens, expected):
    log_probs, pull_back = jax.vjp(
        lambda x: jax.nn.log_softmax(x)[np.array(tokens), None], jnp.arange(3.0)
    )
    rows = bare_rows([1, 1], reference_log_probs=log_probs)
    np.testing.assert_allclose(
        *pull_back(loss_gradient(PreferenceLoss(), log_probs, rows)), expected, atol=1e-7
    )


class Recording(llm.SelfJudge):
    """Scores by the first token, and notes each judge. The third set of a round is the future's."""

    def __call__(self, model, dataset, rows):
        JUDGES.append(np.array(model.params["embedding"]))
        return rows.tokens[:, 0] - 1000.0 * (len(JUDGES) % 3 == 0 and self.template is not None)


JUDGES = []


def history(algorithm, count):
    JUDGES.clear()
    state, found = algorithm.init(KEY, TASK), []
    for iteration in range(count):
        state, metrics = algorithm.step(jax.random.key(iteration), TASK, state, np.int32(iteration))
        found.append((jax.tree.map(np.array, state), to_numbers(as_tallies(metrics))))
    return found


@pytest.mark.slow(optimized=False)
def test_a_round_judges_with_its_first_weights_and_each_run_starts_at_ln_2():
    first = TEMPORAL.init(KEY, TASK).weights.params
    states, metrics = zip(*history(TEMPORAL.replace(judge=Recording()), 8), strict=True)
    assert [x["loss"] for x in metrics[::2]] == pytest.approx([np.log(2)] * 4)
    assert_trees_equal(states[-1].reference, first)
    assert_trees_equal(
        JUDGES, [first["embedding"]] * 3 + [states[3].weights.params["embedding"]] * 3
    )
    assert (states[3].weights.params["embedding"] != states[1].weights.params["embedding"]).any()
    assert not set(states[0].ids) & set(states[4].ids)


def test_the_past_is_always_the_first_model_and_the_future_the_look_ahead(monkeypatch):
    authors, sample = [], llm.SelfRewarding._sample

    def noting(self, key, model, *others):
        authors.append(np.array(model.params["embedding"]))
        return sample(self, key, model, *others)

    monkeypatch.setattr(llm.SelfRewarding, "_sample", noting)
    found = history(TEMPORAL.replace(judge=Recording()), 8)
    after, first = [x.weights.params["embedding"] for x, _ in found], found[0][0].reference
    first = first["embedding"]
    assert_trees_equal(authors, [first, first, after[1], after[3], first, after[5]])


def test_with_a_worse_future_the_round_ends_at_the_look_ahead_model():
    found = history(TEMPORAL.replace(judge=Recording(template="{reply}")), 4)
    assert_trees_equal(found[3][0].weights, found[1][0].weights)


def test_the_score_is_the_mean_digit_after_the_question():
    dataset, state = TEMPORAL.dataset(TASK), TEMPORAL.init(KEY, TASK)
    model = TEMPORAL.current_model(state).replace(params=shaken(state.weights.params))
    judge, encode = llm.SelfJudge(template="{prompt}>{reply}{x}"), dataset.tokenizer.encode
    found = judge(model, dataset, rows_saying(dataset, ["hi", "far too long to be judged"]))
    logits = model(np.array([encode(f"{dataset.examples[0].prompt}>hi{{x}}")]))[0, -1]
    expected = jax.nn.softmax(logits[np.array(encode("012345"))]) @ np.arange(6)
    np.testing.assert_allclose(found, [expected, np.nan], 1e-5)


@pytest.mark.slow(optimized=False)
def test_a_judge_that_is_the_truth_agrees_with_it():
    temporal = TEMPORAL.replace(judge=llm.SelfJudge(function="task"), num_samples=32)
    found = to_numbers(as_tallies(temporal.evaluate(KEY, TASK, temporal.init(KEY, TASK))))
    assert (
        found["eval/judge_agreement"] == 1
        and found["eval/judged_score"] == found["eval/sampled_reward"]
    )


def test_what_cannot_work_is_refused_or_warned_of():
    with pytest.raises(jaxrl.ConfigError, match="more than the 18 training prompts"):
        TEMPORAL.replace(round_prompts=20).check(TASK)
    with pytest.raises(jaxrl.ConfigError, match="To judge a completion takes"):
        TEMPORAL.replace(max_length=50).check(TASK)
    with pytest.raises(jaxrl.ConfigError, match="has several turns"):
        TEMPORAL.check(TURNS)
    assert "takes 8 steps" in TEMPORAL.budget_warning(6) and TEMPORAL.budget_warning(8) is None
