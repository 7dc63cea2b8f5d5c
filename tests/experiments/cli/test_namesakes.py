"""A user's task or algorithm that bears the name of one of ours is never taken for it."""

import copy
import dataclasses
from typing import ClassVar

import pytest

import jaxrl
from jaxrl import envs, llm
from jaxrl.core.algorithm import Algorithm
from jaxrl.core.problem import is_built_in
from jaxrl.envs.tasks.classic import Pendulum
from jaxrl.experiments import cli
from jaxrl.experiments.cli import saved_runs
from tests.reporting.results import grouped
from tests.toys import Walk

pytestmark = pytest.mark.usefixtures("unoptimized_programs")


def test_only_what_a_name_makes_again_is_built_in():
    cheetah = envs.make("CheetahRun", physics="c")
    (renamed := copy.copy(cheetah)).name = "WalkerRun"
    own_task = envs.make(dataclasses.replace(cheetah.task, substeps=2), physics="c")
    own_game = type("BeachBar", (envs.BeachBar,), {"__module__": __name__})()
    rows = [{"prompt": x, "answer": x} for x in "abc"]
    own = renamed, own_task, own_game, llm.TextTask(rows, name="Sorting")
    assert own_task.name == "CheetahRun" and own_task.score_range is None
    assert not any(map(is_built_in, own))
    ours = cheetah, envs.make(lambda: cheetah), envs.BeachBar(horizon=3), envs.make("CraterWalk")
    assert all(map(is_built_in, (*ours, envs.make("Sorting", train_size=8))))


def test_a_namesake_is_neither_scored_on_our_task_nor_pooled_with_it(tmp_path, capsys):
    twin = type("Twin", (Pendulum,), {})()  # Even its description and its trace are ours.
    results = [
        jaxrl.train(Walk(), env, steps=10, seeds=[seed], workdir=tmp_path / str(seed))
        for seed, env in enumerate([envs.make("Pendulum-v1"), twin])
    ]
    assert results[0].config["env"] == results[1].config["env"]
    assert [group.task[-9:] for group in grouped(results)] == ["version=1", "version=2"]
    assert cli.run(["eval", str(tmp_path / "1")]) == 2
    assert "'Pendulum-v1', is not built in" in capsys.readouterr().err


def test_an_algorithm_is_scored_by_its_base_and_not_by_its_name():
    class Namesake(Walk):
        name: ClassVar[str] = "dco"

    class Cautious(jaxrl.CVaRQ):
        name: ClassVar[str] = "mine"

    def scored_by(algorithm):
        config = {"algorithm": {"name": algorithm.name, "type": "NotDefinedHere"}}
        return saved_runs.algorithm_class(config | algorithm.describe_score())

    assert (scored_by(Namesake()), scored_by(Cautious())) == (Algorithm, jaxrl.CVaRQ)
