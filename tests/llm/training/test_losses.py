"""The equations of the trainer, on bare arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import llm
from jaxrl.llm.training.losses import LikelihoodLoss, PreferenceLoss
from jaxrl.llm.training.rows import with_rewards
from jaxrl.llm.training.updates import Totals
from tests.llm.helpers import bare_rows

LOSSES = [llm.ClippedLoss(kl_weight=0.1), LikelihoodLoss(), PreferenceLoss()]


def value_and_gradient(loss, log_probs, rows, limit=10):
    def value(x):
        return loss(x, x, rows, Totals.of(rows.mask, limit))[0]

    return jax.jit(jax.value_and_grad(value))(jnp.asarray(log_probs, jnp.float32))


@pytest.mark.parametrize(
    ("averaging", "short", "long"),
    [("sequence", 1 / 4, 1 / 16), ("token", 1 / 10, 1 / 10), ("constant", 1 / 20, 1 / 20)],
)
@pytest.mark.parametrize("kind", [llm.ClippedLoss, LikelihoodLoss])
def test_each_averaging_weighs_tokens_as_it_says(kind, averaging, short, long):
    rows = bare_rows([2, 8], advantages=jnp.ones(2))
    _, gradient = value_and_gradient(kind(averaging=averaging), np.zeros((2, 8)), rows)
    np.testing.assert_allclose(-gradient, [[short] * 2 + [0] * 6, [long] * 8], rtol=1e-6)


def test_the_ratio_is_clipped_only_where_that_is_the_pessimistic_choice():
    ratios = np.array([[1.5], [1.5], [0.5], [0.5], [1.25]])
    rows = bare_rows([1] * 5, advantages=jnp.array([2.0, -2, 2, -2, 2]))
    loss = llm.ClippedLoss(clip_low=0.1, clip_high=0.3)
    value, gradient = value_and_gradient(loss, np.log(ratios), rows)
    assert value == pytest.approx(-(2.6 - 3 + 1 - 1.8 + 2.5) / 5)
    np.testing.assert_allclose(5 * gradient[:, 0], [0, 3, -1, 0, -2.5], rtol=1e-6)


def test_the_penalty_averages_to_the_kl_divergence_from_the_reference():
    policy, reference = np.array([0.25, 0.25, 0.25, 0.25]), np.array([0.1, 0.2, 0.3, 0.4])
    rows = bare_rows([1] * 4, reference_log_probs=jnp.log(reference)[:, None])
    value, _ = value_and_gradient(llm.ClippedLoss(kl_weight=3), np.log(policy)[:, None], rows)
    assert value == pytest.approx(3 * policy @ np.log(policy / reference), rel=1e-5)


def test_dpo_sums_log_ratios_over_tokens_and_averages_over_pairs():
    rows = bare_rows([2, 1, 1, 2], reference_log_probs=-jnp.ones((4, 2)))
    log_probs = [[-0.5, -0.5], [-2, 9], [-3, 9], [-1, -1]]
    value, gradient = value_and_gradient(PreferenceLoss(beta=0.5), log_probs, rows)
    assert value == pytest.approx((np.log1p(np.exp(-1)) + np.log1p(np.exp(1))) / 2)
    a, b = 0.25 / (1 + np.e), 0.25 / (1 + 1 / np.e)
    np.testing.assert_allclose(gradient, [[-a, -a], [a, 0], [-b, 0], [b, b]], rtol=1e-5)


@pytest.mark.parametrize("loss", LOSSES)
def test_padding_full_of_nan_and_dead_rows_change_nothing(loss):
    def outcome(lengths, width, filler):
        rows = bare_rows(lengths, width)
        tables = np.random.default_rng(0).normal(size=(3, 4, 9))[:, : len(lengths), :width] / 3
        now, old, reference = jnp.where(rows.mask, tables, filler)
        advantages = jnp.where(rows.is_live, jnp.arange(len(lengths)) - 0.4, filler)
        rows = rows.replace(log_probs=old, reference_log_probs=reference, advantages=advantages)
        return value_and_gradient(loss, now, rows)

    (value, gradient), (same, padded) = outcome([3, 5], 5, 0), outcome([3, 5, 0, 0], 9, np.nan)
    assert value != 0 and same == pytest.approx(value)
    np.testing.assert_allclose(padded, np.pad(gradient, [(0, 2), (0, 4)]), rtol=1e-6)
    nothing, gradient = outcome([0, 0], 5, np.nan)
    assert nothing == 0 and not gradient.any()


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("leave_one_out", [False, True])
def test_advantages_of_unequal_groups_with_failed_rewards_are_numpys(standardize, leave_one_out):
    advantage = jax.jit(llm.GroupAdvantage(standardize=standardize, leave_one_out=leave_one_out))
    for seed in range(20):
        rng = np.random.default_rng(seed)
        groups, rewards = rng.integers(0, 5, 16), rng.normal(size=(16, 2))
        rewards[rng.permutation(16)[:3], rng.integers(0, 2, 3)] = np.nan, np.inf, -np.inf
        totals, expected = rewards.sum(1), np.zeros(16)
        for row in np.flatnonzero(np.isfinite(totals)):
            peers = np.isfinite(totals) & (groups == groups[row])
            if peers.sum() > 1:
                baseline = totals[peers & ((np.arange(16) != row) | (not leave_one_out))].mean()
                spread = totals[peers].std(ddof=1) + 1e-6 if standardize else 1
                expected[row] = (totals[row] - baseline) / spread
        rows = with_rewards(bare_rows([2] * 16, group=jnp.array(groups)), jnp.array(rewards))
        np.testing.assert_allclose(advantage(rows), expected, rtol=1e-4, atol=1e-5)


def test_equal_rewards_give_no_advantage_however_their_mean_rounds():
    rows = bare_rows([1] * 7, group=jnp.zeros(7, int), rewards=jnp.full(7, 123.456))
    assert not llm.GroupAdvantage()(rows).any()
