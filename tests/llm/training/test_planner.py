import re

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import envs, llm
from jaxrl.core import ConfigError, hardware, override, trees
from jaxrl.experiments import preset
from jaxrl.llm.models import checkpoint, sharding
from jaxrl.llm.training import planner
from jaxrl.llm.training.base_model import BaseModel
from tests.gpu_compile.language_cases import (
    MODELS,
    LanguageCase,
    faults,
    given_replies,
    plan_for_a_card,
    planned,
    without_weights,
)
from tests.gpu_compile.language_programs import Step
from tests.helpers import read_json
from tests.llm.helpers import CHECKPOINTS, KEY, logits_of

ALL = {"lora_rank": None}
KL = llm.ClippedLoss(kl_weight=0.04)
# As Qwen2.5's model cards and transformers count them.
WEIGHTS = {"1.5B": 1_543_714_304, "7B": 7_615_616_512}
SMALL = llm.Architecture(
    vocab_size=8192, hidden_size=256, mlp_size=704, num_layers=6, num_heads=4, max_length=8192
)


@pytest.fixture
def card(monkeypatch):
    plan_for_a_card(monkeypatch)
    monkeypatch.setattr(sharding, "make_mesh", lambda shape: None)


def plan_of(trainer, task):
    context = trainer.context(task)
    return context.base.plan(context.dataset)


def refusal_of(trainer, task):
    with pytest.raises(ConfigError, match="Training takes") as error:
        trainer.check(task)
    return str(error.value)


@pytest.mark.parametrize(
    ("model", "options", "bytes_a_weight"),
    [
        ("1.5B", ALL, 12),
        ("1.5B", ALL | {"loss": KL}, 14),
        ("1.5B", ALL | {"optimizer": "lion"}, 8),
        ("1.5B", ALL | {"reward": llm.RewardModel()}, 24),
        ("7B", ALL | {"mesh": (4, 2)}, 12 / 8),
        ("7B", ALL | {"mesh": (3, 1)}, 12),  # It divides no axis.
        ("7B", {"loss": KL}, 2 + 12 * 40_370_176 / WEIGHTS["7B"]),  # PEFT's count at rank 16.
    ],
)
def test_what_stays_on_a_device(card, tmp_path, model, options, bytes_a_weight):
    plan = plan_of(*LanguageCase("grpo", model, 64, options).build(tmp_path))
    assert plan.resident == pytest.approx(bytes_a_weight * WEIGHTS[model], rel=5e-4)


@pytest.mark.parametrize(
    "options", [{"optimizer": "adafactor"}, {"lora_rank": 2, "dtype": "bfloat16"}]
)
def test_the_footprint_is_that_of_the_real_arrays(options):
    trainer, task = llm.SFT(model=str(CHECKPOINTS / "qwen2"), **options), envs.make("Sorting")
    base, state = BaseModel(trainer, task), jax.eval_shape(lambda: trainer.init(KEY, task))
    assert planner.footprint(base.setup).resident == trees.size_in_bytes(
        (state.weights, base.frozen)
    )


def test_blocks_are_recomputed_only_for_long_rows(card, tmp_path):
    short, long = (plan_of(*LanguageCase("grpo", "7B", x).build(tmp_path)) for x in (2048, 16_000))
    assert (short.remat, long.remat) == (False, True)
    assert long.tokens > 16_000
    assert plan_of(*LanguageCase("grpo", "7B", 64, {"remat": True}).build(tmp_path)).remat


def test_the_plan_is_announced(card, tmp_path):
    trainer, task = LanguageCase("grpo", "7B", 2048).build(tmp_path)
    line = r"Passes of up to 8,192 tokens, without remat, take at most 4\d\.\d GB .* 51\.5\."
    assert re.fullmatch(line, trainer.describe_plan(task))
    assert llm.GRPO().describe_plan(task) is None


def test_a_cpu_trains_on_a_long_reply_in_little_memory(tmp_path):
    sizes = {"hidden_size": 576, "mlp_size": 1536, "num_heads": 9, "num_kv_heads": 3}
    smol = SMALL.replace(vocab_size=49_152, num_layers=30, **sizes)
    plan = plan_of(llm.SFT(model=str(without_weights(tmp_path, smol))), given_replies(4000))
    assert plan.remat
    assert plan.bytes < 1.6e9


def test_a_refusal_names_the_most_new_tokens_that_fit(card, tmp_path):
    trainer, task = LanguageCase("grpo", "7B", 30_000, {"remat": False}).build(tmp_path)
    message = refusal_of(trainer, task)
    most = int(re.search(r"max_new_tokens=(\d+)", message)[1])
    trainer.replace(max_new_tokens=most).check(task)
    refusal_of(trainer.replace(max_new_tokens=most + 1), task)
    assert "or with remat=True" in message


def test_a_refusal_names_the_longest_example_that_fits(card, tmp_path):
    trainer, task = LanguageCase("sft", "7B", 20_000, {"remat": False}).build(tmp_path)
    most = int(re.search(r"max_length=(\d+) and skip_long", refusal_of(trainer, task))[1])
    fitting = most - trainer.dataset(task).prompt_length
    trainer.replace(max_length=most).check(given_replies(fitting))
    refusal_of(trainer, given_replies(fitting + 1))


def test_weights_that_do_not_fit_get_adapters_or_the_smallest_mesh(card, tmp_path):
    trainer, task = LanguageCase("grpo", "7B", 2048, ALL).build(tmp_path)
    assert refusal_of(trainer, task).endswith("It fits with lora_rank=16, or with mesh=4,1.")
    override(trainer, {"mesh": (4, 1)}).check(task)
    for mesh in (2, 1), (1, 2):  # Their memory does not add up to one device's.
        refusal_of(trainer.replace(mesh=mesh), task)


def test_training_refuses_before_it_reads_a_weight(monkeypatch):
    monkeypatch.setattr(hardware, "device_memory", lambda: 10_000)
    monkeypatch.setattr(checkpoint, "read_model", None)
    with pytest.raises(ConfigError, match="Use a smaller model"):
        jaxrl.train(llm.SFT(model=str(CHECKPOINTS / "qwen2")), envs.make("Sorting"), iterations=1)


@pytest.mark.slow
def test_all_weights_are_on_the_device_once(tmp_path):
    model = llm.Decoder.create(KEY, SMALL.replace(num_layers=3))
    llm.save_model(tmp_path / "model", model, llm.load_tokenizer(CHECKPOINTS / "qwen2"))
    expected, task = jax.tree.map(np.array, model.params), given_replies(8)
    trainer = llm.SFT(model=str(tmp_path / "model"), lora_rank=None, dtype="bfloat16")
    state = trainer.step(KEY, task, trainer.init(KEY, task), 0)[0]
    trainer.evaluate(KEY, task, state)
    base = BaseModel(trainer, task)
    assert not base.pretrained._loaded

    first = jax.jit(lambda key: trainer.init(key, task).weights.params)(KEY)
    jax.tree.map(np.testing.assert_array_equal, first, expected)
    start, tokens = base.starting(state), np.arange(12)[None]
    assert trees.size_in_bytes(start) == trees.size_in_bytes(first) // 2
    np.testing.assert_array_equal(
        logits_of(start, tokens), logits_of(base.with_params(first), tokens)
    )


@pytest.mark.slow
def test_a_run_that_recorded_remat_continues_with_it_unset(tmp_path):
    task, options = envs.make("Sorting", held_out_size=2), {"batch_size": 2}
    for iterations, remat in (1, False), (2, None):
        trainer = llm.SFT(remat=remat, **options)
        jaxrl.train(trainer, task, iterations=iterations, workdir=tmp_path / "run")
    assert read_json(tmp_path / "run/config.json")["algorithm"]["remat"] is False


@pytest.mark.parametrize(
    ("algorithm", "capability", "dtype"),
    [
        ("grpo", "9.0", "bfloat16"),
        ("sft", "12.0", "bfloat16"),
        ("sft", "7.5", "float32"),
        ("sampo", "9.0", "float32"),
    ],
)
def test_the_accelerators_preset_has_bfloat16_where_that_works(
    card, tmp_path, monkeypatch, algorithm, capability, dtype
):
    device = type("Card", (), {"compute_capability": capability})
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    model = str(without_weights(tmp_path, MODELS["1.5B"]))
    presets = (
        preset(algorithm, "KeyDoor", model=model, hardware=x) for x in ("accelerator", "cpu")
    )
    assert [x.algorithm.dtype for x in presets] == [dtype, "float32"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "length", "options", "sizes"),
    [
        ("sft", 2000, {}, {}),
        ("sft", 2000, ALL | {"remat": True}, {}),
        ("grpo", 256, ALL | {"loss": KL}, {}),
        ("sft", 500, ALL, {"mixer": "gdn"}),
        ("agrpo", 256, {}, {"causal": False}),
    ],
)
def test_the_peak_bounds_the_cpu_compilers(tmp_path, algorithm, length, options, sizes):
    case = LanguageCase(algorithm, "", length, {"dtype": "float32"} | options)
    trainer, task = case.build(tmp_path, SMALL.replace(**sizes))
    result = planned(trainer, task)
    compiled = Step(trainer, task, jax.devices(), lambda x: x.compile()).measure()
    assert not {name: x for name, x in compiled.items() if x > result["planned"][name]}
    peaks = {"planned": result["planned"], "compiled": compiled}
    assert not faults(result | {name: {"peak": max(x.values())} for name, x in peaks.items()})
