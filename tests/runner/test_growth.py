"""A sweep may be a list, and grows by seeds and configurations in any order."""

import dataclasses
import random
import sys
from unittest import mock

import optax
import pytest

import jaxrl
from jaxrl.runner.run.loop import Loop
from tests.helpers import read_json, snapshot
from tests.runner.test_schedules import Decaying, shares
from tests.toys import Walk


@dataclasses.dataclass(frozen=True)
class Ground:
    height: float = 0.0

    def describe(self):
        return {"name": "Ground", "height": self.height}


class Climb(Walk):
    def evaluate(self, key, problem, state):
        return {"eval/return": state["position"].sum() + problem.height}


GROUND = Ground()


def train(workdir, sweep, seeds=(0,), algorithm=Climb(), iterations=2):  # noqa: B008
    options = {"iterations": iterations, "eval_every": 2, "runs_at_once": 1, "progress": False}
    return jaxrl.train(algorithm, GROUND, sweep=sweep, seeds=seeds, workdir=workdir, **options)


def scores(result):
    return {(x.seed, *x.overrides.items()): x.final["eval/return"] for x in result.runs}


def kept_files(workdir):
    return snapshot(workdir / "checkpoints") | snapshot(workdir / "policies")


def test_each_entry_of_a_list_changes_only_the_options_that_it_names(tmp_path):
    sweep = [{}, {"learning_rate": 0}, {"env.height": 100.0, "learning_rate": 2}]
    result = train(tmp_path, iter(sweep), seeds=[3, 4])
    assert [(x.seed, x.overrides) for x in result.runs] == [(s, x) for s in (3, 4) for x in sweep]
    assert result.config["sweep"] == sweep and "runs" not in result.config
    usual, still, high = (x.final["eval/return"] for x in result.runs[:3])
    assert still == result.curve(run=0)[1][0] != usual
    assert high - 100 - still == pytest.approx(2 * (usual - still), abs=1e-4)
    assert jaxrl.load_result(tmp_path).runs == result.runs


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ([], "between 1 and"),
        ("size", "must be a sequence"),
        ([{"size": 2}, 3], "list of dicts.*has 3"),
        ([{1: 2}], "keys name options"),
        ([{}, {"sise": 2}], "Did you mean size"),
        ([{}, {"env.hight": 2}], "Did you mean height"),
        ([{"size": [2, 3]}], r"size=\[2, 3\] must be a whole number"),
        ([{"size": 2, "num_envs": 1}, {"num_envs": 1, "size": 2.0}], "appears 2 times"),
    ],
)
def test_a_bad_list_is_refused_and_leaves_nothing(sweep, message, tmp_path):
    with pytest.raises(jaxrl.ConfigError, match=message):
        train(tmp_path / "run", sweep)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("seed", [0, *(pytest.param(x, marks=pytest.mark.slow) for x in (1, 2))])
def test_growing_in_any_order_keeps_the_old_runs_and_equals_a_fresh_sweep(seed, tmp_path):
    rng, axes = random.Random(seed), {"seeds": [5], "learning_rate": [1], "env.height": [0.0]}
    additions = [("seeds", 2), ("learning_rate", 0.5), ("learning_rate", 3), ("env.height", 9.0)]
    rng.shuffle(additions)

    def grown(workdir):
        grid = {name: values for name, values in axes.items() if name != "seeds"}
        return train(workdir, grid, axes["seeds"])

    result = grown(tmp_path)
    for name, value in additions:
        axes[name].insert(rng.randint(0, len(axes[name])), value)
        before, files, result = result, kept_files(tmp_path), grown(tmp_path)
        assert result.runs[: len(before.runs)] == before.runs
        assert files.items() <= kept_files(tmp_path).items()
    assert len(result.runs) == 12 and scores(result) == scores(grown(None))
    assert jaxrl.load_result(tmp_path).runs == result.runs


def test_a_lone_run_becomes_a_grid_and_a_grid_a_list(tmp_path):
    first = train(tmp_path, None, algorithm=Climb(learning_rate=2)).runs[0]
    result = train(tmp_path, {"learning_rate": [3, 2], "env.height": [0.0]})
    labels = {"env.height": 0.0, "learning_rate": 2.0}
    assert result.runs[0] == dataclasses.replace(first, overrides=labels)
    sweep = [{"env.height": 9.0}, *(x.overrides for x in reversed(result.runs))]
    longer = train(tmp_path, sweep, iterations=4)
    assert [x.overrides for x in longer.runs] == sweep[::-1]
    assert scores(longer) == scores(train(None, sweep, iterations=4))


@pytest.mark.parametrize(
    ("sweep", "rate", "message"),
    [
        ([{"learning_rate": 2}], 1, r'lacks \{"num_envs": 10\}'),
        ([{"num_envs": 10}, {"learning_rate": 2}], 3, r"algorithm.learning_rate: 1.0 -> 3.0"),
        ({"size": [4], "num_envs": [10]}, 1, "so size must also take the value that it had"),
        ([{"num_envs": 10}, {}], 2, r"algorithm.learning_rate: 1.0 -> 2.0"),
        ([{"num_envs": 10, "env.height": 1.0}, {"learning_rate": 2}], 1, "lacks"),
    ],
)
def test_a_sweep_that_loses_or_changes_a_configuration_is_refused(sweep, rate, message, tmp_path):
    train(tmp_path, [{"num_envs": 10}, {"learning_rate": 2}])
    before = snapshot(tmp_path)
    with pytest.raises(jaxrl.ConfigError, match=message):
        train(tmp_path, sweep, algorithm=Climb(learning_rate=rate))
    assert snapshot(tmp_path) == before


def test_values_that_never_started_can_be_replaced(tmp_path):
    train(tmp_path, {"learning_rate": [1]}, [0, 1])
    with mock.patch.object(Loop, "run", lambda _: sys.exit()), pytest.raises(SystemExit):
        train(tmp_path, {"learning_rate": [7, 1, 8]}, [0, 1])
    result = train(tmp_path, {"learning_rate": [8, 1]}, [0, 1])
    assert read_json(tmp_path / "config.json")["runs"] == [[0, 1], [1, 1], [0, 0], [1, 0]]
    assert scores(result) == scores(train(None, {"learning_rate": [1, 8]}, [0, 1]))


def test_a_new_configuration_follows_the_first_budget(tmp_path):
    shares(Decaying(), iterations=2, workdir=tmp_path)
    sweep = [{}, {"num_envs": 20}, {"decay_steps": 40}]
    found = shares(Decaying(), iterations=3, sweep=sweep, workdir=tmp_path)
    assert found == [[1, 0.5, 0], [1, 0.5, 0], [1, 0.75, 0.5]]


def test_a_new_value_may_be_the_users_own_code(tmp_path):
    def mine(rate):
        return optax.sgd(rate)

    algorithm = Decaying(decay_steps=0)
    train(tmp_path, {"optimizer": ["adam"]}, algorithm=algorithm)
    assert len(train(tmp_path, {"optimizer": [mine, "adam"]}, algorithm=algorithm).runs) == 2
