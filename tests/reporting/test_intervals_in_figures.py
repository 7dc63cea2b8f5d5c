"""No figure draws an interval past a score's bounds."""

import pytest

from jaxrl.experiments.comparison.scores import mean_curve
from jaxrl.reporting.comparison_figures import comparison_figures
from jaxrl.reporting.figures import curves_figure
from tests.reporting.results import compared, grouped, report_rows, result

MARGIN = 12.7062 * 3  # Of the scores 2 and 8.


@pytest.mark.parametrize("metric", ["eval/return", "train/return"])
@pytest.mark.parametrize(
    ("stated", "bounds", "ends"),
    [
        ((0, 10), {}, (0, 10)),
        ((-99, 10), {}, (5 - MARGIN, 10)),
        (None, {}, (5 - MARGIN, 5 + MARGIN)),
        ((0, 5), {}, (5 - MARGIN, 5 + MARGIN)),  # A score disproves it.
        (None, {"x": (-1, 9)}, (-1, 9)),
        ((0, 10), {"x": (-1, 7)}, (0, 10)),
    ],
)
def test_a_band_ends_at_the_bounds_that_hold(metric, stated, bounds, ends):
    one = result("x", "a", [2, 8], score_range=stated)
    for row in one.metrics:
        row["train/return"] = row["eval/return"]
    (band,) = curves_figure(grouped([one], **bounds), metric, (4, 3)).axes[0].collections
    heights = band.get_paths()[0].vertices[:, 1]
    assert (heights.min(), heights.max()) == pytest.approx(ends, abs=1e-3)


@pytest.mark.parametrize("minimized", [False, True])
def test_the_normalised_iqm_stays_between_0_and_1(minimized, tmp_path):
    results = [result(x, "a", [1, 9], score_range=(0, 10), minimized=minimized) for x in "xy"]
    (found,) = compared(results)
    assert found.interquartile_means()["a"].margin > 1
    (bar,) = comparison_figures(found, 7)["Interquartile mean"].axes[0].patches
    assert (bar.get_x(), bar.get_width()) == pytest.approx((0, 1))
    row = report_rows(results, tmp_path)["_across_tasks"][0]
    assert (float(row["low"]), float(row["high"])) == pytest.approx((0, 1))


def test_a_profile_has_no_band_where_no_score_can_be():
    (found,) = compared([result(x, "a", [1, 9], score_range=(0, 10)) for x in "xy"])
    widths = {x: share.high - share.low for x, share in found.profile("a").items()}
    assert [x for x, width in widths.items() if width] == [0, 0.1, 0.9]
    assert [x for x, width in widths.items() if not width] == [-0.02, 1, 1.02]


def test_a_reproductions_curve_ends_at_the_range_of_its_task():
    seeds = [{"status": "ok", "steps": [0], "returns": [x]} for x in (2, 8)]
    (point,) = mean_curve({"seeds": seeds, "score_range": [0, 10]}).values()
    assert (point.low, point.high, point.margin) == pytest.approx((0, 10, MARGIN), abs=1e-3)
