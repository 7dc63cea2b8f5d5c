import math

from jaxrl.experiments.benchmarks.preset_scores import score_row
from jaxrl.experiments.comparison import summaries
from jaxrl.experiments.comparison.scores import mean_curve
from tests.experiments.comparison.stored import stored_condition


def test_a_study_and_a_benchmark_count_a_diverged_seed_at_the_worst():
    condition = stored_condition("A", [4, None, 10])
    assert summaries.cell(condition, summaries.last("returns", 1)).startswith("-2 ±")
    assert summaries.cell(condition, lambda seed: seed["final"]["eval/flip_rate"]) == "-"
    assert [*score_row(condition).values()][3:] == ["-2 ± 39.4", "4", "4, -20, 10 (1 diverged)"]
    assert [*score_row(condition | {"score_range": None}).values()][3:5] == ["-inf", "4"]


def test_a_mean_curve_is_against_the_mean_cost_and_has_no_mean_of_what_a_diverged_seed_lacks():
    condition = stored_condition("A", [4, 10])
    for seed, tokens in zip(condition["seeds"], (10, 30), strict=True):
        seed |= {"tokens": [0, tokens], "loss": [tokens / 10]}

    def values(*arguments):
        return {x: point.value for x, point in mean_curve(condition, *arguments).items()}

    assert values("returns", "tokens") == {0: -9, 20: 7} and values("loss") == {1: 2}
    condition["seeds"][1]["status"] = "diverged"
    assert values() == {0: -9, 1: -8} and math.isnan(values("loss")[1])
    assert all(map(math.isnan, values("returns", "tokens").values()))
