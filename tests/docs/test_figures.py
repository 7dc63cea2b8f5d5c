"""The manual's figures come from the stored results."""

import importlib
import itertools
import re

import numpy as np
import pytest

from jaxrl import envs, llm
from jaxrl.core.config import describe
from jaxrl.experiments import cli, preset
from jaxrl.experiments.benchmarks import BENCHMARKS, off_policy_scores, ppo_scores
from jaxrl.experiments.comparison.results import read
from jaxrl.experiments.papers import REPRODUCTIONS
from jaxrl.experiments.papers.delta_rule import recall
from jaxrl.llm.training.defaults import fine_tuning
from jaxrl.storage import migrations
from tests.docs.pages import page
from tests.gpu_compile import kernels_cases
from tests.helpers import ROOT, read_json

OTHER_PAGES = {
    **dict.fromkeys(("banking77", "gsm8k", "lora_rates"), "guides/real_data"),
    "quadruped": "guides/quadruped",
    "seeds": "guides/scale",
    "ppo_scores": "methods/ppo",
    "ppo_sweep": "methods/ppo",
}


def measured(benchmark):
    return read(ROOT / f"experiments/benchmarks/results/{benchmark}_cpu.json")


def reproduced(paper):
    return read(ROOT / f"experiments/papers/{paper}/results_cpu.json")


def tables_of(benchmark):
    return importlib.import_module(BENCHMARKS[benchmark]).tables(measured(benchmark))


def assert_made_by(stored, algorithm, steps):
    if checksum := stored["algorithm"].get("model_checksum"):
        algorithm = algorithm.replace(model_checksum=checksum)
    if "legacy_tokens" in vars(algorithm) and "legacy_tokens" not in stored["algorithm"]:
        algorithm = algorithm.replace(legacy_tokens=True)  # Not a setting, but the result's age.
    if getattr(algorithm, "remat", False) is None:  # The plan's choice changes only the memory.
        algorithm = algorithm.replace(remat=stored["algorithm"]["remat"])
    assert migrations.completed(stored["algorithm"]) == {
        "name": algorithm.label,
        **describe(algorithm),
    }
    assert stored["steps"] == steps


@pytest.mark.parametrize("name", [x for x in BENCHMARKS if x not in ("steps", "off_policy_scores")])
def test_a_benchmarks_tables_are_those_of_its_stored_result(name):
    parts = tables_of(name).split("\n\n") if name == "sac" else [tables_of(name)]
    assert all(part in page(f"docs/{OTHER_PAGES.get(name, 'benchmarks')}.md") for part in parts)


@pytest.mark.parametrize("name", ["sac", "td3", "mfpo"])
def test_an_off_policy_methods_page_shows_its_stored_scores(name):
    table = off_policy_scores.table(measured("off_policy_scores"), name)
    assert table in page(f"docs/methods/{name}.md")


def test_the_kernels_registers_and_shared_memory_are_the_stored_ones():
    table = kernels_cases.table(read_json(kernels_cases.STORED)["cases"])
    assert f"\n\n{table}\n\n" in page("docs/guides/kernels.md")


def test_banking77_was_learned_with_todays_defaults():
    stored, defaults = measured("banking77"), fine_tuning(llm.SFT)
    used = [stored["algorithm"][x] for x in ("lora_rank", "learning_rate", "batch_size")]
    assert used == [defaults.lora_rank, defaults.adapter_rate, defaults.batch_size]
    assert stored["test"]["accuracy"] == pytest.approx(stored["is_right"].count("1") / 770)


def test_a_thousand_seeds_took_less_than_two_gigabytes():
    assert measured("seeds")["host_bytes"] < 2e9


@pytest.mark.parametrize("method", REPRODUCTIONS)
def test_a_methods_page_shows_the_stored_result_of_todays_cpu_scale(method):
    module = importlib.import_module(REPRODUCTIONS[method])
    results = reproduced(method)
    assert module.tables(results) in page(f"docs/methods/{method}.md")
    assert module.figure(results).axes[0].lines
    for condition, stored in zip(module.conditions("cpu"), results["conditions"], strict=True):
        assert_made_by(stored, condition.algorithm, condition.steps)
        assert (stored["task"], len(stored["seeds"])) == (condition.task, condition.num_seeds)
        if pixels := condition.task_options.get("pixels"):
            assert envs.Pixels(**stored["env"]["pixels"]) == pixels.replace(renderer="jax")


def test_the_stored_mqar_runs_are_of_todays_grid():
    grid, stored = recall.GRIDS["cpu"], reproduced("delta_rule")["mqar"]
    assert [(x["sizes"], x["rule"], x["rate"], len(x["seeds"])) for x in stored] == [
        (describe(recall.matched(sizes, rule)), rule, rate, grid.num_seeds)
        for sizes, rate, rule in itertools.product(grid.sizes, grid.rates, grid.rules)
    ]


def test_the_readmes_ratios_are_those_of_the_stored_results():
    ratios = re.findall(r"[\d.]+×", page("README.md"))
    tables = "".join(map(tables_of, ("ppo", "sac", "mean_field", "cvar", "llm", "release")))
    assert ratios and all(f"| {ratio}" in tables for ratio in ratios)


def test_the_stored_scores_are_of_todays_presets():
    assert (
        tuple(task["env"]["name"] for task in measured("ppo_scores")["tasks"]) == ppo_scores.TASKS
    )
    for task in measured("ppo_scores")["tasks"] + measured("ppo_sweep")["tasks"]:
        found = preset("ppo", task["env"]["name"], hardware="cpu")
        assert_made_by(task, found.algorithm, found.steps)
    for condition in measured("off_policy_scores")["conditions"]:
        found = preset(condition["label"], condition["task"], hardware="cpu")
        assert_made_by(condition, found.algorithm, found.steps)


@pytest.mark.slow
def test_the_cheapest_score_comes_out_again(tmp_path):
    assert cli.run(["bench", "ppo_scores", "--env=CartPole-v1", f"--out={tmp_path / 'a'}"]) == 0
    again, stored = (
        [seed["returns"] for seed in results["tasks"][0]["seeds"]]
        for results in (read_json(tmp_path / "a"), measured("ppo_scores"))
    )
    # Another processor rounds differently, so compare the untrained and the converged returns.
    np.testing.assert_allclose(np.array(again)[:, [0, -1]], np.array(stored)[:, [0, -1]], rtol=0.02)
