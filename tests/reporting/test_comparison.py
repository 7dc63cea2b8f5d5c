"""Comparisons across tasks, and the report as PDF, CSV, figure and data frame."""

import csv
import re

import numpy as np
import pytest
from scipy import stats

import jaxrl
from jaxrl.reporting import statistics
from jaxrl.reporting.comparison import compare
from jaxrl.reporting.groups import groups_of
from tests.reporting.test_report import Page

HOSTILE = '=HYPERLINK("x") <b> $\\nope{$'


def result(task, method, scores, *, first_seed=0, overrides=None, minimized=False, **options):
    """Untrained runs score 0. A score of None is a diverged run."""
    runs, rows = [], []
    for run, score in enumerate(scores):
        final = {} if score is None else {"eval/return": score}
        labels = {"run": run, "seed": first_seed + run}
        status = "ok" if final else "diverged"
        runs.append(
            jaxrl.Run(**labels, overrides=overrides or {}, status=status, steps=9, final=final)
        )
        rows += [labels | {"step": 0, "eval/return": 0.0}, labels | {"step": 9} | final]
    config = {"algorithm": {"name": method, **options}, "env": {"name": task}}
    config |= {"score_metric": "eval/return", "minimizes_score": minimized}
    return jaxrl.Result(runs=runs, config=config, metrics=rows, timing={}, workdir=None)


RESULTS = [
    result("Small", "a", [1, 2, 3, 4]),
    result("Small", HOSTILE, [0.5, 2, None, 1]),
    result("Large", "a", [1000, 800, 600, 400]),
    result("Large", HOSTILE, [100, 200, 300, 500]),
    result("Rare", "a", [1, 2]),
    result("Small", "narrow", [9, 9]),
]


def compared(results, **bounds):
    return compare(groups_of(results), bounds)


def test_scores_are_scaled_by_task_and_a_diverged_seed_is_the_lowest():
    found = compared(RESULTS)
    assert found.bounds == {"Small": (0, 4), "Large": (0, 1000)}
    assert found.left_out == ["narrow", "Rare"]
    np.testing.assert_allclose(found.scores[HOSTILE], [[0.125, 0.5, 0, 0.25], [0.1, 0.2, 0.3, 0.5]])
    assert found.interquartile_means()["a"].value == pytest.approx((0.5 + 0.6 + 0.75 + 0.8) / 4)
    assert found.improvements()["a", HOSTILE].value == pytest.approx((14 / 16 + 15 / 16) / 2)
    assert found.profile("a")[0.5].value == (2 / 4 + 3 / 4) / 2
    assert compared(RESULTS, Small=(1, 2)).scores["a"][0].tolist() == [0, 1, 2, 3]
    assert compared(RESULTS[:2]) is None
    with pytest.raises(jaxrl.ConfigError, match="Did you mean Small"):
        compared(RESULTS, Smal=(0, 1))


def test_a_score_that_is_minimised_is_turned_round():
    found = compared([result(task, "a", [-1, -4], minimized=True) for task in "xy"])
    np.testing.assert_allclose(found.scores["a"], [[0.25, 1]] * 2)


def test_methods_are_told_apart_within_a_task_and_equal_ones_are_pooled():
    results = [
        result(task, "a", [1, 2], gamma=gamma, preset=task) for task in "xy" for gamma in (0.5, 0.9)
    ]
    results.append(result("x", "a", [2, 4], first_seed=1, gamma=0.9, preset="x"))
    counts = {method: list(map(len, x)) for method, x in compared(results).scores.items()}
    assert counts == {"a gamma=0.5": [2, 2], "a gamma=0.9": [3, 2]}
    swept = [result("x", "a", [1, 2], overrides={"env.mass": mass}) for mass in (1, 2)]
    assert list(compared(swept).bounds) == ["x mass=1", "x mass=2"]


def test_a_set_option_is_the_swept_one_and_other_engines_are_never_pooled():
    swept = [result("x", "a", [1, 2], overrides={"env.mass": mass}) for mass in (0.5, 2.0)]
    fixed = [(result("x", "b", [3, 4]), mass, x) for mass in (0.5, 2.0) for x in ("c", "mjx")]
    for one, mass, engine in fixed:
        one.config["env"] |= {"dynamics": {"mass": [mass]}, "physics": engine, "model": str(mass)}
    found = compared([*swept, *(one for one, *_ in fixed)])
    assert list(found.bounds) == ["x mass=0.5", "x mass=2"]
    assert list(found.scores) == ["a", "b physics=c", "b physics=mjx"]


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
    page = Page(jaxrl.report(RESULTS, tmp_path / "report.html"))
    assert page.rows[1][:2] == ["a", "8"] and re.match("0.66[23] ±", page.rows[1][2])  # 0.6625
    assert page.rows[4][:2] == [f"a over {HOSTILE}", "0.91"] and "b" not in page.tags
    assert "narrow; Rare" in page.text and "Performance profiles" in page.text


def test_the_pdf_has_a_column_wide_vector_page_for_each_figure(tmp_path):
    content = jaxrl.report(RESULTS, tmp_path / "figures.pdf").read_bytes()
    assert re.findall(rb"/MediaBox \[ 0 0 (\d+)", content) == [b"234"] * 6
    assert b"/FontFile2" in content and not re.search(rb"/Type3|/Subtype /Image", content)


def test_the_spreadsheets_hold_every_number_and_no_formula(tmp_path):
    jaxrl.report(RESULTS, tmp_path / "scores.csv", bounds=(0, 10))
    finals, curves, across = (
        list(csv.DictReader((tmp_path / f"scores{x}.csv").read_text("utf-8-sig").splitlines()))
        for x in ("", "_curves", "_across_tasks")
    )
    assert [(x["algorithm"], x["status"], x["eval/return"]) for x in finals[5:7]] == [
        (f"'{HOSTILE}", "ok", "2"),
        (f"'{HOSTILE}", "diverged", ""),
    ]
    assert len(curves) == 2 * len(finals) == 40
    assert float(across[0]["value"]) == pytest.approx((0.3 + 0.4 + 40 + 60) / 4)
    assert (across[-1]["task"], across[-1]["high"]) == ("Large", "10.0")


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
