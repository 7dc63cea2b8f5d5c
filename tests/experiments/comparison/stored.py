def stored_condition(label, smoothness):
    names = "smoothness", "action_change", "max_mixed_partial", "concave_share", "flip_rate"
    seeds = [
        {
            "status": "ok",
            "steps": [0, 1],
            "returns": [-9, x],
            "final": {f"eval/{n}": x for n in names},
        }
        if x
        else {"status": "diverged", "steps": [0], "returns": [-9], "final": {}}
        for x in smoothness
    ]
    task = {"task": "A", "env": {"name": "A"}, "score_range": [-20, 50]}
    return {**task, "label": label, "steps": 1, "metric": "eval/return", "seeds": seeds}
