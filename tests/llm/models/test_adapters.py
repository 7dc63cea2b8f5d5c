"""Adapters in PEFT's layout. The stored ones and their logits come from `peft_oracle.py`."""

import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxrl
from jaxrl import ConfigError, StorageError, llm
from jaxrl.experiments import cli
from jaxrl.llm.models import pretrained
from jaxrl.llm.models.layers import Adapter
from jaxrl.llm.models.peft_config import LoraOptions
from jaxrl.llm.training.base_model import BaseModel
from jaxrl.runner.plan import sources
from tests.helpers import assert_trees_equal, read_json, snapshot
from tests.llm.helpers import CHECKPOINTS, LETTERS, copy_of, edit_json, logits_of, tiny
from tests.llm.models.test_sources import NAME, NEW, OLD, cache  # noqa: F401
from tests.promises.stored import HUB_MODEL, archives, unpack, working_in

pytestmark = pytest.mark.usefixtures("unoptimized_programs")

STORED = ("llama-patterns", "qwen2-resized", "qwen3-tables")
TOKENS = np.array([[5, 200, 31, 31, 7, 99]])
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
LLAMA, LAYER = CHECKPOINTS / "llama", "base_model.model.model.layers.1"


def assert_logits(model, expected, label="", atol=1e-4):
    np.testing.assert_allclose(logits_of(model, TOKENS)[:, -2:], expected, 0, atol, err_msg=label)


def assert_same_weights(first, second):
    pairs = zip(*(jax.tree.leaves(x.params) for x in (first, second)), strict=True)
    for one, other in pairs:
        np.testing.assert_allclose(one, other, atol=1e-6)


def trained_from(start):
    """With random adapters of rank 3 on every matrix of every block."""
    model, rng = llm.load_model(start), np.random.default_rng(0)

    def draw(outputs, inputs):
        down, up = (0.1 * rng.standard_normal(x, np.float32) for x in ((3, inputs), (outputs, 3)))
        return Adapter(down=down, up=up, scale=5 / 3)

    layers = model.params["layers"]
    return model.replace(
        adapters=[{k: draw(*x.shape) for k, x in y.items() if x.ndim == 2} for y in layers]
    )


def stored(folder, name=STORED[0], **changes):
    """A copy whose base is found from anywhere."""
    folder = shutil.copytree(CHECKPOINTS / "adapters" / name, folder / name)
    base = str(CHECKPOINTS / name.partition("-")[0])
    edit_json(folder / CONFIG, **{"base_model_name_or_path": base} | changes)
    return folder


def edit_tensors(folder, changes):
    tensors = safetensors.numpy.load_file(folder / WEIGHTS) | changes
    kept = {name: x for name, x in tensors.items() if x is not None}
    safetensors.numpy.save_file(kept, folder / WEIGHTS)


def policy_on(name):
    model = trained_from(name)
    return BaseModel(llm.SFT(model=str(name), lora_rank=3).pinned()).policy(model.adapters)


@pytest.mark.parametrize("name", STORED)
def test_an_adapter_of_peft_gives_its_logits(name, tmp_path):
    folder, expected = stored(tmp_path, name), np.load(CHECKPOINTS / f"adapters/{name}.npy")
    assert_logits(merged := llm.load_model(folder), expected)
    assert_same_weights(llm.load_adapters(folder).merge_lora(), merged)


def test_saved_adapters_have_the_names_and_the_scale_of_peft(tmp_path):
    model = trained_from(LLAMA)
    llm.save_adapters(tmp_path, model, llm.load_tokenizer(LLAMA), base=LLAMA)
    config, tensors = read_json(tmp_path / CONFIG), safetensors.numpy.load_file(tmp_path / WEIGHTS)
    assert (config["r"], config["lora_alpha"], len(tensors)) == (3, 5, 28)
    assert config["base_model_name_or_path"] == str(LLAMA.resolve())
    assert config["target_modules"] == sorted(f"{x}_proj" for x in (*"qkvo", "gate", "up", "down"))
    found = tensors[f"{LAYER}.self_attn.o_proj.lora_B.weight"]
    np.testing.assert_array_equal(found, model.adapters[1]["output"].up)
    assert_trees_equal(llm.load_adapters(tmp_path).adapters, model.adapters)


@pytest.mark.parametrize("name", STORED)
def test_adapters_trained_on_an_adapter_are_saved_as_one_on_its_base(name, tmp_path):
    policy = policy_on(start := stored(tmp_path, name))
    policy.save_adapters(tmp_path / "both")
    expected = policy.model.merge_lora()
    shutil.rmtree(start)
    assert_same_weights(llm.load_model(tmp_path / "both"), expected)


def test_saving_refuses_what_peft_would_compute_otherwise_and_leaves_nothing(tmp_path):
    def assert_refused(model, pattern, base=LLAMA):
        with pytest.raises(ConfigError, match=pattern):
            llm.save_adapters(tmp_path / "out", model, base=base)

    model = trained_from(LLAMA)
    assert_refused(model.replace(adapters=None), "has no adapters")
    assert_refused(model, "not the base .* another", base=CHECKPOINTS / "qwen3")
    changed = model.params | {"final_norm": model.params["final_norm"] + 1}
    assert_refused(model.replace(params=changed), "another model.norm.weight")
    assert_refused(model.replace(adapters=jax.tree.map(lambda x: x[None], model.adapters)), "batch")
    for options, named in (({"causal": False}, "bidirectional"), ({"mixer": "pgdn"}, "mixer=pgdn")):
        assert_refused(model.replace(architecture=tiny().architecture.replace(**options)), named)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "changes",
    [
        {"peft_type": "IA3"},
        {"task_type": "SEQ_CLS"},
        {"use_dora": True},
        {"bias": "lora_only"},
        {"lora_bias": True},
        {"init_lora_weights": "pissa_niter_4"},
        {"init_lora_weights": "olora"},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"alora_invocation_tokens": [5]},
        {"trainable_token_indices": [0]},
        {"an_option_of_the_future": {}},
        {"target_modules": "("},
        {"target_modules": 3},
        {"modules_to_save": ["v_proj"]},
        {"rank_pattern": [2]},
        {"layers_to_transform": "1"},
        {"lora_alpha": None},
    ],
    ids=str,
)
def test_an_option_that_changes_the_function_is_refused_by_name(changes, tmp_path):
    with pytest.raises(ConfigError, match=f"In {CONFIG} of .*: {next(iter(changes))}"):
        llm.load_model(stored(tmp_path, **changes))


@pytest.mark.parametrize(
    ("changes", "tensors", "named"),
    [
        ({"r": 4}, {}, r"lora_A.weight .* is BF16 \[2, 16\], .* \[4, 16\]"),
        ({"layers_to_transform": [0]}, {}, f"has a tensor {LAYER}"),
        ({"layers_to_transform": None}, {}, "lacks the tensor .*layers.0"),
        ({"modules_to_save": ["lm_head"]}, {}, "lacks the tensor .*lm_head.weight"),
        ({}, {f"{LAYER}.self_attn.q_proj.lora_magnitude_vector": np.ones(32)}, "magnitude"),
        ({}, {"model.norm.weight": np.ones(16)}, "has a tensor model.norm.weight"),
        ({}, {f"{LAYER}.self_attn.q_proj.lora_A.weight": np.ones((2, 16), np.int8)}, "is I8"),
        ({}, {"base_model.model.lm_head.weight": np.ones((300, 16))}, "lacks .*embed_tokens"),
    ],
)
def test_tensors_that_contradict_their_config_are_refused(changes, tensors, named, tmp_path):
    edit_tensors(folder := stored(tmp_path, **changes), tensors)
    with pytest.raises(StorageError, match=named):
        llm.load_model(folder)


def test_folders_that_cannot_be_read_say_why(tmp_path):
    folder = stored(tmp_path)
    with pytest.raises(ConfigError, match="is an adapter itself"):
        llm.load_model(folder, base=folder)
    with pytest.raises(ConfigError, match="base applies to an adapter"):
        llm.load_model(LLAMA, base=LLAMA)
    with pytest.raises(ConfigError, match="Load a whole model with load_model"):
        llm.load_adapters(LLAMA)
    with pytest.raises(ConfigError, match="both a model and an adapter"):
        llm.load_model(shutil.copytree(folder, copy_of("llama", tmp_path), dirs_exist_ok=True))
    (folder / WEIGHTS).rename(folder / "adapter_model.bin")
    with pytest.raises(StorageError, match="is a pickle"):
        llm.load_model(folder)


def test_names_and_patterns_match_whole_parts_of_a_modules_name():
    patterns = {"proj": 1, r"1\.mlp\.up_proj": 2, "up_proj": 3}
    config = {"peft_type": "LORA", "target_modules": ["up_proj"], "rank_pattern": patterns}
    options = LoraOptions(config | {"layers_to_transform": 1, "lora_alpha": 6})
    modules = [f"model.layers.{x}.mlp.{y}_proj" for x, y in ((1, "up"), (11, "up"), (1, "down"))]
    assert [options.targets(x) for x in modules] == [True, False, False]
    assert [options.scale(x) for x in modules] == [3, 2, 0.75]


def test_the_tokenizer_is_the_adapters_or_else_its_bases(tmp_path):
    folder = stored(tmp_path)
    assert llm.load_tokenizer(folder) == llm.load_tokenizer(LLAMA)
    (folder / "chat_template.jinja").write_text("!")
    assert llm.load_tokenizer(folder).files["chat_template.jinja"] == "!"
    (folder / "chat_template.jinja").unlink()
    shutil.copy(LLAMA / "tokenizer_config.json", folder)
    with pytest.raises(StorageError, match=r"has no tokenizer\.json"):
        llm.load_tokenizer(folder)
    shutil.copy(LLAMA / "tokenizer.json", folder)
    assert not llm.load_tokenizer(folder).has_chat_template


def test_checksums_cover_the_adapter_and_its_base_wherever_that_is(tmp_path):
    def changes():
        assert sft.pinned().model_checksum != checksum
        return next(sources.changes(recorded, {"sources": sft.sources()}))

    sft = llm.SFT(model=str(folder := stored(tmp_path)))
    checksum, recorded = sft.pinned().model_checksum, {"sources": sft.sources()}
    edit_json(folder / CONFIG, base_model_name_or_path=str(base := copy_of("llama", tmp_path)))
    shutil.copy(LLAMA / "config.json", base)
    assert sft.pinned().model_checksum == checksum
    edit_json(base / "config.json", rms_norm_eps=0.1)
    assert changes().endswith("another config.json")
    edit_json(folder / CONFIG, lora_alpha=1)
    edit_tensors(folder, {f"{LAYER}.self_attn.q_proj.lora_A.weight": np.ones((2, 16))})
    assert changes().endswith(f"another {CONFIG}, {WEIGHTS}, config.json")


def test_an_adapter_on_the_hub_keeps_the_commit_of_its_base(cache, tmp_path):  # noqa: F811
    repository = tmp_path / "hub/models--maker--adapter"
    folder = stored(tmp_path, base_model_name_or_path=NAME)
    shutil.copytree(folder, repository / "snapshots" / (commit := "c" * 40))
    (absent := repository / ".no_exist" / commit).mkdir(parents=True)
    for path in LLAMA.iterdir():
        (absent / path.name).touch()
    (absent / "special_tokens_map.json").touch()
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)

    sft, policy = llm.SFT(model="maker/adapter"), policy_on("maker/adapter")
    recorded = sft.sources()
    assert (recorded[0]["commit"], recorded[0]["base_commit"]) == (commit, OLD)
    cache.move_main(NEW)
    with sft.following(recorded):
        assert sft.sources() == recorded
    assert sft.sources()[0]["base_commit"] == NEW
    policy.save_adapters(tmp_path / "saved")
    config = read_json(tmp_path / "saved" / CONFIG)
    assert (config["base_model_name_or_path"], config["revision"]) == (NAME, OLD)
    assert pretrained.open_pretrained(str(tmp_path / "saved")).architecture.norm_eps != 0.1


def test_the_command_copies_an_adapter_whose_base_has_moved_or_merges_it(tmp_path, capsys):
    expected = llm.load_model(folder := stored(tmp_path))
    edit_json(folder / CONFIG, base_model_name_or_path="/no/such/base")
    command = ["export", str(folder), f"--out={tmp_path}/copy"]
    assert cli.run(command) == 1 and "--base=BASE" in capsys.readouterr().err
    assert_trees_equal(llm.load_model(folder, base=LLAMA), expected)
    assert cli.run([*command, f"--base={LLAMA}"]) == 0
    assert cli.run(["export", f"{tmp_path}/copy", "--merge", f"--out={tmp_path}/whole"]) == 0
    assert not (tmp_path / "whole" / CONFIG).exists()
    assert_same_weights(llm.load_model(tmp_path / "whole"), expected)
    assert cli.run(command[:2]) == 2 and "--out=FOLDER" in capsys.readouterr().err


def test_the_command_gives_the_adapters_of_a_run_of_the_release(tmp_path, capsys):
    unpack(archives()["format_1/sft_lora"], tmp_path)
    with working_in(tmp_path):
        assert cli.run(["export", "run", "--out=adapter"]) == 0
        assert read_json(tmp_path / "adapter" / CONFIG)["base_model_name_or_path"] == HUB_MODEL
        assert_same_weights(llm.load_model("adapter"), llm.load_model("run/models/run_0"))
        assert llm.load_tokenizer("adapter") == llm.load_tokenizer("run/models/run_0")
        command = ["export", "run/policies/run_0.npz", "--out=moved"]
        assert cli.run([*command, f"--base={CHECKPOINTS}/qwen3"]) == 2
        assert "has changed" in capsys.readouterr().err
        assert cli.run([*command, f"--base={LLAMA}"]) == 0
    assert read_json(tmp_path / "moved" / CONFIG)["base_model_name_or_path"] == str(LLAMA.resolve())


def test_a_base_that_is_edited_during_a_run_does_not_cost_the_merged_model(tmp_path, caplog):
    policy = policy_on(base := copy_of("llama", tmp_path))
    expected = policy.model.merge_lora()
    edit_json(base / "config.json", rms_norm_eps=0.1)
    policy._export(tmp_path / "model")
    assert "was changed" in caplog.text and not (tmp_path / "model/adapter").exists()
    assert_same_weights(llm.load_model(tmp_path / "model"), expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("is_loaded", [False, True])
def test_exporting_merges_on_the_host_and_makes_no_array_on_a_device(dtype, is_loaded, tmp_path):
    policy = policy_on(stored(tmp_path, "qwen2-resized")).replace(dtype=dtype)
    if is_loaded:
        assert policy.model.params
    with jax.transfer_guard_host_to_device("disallow_explicit"):
        policy._export(tmp_path / "model")
    assert bool(policy._pretrained._loaded) == is_loaded
    assert read_json(tmp_path / "model/config.json")["torch_dtype"] == "float32"
    assert_same_weights(llm.load_model(tmp_path / "model"), policy.model.merge_lora())


def test_a_diffusion_model_with_adapters_is_left_merged_only(tmp_path):
    policy = policy_on(LLAMA)
    policy = policy.replace(architecture=policy.architecture.replace(causal=False))
    policy._export(tmp_path / "model")
    assert {x.name for x in (tmp_path / "model").glob("[am]*")} == {"model.safetensors"}
    with pytest.raises(ConfigError, match="bidirectional"):
        policy.save_adapters(tmp_path / "adapter")


@pytest.mark.slow(optimized=False)
def test_a_run_from_an_adapter_leaves_adapters_that_overwrite_knows(tmp_path):
    def train(algorithm, **options):
        task = llm.TextTask(LETTERS)
        return jaxrl.train(algorithm, task, iterations=2, workdir=tmp_path / "run", **options)

    dpo = llm.DPO(model=str(stored(tmp_path)), lora_rank=1, batch_size=2, learning_rate=0.01)
    result = train(dpo := dpo.replace(eval_examples=1), keep_best=True)
    assert result.curve("eval/loss")[1][0] == pytest.approx(np.log(2), abs=1e-5)
    folder = tmp_path / "run/models/run_0"
    assert_same_weights(llm.load_model(folder / "adapter"), llm.load_model(folder))
    assert np.abs(llm.load_model(folder)(TOKENS) - llm.load_model(dpo.model)(TOKENS)).max() > 0.01
    assert cli.run(["export", f"{tmp_path}/run", "--best", f"--out={tmp_path}/best"]) == 0
    best = tmp_path / "run/best/models/run_0/adapter"
    assert (tmp_path / "best" / WEIGHTS).read_bytes() == (best / WEIGHTS).read_bytes()

    (folder / "adapter/README.md").write_text("Mine.")
    before = snapshot(folder)
    with pytest.raises(StorageError, match=r"did not write .*README\.md"):
        train(dpo, overwrite=True)
    assert snapshot(folder) == before
    (folder / "adapter/README.md").unlink()
    with pytest.raises(ConfigError, match="overwrite would remove"):
        train(dpo.replace(model=str(folder / "adapter")), overwrite=True)
    train(dpo, overwrite=True)
    assert not best.exists() and (folder / "adapter" / WEIGHTS).exists()
