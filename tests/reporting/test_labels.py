"""What legends say by default, and the user's own labels and order."""

import dataclasses
import re

import pytest

import jaxrl
from jaxrl.experiments import cli
from jaxrl.reporting import reports
from jaxrl.reporting.comparison_figures import comparison_figures
from jaxrl.reporting.figures import labelled_curves
from tests.reporting.results import compared, grouped, report_rows, result, sweep_of
from tests.reporting.test_report import Page
from tests.toys import Nothing, Walk


def texts_of(figure):
    return figure.axes[0].get_title(), [x.get_text() for x in figure.legends[0].get_texts()]


def legend(*results):
    return texts_of(labelled_curves(grouped(results), "eval/return", "x", (6, 3)))


def test_a_legend_names_what_differs_and_the_title_has_the_rest():
    grid = sweep_of("x", "a", [{"rate": 1, "gamma": 0.9}, {"rate": 2, "gamma": 0.9}])
    assert legend(grid) == ("x: a", ["rate=1", "rate=2"])
    assert legend(grid, result("x", "b", [1])) == ("x", ["a rate=1", "a rate=2", "b"])
    assert legend(result("x", "a", [1], overrides={"rate": 1})) == ("x", ["a"])
    by_flag = (result("x", "a", [1], gamma=gamma, rate=1) for gamma in (0.5, 0.9))
    assert legend(*by_flag) == ("x: a", ["gamma=0.5", "gamma=0.9"])
    by_task = sweep_of("x", "a", [{"env.mass": 1}, {"env.mass": 2}])
    assert legend(by_task) == ("x: a", ["on mass=1", "on mass=2"])


def test_a_directory_stands_in_for_many_differences_or_none():
    many = (result("x", "a", [1], **{f"option_{i}": x for i in range(9)}) for x in (1, 2))
    conflicting = result("x", "a", [1]), result("x", "a", [2])
    assert legend(*many) == legend(*conflicting) == ("x: a", ["source=result 1", "source=result 2"])


def test_a_list_of_configurations_has_a_name_and_a_value_for_each():
    listed = sweep_of("x", "a", [{}, {"rate": 2}, {"memory.size": 8}], rate=1, memory={"size": 4})
    assert legend(listed) == ("x", ["a", "a rate=2", "a memory.size=8"])
    frame = listed.to_frame(final=True)
    assert frame[["rate", "memory.size"]].to_numpy().tolist()[::2] == [[1, 4], [2, 4], [1, 8]]


def test_the_figures_across_tasks_leave_out_what_is_shared():
    results = [sweep_of(task, "a", [{"rate": 1, "n": 3}, {"rate": 2, "n": 3}]) for task in "xy"]
    (found,) = compared(results, x=(0, 9), y=(0, 9))
    profiles = comparison_figures(found, 7)["Performance profiles"]
    assert texts_of(profiles) == ("a n=3", ["rate=1", "rate=2"])


RESULTS = [
    one
    for task in "xy"
    for one in (
        sweep_of(task, "a", [{"rate": 0.001}, {"rate": 0.01}]),
        result(task, "b", [1, 2], gamma=0.5),
    )
]
WISHES = {"labels": {"a rate=1e-2": "Ours", "b": "Theirs"}, "order": ["Theirs", "rate=0.001"]}
NAMES = ["Theirs", "a rate=0.001", "Ours"]


def test_labels_and_order_reach_every_format(tmp_path):
    def written(suffix):
        return jaxrl.report(RESULTS, tmp_path / f"a.{suffix}", bounds=(0, 9), **WISHES)

    for text in (written("md").read_text(), written("tex").read_text()):
        assert re.findall("Theirs|Ours|a rate=[0-9.]+", text) == NAMES
    firsts = [row[0] for row in Page(written("html")).rows]
    assert [name for name in firsts if name in NAMES] == 3 * NAMES
    finals, curves, across = report_rows(RESULTS, tmp_path, bounds=(0, 9), **WISHES).values()
    for rows, column in ((finals, "configuration"), (curves, "configuration"), (across, "method")):
        assert [*dict.fromkeys(filter(None, (row[column] for row in rows)))] == NAMES
    scores = [float(row["eval/return"]) for row in finals if row["configuration"] == "Ours"]
    assert scores == [3, 4, 3, 4]


def test_labels_alone_set_the_order_of_a_figure():
    figure = reports.plot(RESULTS[0], None, {"rate=0.01": "Fast", "rate=0.001": "Slow"}, ())
    assert texts_of(figure) == ("x", ["Fast", "Slow"])
    assert [line.get_ydata()[-1] for line in figure.axes[0].lines] == [3.5, 1.5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": {"c": "C"}}, "'c' fits no method. The methods are 'a rate=0.001', "),
        ({"labels": {"b gamma=0.6": "B"}}, "fits no method"),
        ({"labels": {"a": "A"}}, "'A' would stand for 2 methods"),
        ({"labels": {"b": "B", "rate=0.01": "B "}}, "'B' would stand for 2 methods"),
        ({"labels": {"rate=0.01": "b"}}, "'b' would stand for 2 methods"),
        ({"labels": {"b": "B", "gamma=0.5": "C"}}, "'b' has two labels"),
        ({"labels": {"b": " "}}, "not empty"),
        ({"labels": {"b": "two\nlines"}}, "a line of text"),
        ({"labels": {"b": 101 * "B"}}, "more than 100 characters"),
        ({"labels": ["A", "B"]}, "must be a dict"),
        ({"order": ["b", "c"]}, "In the order, 'c' fits no method"),
        ({"order": ["b", ""]}, "fits no method"),
        ({"order": ["b", "b"]}, "names 'b' twice"),
        ({"order": "b"}, "must be a sequence"),
        ({"out": "table.txt"}, "must end in .html, .pdf, .csv, .tex or .md"),
        ({"best": True}, "trained without keep_best"),
    ],
)
def test_mistakes_are_named_and_write_nothing(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(jaxrl.ConfigError, match=re.escape(message)):
        jaxrl.report(RESULTS, **options)
    assert not list(tmp_path.iterdir())


def test_the_command_labels_by_directory_and_by_setting(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    first = jaxrl.train(Walk(), Nothing(), steps=10, workdir="runs/first")
    jaxrl.train(Walk(learning_rate=2), Nothing(), steps=10, workdir="runs/second")
    command = ["report", "runs/first", "runs/second", "--out=a.md"]
    labels = ["--label=runs/first/ = Slow (r=1)", "--label=learning_rate=2=Fast"]
    assert cli.run([*command, *labels, "--order=second"]) == 0
    rows = (tmp_path / "a.md").read_text().splitlines()[2:4]
    assert rows[0].startswith("| Fast |")
    assert rows[1] == f"| Slow (r=1) | {first.runs[0].final['eval/return']:.4g} |"
    for flag, message in {"--label=Fast": "METHOD=LABEL", "--env=a.py:b": "Add --videos"}.items():
        assert cli.run([*command, flag]) == 2
        assert message in capsys.readouterr().err


def tuned(task, source, *, first_seed=0, sha256="1"):
    one = result(task, "a", [1], first_seed=first_seed, starts_trained=True)
    seeds = {str(first_seed): {"run": 0, "steps": 9, "sha256": sha256}}
    start = {
        "source": source,
        "kind": "run",
        "runs": None,
        "shared": True,
        "critic_warmup_steps": 0,
    }
    return dataclasses.replace(one, config=one.config | {"init_from": start | {"seeds": seeds}})


def test_fine_tuned_runs_are_pooled_only_with_those_from_the_same_weights():
    first = tuned("x", "runs/old")
    assert set(legend(first, result("x", "a", [1], first_seed=1))[1]) == {"a", "a fine-tuned"}
    assert [len(x.seeds) for x in grouped([first, tuned("x", "runs/old", first_seed=1)])] == [2]
    assert len(grouped([first, tuned("x", "runs/old", first_seed=1, sha256="2")])) == 2
    assert len(grouped([first, tuned("x", "elsewhere/old", first_seed=1)])) == 2
    other = tuned("x", "runs/new", first_seed=1)
    assert legend(first, other) == ("x: a fine-tuned", ["init_from=old", "init_from=new"])
    assert not compared([first, result("y", "a", [1])])
    assert list(compared([first, tuned("y", "runs/new")])[0].methods) == ["a fine-tuned"]
