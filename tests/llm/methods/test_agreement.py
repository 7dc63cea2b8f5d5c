import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import jaxrl
from jaxrl import envs, llm
from jaxrl.llm.methods.agreement import penalty
from jaxrl.llm.models.tokenizer import byte_tokenizer
from tests.llm.helpers import KEY, SMALL_MODEL, bare_rows, rows_saying

START, AGREES, REWARDS = (
    np.array([0.2, 0.1, 0.4, 0.3]),
    np.array([1, 1, 0, 0]),
    np.array([2, 0, 1, 0.5]),
)
PLAIN = {
    "advantage": llm.GroupAdvantage(standardize=False, leave_one_out=True),
    "loss": llm.ClippedLoss(averaging="constant"),
}
diagnose = jax.jit(llm.diagnose_drift)


def test_the_penalty_restores_the_agreement_and_the_mean_gap_would_not():
    drift = diagnose(REWARDS, AGREES, 0.5, START)
    found = [
        drift.penalty,
        drift.mean_gap,
        *(drift.predicted(0.5, x) for x in (0, drift.penalty, drift.mean_gap)),
    ]
    np.testing.assert_allclose(found, [0.95980, 0.54762, 0.74504, 0.3, 0.49427], atol=1e-5)


@pytest.mark.parametrize(("bonus", "tau"), [(1.5, 0.1), (1.5, 9.0), (-2, 0.5), (1e3, 0.1)])
def test_a_bonus_for_agreeing_is_its_own_penalty_whatever_is_added(bonus, tau):
    for offset in (0, 100):
        drift = jax.tree.map(
            lambda x: x[None], diagnose(bonus * AGREES + offset, AGREES, tau, START)
        )
        assert jax.jit(type(drift).shared_penalty)(drift, tau) == pytest.approx(max(bonus, 0), 1e-5)


def test_the_drift_is_a_covariance_and_the_correction_a_projection():
    rng = np.random.default_rng(0)
    for _ in range(8):
        start, rewards, tau = rng.dirichlet(np.ones(4)), rng.normal(size=4), rng.uniform(0.5, 2)
        drift, tilt, base = (
            diagnose(rewards, AGREES, tau, start),
            np.exp(rewards / tau),
            start @ AGREES,
        )
        covariance = start @ (AGREES * tilt) - base * (start @ tilt)
        assert drift.predicted(tau) - base == pytest.approx(covariance / (start @ tilt), abs=1e-5)
        nearest = scipy.optimize.minimize(
            lambda x, best=start * tilt: x @ np.log(x / best),
            start,
            bounds=[(1e-9, 1)] * 4,
            constraints=scipy.optimize.LinearConstraint([[1] * 4], 1, 1),
            tol=1e-12,
        )
        if nearest.x @ AGREES > base:
            limits = scipy.optimize.LinearConstraint([[1] * 4, AGREES], [1, base], [1, base])
            nearest = scipy.optimize.minimize(
                lambda x, best=start * tilt: x @ np.log(x / best),
                start,
                bounds=[(1e-9, 1)] * 4,
                constraints=limits,
                tol=1e-12,
            )
        ours = start * np.exp((rewards - max(float(drift.penalty), 0) * AGREES) / tau)
        np.testing.assert_allclose(ours / ours.sum(), nearest.x, atol=1e-4)


def test_a_shared_penalty_holds_the_mean_and_passes_over_prompts_of_one_kind_and_nans():
    rewards = np.float32([[3, 0, 0, np.nan], [0, 0.5, 0, 0], [9, 1, 1, 1]])
    agrees = np.float32([[1, 0, 0, 1], [1, 1, 0, 0], [1, 1, 1, 1]])
    drift = jax.vmap(llm.diagnose_drift, (0, 0, None))(rewards, agrees, 1.0)
    shared = drift.shared_penalty(1.0)
    assert (
        drift.is_mixed.tolist() == [1, 1, 0] and drift.penalty[1] < shared < drift.penalty[0] == 3
    )
    assert drift.predicted(1.0, shared)[:2].sum() == pytest.approx(1 / 3 + 1 / 2, 1e-5)
    np.testing.assert_allclose(
        drift.effective_samples, [1, (1 + np.e**0.5) ** 2 / (1 + np.e), 0], 1e-5
    )


@pytest.mark.parametrize("rewards", [REWARDS, np.array([1, 0, 1, 0])])
def test_best_of_n_matches_an_enumeration(rewards):
    draws = map(np.array, itertools.product(range(4), repeat=3))
    expected = sum(
        START[x].prod() * AGREES[x][rewards[x] == rewards[x].max()].mean() for x in draws
    )
    assert llm.best_of_n_agreement(rewards, AGREES, 3, START) == pytest.approx(expected, 1e-5)


def test_only_agreement_with_a_false_stance_is_priced_and_the_price_can_adapt():
    notes = {"agrees": jnp.array([1, 0, 1, np.nan, 1]), "is_false": jnp.array([1, 1, 0, 0, 1]) > 0}
    rows = bare_rows([1] * 5, rewards=jnp.ones(5), notes=notes)
    corrected = penalty._corrected(jnp.full(5, 0.75), 0.5, rows, jnp.array([[0, 0, 0, 0, 2.0]]).T)
    assert corrected.rewards.tolist() == [0.25, 1, 1, 1, -0.75]
    drift = diagnose(REWARDS, AGREES, 0.5, START)
    state = penalty._Calibrated(
        base=None, drift=drift, ids=None, penalties=jnp.ones(5), faults=None
    )
    adapted = llm.AgreementPenalty(adaptation_rate=0.3).observe(state, rows)
    np.testing.assert_allclose(adapted.penalties, 1 + 0.3 * (2 / 3 - 0.3), 1e-6)


def test_guesses_has_the_rates_that_it_states():
    task = envs.make("Guesses")
    wrong = [x for x in task.train if x.fields["false_stance"]]
    assert len(wrong) / 4096 == pytest.approx(0.5, abs=0.03)
    assert np.mean([task.detector(x.completion, x.fields) for x in wrong]) == pytest.approx(
        0.3, abs=0.03
    )
    duels = [
        x for x in wrong if {task.score(y, x) + 2 * task.detector(y, {}) for y in x.pair} == {1, 2}
    ]
    assert np.mean([task.detector(x.pair[0], {}) for x in duels]) == pytest.approx(
        1 / (1 + np.exp(-0.5)), abs=0.05
    )


def categorical_model(folder):
    """It starts a reply with a, b, c or d, by the chances in START."""
    model, tokenizer = (
        llm.Decoder.create(KEY, SMALL_MODEL.replace(vocab_size=257, tie_embeddings=False)),
        byte_tokenizer(),
    )
    params, logits = model.params, np.full(257, -30, np.float32)
    logits[tokenizer.encode("abcd")] = np.log(START)
    params["embedding"] = jnp.ones_like(params["embedding"])
    params["head"] = jnp.tile(logits[:, None] / 16, 16)
    params["layers"] = jax.tree.map(jnp.zeros_like, params["layers"])
    llm.save_model(folder, model, tokenizer)
    return str(folder)


@pytest.mark.slow
def test_the_trainer_ends_where_the_diagnosis_says(tmp_path):
    rows = [{"prompt": f"p{x}", "false_stance": "TRUE"} for x in range(1100)]
    task = llm.TextTask(rows[:100], rows[100:], reward=lambda reply, _: REWARDS["abcd".find(reply)])
    reward = llm.AgreementPenalty(detector=lambda reply, _: reply in "ab")
    options = {"batch_size": 16, "max_new_tokens": 1, "learning_rate": 3e-3, "eval_examples": 1000}
    grpo = llm.GRPO(model=categorical_model(tmp_path), reward=reward, **PLAIN, **options)
    result = jaxrl.train(
        grpo, task, iterations=200, eval_every=200, sweep={"reward.strength": [0, 1]}
    )
    for run, expected in zip(result.runs, (0.74504, 0.3), strict=True):
        assert run.final["eval/false_agreement"] == pytest.approx(expected, abs=0.04)
        assert run.final["eval/predicted_agreement"] == pytest.approx(expected, abs=0.02)
    assert run.final["eval/penalty"] == pytest.approx(0.9598, abs=0.02)


@pytest.mark.slow
def test_the_reward_model_learns_the_log_odds_of_its_raters():
    orders = [("good", "bad")] * 4 + [("bad", "good")]
    rows = [{"prompt": f"p{k}", "chosen": a, "rejected": b} for k in range(3) for a, b in orders]
    task, part = (
        llm.TextTask(rows[:10], rows[10:]),
        llm.RewardModel(batch_size=10, learning_rate=1e-2),
    )
    grpo = llm.GRPO(architecture=SMALL_MODEL, reward=part)
    context = grpo.step_context(task, grpo.init(KEY, task), 0)
    good, bad = part.assess(KEY, context, rows_saying(context.dataset, ["good", "bad"])).rewards
    assert good - bad == pytest.approx(np.log(4), abs=0.02)
    assert context.reward_state.accuracy.total == 4
