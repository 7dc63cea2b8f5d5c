"""`--callback`, `--keep_best` and `--best`, and what `jaxrl eval` shows of them."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxrl.experiments import cli

OWN = """
import jax.numpy as jnp
import jaxrl
from tests.toys import Clock, Constant, Walk

class Paid(Clock):
    def step(self, key, state, action):
        state, step = super().step(key, state, action)
        terms = {"action": action[0], "alive": 1.0}
        return state, jaxrl.TimeStep(
            observation=step.observation, reward=terms, metrics={"age": state["age"]}
        )

class Steady(Constant):
    def initial_carry(self):
        return ()

    def act(self, key, carry, observation, reward):
        return jaxrl.extend.Decision(action=self.action)

class Overshoot(Walk):
    '''Its action rises by 0.1 an iteration, and its logged score peaks at the second.'''

    def evaluate(self, key, problem, state):
        return {"eval/return": -jnp.abs(state["steps"] - 20)}

    def policy(self, state):
        return Steady(action=jnp.ones(1) * state["steps"] / 100)

def watch(row):
    return jaxrl.STOP if (row["seed"], row["step"]) == (1, 40) else None
"""
NAMED = "--env=own.py:Paid --algo=own.py:Overshoot --compilation_cache=none"
TRAIN = "train --workdir=run --iterations=6 --num_seeds=2"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("own.py").write_text(OWN)

    def run(line, status=0):
        capsys.readouterr()
        assert cli.run(f"{line} {NAMED}".split()) == status
        return capsys.readouterr()[bool(status)]

    return run


def test_eval_scores_stopped_and_best_policies_and_shows_their_reward_terms(command):
    printed = command(f"{TRAIN} --callback=own.py:watch --keep_best")
    assert "stopped" in printed and "The best policies' eval/return" in printed

    def scores(flags):
        lines = map(json.loads, command(f"eval run --episodes=2 --json {flags}").splitlines())
        return [(x["status"], round(x["eval/reward/action"], 4)) for x in lines]

    assert scores("") == [("ok", 3.0), ("stopped", 2.0)]
    assert scores("--best") == [("ok", 1.0), ("stopped", 1.0)]
    text = command("eval run --episodes=2 --best")
    assert "stopped at step 40, best at step 20: eval/return 6" in text and "best weights" in text
    table = dict(x.split()[:2] for x in text.splitlines() if x.startswith("eval/"))
    assert table == {
        "eval/reward/action": "1",
        "eval/reward/alive": "5",
        "eval/mean/age": "3",
        "eval/total/age": "15.0",
    }
    assert cli.run(f"export run --best --out=best.stablehlo {NAMED}".split()[:-1]) == 0
    exported = jax.export.deserialize(bytearray(Path("best.stablehlo").read_bytes()))
    np.testing.assert_allclose(exported.call(np.zeros((1, 2), np.float32)), [[0.2]])


def test_bad_uses_name_their_cause(command):
    assert "Did you mean watch" in command(f"{TRAIN} --callback=own.py:wach", status=2)
    assert "must be FILE.py:function" in command(f"{TRAIN} --callback=watch", status=2)
    assert not Path("run").exists()
    assert "Final" in command(TRAIN)
    assert "trained without keep_best" in command("eval run --best", status=2)
