import json
import re

import jax
import numpy as np
import pytest
import safetensors.numpy

from jaxrl import ConfigError, StorageError, llm
from jaxrl.llm.models import checkpoint
from tests.helpers import assert_trees_equal, read_json, snapshot
from tests.llm.helpers import (
    CHECKPOINTS,
    FAMILIES,
    KEY,
    assert_answers,
    copy_of,
    edit_json,
    logits_of,
    shaken,
    tiny,
)

TOKENS = np.arange(10)[None]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_checkpoint_of_transformers_gives_its_answers(family):
    model, tokenizer = (load(CHECKPOINTS / family) for load in (llm.load_model, llm.load_tokenizer))
    assert_answers(np.load(CHECKPOINTS / f"{family}.npz"), model, tokenizer, atol=2e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_saving_keeps_the_family_and_every_tensor(family, tmp_path):
    model = llm.load_model(CHECKPOINTS / family)
    llm.save_model(tmp_path / "a", model, llm.load_tokenizer(CHECKPOINTS / family))
    assert_trees_equal(tensors(tmp_path / "a"), tensors(CHECKPOINTS / family))
    assert read_json(tmp_path / "a/config.json")["model_type"] == family
    again = llm.load_model(tmp_path / "a").architecture
    assert again == model.architecture.replace(head_size=model.architecture.head_width)
    assert (
        llm.load_tokenizer(tmp_path / "a").files == llm.load_tokenizer(CHECKPOINTS / family).files
    )


def tensors(folder):
    shards = (safetensors.numpy.load_file(path) for path in folder.glob("*.safetensors"))
    return {name: np.float32(x) for shard in shards for name, x in shard.items()}


def test_large_models_are_saved_in_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "_LARGEST_FILE", 20_000)
    model = llm.load_model(CHECKPOINTS / "qwen3", dtype="bfloat16")
    llm.save_model(tmp_path, model)
    assert len(list(tmp_path.glob("model-0000?-of-00002.safetensors"))) == 2
    assert read_json(tmp_path / "config.json")["torch_dtype"] == "bfloat16"
    assert_trees_equal(llm.load_model(tmp_path, dtype="bfloat16").params, model.params)


@pytest.mark.slow(optimized=False)
@pytest.mark.parametrize(
    "options", [{"mixer": "pgdn"}, {"causal": False, "rotary_scaling": llm.RotaryScaling()}]
)
def test_what_transformers_lacks_is_saved_under_our_own_type(options, tmp_path):
    llm.save_model(tmp_path, tiny(**options))
    assert read_json(tmp_path / "config.json")["model_type"] == "jaxrl"
    assert_trees_equal(llm.load_model(tmp_path), tiny(**options))
    edit_json(tmp_path / "config.json", format_version=99)
    with pytest.raises(ConfigError, match="later jaxrl"):
        llm.load_model(tmp_path)


def test_adapters_are_saved_merged(tmp_path):
    model = tiny().with_lora(KEY, rank=2, alpha=1)
    model = model.replace(adapters=shaken(model.adapters))
    llm.save_model(tmp_path, model)
    loaded = logits_of(llm.load_model(tmp_path), TOKENS)
    np.testing.assert_allclose(loaded, logits_of(model, TOKENS), atol=2e-5)


def test_saving_overwrites_nothing_and_leaves_nothing_if_it_fails(tmp_path, monkeypatch):
    llm.save_model(tmp_path / "a", tiny())
    before = snapshot(tmp_path)
    with pytest.raises(StorageError, match="already exists"):
        llm.save_model(tmp_path / "a", tiny(causal=False))
    with pytest.raises(ConfigError, match="batch of models"):
        llm.save_model(tmp_path / "b", jax.tree.map(lambda x: np.asarray(x)[None], tiny()))

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(safetensors.numpy, "save_file", full_disk)
    with pytest.raises(StorageError, match="No space left"):
        llm.save_model(tmp_path / "b", tiny())
    assert snapshot(tmp_path) == before and [x.name for x in tmp_path.iterdir()] == ["a"]


def test_a_config_in_the_older_form_and_saved_on_windows_reads_the_same(tmp_path):
    rotary = read_json(CHECKPOINTS / "llama/config.json")["rope_parameters"]
    older = {"rope_theta": rotary.pop("rope_theta"), "rope_scaling": rotary}
    folder = copy_of("llama", tmp_path, rope_parameters=..., **older)
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text(path.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert_trees_equal(llm.load_model(folder), llm.load_model(CHECKPOINTS / "llama"))
    assert llm.load_tokenizer(folder).files == llm.load_tokenizer(CHECKPOINTS / "llama").files


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gpt2"}, "model_type='gpt2'"),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, "SequenceClassification"),
        ({"auto_map": {"AutoModel": "mine.Model"}}, "auto_map"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "rope_type='yarn'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "original_max_position"),
        ({"hidden_size": ...}, "hidden_size is missing"),
        ({"num_key_value_heads": 3}, "multiple of num_kv_heads=3"),
        ({"vocab_size": 2_000_000_000, "hidden_size": 4096}, "GB"),
    ],
)
def test_what_we_would_compute_wrongly_is_refused_by_name(changes, named, tmp_path):
    with pytest.raises(ConfigError, match=re.escape(named)):
        llm.load_model(copy_of("qwen3", tmp_path, **changes))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "has a tensor model.layers.1"),
        ({"intermediate_size": 32}, r"down_proj.weight .* BF16 \[16, 24\]"),
        ({"tie_word_embeddings": True}, "has a tensor lm_head.weight"),
    ],
)
def test_weights_that_contradict_their_config_are_refused(changes, named, tmp_path):
    with pytest.raises(StorageError, match=named):
        llm.load_model(copy_of("qwen3", tmp_path, **changes))


def test_a_tied_head_that_is_stored_twice_is_accepted(tmp_path):
    folder = copy_of("qwen2", tmp_path)
    stored = tensors(folder)
    stored["lm_head.weight"] = stored["model.embed_tokens.weight"]
    safetensors.numpy.save_file(stored, folder / "model.safetensors")
    assert_trees_equal(llm.load_model(folder), llm.load_model(CHECKPOINTS / "qwen2"))


def test_missing_and_damaged_files_are_named(tmp_path):
    def assert_refused(name, pattern):
        with pytest.raises(StorageError, match=pattern):
            llm.load_model(name)

    folder = copy_of("llama", tmp_path)
    shard, index = folder / "model-00002-of-00002.safetensors", folder / checkpoint._INDEX
    assert_refused(str(tmp_path / "absent"), "There is no folder")
    assert_refused(shard, "is a file")
    assert_refused(tmp_path, "has no config.json")
    shard.write_bytes(shard.read_bytes()[:-100])
    assert_refused(folder, f"{shard.name} .* incomplete")
    shard.unlink()
    assert_refused(folder, f"has no {shard.name}")
    index.write_text(json.dumps({"weight_map": {"a": "../b.safetensors"}}))
    assert_refused(folder, "outside its folder")
    index.rename(folder / "pytorch_model.bin")
    assert_refused(folder, "pickles")
    (folder / "config.json").write_text("{")
    assert_refused(folder, "config.json .* not valid JSON")
