"""pass@k, and the coverage of intervals over prompts."""

import itertools
import math

import numpy as np
import pytest
from scipy import stats

from jaxrl.reporting.prompt_statistics import Interval, mean_over_prompts, pass_at

TRIALS = 400


def coverage(draw, truth, limits=(0, 1)):
    rng = np.random.default_rng(0)
    found = [mean_over_prompts(*draw(rng), limits) for _ in range(TRIALS)]
    return np.mean([x.low <= truth <= x.high for x in found])


def test_pass_at_k_is_the_share_of_subsets_with_a_right_sample():
    for k, right in itertools.product(range(1, 7), range(7)):
        subsets = itertools.combinations([1] * right + [0] * (6 - right), k)
        assert pass_at(k, [right], 6)[0] == pytest.approx(np.mean([any(x) for x in subsets]))
    assert pass_at(1, [1], 1024)[0] == 1 / 1024


def test_pass_at_k_is_unbiased():
    chances = stats.binom.pmf(range(9), 8, 0.2)
    assert chances @ pass_at(3, range(9), 8) == pytest.approx(1 - 0.8**3)


@pytest.mark.parametrize(("right", "count"), [(0, 1), (0, 50), (1, 50), (539, 770), (20, 20)])
def test_distinct_prompts_that_are_right_or_wrong_get_clopper_pearson(right, count):
    found = mean_over_prompts(np.arange(count) < right, range(count), (0, 1))
    exact = stats.binomtest(right, count).proportion_ci(method="exact")
    np.testing.assert_allclose([found.low, found.high], exact, atol=1e-9)


def test_repeating_every_prompt_does_not_narrow_the_interval():
    scores = np.random.default_rng(0).random(30)
    for limits in ((0, 1), None):
        once = mean_over_prompts(scores, range(30), limits)
        again = mean_over_prompts(np.tile(scores, 5), [*range(30)] * 5, limits)
        assert vars(again) == pytest.approx(vars(once))
    assert (once.low, once.high) == pytest.approx(
        stats.ttest_1samp(scores, 0).confidence_interval()
    )


def test_scores_without_a_range_that_do_not_vary_have_no_interval():
    found = mean_over_prompts([2.5, 2.5], "ab", None)
    assert math.isnan(found.low) and str(found) == "2.5"


@pytest.mark.parametrize("mean", [0.005, 0.05, 0.5, 0.98])
@pytest.mark.parametrize("k", [1, 4])
def test_coverage_with_dependent_samples_of_each_prompt(mean, k):
    a, b = 0.5 * mean, 0.5 * (1 - mean)

    def draw(rng):
        return pass_at(k, rng.binomial(8, rng.beta(a, b, 60)), 8), range(60)

    truth = 1 - math.prod((b + j) / (a + b + j) for j in range(k))
    assert 0.94 <= coverage(draw, truth) <= (0.99 if mean == 0.5 else 1)


@pytest.mark.parametrize("mean", [0.03, 0.5])
def test_coverage_with_prompts_that_repeat_unequally(mean):
    def draw(rng):
        groups = np.arange(60).repeat(rng.geometric(0.25, 60))
        return (rng.random(60) < mean)[groups], groups.tolist()

    assert coverage(draw, mean) >= 0.94


@pytest.mark.parametrize(("wins", "losses"), [(0.02, 0), (0.05, 0.01), (0.3, 0.2), (0.97, 0)])
def test_coverage_of_a_paired_difference(wins, losses):
    def draw(rng):
        return rng.choice([1, -1, 0], 100, p=[wins, losses, 1 - wins - losses]), range(100)

    assert 0.94 <= coverage(draw, wins - losses, (-1, 1)) <= (0.99 if wins == 0.3 else 1)


def test_an_interval_shows_the_digits_that_its_width_supports():
    assert str(Interval(value=0.7, low=0.66624, high=0.7322)) == "0.700 (0.666 to 0.732)"
    assert str(Interval(value=0, low=0, high=0.00037)) == "0.00000 (0.00000 to 0.00037)"
    assert Interval(value=12.3, low=-20, high=45).text(signed=True) == "+12 (-20 to +45)"
