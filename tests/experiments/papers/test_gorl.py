import numpy as np

from jaxrl import envs
from jaxrl.experiments.comparison.conditions import SCALES, tasks_of
from jaxrl.experiments.papers.gorl import reproduction as gorl


def test_gorls_conditions_share_one_ppo_and_budget_and_are_evaluated_around_each_refit():
    assert {"HopperStand", "HumanoidStand", "HumanoidRun"} <= set(tasks_of(gorl, "paper"))
    for scale in SCALES:
        firsts = {}
        for condition in gorl.conditions(scale):
            first = firsts.setdefault(condition.task, condition)
            learner = getattr(condition.algorithm, "learner", condition.algorithm)
            assert (learner, condition.steps) == (first.algorithm.learner, first.steps)
            period = condition.steps / condition.evaluations
            assert period == first.algorithm.refit_steps
            assert period % learner.steps_per_iteration == 0
            assert not any(start % period for start in first.algorithm.stage_starts)


def test_gorls_table_reads_both_sides_of_a_refit_and_the_rarer_side():
    seeds = [
        {
            "status": "ok",
            "steps": [0, 10, 20, 30, 40],
            "returns": [0, 1, 5 + shift, 3, 9],
            "final": {"eval/return": 9},
            "sideways_counts": counts,
        }
        for shift, counts in [(0, [1, 1, 0, 8]), (2, [7, 1, 2, 0])]
    ]
    algorithm = {"stage_starts": [20], "refit_steps": 10}
    condition = {
        "task": "Detour",
        "label": "A",
        "steps": 40,
        "algorithm": algorithm,
        "seeds": seeds,
    }
    assert "| A | 0 | 6 → 3 | 9 ± 0 | 0.2 ± 0 |" in gorl.tables({"conditions": [condition]})


def test_the_detour_is_symmetric_and_the_far_hill_is_the_higher():
    detour, hills = envs.make("Detour"), envs.make("TwoHills")
    for x, y in np.random.default_rng(0).uniform(-1.5, 1.5, (20, 2)):
        assert detour.reward(np.array([x, y])) == detour.reward(np.array([-x, y]))
    places = np.array([[0, 0], [0, 0.6], [0, 1.4], [-0.2, 0], [1, 0]])
    np.testing.assert_allclose([*map(detour.reward, places[:3])], [-0.02, -2.571, 1], atol=1e-3)
    np.testing.assert_allclose([*map(hills.reward, places[3:])], [0.3, 1], atol=1e-3)
