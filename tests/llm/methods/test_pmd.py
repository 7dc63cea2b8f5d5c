import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special

from jaxrl import ConfigError, llm
from tests.llm.helpers import bare_rows
from tests.llm.training.test_losses import value_and_gradient

MEAN = llm.GroupAdvantage(standardize=False, leave_one_out=True)


def group_of(rewards, lengths=None, width=None):
    rows = bare_rows(lengths or [1] * len(rewards), width, rewards=jnp.float32(rewards))
    return rows.replace(group=jnp.zeros_like(rows.group))


def test_a_sole_right_answer_has_the_advantage_2_under_both_baselines():
    rows = group_of([1, -1, -1, -1])
    np.testing.assert_allclose(MEAN(rows), [2, -2 / 3, -2 / 3, -2 / 3], rtol=1e-6)
    wrong = -2 + 0.01 * np.log(3)
    np.testing.assert_allclose(llm.PartitionAdvantage()(rows), [2, *[wrong] * 3], rtol=1e-6)


def test_the_partition_baseline_is_of_the_other_live_rows_of_a_group():
    rng = np.random.default_rng(0)
    for tau in (0.01, 0.3, 5):
        rewards, lengths = rng.normal(size=9), [1, 1, 0, 1, 1, 1, 1, 1, 1]
        groups, rewards[2] = np.array([0, 0, 0, 0, 1, 1, 2, 1, 0]), np.nan
        rows = group_of(rewards, lengths).replace(group=jnp.array(groups))
        expected = np.zeros(9)
        for row in (0, 1, 3, 4, 5, 7, 8):
            others = rewards[
                [x for x in np.flatnonzero(groups == groups[row]) if x not in (2, row)]
            ]
            expected[row] = rewards[row] - tau * special.logsumexp(others / tau, b=1 / len(others))
        np.testing.assert_allclose(llm.PartitionAdvantage(tau=tau)(rows), expected, atol=1e-5)


def test_it_rests_where_the_summed_log_ratio_is_the_advantage_over_tau():
    rows = bare_rows([2, 4], advantages=jnp.array([1.0, -0.5]))
    resting = [[1.5, 0.5, 9, 9], [-0.25] * 4]
    value, gradient = value_and_gradient(llm.PMDLoss(tau=0.5), resting, rows)
    assert value == 0 and not gradient.any()


@pytest.mark.parametrize("tau", [0.01, 1])
@pytest.mark.parametrize(("length", "divisors"), [("own", (2, 4)), ("limit", (10, 10))])
def test_before_any_update_it_is_rloo_whatever_tau_is(tau, length, divisors):
    rows, loss = (
        bare_rows([2, 4], advantages=jnp.array([1.0, -0.5])),
        llm.PMDLoss(tau=tau, length=length),
    )
    _, gradient = value_and_gradient(loss, np.zeros((2, 4)), rows)
    expected = np.array([[1, 1, 0, 0], [-0.5] * 4]) / np.array(divisors)[:, None] / 2
    np.testing.assert_allclose(-gradient, expected, rtol=1e-5)


def test_a_group_of_equal_rewards_still_pulls_towards_the_sampler():
    _, gradient = value_and_gradient(llm.PMDLoss(tau=0.2), [[0.5, 1.0]], bare_rows([2]))
    np.testing.assert_allclose(gradient, [[0.2 * 1.5 / 2] * 2], rtol=1e-6)


def test_its_optimum_is_lamberts_and_that_of_a_kl_plus_chi_square_penalty():
    old, rewards, tau, c = np.array([0.1, 0.9]), np.array([1.0, 0]), 0.2, 0.48661
    actions = np.array([0] + [1] * 9)  # The sampler's exact shares.
    rows = bare_rows([1] * 10, advantages=jnp.float32(rewards[actions] - 0.1))
    rows = rows.replace(log_probs=jnp.log(old)[actions, None])

    def slope(p):
        new = np.array([p, 1 - p])
        _, gradient = value_and_gradient(llm.PMDLoss(tau=tau), np.log(new)[actions, None], rows)
        return float(gradient[:, 0] @ np.array([1 / p, -1 / (1 - p)])[actions])

    def penalised(p):
        ratios = np.array([p, 1 - p]) / old
        return tau * old @ (ratios * np.log(ratios) + c / 2 * (ratios - 1) ** 2) - p

    assert optimize.brentq(slope, 0.01, 0.99) == pytest.approx(0.56786, abs=1e-5)
    assert optimize.minimize_scalar(penalised, bounds=(0.01, 0.99)).x == pytest.approx(
        0.56786, 1e-4
    )
    assert 0.1 * special.lambertw(c * np.exp(0.9 / tau)).real / c == pytest.approx(0.56786, 1e-4)


@pytest.mark.parametrize("advantage", [MEAN, llm.PartitionAdvantage(tau=0.5)])
def test_a_constant_reward_and_padding_change_nothing(advantage):
    def outcome(shift, width):
        rows = group_of(np.array([1, 0, 0.5, np.nan]) + shift, [1, 3, 2, 0], width)
        rows = rows.replace(advantages=advantage(rows))
        log_probs = jnp.where(rows.mask, -0.1 * jnp.arange(1, width + 1), jnp.nan)
        value, gradient = value_and_gradient(llm.PMDLoss(tau=0.5), log_probs, rows)
        return value, gradient[:, :3], abs(gradient[:, 3:]).sum()

    jax.tree.map(
        lambda *x: np.testing.assert_allclose(*x, 1e-5, equal_nan=False),
        outcome(0, 3),
        outcome(7, 8),
    )


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"loss": llm.PMDLoss()}, "units of reward"),
        ({"advantage": llm.PartitionAdvantage()}, "belongs to PMD's loss"),
        ({"advantage": llm.PartitionAdvantage(tau=1), "loss": llm.PMDLoss()}, "same loss.tau"),
    ],
)
def test_parts_that_make_no_sense_together_are_refused(parts, message):
    with pytest.raises(ConfigError, match=message):
        llm.GRPO(**parts)
