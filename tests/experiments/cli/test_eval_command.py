"""What `jaxrl eval` makes of runs and episodes that failed."""

import json
import types
from pathlib import Path

import pytest
from absl import flags

import jaxrl
from jaxrl.experiments import cli
from jaxrl.experiments.cli import saved_runs
from tests.toys import Constant

TASK = """
import dataclasses
import jax.numpy as jnp
from tests.toys import Clock, Constant, Walk

class Ranged(Clock):
    score_range = (-1, 5)

class Still(Walk):
    def evaluate(self, key, problem, state):
        return {"eval/return": jnp.zeros(())}

    def policy(self, state):
        return Constant(action=jnp.zeros(1))
"""


@pytest.fixture
def evaluate(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("own.py").write_text(TASK)
    own = "--env=own.py:Ranged --algo=own.py:Still --compilation_cache=none"

    def command(line):
        capsys.readouterr()
        assert cli.run(f"{line} {own}".split()) == 0
        return capsys.readouterr().out

    command("train --workdir=run --steps=100 --sweep=break_at=2,1e9")
    assert [run.status for run in jaxrl.load_result("run").runs] == ["diverged", "ok"]
    return lambda flags: command(f"eval run --episodes=4 {flags}")


def test_a_diverged_run_and_one_whose_episodes_break_have_the_worst_score(evaluate):
    def scores(flags=""):
        lines = map(json.loads, evaluate(f"--json {flags}").splitlines())
        return [(line["status"], line["eval/return"]) for line in lines]

    assert scores() == [("diverged", -1), ("ok", 5)]
    assert scores("--set=env.poison_at=3") == [("diverged", -1)] * 2
    (row,) = (x for x in evaluate("").splitlines() if x.startswith("walk break_at=2"))
    assert row.split()[2:7] == ["1", "(1", "diverged)", "70", "-1"]


def test_only_a_policy_that_is_played_on_a_changed_task_is_told_so():
    class Wary(Constant):
        def _for_changed_task(self):
            return self.replace(action=1)

    def action(*arguments, **options):
        saved_runs.define_flags(values := flags.FlagValues())
        values(["eval", *arguments])
        result = types.SimpleNamespace(policy=lambda run: Wary(action=0))
        return saved_runs.policy_of(result, 0, values, **options).action

    change = "--set=env.size=8"
    assert [action(), action(change), action(change, is_played=False)] == [0, 1, 0]


@pytest.mark.parametrize("option", ["reward_function", "environment"])
@pytest.mark.parametrize("env", [None, "named.py:task"])
def test_a_directory_cannot_choose_code_to_run(option, env, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("named.py").write_text("def task(): return 'Data'")
    Path("stored.py").write_text("open('ran', 'w').close()")
    saved_runs.define_flags(values := flags.FlagValues())
    values(["eval", *[f"--env={env}"] * bool(env)])
    task = {"name": "Data", "family": "text", "options": {option: "stored.py:code"}}
    result = types.SimpleNamespace(config={"env": task, "built_in_task": True})
    with pytest.raises(jaxrl.ConfigError, match="your own code"):
        saved_runs.RunTasks(result, values).of(types.SimpleNamespace(overrides={}))
    assert not Path("ran").exists()
