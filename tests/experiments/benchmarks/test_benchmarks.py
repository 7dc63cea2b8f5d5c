import runpy
import sys

import jax
import jax.numpy as jnp
import pytest

import jaxrl
from jaxrl.experiments import cli
from jaxrl.experiments.benchmarks import (
    cvar_speed,
    gorl_speed,
    llm_speed,
    mean_field_speed,
    ppo_speed,
    release_speed,
    sac_speed,
)
from jaxrl.experiments.benchmarks.products import product_flops
from jaxrl.experiments.benchmarks.workers import Worker
from tests.helpers import ROOT, cpu_only, read_json


def test_rates_and_ratios_come_from_paired_rounds():
    task = {
        "settings": {"task": "A", "iterations": 10, "ppo": {"num_envs": 20, "unroll_length": 5}}
        | {"num_envs": 20, "round_steps": 50, "product_size": 10},
        "jaxrl": {"round_seconds": [1, 2, 4], "first_update_seconds": 5, "score": 4000},
        "engine": {"round_seconds": [0.5, 0.5, 1]},
        "products": {"round_seconds": [0.05, 0.15, 0.2]},
        "brax": {"round_seconds": [3, 10, 8], "first_update_seconds": 60},
    }
    sweep = {"seeds": 8, "runs_at_once": 4, "steps_per_second": 12345, "host_bytes": 2 * 10**9}
    text = ppo_speed.tables({"tasks": [task], "sweeps": [{**sweep, "device_bytes": None}]})
    for cells in ("second | 500 |", "| 125 |", "3.0× (2.0 to 5.0)", "12.0× sooner"):
        assert cells in text
    # The networks are two of the large products, so the limits are 0.6, 0.8 and 1.4 seconds.
    assert "Limit, steps a second | 1,250 |" in text and "| 40% (25% + 10%) |" in text
    assert "| 8 | 4 | 12,300 | 2 GB |" in text


def test_sac_is_set_against_each_peer_and_each_update_against_its_host_and_the_product_rate():
    sac = {"num_envs": 4, "unroll_length": 1, "num_updates": 2, "batch_size": 8}
    comparison = {
        "label": "A",
        "settings": {"iterations": 50, "sac": {**sac, "actor.hidden_sizes": [3]}}
        | {"num_envs": 4, "round_steps": 50, "product_size": 1},
        "jaxrl": {"round_seconds": [1, 2, 4], "score": 2},
        **{name: {"round_seconds": [0.1] * 3} for name in ("engine", "products")},
        "sbx": {"round_seconds": [3, 10, 8]},
    }
    methods = [
        {"label": "Host", "host": None, "flops": 1e9, "seconds": [0.1, 0.2, 0.1]},
        {"label": "Guest", "host": "Host", "flops": 3e9, "seconds": [0.2, 0.3, 0.6]},
    ]
    costs = {"product_size": 9, "product_rates": [2e10, 2e10, 4e10], "methods": methods}
    text = sac_speed.tables({"comparisons": [comparison], "costs": costs})
    for cells in (
        "jaxrl, steps a second | 100 |",
        "sbx (range over rounds) | 3.00× (2.00 to 5.00)",
    ):
        assert cells in text
    assert "| Guest | 300 | 2.00× Host | 3 | 50% (12% to 75%) |" in text


def test_times_are_shares_of_the_releases_and_rates_are_multiples():
    start = {"algo": "a", "release": [20, 40, 30], "cold": [10, 30, 24], "repeated": [5, 6, 6]}
    sweep = {
        "settings": {"algo": "a", "seeds": [0, 1], "iterations": 5},
        "jaxrl": {"round_seconds": [1, 2, 4], "score": 30},
        "release": {"round_seconds": [3, 10, 8]},
    }
    many = {"cores": 4, "seeds": 8, "batches": 4, "width": 2, "host_bytes": 10**9}
    text = release_speed.tables({"starts": [start], "sweeps": [sweep], "many_cores": many})
    assert "| 30.0 | 24.0 | 6.0 | 0.75× (0.50 to 0.80) | 0.20× (0.15 to 0.25) | 0.25× (" in text
    assert "| 2 | 38 | 150 | 3.00× (2.00 to 5.00) |" in text


def test_the_releases_side_starts_without_the_packages_that_the_release_lacks(monkeypatch):
    for package in ("core", "rl", "storage", "nn", "data"):
        monkeypatch.setitem(sys.modules, f"jaxrl.{package}", None)
    assert "main" in runpy.run_path(f"{ROOT}/experiments/benchmarks/release_worker.py")


def test_gorls_rate_is_of_its_whole_schedule_and_of_each_part():
    methods = [
        {"label": "PPO", "turn_seconds": [[1, 1, 1], [2, 2, 2]]},
        {"label": "GoRL", "turn_seconds": [[1, 3, 2], [2, 4, 4]]},
    ]
    text = gorl_speed.tables({"tasks": [{"env": {"name": "A"}, "steps": 800, "methods": methods}]})
    assert "| GoRL | 100 | 0.55× (0.50 to 0.60) | 1.00× (1.00 to 1.00) | 0.45× (0.40 to" in text


def test_games_are_set_against_recorded_figures_of_the_same_clock_and_against_mfglib():
    def update(states, seconds):
        times = {"update_seconds": [seconds], "update_cpu_seconds": [2 * seconds]}
        memory = {"host_bytes": 12 * 10**8, "device_bytes": None, "compile_seconds": 9}
        settings = {"rspg": {"enumerate_noise": False}}
        return {"states": states, "paths": 8, "settings": settings, **times, **memory}

    steps = {"exact_step_seconds": [2e-4], "sampled_step_seconds": [1e-3]}
    game = {"task": "Macroeconomy", "steps": steps, "updates": [update(10, 1.7), update(100, 13.6)]}
    solver = {
        "settings": {"solver": "omd", "options": {"num_states": 9, "horizon": 3}, "iterations": 10},
        "jaxrl": {"round_seconds": [0.01, 0.02], "score": 0.5},
        "mfglib": {"round_seconds": [0.4, 0.4], "score": 0.25},
    }
    text = mean_field_speed.tables({"games": [game], "solvers": [solver]})
    assert "| 0.2 | 7.0× (7.0 to 7.0) | 1 |" in text and "takes 8.0× the time" in text
    assert "| 1,700 | 3,400 | 5.0× (5.0 to 5.0) in CPU time | 1.2 GB | 20% |" in text
    assert "| 1.5 | 40 | 30× (20 to 40) | 0.5 and 0.25 |" in text


@cpu_only
def test_products_are_counted_as_they_run():
    def program(x, weights, flag):
        x = jax.lax.scan(lambda x, _: (jnp.tanh(x @ weights) + x @ weights, ()), x, length=7)[0]
        return jax.lax.cond(flag, lambda: jnp.sin(x.T @ x), lambda: weights), x @ weights

    compiled = jax.jit(lambda *x: program(*x)[0]).lower(
        jnp.ones((50, 30)), jnp.ones((30, 30)), True
    )
    assert product_flops(compiled.compile().as_text()) == (7 + 0.5) * 2 * 50 * 30 * 30


def test_cvars_costs_are_fitted_by_a_power_and_its_sweep_is_paired_with_numpys():
    grids = [
        {
            "grid_size": size,
            "bounds": [0, 1 / size],
            "solve_seconds": [size, size, 0],
            "solve_bytes": size**2,
            "transition_seconds": [size**0.5],
            "learning_bytes": 7 * size,
        }
        for size in (100, 10_000)
    ]
    sweep = {
        "settings": {"task": "A", "seeds": 4, "steps": 100, "grid_size": 3},
        "jaxrl": {"round_seconds": [1, 2, 4], "first_update_seconds": 9, "score": [1]},
        "numpy": {"round_seconds": [3, 10, 8], "score": [1]},
    }
    text = cvar_speed.tables({"tasks": [{"task": "A", "grids": grids, "sweep": sweep}]})
    assert "| -1.00 | 1.00 | 2.00 | 0.50 | 1.00 |" in text and "| 50 | 3.0× (2.0 to 5.0) |" in text


def test_a_language_models_rate_counts_every_completions_new_tokens():
    def side(*seconds):
        return {"round_seconds": seconds, "first_update_seconds": 9, "score": {"peak_bytes": 2e9}}

    sizes = {"prompts": 2, "group_size": 3, "new_tokens": 10}
    sizes["sides"] = {"jaxrl": side(1, 2, 3), "peer": side(4, 4, 4.5)}
    workloads = [sizes | {"top_p": 1}, sizes | {"learning_rate": 0, "lora_rank": 4}]
    text = llm_speed.tables({"workloads": workloads})
    assert "| 2 × 3 | 1 | 30.0 / 15.0 | 2.00× (1.50 to 4.00) | 9 / 9 | 2.00 / 2.00 |" in text
    assert "| LoRA, rank 4 | 2 / 4 | 2.00× (1.50 to 4.00) |" in text


def test_uneven_replies_count_their_own_tokens_and_long_ones_their_peak():
    sides = {
        "uneven": {"round_seconds": [4], "score": {"lengths": [10, 50]}},
        "even": {"round_seconds": [3], "score": {"lengths": [30, 30]}},
        "transformers": {"round_seconds": [], "score": {"lengths": [25], "seconds": 5}},
    }
    peaks = [{"first_update_seconds": 9, "score": {"peak_bytes": x}} for x in (2e9, 5e9)]
    long = {"task": "grpo_long", "remat": True, "group_size": 4, "new_tokens": 2048}
    long["sides"] = dict(zip(("jaxrl", "trl"), peaks, strict=True))
    text = llm_speed.tables({"workloads": [{"slots": 2, "sides": sides}, long]})
    assert "| jaxrl, uneven | 2 | 30 (10 to 50) | 15.0 | 75% |" in text
    assert "| transformers, uneven | 1 | 25 (25 to 25) | 5 | 25% |" in text
    assert "| GRPO | 4 × 2,048 | 2.00 / 5.00 | 40% | 9 / 9 |" in text


def test_workloads_are_merged_in_order_and_only_on_one_machine(tmp_path, monkeypatch, capsys):
    def run(tasks, mark):
        measured = {"workloads": [{"task": task, "mark": mark} for task in tasks.split(",")]}
        monkeypatch.setattr(llm_speed, "measure", lambda options: measured)
        return cli.run(["bench", "llm", f"--env={tasks}", "--merge", f"--out={tmp_path / 'a'}"])

    monkeypatch.setattr(llm_speed, "tables", str)
    assert run("single,uneven", "old") == run("uneven,batch", "new") == 0
    monkeypatch.setattr(jaxrl.core.hardware, "cpu_count", lambda: 1000)
    assert run("single", "elsewhere") != 0 and "other cpu_cores" in capsys.readouterr().err
    stored = [tuple(x.values()) for x in read_json(tmp_path / "a")["workloads"]]
    assert stored == [("batch", "new"), ("single", "old"), ("uneven", "new")]


@pytest.mark.slow
def test_the_language_benchmark_runs(tmp_path):
    flags = ["--quick", "--nopeers", "--env=uneven,groups,grpo_lora,sft_long"]
    assert cli.run(["bench", "llm", *flags, f"--out={tmp_path / 'a'}"]) == 0
    uneven, *others = read_json(tmp_path / "a")["workloads"]
    assert uneven["sides"]["even"]["score"]["lengths"] == [2] * 4
    assert [x["sides"]["jaxrl"]["score"]["tokens"] for x in others] == [64, 64, 2]


def test_a_worker_that_fails_says_why():
    worker = Worker([sys.executable, "-c", "raise SystemExit('no brax here')"], {})
    with pytest.raises(jaxrl.JaxrlError, match="stopped:\nno brax here"):
        worker.time_round()
    worker.close()


@pytest.mark.slow
@pytest.mark.parametrize("physics", ["c", "mjx"])
def test_the_speed_benchmark_runs(physics, tmp_path):
    flags = f"--quick --nopeers --env=CartpoleBalance --physics={physics}"
    assert cli.run([*f"bench ppo {flags}".split(), f"--out={tmp_path / 'out.json'}"]) == 0
    results = read_json(tmp_path / "out.json")
    (task,) = results["tasks"]
    assert 0 < task["engine"]["round_seconds"][0] < task["jaxrl"]["first_update_seconds"]
    assert [sweep["seeds"] for sweep in results["sweeps"]] == [1, 2]
    assert task["jaxrl"]["score"] > 4 * 4096 * 3 * 2 * 2 * 64 * 64  # The epochs' widest layers.


@cpu_only
@pytest.mark.slow
def test_the_benchmark_against_the_release_runs(tmp_path):
    flags = ["--quick", "--nopeers", "--env=CartPole-v1", f"--out={tmp_path / 'a'}"]
    assert cli.run(["bench", "release", *flags]) == 0
    results = read_json(tmp_path / "a")
    assert results["many_cores"]["batches"] == 4 and results["sweeps"][0]["jaxrl"]["score"] == 4096


@pytest.mark.slow
def test_the_sac_benchmark_runs(tmp_path):
    assert cli.run(["bench", "sac", "--quick", "--nopeers", f"--out={tmp_path / 'out.json'}"]) == 0
    host, regularized = read_json(tmp_path / "out.json")["costs"]["methods"]
    assert 0 < 2 * host["flops"] < regularized["flops"]


@pytest.mark.slow
def test_the_gorl_benchmark_runs_through_its_stages(tmp_path):
    assert cli.run(["bench", "gorl", "--quick", "--env=Detour", f"--out={tmp_path / 'out'}"]) == 0
    (task,) = read_json(tmp_path / "out")["tasks"]
    assert [len(method["turn_seconds"][0]) for method in task["methods"]] == [30, 30]
    assert 3 * task["methods"][1]["options"]["stage_starts"][0] == task["steps"]


@pytest.mark.slow
def test_the_mean_field_benchmark_runs(tmp_path):
    flags = ["--quick", "--nopeers", "--env=LinearQuadratic", f"--out={tmp_path / 'out'}"]
    assert cli.run(["bench", "mean_field", *flags]) == 0
    results = read_json(tmp_path / "out")
    sizes = [(update["states"], update["paths"]) for update in results["games"][0]["updates"]]
    assert sizes == [(99, 8), (99, 2), (990, 8)]
    scores = [solver["jaxrl"]["score"] for solver in results["solvers"]]
    assert scores == pytest.approx([0.0800348, 0.7236971], rel=1e-3)


@pytest.mark.slow
def test_the_cvar_benchmark_runs_and_its_sides_learn_alike(tmp_path):
    assert cli.run(["bench", "cvar", "--quick", f"--out={tmp_path / 'out'}"]) == 0
    sweep = read_json(tmp_path / "out")["tasks"][0]["sweep"]
    assert sweep["numpy"]["score"] == sweep["numpy_pool"]["score"]
    assert sum(sweep["jaxrl"]["score"]) == pytest.approx(sum(sweep["numpy"]["score"]), rel=0.5)


@pytest.mark.slow
def test_the_pixel_benchmark_runs(tmp_path):
    flags = ["--quick", "--env=CartpoleBalance", f"--out={tmp_path / 'out'}"]
    assert cli.run(["bench", "pamd", *flags]) == 0
    results = read_json(tmp_path / "out")
    (training,) = results["training"]
    assert [method["label"] for method in results["updates"]] == ["dbc", "dbc_pamd"]
    assert 0 < training["drawing_seconds"][0] < training["seconds"][0]


@pytest.mark.slow
def test_the_steps_benchmark_counts_each_presets_own_steps(tmp_path):
    assert cli.run(["bench", "steps", "--env=cvar_q,omd", "--quick", f"--out={tmp_path}/a"]) == 0
    learner, solver = read_json(tmp_path / "a")["methods"]
    assert (learner["steps_per_iteration"], solver["steps_per_iteration"]) == (16 * 64, 11)
    assert min(learner["round_seconds"] + solver["round_seconds"]) > 0


@pytest.mark.slow
def test_the_seeds_benchmark_keeps_every_seeds_score(tmp_path, capsys):
    assert cli.run(["bench", "seeds", "--quick", f"--out={tmp_path / 'a'}"]) == 0
    returns = read_json(tmp_path / "a")["returns"]
    assert len(set(returns)) > 8 and "| 16 of 16 |" in capsys.readouterr().out
