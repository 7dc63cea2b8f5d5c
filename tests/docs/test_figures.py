"""The manual's figures come from the stored results."""

import importlib
import itertools
import re

import numpy as np
import pytest

from jaxrl import envs
from jaxrl.core import migrations
from jaxrl.core.config import describe
from jaxrl.experiments import cli, preset
from jaxrl.experiments.benchmarks import (
    cvar_speed,
    delta_rule_speed,
    gorl_speed,
    llm_speed,
    many_seeds,
    mean_field_speed,
    off_policy_scores,
    pamd_speed,
    ppo_scores,
    ppo_speed,
    release_speed,
    sac_speed,
)
from jaxrl.experiments.reproductions import REPRODUCTIONS, delta_rule
from tests.docs.pages import page
from tests.helpers import ROOT, read_json

SPEED = read_json(ROOT / "experiments/results/ppo_cpu.json")
SWEEP = read_json(ROOT / "experiments/results/ppo_sweep_cpu.json")
RELEASE_SPEED = read_json(ROOT / "experiments/results/release_cpu.json")
SCORES = read_json(ROOT / "experiments/results/ppo_scores_cpu.json")
GORL_SPEED = read_json(ROOT / "experiments/results/gorl_speed_cpu.json")
CVAR_SPEED = read_json(ROOT / "experiments/results/cvar_speed_cpu.json")
PIXEL_SPEED = read_json(ROOT / "experiments/results/pamd_speed_cpu.json")
DELTA_SPEED = read_json(ROOT / "experiments/results/delta_rule_speed_cpu.json")
GAME_SPEED = read_json(ROOT / "experiments/results/mean_field_cpu.json")
LLM_SPEED = read_json(ROOT / "experiments/results/llm_cpu.json")
SEEDS = read_json(ROOT / "experiments/results/seeds_cpu.json")
SAC_SPEED = read_json(ROOT / "experiments/results/sac_cpu.json")
OFF_POLICY_SCORES = read_json(ROOT / "experiments/results/off_policy_scores_cpu.json")


def assert_made_by(stored, algorithm, steps):
    if checksum := stored["algorithm"].get("model_checksum"):
        algorithm = algorithm.replace(model_checksum=checksum)
    assert migrations.completed(stored["algorithm"]) == {
        "name": algorithm.label,
        **describe(algorithm),
    }
    assert stored["steps"] == steps


def test_the_tables_are_those_of_the_stored_results():
    assert ppo_speed.tables(SPEED) in page("docs/benchmarks.md")
    assert release_speed.tables(RELEASE_SPEED) in page("docs/benchmarks.md")
    assert gorl_speed.tables(GORL_SPEED) in page("docs/benchmarks.md")
    assert mean_field_speed.tables(GAME_SPEED) in page("docs/benchmarks.md")
    assert cvar_speed.tables(CVAR_SPEED) in page("docs/benchmarks.md")
    assert pamd_speed.tables(PIXEL_SPEED) in page("docs/benchmarks.md")
    assert delta_rule_speed.tables(DELTA_SPEED) in page("docs/benchmarks.md")
    assert llm_speed.tables(LLM_SPEED) in page("docs/benchmarks.md")
    assert many_seeds.tables(SEEDS) in page("docs/guides/scale.md") and SEEDS["host_bytes"] < 2e9
    assert all(ppo_scores.tables(x) in page("docs/methods/ppo.md") for x in (SCORES, SWEEP))
    assert all(
        part in page("docs/benchmarks.md") for part in sac_speed.tables(SAC_SPEED).split("\n\n")
    )
    for name in ("sac", "td3", "mfpo"):
        assert off_policy_scores.table(OFF_POLICY_SCORES, name) in page(f"docs/methods/{name}.md")


@pytest.mark.parametrize("method", REPRODUCTIONS)
def test_a_methods_page_shows_the_stored_result_of_todays_cpu_scale(method):
    module = importlib.import_module(REPRODUCTIONS[method])
    results = read_json(ROOT / f"experiments/results/{method}_cpu.json")
    assert module.tables(results) in page(f"docs/methods/{method}.md")
    for arm, stored in zip(module.arms("cpu"), results["arms"], strict=True):
        assert_made_by(stored, arm.algorithm, arm.steps)
        assert (stored["task"], len(stored["seeds"])) == (arm.task, arm.num_seeds)
        if pixels := arm.task_options.get("pixels"):
            assert envs.Pixels(**stored["env"]["pixels"]) == pixels.replace(renderer="jax")


def test_the_stored_mqar_runs_are_of_todays_grid():
    grid, stored = (
        delta_rule.MQAR_GRIDS["cpu"],
        read_json(ROOT / "experiments/results/delta_rule_cpu.json"),
    )
    expected = itertools.product(map(describe, grid.sizes), grid.rules, grid.rates)
    assert [(x["sizes"], x["rule"], x["rate"]) for x in stored["mqar"]] == list(expected)


def test_the_readmes_ratios_are_those_of_the_stored_results():
    ratios = re.findall(r"[\d.]+×", page("README.md"))
    tables = ppo_speed.tables(SPEED) + sac_speed.tables(SAC_SPEED)
    tables += mean_field_speed.tables(GAME_SPEED) + cvar_speed.tables(CVAR_SPEED)
    tables += llm_speed.tables(LLM_SPEED) + release_speed.tables(RELEASE_SPEED)
    assert ratios and all(f"| {ratio}" in tables for ratio in ratios)


def test_the_stored_scores_are_of_todays_presets():
    assert tuple(task["env"]["name"] for task in SCORES["tasks"]) == ppo_scores.TASKS
    for task in SCORES["tasks"] + SWEEP["tasks"]:
        found = preset("ppo", task["env"]["name"], hardware="cpu")
        assert_made_by(task, found.algorithm, found.steps)
    for arm in OFF_POLICY_SCORES["arms"]:
        found = preset(arm["label"], arm["task"], hardware="cpu")
        assert_made_by(arm, found.algorithm, found.steps)


@pytest.mark.slow
def test_the_cheapest_score_comes_out_again(tmp_path):
    assert cli.run(["bench", "ppo_scores", "--env=CartPole-v1", f"--out={tmp_path / 'a'}"]) == 0
    again, stored = (
        [seed["returns"] for seed in results["tasks"][0]["seeds"]]
        for results in (read_json(tmp_path / "a"), SCORES)
    )
    # Another processor rounds differently, so compare the untrained and the converged returns.
    np.testing.assert_allclose(np.array(again)[:, [0, -1]], np.array(stored)[:, [0, -1]], rtol=0.02)
