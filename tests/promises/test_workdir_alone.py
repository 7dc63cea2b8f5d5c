"""Every stored run continues from its directory alone, once its user's code is named again."""

import contextlib
import json
import shlex
from unittest import mock

import pytest

from jaxrl.experiments import cli
from jaxrl.experiments.cli import new_experiment
from jaxrl.runner import training
from tests.promises import stored
from tests.promises.test_stored_runs import ARCHIVES, CONTINUING, REMEDIES, assert_close

pytestmark = pytest.mark.usefixtures("unoptimized_programs")

QUICK = {"format_1/fictitious_play", "format_1/dqn", "format_1/tsrl"}
BY_TIER = [pytest.param(x, marks=[pytest.mark.slow] * (x not in QUICK)) for x in ARCHIVES]


@pytest.fixture
def expected(name, tmp_path):
    stored.unpack(ARCHIVES[name], tmp_path)
    with stored.working_in(tmp_path):
        yield json.loads((tmp_path / "expected.json").read_text())


class _PlannedError(Exception):
    pass


def planned(command):
    """The config that a command would write, or None if it is refused."""
    stop = mock.patch.object(training, "compile_plan", side_effect=_PlannedError)
    with stop as compile_plan, contextlib.suppress(_PlannedError):
        cli.run(command)
    return compile_plan.call_args and compile_plan.call_args[0][0].config


@pytest.mark.parametrize("name", BY_TIER)
def test_the_directory_alone_plans_what_its_whole_command_does(name, expected, capsys):
    whole = [*expected["continuation"], *REMEDIES.get(name, ())]
    has_rows = any(x.startswith("--data=") for x in whole) and "--algo=pretrain" not in whole
    whole += ["--set=legacy_rows=true"] * has_rows
    alone, config = ["train", *expected["continuation"][-3:]], planned(whole)
    with mock.patch.object(new_experiment, "preset", side_effect=AssertionError):
        if own := [x for x in whole if "user_code:" in x]:
            assert planned(alone) is None
            asked = shlex.split(capsys.readouterr().err.partition(" Add ")[2])
            assert sorted(x.replace("=env.", "=") for x in asked) == sorted(own)
            alone += asked
        found = planned(alone)
    assert found, capsys.readouterr().err
    for one in (found, config):  # An older run records none of these.
        one.pop("unset", None)
        del one["runs_at_once"]
        (one["schedule"] or {}).pop("plans", None)
        one["algorithm"] = {k: x for k, x in one["algorithm"].items() if k not in one["sweep"]}
    assert found == config


@pytest.mark.slow
@pytest.mark.parametrize("name", ["format_1/sac_stopped", "format_1/dqn", "format_1/sft_lora"])
def test_it_continues_as_it_did_then(name, expected):
    assert cli.run(["train", *expected["continuation"][-3:]]) == 0
    behaviour = stored.behaviour("run", expected["inputs"])
    assert_close(behaviour, expected["continued"]["behaviour"], CONTINUING)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["format_1/fictitious_play"])
def test_it_grows_by_values_and_seeds(name, expected):
    assert cli.run(["train", "--workdir=run", "--sweep=horizon=4,5", "--num_seeds=2"]) == 0
    runs, then = stored.contents("run")["runs"], expected["contents"]["runs"]
    assert all(run.items() >= old.items() for run, old in zip(runs[:2], then, strict=True))
    added = [(run["seed"], run["overrides"]["env.horizon"]) for run in runs[2:]]
    assert added == [(0, 4), (1, 5), (1, 6), (1, 4)]
    assert runs[3]["final"] == pytest.approx(runs[0]["final"])  # It draws nothing at random.
