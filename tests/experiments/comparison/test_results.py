import types

from jaxrl.experiments.comparison import results
from jaxrl.experiments.papers import REPRODUCTIONS
from tests.helpers import ROOT, read_json


def condition(label, **options):
    algorithm = {"type": "jaxrl.PPO", "gamma": 1 / 3, "hidden_sizes": list(range(80)), "rate": 0.1}
    seeds = [{"seed": 0, "returns": [2 / 3] * 100}]
    return {"label": label, "env": {"name": "A"}, "algorithm": algorithm | options, "seeds": seeds}


def test_settings_are_stored_once_and_exactly_and_measurements_on_one_line(tmp_path):
    listed = [condition("A"), condition("B", rate=1 / 7), condition("C", rate=1 / 7, gamma=None)]
    listed.append(condition("D", type="jaxrl.SAC", tau=1))
    results.write(path := tmp_path / "results.json", {"conditions": listed})
    stored = [one["algorithm"] for one in read_json(path)["conditions"]]
    assert stored[1] == {"rate": 1 / 7, "otherwise_as_condition": 0}
    assert stored[2] == {"gamma": None, "otherwise_as_condition": 1}
    assert sum(line.count("0.66666667") == 100 for line in path.read_text().splitlines()) == 4
    seeds = [{"seed": 0, "returns": [0.66666667] * 100}]
    assert results.read(path)["conditions"] == [one | {"seeds": seeds} for one in listed]


def test_the_stored_results_are_in_the_form_that_the_commands_write(tmp_path):
    paths = [
        *ROOT.glob("experiments/papers/*/*.json"),
        *ROOT.glob("experiments/benchmarks/*/*.json"),
    ]
    assert len(paths) > len(REPRODUCTIONS)
    for path in paths:
        results.write(tmp_path / "again.json", results.read(path))
        assert (tmp_path / "again.json").read_bytes() == path.read_bytes(), path


def test_a_seed_keeps_only_the_metrics_that_are_asked_for_and_a_diverged_one_is_not_examined():
    def run(index, status):
        final = {"eval/return": 5, "eval/kept": 6, "eval/unused": 7} if status == "ok" else {}
        return types.SimpleNamespace(run=index, seed=10 + index, status=status, final=final)

    metrics = [
        {"run": 0, "step": 0, "eval/return": 1},
        {"run": 1, "step": 0, "eval/return": 2},
        {"run": 0, "step": 8, "eval/return": 5, "loss": 0.5, "entropy": 3},
    ]
    runs = [run(0, "ok"), run(1, "diverged")]
    result = types.SimpleNamespace(runs=runs, metrics=metrics, policy=lambda run: f"policy {run}")
    result.config = {"machines": [{"cpu_cores": 1}]}
    result.timing = {"compile_seconds": None, "run_seconds": 1}
    kept = {"finals": ["eval/kept"], "series": ["loss"], "examine": lambda *given: {"seen": given}}
    described = results.describe(types.SimpleNamespace(task="A", label="B"), result, **kept)
    finished, diverged = described["seeds"]
    assert finished == {"seed": 10, "status": "ok", "steps": [0, 8], "returns": [1, 5]} | {
        "loss": [0.5],
        "final": {"eval/kept": 6},
        "seen": ("policy 0", 10),
    }
    assert diverged == {"seed": 11, "status": "diverged", "steps": [0], "returns": [2], "final": {}}
