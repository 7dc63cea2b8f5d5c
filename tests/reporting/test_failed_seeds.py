"""Diverged and unfinished seeds, lost scores and warnings, in every summary."""

import dataclasses
import math

import numpy as np
import pytest
from matplotlib.collections import LineCollection

import jaxrl
from jaxrl.reporting import tables
from jaxrl.reporting.groups import group_runs
from tests.reporting.results import compared, grouped, report_rows, result, stopped
from tests.reporting.test_report import Page


def row(one, **bounds):
    (group,) = grouped([one], **bounds)
    _, seeds, _, *cells = tables.group_row(group)
    return [seeds, *(cell.partition(" ±")[0] for cell in cells)]


@pytest.mark.parametrize(
    ("options", "bounds", "cells"),
    [
        ({"score_range": (-4, 10)}, {}, ["3", "4", "-4", "8"]),
        ({"score_range": (-4, 10), "minimized": True}, {}, ["6.5", "7", "10.0", "2"]),
        ({}, {}, ["-inf", "4", "-inf", "8"]),
        ({"minimized": True}, {}, ["inf", "7", "inf", "2"]),
        ({}, {"x": (0, 10)}, ["4", "4", "0", "8"]),
        ({}, {"x": (7, 10)}, ["4.5", "4", "2", "8"]),  # No better than a seed that finished.
        ({"score_range": (-4, 10)}, {"x": (7, 10)}, ["3", "4", "-4", "8"]),
        ({"score_range": (0, 5)}, {}, ["-inf", "4", "-inf", "8"]),  # Its own scores disprove it.
    ],
)
def test_a_diverged_seed_has_the_worst_score(options, bounds, cells):
    assert row(result("x", "a", [2, None, 6, 8], **options), **bounds) == ["4 (1 diverged)", *cells]


def test_a_method_that_always_diverges_loses_to_one_that_ends_worse_than_it_began():
    methods = {"stable": [-50, -60], "unstable": [None, None], "unstable too": [None]}
    (found,) = compared([result(task, x, y) for task in "xy" for x, y in methods.items()])
    chances = {pair: x.value for pair, x in found.improvements().items()}
    assert list(chances.values()) == [1, 1, 0.5]
    assert found.mean_ranks() == {"stable": 1, "unstable": 2.5, "unstable too": 2.5}


@pytest.mark.parametrize(
    "final", [{"eval/return": None}, {"eval/return": math.nan}, {}, {"eval/nonfinite_episodes": 3}]
)
def test_a_finished_run_that_lost_its_score_counts_as_diverged(final):
    one = result("x", "a", [4, 8], score_range=(0, 10))
    one.runs[1] = dataclasses.replace(one.runs[1], final=final)
    assert row(one)[:2] == ["2 (1 without a score)", "2"]
    assert one.to_frame(final=True)["eval/return"].tolist() == [4, 0]
    assert group_runs(one)[0].curve("eval/return")[9].value == 2


def test_a_sweep_without_a_score_has_not_diverged():
    one = result("x", "a", [4, 8])
    one.config["score_metric"] = "eval/reward"
    assert row(one)[:2] == ["0 of 2", "-"]


def logged(curves, **options):
    """Seeds that log every 10 steps. One whose curve is shorter diverges at the next point."""
    length = max(map(len, curves))
    scores = [curve[-1] if len(curve) == length else None for curve in curves]
    one, rows = result("x", "a", scores, steps=10 * (length - 1), **options), []
    for run, curve in enumerate(curves):
        labels = {"run": run, "seed": run}
        rows += [
            labels | {"step": 10 * i, "eval/return": x, "loss": x} for i, x in enumerate(curve)
        ]
        if len(curve) < length:
            rows.append(labels | {"step": 10 * len(curve)})
            one.runs[run] = dataclasses.replace(one.runs[run], steps=10 * len(curve))
    return dataclasses.replace(one, metrics=rows)


def test_curves_and_frames_keep_a_diverged_seed_and_a_null_score_at_the_worst():
    one = logged([[2, None, 6, 8], [4, 6]], score_range=(0, 10))
    figure = one.plot()
    assert figure.axes[0].lines[0].get_ydata().tolist() == [3, 3, 3, 4]
    assert figure.legends[0].get_texts()[0].get_text() == "a\n(1 of 2 diverged)"
    assert one.to_frame().groupby("step")["eval/return"].mean().tolist() == [3, 3, 3, 4]
    assert list(group_runs(one)[0].curve("loss")) == [0]


def test_without_a_range_the_mean_ends_and_the_other_seeds_go_on_one_by_one():
    one = logged([[2, 4, 6, 8], [4, 6]])
    axes = one.plot().axes[0]
    np.testing.assert_array_equal(axes.lines[0].get_ydata(), [3, 5, np.nan, np.nan])
    (thin,) = (x for x in axes.collections if isinstance(x, LineCollection))
    assert thin.get_segments()[0].tolist() == [[10, 4], [20, 6], [30, 8]]
    assert one.to_frame().groupby("step")["eval/return"].mean().tolist()[2:] == [-np.inf] * 2


def test_unfinished_seeds_are_counted_beside_a_curve_that_rests_on_the_same_seeds_throughout():
    one = result("x", "a", [4, 8, ...])
    one.metrics[-1]["eval/return"] = 90
    assert row(one)[:2] == ["2 of 3 (1 unfinished)", "6"]
    assert [x.value for x in group_runs(one)[0].curve("eval/return").values()] == [0, 6]


def test_stored_warnings_and_failed_episodes_are_in_every_summary(tmp_path):
    one = dataclasses.replace(result("x", "a", [4, 8]), warnings=["The <b>task</b> leaks."])
    one.runs[1].warnings.append("Too few steps.")
    one.runs[1].final["eval/nonfinite_episodes"] = 3
    page = Page(jaxrl.report(one, tmp_path / "page.html"))
    for text in (page.text, tables.scores_as_text(group_runs(one))):
        assert "The <b>task</b> leaks." in text and "a, seed 1: Too few steps." in text
        assert "2 (failed episodes: 3)" in text
    cells = [x["warnings"] for x in report_rows(one, tmp_path)[""]]
    assert cells == ["The <b>task</b> leaks.", "The <b>task</b> leaks.\nToo few steps."]
    assert jaxrl.report(one, tmp_path / "a.pdf").read_bytes().count(b"/MediaBox") == 2


def test_a_stopped_seed_counts_with_its_score_and_every_summary_says_so(tmp_path):
    one = stopped(result("x", "a", [4, 8]), 0, step=3)
    (group,) = grouped([one])
    assert tables.group_row(group)[1:3] == ["2 (1 stopped early)", "3 to 9"]
    assert group.scores == [4, 8] and list(group.curve("eval/return")) == [0, 3]
    assert [x["status"] for x in report_rows(one, tmp_path)[""]] == ["stopped", "ok"]
    for name in ("a.html", "a.md", "a.tex"):
        assert "stopped early counts with" in jaxrl.report(one, tmp_path / name).read_text("utf-8")
    assert [x.scores for x in grouped([one, result("x", "a", [5])])] == [[5, 8]]


def test_best_policies_are_reported_on_request_and_never_pooled_with_last_ones(tmp_path):
    one = result("x", "a", [4, 8])
    one.config["keep_best"] = True
    one.runs[:] = [dataclasses.replace(x, best_step=0, best={"eval/return": 9}) for x in one.runs]
    text = jaxrl.report(one, tmp_path / "a.md", best=True).read_text("utf-8")
    assert "| a | 9 ± 0 |" in text and "each run's best policy" in text
    both = {group.label: group.scores for group in grouped([one, one.at_best()])}
    assert both == {"a": [4, 8], "a weights=best": [9, 9]}
