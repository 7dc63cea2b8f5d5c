"""The manual's figures come from the stored results, and its examples run."""

import importlib
import itertools
import re
import runpy

import numpy as np
import pytest

from jaxrl import envs
from jaxrl.control import PixelSAC, RecurrentPPO
from jaxrl.control.actor_critic.off_policy import OffPolicy
from jaxrl.core import migrations
from jaxrl.core.config import describe, list_options
from jaxrl.envs.registry import default_options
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
from jaxrl.experiments.presets import ALGORITHMS, default_algorithm
from jaxrl.experiments.reproductions import REPRODUCTIONS, delta_rule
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
TEXT_PAGES = {
    **dict.fromkeys(("sft", "dpo", "denoising"), "post_training"),
    **dict.fromkeys(("gradient_ascent", "leak_attack"), "unlearning"),
    "diffu_grpo": "agrpo",
    "multi_turn": "sampo",
    "pmd_part": "pmd_mean",
    "reward_model": "agreement_penalty",
    "self_rewarding": "temporal_sr",
}


def page(name):
    return (ROOT / name).read_text(encoding="utf-8")


def examples(name):
    return re.findall(r"```python\n(import .*?)```", page(name), re.DOTALL)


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
    assert many_seeds.tables(SEEDS) in page("docs/scale.md") and SEEDS["host_bytes"] < 2e9
    assert all(ppo_scores.tables(x) in page("docs/ppo.md") for x in (SCORES, SWEEP))
    assert all(
        part in page("docs/benchmarks.md") for part in sac_speed.tables(SAC_SPEED).split("\n\n")
    )
    for name in ("sac", "td3", "mfpo"):
        assert off_policy_scores.table(OFF_POLICY_SCORES, name) in page(f"docs/{name}.md")


@pytest.mark.parametrize("method", REPRODUCTIONS)
def test_a_methods_page_shows_the_stored_result_of_todays_cpu_scale(method):
    module = importlib.import_module(REPRODUCTIONS[method])
    results = read_json(ROOT / f"experiments/results/{method}_cpu.json")
    assert module.tables(results) in page(f"docs/{method}.md")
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


def test_every_task_and_option_is_documented():
    assert all(f"`{name}`" in page("docs/environments.md") for name in envs.names())
    assert all(f"`{name}`" in page("docs/mean_field.md") for name in envs.names("mean_field"))
    assert all(f"`{name}`" in page("docs/cvar.md") for name in envs.names("tabular"))
    for task in envs.names("text"):
        names = [task, *(one.name for one in list_options(default_options(task)))]
        assert all(f"`{name}`" in page("docs/text_tasks.md") for name in names)
    for name, entry in ALGORITHMS.items():
        algorithm = default_algorithm(name)
        pages = [{"caps": "pave", "shac": "rfo"}.get(part, part) for part in name.split("_")]
        if name.startswith("cvar"):
            pages = ["cvar"]
        if isinstance(algorithm, PixelSAC):
            pages = ["pamd", "sac"]
        if isinstance(algorithm, RecurrentPPO):
            pages = ["recurrent_ppo", "ppo"]
        if entry.family == "text":
            pages = ["llm", "post_training", "grpo", "diffusion", TEXT_PAGES.get(name, name)]
        if entry.family == "mean_field":
            pages = ["mean_field", "rspg"]
        pages += ["off_policy"] * isinstance(algorithm, OffPolicy)
        text = "".join(page(f"docs/{one}.md") for one in pages)
        for option in list_options(algorithm):
            # A wrapped learner is registered too, and has its own page.
            name = option.name.removeprefix("representation.").removeprefix("architecture.")
            assert f"`{name}`" in text or name.startswith("learner.")
    assert all(f"`{one.name}`" in page("docs/pixels.md") for one in list_options(envs.Pixels()))


@pytest.mark.parametrize(("index", "at_least"), [(0, -15), (1, -2)])
@pytest.mark.slow
def test_the_examples_of_own_environments_learn(index, at_least, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = _run(examples("docs/environments.md")[index], tmp_path)
    _, returns = namespace["result"].curve()
    assert returns[0] < at_least < returns[-1]


@pytest.mark.slow
def test_the_example_of_an_own_game_is_short_and_learns(tmp_path):
    (source,) = examples("docs/mean_field.md")
    _, scores = _run(source, tmp_path)["result"].curve("eval/exploitability")
    assert source.count("\n") <= 40 and scores[-1] < scores[0] / 5


@pytest.mark.slow
def test_the_example_of_an_own_mdp_has_the_values_in_its_comments(tmp_path):
    found = _run(*examples("docs/cvar.md"), tmp_path)
    assert found["lower"] <= 1 <= found["upper"] < found["lower"] + 0.03 and found["score"] == 1
    assert found["solution"].bounds(1) == pytest.approx((1.55, 1.55), abs=0.01)


@pytest.mark.slow
def test_the_example_of_a_delta_layer_decodes_what_it_would_have_output(tmp_path):
    found = _run(*examples("docs/delta_rule.md"), tmp_path)
    np.testing.assert_allclose(found["last"], found["outputs"][:, 99:], rtol=1e-3, atol=1e-6)


@pytest.mark.slow
def test_the_example_of_an_own_part_trains_by_it(tmp_path):
    result = _run(*examples("docs/grpo.md"), tmp_path)["result"]
    assert all(result.curve("train/length", run)[1][-1] < 2 for run in range(2))
    assert result.curve("train/length")[1][0] > 7


def _run(source, folder):
    (folder / "example.py").write_text(source, encoding="utf-8")
    return runpy.run_path(str(folder / "example.py"))
