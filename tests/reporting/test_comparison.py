"""Comparisons across tasks, and the report as PDF, CSV, figure and data frame."""

import re

import numpy as np
import pytest
from scipy import stats

import jaxrl
from jaxrl.reporting import statistics
from tests.reporting.results import compared, report_rows, result
from tests.reporting.test_report import Page

HOSTILE = '=HYPERLINK("x") <b> $\\nope{$'
RESULTS = [
    result("Small", "a", [1, 2, 3, 4]),
    result("Small", HOSTILE, [0.5, 2, None, 1]),
    result("Large", "a", [1000, 800, 600, 400]),
    result("Large", HOSTILE, [100, 200, 300, 500]),
    result("Rare", "wide", [1, 2]),
    result("Small", "narrow", [9, 9]),
]
BOUNDS = {"Small": (0, 4), "Large": (0, 1000)}


def test_scores_are_scaled_by_task_and_a_diverged_seed_is_the_lowest():
    (found,) = compared(RESULTS, **BOUNDS)
    assert found.scales == BOUNDS
    np.testing.assert_allclose(found.scores[HOSTILE], [[0.1, 0.2, 0.3, 0.5], [0.125, 0.5, 0, 0.25]])
    assert found.interquartile_means()["a"].value == pytest.approx((0.5 + 0.6 + 0.75 + 0.8) / 4)
    assert found.improvements()["a", HOSTILE].value == pytest.approx((14 / 16 + 15 / 16) / 2)
    assert found.profile("a")[0.5].value == (2 / 4 + 3 / 4) / 2
    assert compared(RESULTS, **BOUNDS | {"Small": (1, 2)})[0].scores["a"][1].tolist() == [
        0,
        1,
        2,
        3,
    ]
    assert not compared(RESULTS[:2])
    with pytest.raises(jaxrl.ConfigError, match="Did you mean Small"):
        compared(RESULTS, Smal=(0, 1))


def test_without_a_range_there_are_ranks_and_improvements_and_a_request(tmp_path, caplog):
    rows = report_rows(RESULTS, tmp_path, bounds={"Large": (0, 1000)})["_across_tasks"]
    assert {row["statistic"] for row in rows} == {"improvement", "rank", "bounds"}
    ranks = [float(row["value"]) for row in rows if row["statistic"] == "rank"]
    assert ranks == [1 + 29 / 32, 1 + 3 / 32]
    assert "not known for Small. Give it with --bounds=" in caplog.text


@pytest.mark.parametrize("bounds", [(-4, 0), (0, -4)])
def test_a_score_that_is_minimised_is_turned_round(bounds, tmp_path):
    results = [result(task, "a", [-1, -4, None], minimized=True) for task in "xy"]
    rows = report_rows(results, tmp_path, bounds=bounds)
    assert [row["eval/return"] for row in rows[""][:3]] == ["-1", "-4", "0.0"]
    # Of 0, 0.25 and 1, the middle half has two thirds of the second and a sixth of the others.
    assert float(rows["_across_tasks"][0]["value"]) == pytest.approx(1 / 3)


def test_methods_are_told_apart_within_a_task_and_equal_ones_are_pooled():
    results = [
        result(task, "a", [1, 2], gamma=gamma, preset=task) for task in "xy" for gamma in (0.5, 0.9)
    ]
    results.append(result("x", "a", [2, 4], first_seed=1, gamma=0.9, preset="x"))
    (found,) = compared(results)
    scores = {method: [x.scores for x in found.groups(method)] for method in found.methods}
    assert scores == {"a gamma=0.5": [[1, 2], [1, 2]], "a gamma=0.9": [[1, 2, 4], [1, 2]]}
    swept = [result("x", "a", [1, 2], overrides={"env.mass": mass}) for mass in (1, 2)]
    assert compared(swept)[0].tasks == ["x mass=1", "x mass=2"]


def test_a_variant_leaves_a_method_whose_presets_differ_as_it_was():
    presets = [result("x", "a", [1, 2], steps=100), result("y", "a", [3, 4], steps=200)]
    (found,) = compared([*presets, *(result(task, "a", [0, 0], steps=50) for task in "xy")])
    scores = {method: [x.scores for x in found.groups(method)] for method in found.methods}
    assert scores == {"a": [[1, 2], [3, 4]], "a steps=50": [[0, 0], [0, 0]]}


def test_a_set_option_is_the_swept_one_and_other_engines_are_never_pooled():
    swept = [result("x", "a", [1, 2], overrides={"env.mass": mass}) for mass in (0.5, 2.0)]
    fixed = [(result("x", "b", [3, 4]), mass, x) for mass in (0.5, 2.0) for x in ("c", "mjx")]
    for one, mass, engine in fixed:
        one.config["env"] |= {"dynamics": {"mass": [mass]}, "physics": engine, "model": str(mass)}
    (found,) = compared([*swept, *(one for one, *_ in fixed)])
    assert found.tasks == ["x mass=0.5", "x mass=2"]
    assert list(found.methods) == ["a", "b physics=c", "b physics=mjx"]


def test_the_statistics_match_scipy():
    rng = np.random.default_rng(0)
    for _ in range(20):
        first, second = rng.integers(0, 9, (2, 3, 8)).astype(float)
        iqm = statistics.interquartile_mean_of_tasks(first).value
        assert iqm == pytest.approx(stats.trim_mean(first.ravel(), 0.25))
        doubled = [np.tile(first[0], 2), *first[1:]]
        assert statistics.interquartile_mean_of_tasks(doubled).value == pytest.approx(iqm)
        wins = stats.mannwhitneyu(first, second, axis=1).statistic.mean() / 64
        assert statistics.probability_of_improvement(first, second).value == pytest.approx(wins)
        share = statistics.share_above(first, threshold := rng.integers(-1, 9))
        wilson = stats.binomtest((first > threshold).sum(), 24).proportion_ci(method="wilson")
        assert (share.low, share.high) == pytest.approx(tuple(wilson), abs=1e-9)


@pytest.mark.parametrize(
    ("tasks", "seeds", "apart"), [(2, 4, 0), (3, 3, 1), (6, 5, 3), (10, 3, 0.3)]
)
def test_the_intervals_cover_the_truth_with_few_seeds(tasks, seeds, apart):
    rng, covered = np.random.default_rng(1), np.zeros(2)
    centers, chance = apart * np.arange(tasks)[:, None], stats.norm.cdf(1 / np.sqrt(2))
    for _ in range(1000):
        first, second = centers + rng.normal(size=(2, tasks, seeds))
        iqm = statistics.interquartile_mean_of_tasks(first)
        better = statistics.probability_of_improvement(first + 1, second)
        covered += (
            abs(iqm.value - centers.mean()) <= iqm.margin,
            better.low <= chance <= better.high,
        )
    assert (covered >= 920).all() and (covered <= 990).all(), covered


def test_the_page_compares_and_keeps_names_as_text(tmp_path):
    page = Page(jaxrl.report(RESULTS, tmp_path / "report.html", bounds=BOUNDS))
    assert page.rows[1][:2] == [HOSTILE, "8 (1 diverged)"]
    assert page.rows[2][:2] == ["a", "8"] and re.match("0.66[23] ±", page.rows[2][2])  # 0.6625
    assert page.rows[4][:2] == [f"a over {HOSTILE} (1 of 8 diverged)", "0.91"]
    assert "b" not in page.tags and "Performance profiles" in page.text
    assert "wide (Rare); narrow (Small)" in page.text


def test_the_pdf_has_a_column_wide_vector_page_for_each_figure_and_one_of_remarks(tmp_path):
    content = jaxrl.report(RESULTS, tmp_path / "figures.pdf", bounds=BOUNDS).read_bytes()
    assert re.findall(rb"/MediaBox \[ 0 0 (\d+)", content) == [b"234"] * 7
    assert b"/FontFile2" in content and not re.search(rb"/Type3|/Subtype /Image", content)


def test_the_spreadsheets_hold_every_number_and_no_formula(tmp_path):
    finals, curves, across = report_rows(RESULTS, tmp_path, bounds=(0, 10)).values()
    hostile = [x for x in finals if (x["task"], x["algorithm"]) == ("Small", f"'{HOSTILE}")]
    assert [(x["status"], x["eval/return"]) for x in hostile[1:3]] == [
        ("ok", "2"),
        ("diverged", "0.0"),
    ]
    assert len(curves) == 2 * len(finals) == 40
    assert (across[0]["runs"], across[0]["diverged"]) == ("8", "1")
    assert float(across[1]["value"]) == pytest.approx((0.3 + 0.4 + 40 + 60) / 4)
    assert (across[-1]["task"], across[-1]["high"]) == ("Small", "10.0")


def test_an_earlier_table_across_tasks_is_removed_and_another_file_of_its_name_is_not(tmp_path):
    table = tmp_path / "scores_across_tasks.csv"
    jaxrl.report(RESULTS, tmp_path / "scores.csv")
    assert table.exists()
    jaxrl.report(RESULTS[0], tmp_path / "scores.csv")
    assert not table.exists()
    table.write_text("my,own")
    jaxrl.report(RESULTS[0], tmp_path / "scores.csv")
    assert table.read_text() == "my,own"


def test_a_result_plots_inline_and_becomes_a_data_frame():
    one = result("Small", "a", [1, 2, 6], overrides={"sizes": [8, 8]})
    figure = one.plot()
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[0, 0], [9, 3]]
    assert figure._repr_png_().startswith(b"\x89PNG")
    means = one.to_frame().groupby(["sizes", "step"])["eval/return"].mean()
    assert means.to_dict() == {("[8, 8]", 0): 0, ("[8, 8]", 9): 3}
    assert one.to_frame(final=True)["eval/return"].tolist() == [1, 2, 6]
    with pytest.raises(jaxrl.ConfigError, match="Did you mean eval/return"):
        one.plot("eval/retrn")
