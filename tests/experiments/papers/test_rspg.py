import numpy as np

from jaxrl.experiments.papers.rspg import reproduction as rspg


def test_rspgs_table_has_the_time_to_a_tenth_and_the_shares_before_the_closure():
    seeds = [
        {
            "status": "ok",
            "steps": [0, 10, 20, 30],
            "returns": scores,
            "final": {"eval/return": -7},
            "shares_by_the_bar": np.arange(9) / 10,
        }
        for scores in ([50, 5, 9, 1], [50, 9, 4, 2], [50, 9, 9, 9])
    ]
    condition = {
        "task": "BeachBar",
        "env": {},
        "label": "A",
        "steps": 30,
        "iterations": 3,
        "seeds": seeds,
    }
    condition |= {"seeds": seeds, "training_steps_per_second": 5, "metric": "eval/exploitability"}
    beach = {"closes_at": 6, "best_return": -6, "floor": 0.5}
    table = rspg.tables(
        {"conditions": [condition], "beach": beach, "uniform_exploitabilities": {"BeachBar": 50}}
    )
    assert (
        "| A | 3 | 3 | 6 | 4 ± 10.8 | 2 | 4 | not reached | -7 ± 0 | 10, 10, 10 | 50, 50, 50 |"
        in table
    )
    assert "at t = 1 | % by the bar at t = 5 |" in table
