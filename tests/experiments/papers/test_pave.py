from jaxrl.experiments.comparison.conditions import SCALES
from jaxrl.experiments.papers.pave import reproduction as pave
from tests.experiments.comparison.stored import stored_condition


def test_the_conditions_of_a_host_differ_only_in_their_regularisers():
    for scale in SCALES:
        hosts = {}
        for condition in pave.conditions(scale):
            bare = condition.algorithm.replace(critic_regularizer=None, actor_regularizer=None)
            assert hosts.setdefault((condition.task, bare.name), (bare, condition.steps)) == (
                bare,
                condition.steps,
            )
            assert scale == "smoke" or condition.num_seeds >= 10


def test_differences_are_paired_by_seed_and_diverged_seeds_count_at_the_worst():
    listed = [("TD3", [1, 50, 9]), ("TD3 + PAVE", [0.5, None, -1.5]), ("TD3 + CAPS", [None] * 3)]
    listed.append(("TD3 + both", [0.5, 49.5, 8.5]))
    results = {"conditions": [stored_condition(*condition) for condition in listed]}
    table = pave.tables(results)
    assert "| TD3 + PAVE (1 of 3 diverged) | -9 | -7 ± 28.1 | - | - | - |" in table
    assert "| TD3 + CAPS (3 of 3 diverged) | -9 | -20.0 ± 0 | - | - | - |" in table
    assert "| TD3 + both | -9 | 19.5 ± 65.3 | 19.5 ± 65.3 | -0.5 ± 0 |" in table
    curves = pave.figure(results).axes[0].lines
    assert [line.get_ydata()[-1] for line in curves] == [20, -7, -20, 19.5]
