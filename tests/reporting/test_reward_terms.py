import dataclasses

import jaxrl
from jaxrl.reporting import reports
from tests.reporting.results import result
from tests.reporting.test_report import Page


def shaped(terms, **metrics):
    """Two seeds, of which the second has three times the first's values."""
    one = result("x", "a", [sum(terms.values()) * x for x in (1, 3)])
    logged = {f"eval/reward/{name}": x for name, x in terms.items()} | metrics
    for row in one.metrics:
        row |= {name: x * (1 + 2 * row["run"]) for name, x in logged.items()}
        one.runs[row["run"]].final.update(row)
    return one


def test_gains_stack_above_zero_and_costs_below_around_the_return():
    figure = reports.plot(shaped({"alive": 1, "speed": 5, "slip": -2}), "eval/reward", None, ())
    axes, (legend,) = figure.axes[0], figure.legends
    keys = zip(legend.get_patches(), legend.get_texts(), strict=False)
    names = {patch.get_facecolor(): text.get_text() for patch, text in keys}
    spans = {
        names[tuple(area.get_facecolor()[0])]: sorted(set(area.get_paths()[0].vertices[:, 1]))
        for area in axes.collections
    }
    assert spans == {"speed": [0, 10], "alive": [10, 12], "slip": [-4, 0]}
    assert axes.lines[0].get_ydata()[-1] == 8


def test_terms_beyond_the_colours_are_the_smallest_and_stay_in_the_stack():
    figure = reports.plot(shaped({f"t{x}": x for x in range(1, 22)}), "eval/reward", None, ())
    assert [x.get_text() for x in figure.legends[0].get_texts()][-3:] == ["t4", "3 more", "return"]
    assert figure.axes[0].collections[-1].get_paths()[0].vertices[:, 1].max() == 21 * 22


def test_the_page_has_the_final_terms_and_folds_the_metrics_by_kind(tmp_path):
    one = shaped({"speed": 5, "slip": -2}, **{"eval/mean/height": 1})
    page = Page(jaxrl.report(one, tmp_path / "a.html"))
    cells = [[row[0], row[1].partition(" ±")[0]] for row in page.rows[-3:]]
    assert cells == [["speed", "10.0"], ["slip", "-4"], ["return", "6"]]
    assert "means over an episodeaheight" in page.text and "in training" not in page.text
    assert jaxrl.report(one, tmp_path / "a.pdf").read_bytes().count(b"/MediaBox") == 2


def test_a_diverged_seed_leaves_the_terms_without_a_mean(tmp_path):
    one = shaped({"speed": 5})
    one.runs[1] = dataclasses.replace(one.runs[1], status="diverged", final={})
    assert ["speed", "-"] in Page(jaxrl.report(one, tmp_path / "a.html")).rows
