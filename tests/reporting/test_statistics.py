import numpy as np
import pytest
from scipy import stats

from jaxrl.reporting.statistics import interquartile_mean, mean


@pytest.mark.parametrize("estimator", [mean, interquartile_mean])
@pytest.mark.parametrize("seeds", [4, 5, 10, 32])
def test_a_95_percent_interval_covers_the_truth_about_that_often(estimator, seeds):
    trials = np.random.default_rng(0).normal(600, 80, (1000, seeds))
    covered = [abs(found.value - 600) <= found.margin for found in map(estimator, trials)]
    assert 0.92 <= np.mean(covered) <= 0.98


@pytest.mark.parametrize("seeds", range(2, 14))
def test_estimates_equal_scipys(seeds):
    scores = np.random.default_rng(seeds).lognormal(size=seeds)
    plain = mean(scores)
    expected = stats.ttest_1samp(scores, 0).confidence_interval()
    np.testing.assert_allclose([plain.value - plain.margin, plain.value + plain.margin], expected)
    trimmed = interquartile_mean(scores)
    assert trimmed.value == pytest.approx(stats.trim_mean(scores, 0.25))
    # Yuen's test against a constant sample is the one-sample test of the trimmed mean.
    yuen = stats.ttest_ind(scores, np.zeros(8), equal_var=False, trim=0.25).confidence_interval()
    assert trimmed.margin == pytest.approx((yuen.high - yuen.low) / 2)


def test_one_score_has_no_interval():
    assert mean([3]).value == 3 and np.isnan(mean([3]).margin)


def test_equal_scores_have_no_margin():
    assert mean([21.9608] * 10).margin == 0
