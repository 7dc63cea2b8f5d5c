import importlib

import matplotlib.image
import pytest

import jaxrl
from jaxrl import envs
from jaxrl.experiments import cli
from jaxrl.experiments.comparison import results as stored_results
from jaxrl.experiments.comparison.conditions import SCALES, tasks_of
from jaxrl.experiments.papers import REPRODUCTIONS
from jaxrl.experiments.papers.cvar import reproduction as cvar
from jaxrl.experiments.papers.delta_rule import reproduction as delta_rule
from jaxrl.experiments.papers.gorl import reproduction as gorl
from jaxrl.experiments.papers.mfpo import reproduction as mfpo
from jaxrl.experiments.papers.pamd import reproduction as pamd
from jaxrl.experiments.papers.pave import reproduction as pave
from jaxrl.experiments.papers.rfo import reproduction as rfo
from jaxrl.experiments.papers.rspg import reproduction as rspg
from tests.helpers import ROOT, snapshot

pytestmark = pytest.mark.usefixtures("unoptimized_programs")


def reproduce(method, workdir, *flags):
    line = [
        "reproduce",
        method,
        "--scale=smoke",
        f"--workdir={workdir}",
        "--compilation_cache=none",
    ]
    return cli.run([*line, *flags])


def fields(results):
    conditions = results["conditions"]
    return {name for one in conditions for part in (one, *one["seeds"]) for name in part}


@pytest.mark.slow
@pytest.mark.parametrize("method", REPRODUCTIONS)
def test_the_smoke_scale_writes_its_runs_table_and_figure_and_is_continued(
    method, tmp_path, capsys
):
    assert reproduce(method, tmp_path) == 0
    module = importlib.import_module(REPRODUCTIONS[method])
    results = stored_results.read(tmp_path / "results.json")
    kept = stored_results.read(ROOT / f"experiments/papers/{method}/results_cpu.json")
    assert fields(results) <= fields(kept) and results.keys() <= {*kept, "seconds"}
    table = (tmp_path / "table.md").read_text(encoding="utf-8")
    assert table == module.tables(results) + "\n" and table in capsys.readouterr().out
    assert matplotlib.image.imread(tmp_path / "figure.png").std() > 0.05
    study = getattr(module, "STUDY", None)
    own = {"grpo": "eval/reward", "rspg": "eval/exploitability"}.get(method, "eval/return")
    metric = study.metric if study else own
    for condition, stored in zip(module.conditions("smoke"), results["conditions"], strict=True):
        runs = jaxrl.load_result(condition.directory(tmp_path)).runs
        name = metric if metric in runs[0].final else condition.algorithm.score_metric
        finals = [seed["returns"][-1] for seed in stored["seeds"]]
        assert finals == pytest.approx([x.final[name] for x in runs], rel=1e-7)
        row = condition.label.rpartition(",")[0] if method == "tsrl" else condition.label
        assert f"| {row} |" in table and len(runs) == 2

    assert reproduce(method, tmp_path) == 0
    log = capsys.readouterr().err
    # A study has more runs than conditions, and takes the models that it starts from as they are.
    folders = {x.parent.name for x in tmp_path.glob("*/*/config.json")}
    continued = folders - {"start", "generator", "never_taught"} if study else results["conditions"]
    assert log.count("already finished") == len(continued)
    assert "Compiling" not in log
    before = snapshot(tmp_path)
    assert reproduce(method, tmp_path, "--scale=cpu") == 2
    assert f"holds the smoke scale of {method}" in capsys.readouterr().err
    assert snapshot(tmp_path) == before


def test_a_users_own_table_is_not_overwritten(tmp_path, capsys):
    (tmp_path / "table.md").write_text("mine")
    assert reproduce("pave", tmp_path) == 1
    assert "table.md that would be lost" in capsys.readouterr().err
    assert list(snapshot(tmp_path).values()) == [b"mine"]


@pytest.mark.parametrize("module", [cvar, delta_rule, gorl, mfpo, pamd, pave, rfo, rspg])
def test_every_scale_has_conditions_that_can_train_in_directories_of_their_own(module, tmp_path):
    for scale in SCALES:
        listed = module.conditions(scale)
        assert len({condition.directory(tmp_path) for condition in listed}) == len(listed)
        others = set(tasks_of(module, scale)) - {condition.task for condition in listed}
        assert others == ({"Regression", "MQAR"} if module is delta_rule else set())
        for condition in listed:
            game = envs.make(condition.task, **condition.task_options) if module is rspg else None
            iterations = condition.steps // condition.algorithm.steps_on(game)
            assert condition.algorithm.budget_warning(iterations - 1) is None
            if condition.task in ("Pendulum-v1", "FourGoals", "Detour", "TwoHills"):
                condition.algorithm.check(envs.make(condition.task))
