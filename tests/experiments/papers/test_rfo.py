from jaxrl.experiments.papers.rfo import reproduction as rfo


def test_rfos_table_has_the_worst_seed_the_time_and_the_seeds_on_the_far_hill():
    seeds = [
        {"status": "ok", "final": {"eval/return": score}, "end_position": end}
        for score, end in [(9, [-0.2, 0]), (20, [1.1, 0.1]), (25, [1, 0])]
    ]
    condition = {
        "task": "TwoHills",
        "env": {},
        "label": "A",
        "steps": 50,
        "training_steps_per_second": 20,
    }
    table = rfo.tables(
        {"conditions": [{**condition, "seeds": seeds}], "random_returns": {"TwoHills": 3}}
    )
    assert "Random actions earn 3." in table and "| 20.0 | 9 | - | - | 2.5 | 2 |" in table
