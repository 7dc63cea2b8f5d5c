"""A pretrained checkpoint gets the same safe defaults from Python and from the command line."""

import contextlib
import copy
import dataclasses
import json
import re
from unittest import mock

import jax
import optax
import pytest

import jaxrl
from jaxrl import envs, llm
from jaxrl.core import describe, override, schedules
from jaxrl.experiments import cli
from jaxrl.experiments.presets import ALGORITHMS, default_algorithm, preset
from jaxrl.llm.training import defaults
from jaxrl.llm.training.trainer import LanguageTrainer
from jaxrl.runner import training
from tests.llm.helpers import CHECKPOINTS, KEY, copy_of

pytestmark = pytest.mark.usefixtures("unoptimized_programs")

TINY, REAL, OTHER = (str(CHECKPOINTS / name) for name in ("llama", "qwen2", "qwen3"))
SFT_RATE = defaults.fine_tuning(llm.SFT).adapter_rate
SORTING = {"train_size": 150, "held_out_size": 4}
COMMAND = ["train", "--algo=sft", "--env=Sorting", *(f"--set={k}={x}" for k, x in SORTING.items())]


@pytest.fixture(autouse=True)
def _two_checkpoints_count_as_pretrained(monkeypatch):
    tiny = defaults.architecture_of(TINY)
    monkeypatch.setattr(defaults, "is_tiny", lambda architecture: architecture == tiny)


class _StoppedError(Exception):
    pass


def plan_of(call, *arguments, **options):
    stop = mock.patch.object(training, "compile_plan", side_effect=_StoppedError)
    with stop as compile_plan, contextlib.suppress(_StoppedError):
        call(*arguments, **options)
    return compile_plan.call_args[0][0]


def planned(algorithm, **options):
    task = envs.make("Sorting", **SORTING)
    return plan_of(jaxrl.train, algorithm, task, **{"steps": 300} | options)


def used(plan, *names):
    return [tuple(getattr(x.algorithm, name) for name in names) for x in plan.sweep.specs]


def weights(config):
    return config.lora_rank, config.learning_rate


@pytest.mark.parametrize(
    ("kind", "adapters", "whole"),
    [
        (llm.SFT, SFT_RATE, 2e-5),
        *((kind, 2e-4, 2e-5) for kind in (llm.TMS, llm.Denoising)),
        *((kind, 2e-4, 1e-6) for kind in (llm.DPO, llm.GRPO, llm.DCO, llm.SelfRewarding)),
        *((kind, 2e-4, 1e-6) for kind in (llm.AGRPO, llm.Unlearning, llm.GradientAscent)),
    ],
)
def test_the_rate_follows_the_weights_that_are_trained(kind, adapters, whole):
    trainer = kind(model=REAL)
    assert weights(trainer) == (16, adapters)
    assert weights(kind(model=REAL, lora_rank=None)) == (None, whole)
    assert weights(trainer.replace(lora_rank=None)) == (None, whole)
    assert weights(trainer.replace(lora_rank=None).replace(lora_rank=4)) == (4, adapters)
    assert kind().replace(model=REAL) == trainer
    assert trainer.replace(model=TINY) == kind(model=TINY)
    assert kind(model=TINY).replace(model=None) == kind()
    assert weights(kind(model=TINY)) == weights(kind())


def test_the_manuals_table_is_the_librarys():
    page = (CHECKPOINTS.parents[2] / "docs/guides/post_training.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (`.*`) \| (\S+e-\d) \| (\S+e-\d) \| (\d+) \|$", page, re.MULTILINE)
    assert len(rows) >= 3
    for names, *values in rows:
        for name in re.findall(r"\w+", names):
            one = default_algorithm(name).replace(model=REAL)
            found = one.learning_rate, one.replace(lora_rank=None).learning_rate, one.eval_examples
            assert found == tuple(map(float, values)), name


def test_what_is_set_stays_even_if_it_is_a_default():
    for rate in (SFT_RATE, 3e-4):
        given = llm.SFT(learning_rate=rate, batch_size=32).replace(model=REAL, lora_rank=None)
        assert (given.learning_rate, given.batch_size) == (rate, 32)
        later = llm.SFT(model=REAL).replace(learning_rate=rate)
        for one in (later, copy.deepcopy(later)):
            assert weights(one.replace(lora_rank=None)) == (None, rate)
    assert copy.copy(llm.SFT(model=REAL)).replace(lora_rank=None).learning_rate == 2e-5
    leaves, tree = jax.tree.flatten(llm.SFT(model=REAL, learning_rate=3e-4))
    assert copy.copy(tree.unflatten(leaves)).replace(lora_rank=None).learning_rate == 3e-4
    assert llm.SFT(model=REAL, optimizer=optax.sgd(0.1)).lora_rank == 16


def test_the_rate_follows_through_the_replace_of_dataclasses():
    sft = llm.SFT(model=REAL)
    whole = dataclasses.replace(sft, lora_rank=None)
    assert whole == sft.replace(lora_rank=None) and weights(whole) == (None, 2e-5)
    assert weights(dataclasses.replace(whole, lora_rank=4)) == (4, SFT_RATE)
    assert weights(dataclasses.replace(llm.SFT(), model=REAL)) == (None, 2e-5)
    assert dataclasses.replace(sft, batch_size=2).replace(lora_rank=None).learning_rate == 2e-5
    for rate in (sft.learning_rate, 3e-4):
        assert dataclasses.replace(sft, lora_rank=None, learning_rate=rate).learning_rate == rate
    for typed in (1e-3, 3e-4):
        given = llm.SFT(model=REAL, learning_rate=typed)
        assert dataclasses.replace(given, lora_rank=None).learning_rate == typed


@pytest.mark.parametrize(("width", "share"), [(288, 1), (576, 1), (1152, 0.5), (4608, 0.125)])
def test_sfts_rate_of_adapters_falls_with_the_width(width, share, tmp_path):
    model = str(copy_of("qwen2", tmp_path, hidden_size=width))
    assert llm.SFT(model=model).learning_rate == pytest.approx(share * SFT_RATE, rel=0.02)
    assert weights(llm.SFT(model=model, lora_rank=None)) == (None, 2e-5)


def test_an_adapter_is_as_pretrained_as_its_base(tmp_path):
    llm.save_adapters(tmp_path / "lora", llm.load_model(REAL).with_lora(KEY, 2), base=REAL)
    assert weights(llm.SFT(model=str(tmp_path / "lora"))) == (16, SFT_RATE)


def test_a_users_trainer_gets_them_but_for_the_options_that_it_declares():
    class PlainDistiller(llm.SFT):
        name = "distil"

    class TunedDistiller(PlainDistiller):
        learning_rate: float = 7e-4

    assert weights(PlainDistiller(model=REAL, lora_rank=None)) == (None, 2e-5)
    assert weights(TunedDistiller(model=REAL)) == (16, 7e-4)


def test_the_other_networks_follow_their_own_checkpoints():
    reward = llm.AgreementPenalty(base=llm.RewardModel())
    grpo = default_algorithm("agreement_penalty").replace(model=REAL, reward=reward)
    assert grpo.reward.base.learning_rate == 1e-3
    assert grpo.replace(lora_rank=None).reward.base.learning_rate == 1e-5
    assert reward.base.learning_rate == 1e-3
    given = override(grpo, {"reward.base.learning_rate": 1e-3, "lora_rank": None})
    assert given.reward.base.learning_rate == 1e-3

    game = override(llm.Unlearning(model=TINY), {"generator.model": REAL})
    assert weights(game.generator.trainer) == (16, 1e-4) and game.lora_rank is None
    assert weights(override(game, {"generator.lora_rank": None}).generator.trainer) == (None, 1e-6)
    generator = llm.ContextGenerator(model=REAL, lora_rank=None)
    assert llm.LeakAttack(model=REAL, generator=generator).learning_rate == 1e-6


def test_a_preset_adds_only_the_budget():
    trainers = [x for x in ALGORITHMS if isinstance(default_algorithm(x), LanguageTrainer)]
    for name in set(trainers) - {"pmd_mean", "pmd_part"}:  # Their batches are part of the method.
        found = preset(name, "Sorting", model=REAL, hardware="cpu").algorithm
        assert found == default_algorithm(name).replace(model=REAL), name
    assert len(trainers) > 20
    assert weights(preset("sft", "Sorting", model=TINY).algorithm) == (None, 3e-3)


@pytest.mark.parametrize("flag", ["--model=", "--set=model=", "--sweep=model="])
def test_the_command_runs_what_python_does(flag, tmp_path):
    plan = plan_of(cli.run, [*COMMAND, flag + REAL, f"--workdir={tmp_path}"])
    assert plan.budget.steps == 150 * defaults.fine_tuning(llm.SFT).epochs
    python = planned(llm.SFT(model=REAL), steps=plan.budget.steps)
    assert plan.config["algorithm"] == python.config["algorithm"]
    assert plan.sweep.specs[0].algorithm == python.sweep.specs[0].algorithm
    assert plan.config["algorithm"]["architecture"] is None
    assert plan.config["sources"][0]["architecture"] == describe(defaults.architecture_of(REAL))
    assert plan.budget.schedule(plan.sweep.specs[0].algorithm, None).period * 8 >= 300 / 4


def test_the_budget_has_a_floor_and_a_cap():
    found = preset("sft", "Data", model=REAL, hardware="cpu")
    tasks = (envs.make("Sorting", train_size=size, held_out_size=4) for size in (8, 9_000))
    assert [found.steps_for(found.algorithm, task) for task in tasks] == [256, 8_192]


def test_the_rate_rises_and_then_falls_to_a_tenth():
    sft = schedules.fitted(llm.SFT(model=REAL, learning_rate=1.0), steps=1_600, iterations=200)
    rates = [float(sft.optimizer_at(x).learning_rate) for x in (0, 4, 100, 200, 900)]
    assert rates == pytest.approx([0.1, 0.5 * (1 - 0.9 / 50), 0.55, 0.1, 0.1])


def test_each_configuration_of_a_sweep_names_its_own_values():
    plan = planned(llm.SFT(model=REAL), sweep={"lora_rank": iter([4, None])})
    assert used(plan, "lora_rank", "learning_rate") == [(4, SFT_RATE), (None, 2e-5)]
    assert plan.config["sweep"] == [{"lora_rank": 4}, {"lora_rank": None, "learning_rate": 2e-5}]
    plan = planned(llm.SFT(model=REAL, learning_rate=3e-4), sweep={"lora_rank": [4, None]})
    assert used(plan, "learning_rate") == [(3e-4,)] * 2

    plan = planned(llm.SFT(), sweep={"model": [REAL, OTHER]})
    assert plan.config["sweep"] == {"model": [REAL, OTHER]}
    assert used(plan, "lora_rank", "decay_steps") == [(16, 300)] * 2
    plan = planned(llm.SFT(), sweep=[{}, {"model": TINY}, {"model": REAL}])
    assert used(plan, "model", "lora_rank", "batch_size", "decay_steps") == [
        *((None, None, 32, 0), (TINY, None, 32, 0), (REAL, 16, 8, 300))
    ]
    assert "decay_steps" in plan.config["schedule"]["options"]


def test_a_checkpoint_may_be_written_after_its_trainer_is_made(tmp_path):
    early, task = llm.SFT(model=str(tmp_path / "qwen2")), envs.make("Sorting", **SORTING)
    copy_of("qwen2", tmp_path)
    assert used(planned(early), "lora_rank", "decay_steps") == [(16, 300)]
    with pytest.raises(jaxrl.ConfigError, match="written after this trainer was made"):
        early.init(KEY, task)
    state = jax.eval_shape(lambda: llm.SFT(model=early.model).init(KEY, task))
    assert all(16 in x.shape for x in jax.tree.leaves(state.weights.params) if x.ndim == 2)


def test_a_checkpoint_may_be_out_of_reach_while_its_trainer_is_made():
    with mock.patch.object(defaults, "architecture_of", side_effect=jaxrl.StorageError("Offline.")):
        early = llm.SFT(model=REAL)
    assert used(planned(early), "lora_rank", "learning_rate") == [(16, SFT_RATE)]
    with pytest.raises(jaxrl.ConfigError, match="hub was out of reach"):
        early.init(KEY, envs.make("Sorting", **SORTING))


@pytest.mark.slow
def test_a_stored_run_keeps_its_values_when_the_defaults_change(tmp_path, monkeypatch, capsys):
    workdir = f"--workdir={tmp_path}"
    whole = [*COMMAND, f"--model={REAL}", "--set=max_new_tokens=24", workdir]
    assert cli.run([*whole, "--steps=8"]) == 0
    row = defaults.FineTuning(adapter_rate=7e-4, full_rate=3e-5)
    monkeypatch.setitem(defaults._TRAINERS, "sft", row)
    assert cli.run([*whole, "--steps=16"]) == 2
    assert f"learning_rate: {SFT_RATE} -> 0.0007" in capsys.readouterr().err

    names = "lora_rank", "learning_rate", "decay_steps"
    plan = plan_of(cli.run, ["train", workdir, "--steps=16", "--sweep=lora_rank=none"])
    assert used(plan, *names) == [(16, SFT_RATE, 8), (None, 3e-5, 8)]
    plan = plan_of(cli.run, ["train", workdir, "--overwrite", "--set=lora_rank=none"])
    assert used(plan, *names) == [(None, 3e-5, 8)]


@pytest.mark.slow
@pytest.mark.parametrize("rate", [(), ("--set=learning_rate=1e-3",)])
def test_a_sweep_continues_from_its_directory_alone(rate, tmp_path):
    workdir, sweep = f"--workdir={tmp_path}", [f"--sweep=model={TINY},{REAL}", *rate]
    assert cli.run([*COMMAND, *sweep, "--set=lora_rank=none", "--iterations=2", workdir]) == 0
    before = json.loads((tmp_path / "config.json").read_text())
    plan = plan_of(cli.run, ["train", workdir, "--iterations=4"])
    assert all(plan.config[x] == before[x] for x in ("algorithm", "sweep", "schedule", "unset"))
    expected = [1e-3] * 2 if rate else [3e-3, 2e-5]
    assert used(plan, "learning_rate") == [(x,) for x in expected]
    assert used(plan, "decay_steps") == [(0,), (16,)]


def test_the_list_shows_what_a_run_would_use(capsys):
    flags = [f"--model={REAL}", "--set=lora_rank=none", "--set=train_size=1000"]
    assert cli.run(["list", "sft", "Sorting", *flags]) == 0
    shown = dict(line.split()[:2] for line in capsys.readouterr().out.splitlines())
    steps = 1000 * defaults.fine_tuning(llm.SFT).epochs
    assert (shown["Budget:"], float(shown["decay_steps"])) == (f"{steps:,}", steps)
    assert float(shown["learning_rate"]) == 2e-5
    config = json.loads((CHECKPOINTS / "qwen2/config.json").read_text())
    for name in ("vocab_size", "hidden_size"):
        assert int(shown[f"architecture.{name}"]) == config[name]
