import html.parser
import json
import shutil

import numpy as np
import pytest
from scipy import stats

import jaxrl
from jaxrl.reporting.groups import group_runs
from tests.toys import Nothing, Walk

PROBLEM = Nothing("<script>alert(1)</script> $x_$ 速")


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.rows, self.text = set(), [], [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]
        if tag == "tr":
            self.rows.append([])

    def handle_data(self, data):
        self.text += data
        if self.rows and data.strip() and self.lasttag in ("td", "th", "span"):
            self.rows[-1].append(data)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("runs") / "a"
    grid = {"break_at": [2, 1e9]}
    algorithm = Walk(learning_rate=100)
    return jaxrl.train(algorithm, PROBLEM, steps=100, seeds=range(5), sweep=grid, workdir=workdir)


def test_the_page_has_the_scores_and_the_failed_seeds_and_stands_alone(sweep, tmp_path):
    page = Page(jaxrl.report(sweep.workdir, tmp_path / "new" / "report.html"))
    scores = [run.final["eval/return"] for run in sweep.runs[1::2]]
    margin = stats.sem(scores) * stats.t.ppf(0.975, 4)
    _, failed, healthy, _, *failures = page.rows
    assert failed[:4] == ["walk break_at=2.0", "5 (5 diverged)", "70", "-inf"]
    assert healthy[1:4] == ["5", "100", f"{np.mean(scores):.1f} ± {margin:.1f}"]
    assert healthy[4].startswith(f"{np.mean(sorted(scores)[1:4]):.1f} ±")
    assert [row[2:5] for row in failures] == [[str(seed), "diverged", "70"] for seed in range(5)]
    assert page.links and all(link.startswith("data:image/svg+xml") for link in page.links)
    assert PROBLEM.name in page.text and "script" not in page.tags


def test_a_curve_is_the_mean_over_seeds_with_a_t_interval(sweep):
    failed, healthy = group_runs(sweep)
    curves = np.array([sweep.curve(run=seed.run.run)[1] for seed in healthy.seeds])
    points = healthy.curve("eval/return").values()
    np.testing.assert_allclose([point.value for point in points], curves.mean(0))
    np.testing.assert_allclose([point.margin for point in points], 2.776445 * stats.sem(curves))
    assert [step for step, x in failed.curve("eval/return").items() if x.value == -np.inf] == [70]


def test_seeds_that_logged_at_other_steps_still_make_one_curve(tmp_path):
    for seeds, eval_every in ((1, 20), (2, 30)):
        result = jaxrl.train(
            Walk(), PROBLEM, steps=60, seeds=range(seeds), eval_every=eval_every, workdir=tmp_path
        )
    curve = group_runs(result)[0].curve("eval/return")
    first, second = (result.curve(run=run)[1] for run in (0, 1))
    assert list(curve) == [0, 20, 30, 40, 60]
    assert curve[30].value == pytest.approx((first[1:3].mean() + second[1]) / 2)


def test_one_seed_gives_no_band_and_says_why(sweep, tmp_path):
    single = jaxrl.train(Walk(), PROBLEM, steps=20)
    page = Page(jaxrl.report([single, sweep, sweep.workdir], tmp_path / "report.html"))
    assert [row[0] for row in page.rows[1:3]] == [
        "walk learning_rate=1.0 steps=20",
        "walk break_at=2.0 learning_rate=100.0 steps=100",
    ]
    assert "±" not in "".join(page.rows[1])
    assert "One seed gives no interval" in page.text


def test_files_as_editors_and_crashes_leave_them_read_the_same(sweep, tmp_path):
    copy = shutil.copytree(sweep.workdir, tmp_path / "copy")
    for name in ("config.json", "summary.json", "metrics.jsonl"):
        text = (copy / name).read_text() + ('\n{"run": 0, "st' if name.endswith("l") else "")
        (copy / name).write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    loaded = jaxrl.load_result(copy)
    assert (loaded.runs, loaded.metrics, loaded.config) == (sweep.runs, sweep.metrics, sweep.config)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("metrics.jsonl", "oops\n", "Line 1 of"),
        ("summary.json", "{", "not valid JSON"),
        ("summary.json", json.dumps({"format_version": 2}), "Upgrade jaxrl"),
        ("summary.json", json.dumps({"format_version": 1, "runs": [{}], "timing": {}}), "damaged"),
        ("config.json", "[]", "not written by jaxrl"),
    ],
)
def test_damaged_files_are_named(sweep, name, content, message, tmp_path):
    copy = shutil.copytree(sweep.workdir, tmp_path / "copy")
    (copy / name).write_text(content)
    with pytest.raises(jaxrl.StorageError, match=message) as caught:
        jaxrl.report(copy, tmp_path / "report.html")
    assert name in str(caught.value)
