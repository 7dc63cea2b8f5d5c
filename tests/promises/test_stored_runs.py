"""What an earlier jaxrl stored opens, acts the same and continues. `write.py` made the archives."""

import json

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.core.config import describe
from jaxrl.core.record import find_type, own_classes
from jaxrl.experiments import cli
from jaxrl.experiments.presets import ALGORITHMS, default_algorithm
from tests.promises import stored
from tests.promises.commands import COMMANDS
from tests.test_conformance import CASES

pytestmark = pytest.mark.usefixtures("unoptimized_programs")

ARCHIVES = stored.archives()
QUICK = {"format_1/sac_stopped", "format_1/sft", "format_1/fictitious_play"}
"""These get a report and continue every time, and the others in the slow tier."""
BY_TIER = [pytest.param(x, marks=[pytest.mark.slow] * (x not in QUICK)) for x in ARCHIVES]
REMEDIES: dict[str, list[str]] = {
    "format_1/bcr": ["--set=answer_match=whole"],
    "format_1/sft_lora": ["--set=answer_match=whole"],
}
"""By archive, the flags that its command now needs: those that a changed preset or an option with
an `earlier` value makes the refusal ask for."""
NEVER_STORED = {
    "Policy",
    "NetworkPolicy",
    "PopulationPolicy",
    "CVaRPolicy",
    "Behaviour",
    "BudgetExplorer",
    "EpsilonGreedy",
    "_Explorer",
    "_UniformPolicy",
}
"""The abstract policies, and those that only collect."""
RENAMED_STATES = {
    "jaxrl.Board": "jaxrl.JobTable",
    "jaxrl.Slot": "jaxrl.EnvSlot",
    "jaxrl.CVaRNetworks": "jaxrl.QNetworks",
}
"""A checkpoint holds the names of a state's fields, and not that of its class."""
# Rounding may change. A continuation that lost any of its state is off by far more.
ACTING, CONTINUING = {"rtol": 1e-4, "atol": 1e-5}, {"rtol": 1e-3, "atol": 1e-4}


@pytest.fixture
def expected(name, tmp_path):
    """Its `expected.json`, with the run directory unpacked as `run` in the working directory."""
    stored.unpack(ARCHIVES[name], tmp_path)
    with stored.working_in(tmp_path):
        yield json.loads((tmp_path / "expected.json").read_text())


def assert_close(actual, expected, tolerance):
    assert expected and actual.keys() >= expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name], values, err_msg=name, **tolerance)


@pytest.mark.parametrize("name", ARCHIVES)
def test_it_opens_whole_and_its_policies_act_as_they_did(name, expected):
    found, then = stored.contents("run"), expected["contents"]
    for run, run_then in zip(found.pop("runs"), then.pop("runs"), strict=True):
        assert run.items() >= run_then.items()
    assert found == then
    assert_close(stored.behaviour("run", expected["inputs"]), expected["behaviour"], ACTING)


@pytest.mark.parametrize("name", BY_TIER)
def test_it_has_a_report(name, expected):
    config = jaxrl.load_result("run").config
    page = jaxrl.report("run", "report.html").read_text()
    assert config["env"]["name"] in page and config["algorithm"]["name"] in page


def _learning(rows):
    """Scores are left out: over a long episode, rounding changes them by any amount."""
    return {
        f"run {row['run']}, iteration {row['iteration']}: {metric}": np.nan if x is None else x
        for row in rows
        for metric, x in row.items()
        if not metric.startswith("eval/")
    }


@pytest.mark.parametrize("name", BY_TIER)
def test_its_command_continues_it_as_it_did_then(name, expected, capsys):
    before, after = expected["contents"], expected["continued"]["contents"]
    assert cli.run([*expected["continuation"], *REMEDIES.get(name, ())]) == 0
    steps = sum(run["steps"] for run in before["runs"])
    assert f"Continuing from {steps:,} steps" in capsys.readouterr().err
    found = stored.contents("run")
    assert [(x["seed"], x["status"], x["steps"]) for x in found["runs"]] == [
        (x["seed"], "ok", x["steps"]) for x in after["runs"]
    ]
    for kind in ("metrics", "samples"):
        assert len(found[kind]) == len(after[kind])
        assert all(row in found[kind] for row in before[kind])
    assert_close(_learning(found["metrics"]), _learning(after["metrics"]), CONTINUING)
    behaviour = stored.behaviour("run", expected["inputs"])
    assert_close(behaviour, expected["continued"]["behaviour"], CONTINUING)


@pytest.fixture(scope="module")
def stored_classes():
    """Of the states, the policies and the options in all archives."""
    found = set()
    for archive in ARCHIVES.values():
        found.update(stored.read(archive)["classes"])
        found.update(_types(stored.read(archive, "run/config.json")["algorithm"]))
    return {RENAMED_STATES.get(name, name) for name in found}


def _types(described):
    if isinstance(described, dict):
        yield described.get("type")
        for item in described.values():
            yield from _types(item)


_REMEDY = "Add a command to tests/promises/commands.py, and run: python -m tests.promises.write"


def test_every_command_has_a_stored_run():
    assert COMMANDS.keys() <= {name.partition("/")[2] for name in ARCHIVES}, _REMEDY
    assert QUICK | REMEDIES.keys() <= ARCHIVES.keys()


def test_every_class_of_algorithm_part_and_policy_has_a_stored_run(stored_classes):
    needed = {x for name in ALGORITHMS for x in _types(describe(default_algorithm(name)))}
    needed |= {
        name
        for name, modules in own_classes().items()
        if not modules[0].startswith("jaxrl.envs.")
        if (kind := find_type(name)) and issubclass(kind, jaxrl.Policy)
        if kind.__name__ not in NEVER_STORED
    }
    assert needed - stored_classes == set(), _REMEDY


def test_every_class_of_state_has_a_stored_run(stored_classes):
    missing = {}
    for name in ALGORITHMS:
        algorithm, problem = CASES[name].algorithm.pinned(), CASES[name].problem

        def start(algorithm=algorithm, problem=problem):
            state = algorithm.init(jax.random.key(0), problem)
            return state, algorithm.policy(state)

        ours = {x for x in stored.classes_in(jax.eval_shape(start)) if x.startswith("jaxrl.")}
        missing |= dict.fromkeys(ours - stored_classes, name)
    assert missing == {}, _REMEDY
