"""Which runs count as one experiment, and what may not move a number."""

import copy
import dataclasses
import random

import pytest

import jaxrl
from jaxrl.core import user_code
from tests.reporting.results import compared, grouped, report_rows, result

TASKS = ("x", "y", "z")


def random_sweep(rng, method, task=None):
    """Some seeds of one of few experiments, so that sweeps often overlap, extend or conflict."""
    task, steps, edit = task or rng.choice(TASKS), rng.choice([9, 9, 9, 18]), rng.random() < 0.1
    first_seed = rng.randrange(4)
    draws = (random.Random(f"{task} {method} {steps} {edit} {x}").random() for x in range(8))
    scores = [None if x < 0.15 else x for x in draws][first_seed : first_seed + rng.randint(1, 4)]
    scores = [... if rng.random() < 0.1 else x for x in scores]
    return result(task, method, scores, first_seed=first_seed, steps=steps, score_range=(0, 1))


def numbers(results, folder):
    """Of the methods `a` and `b` across tasks. A rank is a place among all that are compared."""
    rows = report_rows(results, folder).get("_across_tasks", [])
    return {
        frozenset((name, x) for name, x in row.items() if x)
        for row in rows
        if not row["statistic"].startswith(("rank", "bounds"))
        and "c" not in (row["method"][:1], row.get("over", "")[:1])
    }


@pytest.mark.parametrize("seed", range(12))
def test_order_and_repetition_change_nothing_and_no_seed_counts_twice(seed, tmp_path):
    rng = random.Random(seed)
    results = [random_sweep(rng, rng.choice("ab")) for _ in range(14)]
    again = copy.deepcopy(results + rng.sample(results, 3))
    rng.shuffle(again)
    sheets = report_rows(results, tmp_path)
    assert report_rows(again, tmp_path) == sheets
    runs = [(row["task"], row["configuration"], row["seed"]) for row in sheets[""]]
    assert len(set(runs)) == len(runs)
    for group in grouped(results):
        assert len({seed.result.config["steps"] for seed in group.seeds}) == 1


@pytest.mark.parametrize("seed", range(8))
def test_another_method_changes_no_number_of_the_others(seed, tmp_path):
    rng = random.Random(seed)
    results = [random_sweep(rng, method, task) for method in "ab" for task in TASKS]
    added = [random_sweep(rng, "c", task) for task in rng.sample(TASKS, 2 + seed % 2)]
    before, after = numbers(results, tmp_path), numbers(results + added, tmp_path)
    assert before and before <= after
    assert all(dict(row)["statistic"].endswith("_of_subset") for row in after - before)


def test_overlapping_sweeps_give_the_numbers_of_one_and_prefer_the_finished_copy(tmp_path):
    whole = [1, None, 4, 8, 3]
    parts = [(0, [1, None, ...]), (1, [None, 4, 8]), (3, [..., 3])]
    split = [
        result(task, "a", scores, first_seed=first, score_range=(0, 10))
        for task in "xy"
        for first, scores in parts
    ]
    assert [group.scores for group in grouped(split)] == [[1, 0, 4, 8, 3]] * 2
    single = [result(task, "a", whole, score_range=(0, 10)) for task in "xy"]
    assert numbers(split, tmp_path) == numbers(single, tmp_path)


def test_sweeps_that_disagree_on_a_seed_are_two_methods_in_either_order(tmp_path, caplog):
    def sweep(name, scores):
        light, heavy = (result("x", "a", scores, overrides={"env.mass": x}) for x in (1, 2))
        runs = light.runs + [dataclasses.replace(x, run=x.run + 2) for x in heavy.runs]
        return dataclasses.replace(light, runs=runs, workdir=tmp_path / name)

    results = [sweep("good", [5, 6]), sweep("poor", [0, 1])]
    for order in (results, results[::-1]):
        rows = report_rows(order, tmp_path, bounds=(0, 10))["_across_tasks"]
        means = {x["method"]: float(x["value"]) for x in rows if x["statistic"] == "iqm"}
        assert means == pytest.approx({"a source=good": 0.55, "a source=poor": 0.05})
    assert "are not pooled: seed 0 ended differently" in caplog.text


def test_a_sweep_that_fits_two_that_disagree_joins_neither():
    results = [result("x", "a", [1]), result("x", "a", [2]), result("x", "a", [3], first_seed=1)]
    assert sorted(group.scores for group in grouped(results)) == [[1], [2], [3]]


MACHINE = {"platform": "cpu", "x64": False, "matmul_precision": "default", "cpu_cores": 2}
SIMULATED = {"name": "x", "physics": "c", "model": "1", "episode_length": 1000}


@pytest.mark.parametrize(
    ("change", "experiments", "tasks"),
    [
        ({"machines": [MACHINE | {"cpu_cores": 8}]}, 1, 1),
        ({"machines": [MACHINE | {"x64": True}]}, 2, 1),
        ({"machines": [MACHINE, MACHINE | {"matmul_precision": "bfloat16"}]}, 2, 1),
        ({"steps": 18}, 2, 1),
        ({"env": SIMULATED | {"physics": "mjx", "model": "2"}}, 2, 1),
        ({"env": SIMULATED | {"episode_length": 334, "pixels": {"action_repeat": 3}}}, 2, 1),
        ({"env": SIMULATED | {"episode_length": 999}}, 2, 2),
        ({"env": SIMULATED | {"model": "2"}}, 2, 2),
        ({"minimizes_score": True}, 2, 2),
    ],
)
def test_what_makes_another_experiment_and_what_another_task(change, experiments, tasks):
    first, second = (result("x", "a", [1, 2], first_seed=x) for x in (0, 2))
    for one in (first, second):
        one.config.update(env=SIMULATED, machines=[MACHINE])
    second.config.update(change)
    groups = grouped([first, second])
    assert (len(groups), len({group.task for group in groups})) == (experiments, tasks)


def test_cvars_at_two_alphas_are_not_one_score():
    results = [result("x", method, [1], alpha=alpha) for method, alpha in [("a", 0.1), ("b", 1)]]
    for one in results:
        one.config.update(jaxrl.CVaRQ().describe_score())
    assert [group.task for group in grouped(results)] == ["x alpha=0.1", "x alpha=1"]


def test_tasks_that_differ_at_length_are_numbered_and_the_report_says_how(tmp_path, caplog):
    results = [result("x", method, [1]) for method in "ab"]
    results[0].config["env"]["train"], results[1].config["env"]["train"] = "A" * 50, "B" * 50
    labels = [row["configuration"] for row in report_rows(results, tmp_path)[""]]
    assert labels == ["a on version=1", "b on version=2"]
    assert "x version=1 and x version=2 differ: train." in caplog.text


OWN_CODE = """
import jax.numpy as jnp
import jaxrl
from tests.toys import Clock, Walk

GOAL, STRIDE = {goal}, {stride}

class Reach(Clock):
    def step(self, key, state, action):
        state, outcome = super().step(key, state, action)
        return state, outcome.replace(reward=-jnp.abs(action[0] - GOAL))

class Stroll(Walk):
    def evaluate(self, *arguments):
        return {{name: STRIDE * x for name, x in super().evaluate(*arguments).items()}}
"""


def trained(folder, *, goal=0.5, stride=1, seed=0, length=5):
    path = folder / f"own_{seed}.py"
    path.write_text(OWN_CODE.format(goal=goal, stride=stride))
    task, algorithm = (user_code.load(f"{path}:{x}", "test") for x in ("Reach", "Stroll"))
    return jaxrl.train(algorithm(), task(episode_length=length), steps=10, seeds=[seed])


def test_edited_code_is_another_task_or_another_method_and_a_moved_file_is_neither(tmp_path):
    first = trained(tmp_path)
    assert [len(x.scores) for x in grouped([first, trained(tmp_path, seed=1)])] == [2]
    other_goal = grouped([first, trained(tmp_path, goal=-0.5, seed=2)])
    assert [group.task for group in other_goal] == ["Reach version=1", "Reach version=2"]
    other_stride = grouped([first, trained(tmp_path, stride=2, seed=3)])
    assert [group.task for group in other_stride] == ["Reach", "Reach"]
    assert len(compared([first, trained(tmp_path, seed=4, length=6)])) == 1
    assert not compared([first, trained(tmp_path, stride=2, seed=5, length=6)])


@pytest.mark.parametrize(("goal", "tasks"), [("=0.5", 1), ("=-0.5", 2)])
def test_a_task_that_was_edited_between_two_engines_is_two_tasks(goal, tasks, tmp_path):
    results = [result("x", method, [0.5, 0.6]) for method in "ab"]
    for one, physics, value in zip(results, ("c", "mjx"), ("=0.5", goal), strict=True):
        one.config["env"] |= {"physics": physics, "model": physics}
        task = {"task": physics, "values": {"GOAL": value}}
        one.config["behaviour"] = {"algorithm": {}, "tasks": [task]}
    assert len({group.task for group in grouped(results)}) == tasks
    labels = [row["configuration"] for row in report_rows(results, tmp_path)[""]]
    assert all(("version=" in label) == (tasks > 1) for label in labels)
