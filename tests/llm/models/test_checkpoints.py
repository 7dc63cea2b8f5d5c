import json
import re
import shutil
import socket
import subprocess
import sys
import tracemalloc
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

from jaxrl import ConfigError, StorageError, llm
from jaxrl.core import hardware
from jaxrl.llm.models import checkpoint, hub_tensors
from jaxrl.llm.models.layers import Adapter
from jaxrl.llm.models.source import Source
from tests.helpers import assert_trees_close, assert_trees_equal, read_json, snapshot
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


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_file_is_byte_for_byte_what_safetensors_writes(dtype, tmp_path):
    llm.save_model(tmp_path, llm.load_model(CHECKPOINTS / "qwen2", dtype=dtype))
    arrays = {name: x.astype(dtype) for name, x in tensors(CHECKPOINTS / "qwen2").items()}
    expected = safetensors.numpy.save(arrays, {"format": "pt"})
    assert (tmp_path / "model.safetensors").read_bytes() == expected


@pytest.mark.slow(optimized=False)
def test_the_adapters_of_a_delta_layer_are_saved_merged(tmp_path):
    model = tiny(mixer="gdn").with_lora(KEY, rank=2, alpha=1)
    model = model.replace(adapters=shaken(model.adapters))
    llm.save_model(tmp_path, model)
    assert_trees_close(llm.load_model(tmp_path).params, model.merge_lora().params, atol=1e-6)


def test_the_host_holds_a_few_tensors_at_a_time_and_leaves_no_file_mapped(tmp_path):
    architecture = llm.Architecture(hidden_size=256, mlp_size=1024, num_layers=8)
    model = checkpoint.abstract_model(architecture, "bfloat16")
    model = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), model)
    llm.save_model(tmp_path / "a", model)
    adapter = Adapter(down=np.ones((1, 256)), up=np.ones((1024, 1)), scale=2.0)
    with checkpoint.stored_model(Source(tmp_path / "a"), "float32") as stored:
        tracemalloc.start()
        llm.save_model(tmp_path / "b", stored.replace(adapters=[{"up": adapter}] * 8))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        if (maps := Path("/proc/self/maps")).exists():
            assert str(tmp_path) not in maps.read_text()
    assert peak < 3 * 1024 * 256 * 4  # The model is 32 such matrices.
    assert (tensors(tmp_path / "b")["model.layers.7.mlp.up_proj.weight"] == 3).all()


def as_one_of_two_processes(index, folder):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model"))
    sizes, read = [], checkpoint.StoredWeight.__getitem__

    def counted(weight, index):
        part = read(weight, index)
        sizes.append(part.size if part.ndim == 2 else 0)  # Both hold a whole bias.
        return part

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoint.StoredWeight, "__getitem__", counted)
        model = llm.load_model(f"{folder}/llama-patterns", mesh=mesh)
    whole = llm.load_model(f"{folder}/llama-patterns")
    assert 2 * sum(sizes) == sum(x.size for x in jax.tree.leaves(whole) if x.ndim == 2)
    llm.save_model(f"{folder}/merged", model)
    assert_trees_close(llm.load_model(f"{folder}/merged").params, whole.params, atol=1e-6)
    with pytest.raises(StorageError, match=["already exists", "first process"][index]):
        llm.save_model(f"{folder}/merged", model)
    apart = llm.load_adapters(f"{folder}/llama-patterns", mesh=mesh)
    llm.save_model(f"{folder}/merged_late", apart)
    assert_trees_close(llm.load_model(f"{folder}/merged_late").params, whole.params, atol=1e-6)
    plain = llm.load_model(CHECKPOINTS / "llama", mesh=mesh).replace(adapters=apart.adapters)
    llm.save_adapters(f"{folder}/adapters", plain, base=CHECKPOINTS / "llama")
    assert llm.load_adapters(f"{folder}/adapters").adapters

    held = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(model))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hardware, "usable_memory", lambda: held)
        llm.load_model(f"{folder}/merged", mesh=mesh)
        patch.setattr(hardware, "usable_memory", lambda: held - 1)
        with pytest.raises(ConfigError, match="of each device"):
            llm.load_model(f"{folder}/merged", mesh=mesh)


@pytest.mark.slow
def test_two_processes_each_read_their_half_and_save_one_folder(tmp_path):
    adapter = shutil.copytree(CHECKPOINTS / "adapters/llama-patterns", tmp_path / "llama-patterns")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(CHECKPOINTS / "llama"))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    script = f"""
import jax, sys
jax.config.update("jax_num_cpu_devices", 2)
options = dict(coordinator_bind_address={address!r}, cluster_detection_method="deactivate")
jax.distributed.initialize({address!r}, 2, index := int(sys.argv[1]), **options)
from {__name__} import as_one_of_two_processes
as_one_of_two_processes(index, {str(tmp_path)!r})
"""
    processes = [subprocess.Popen([sys.executable, "-c", script, index]) for index in "01"]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


def test_saving_overwrites_nothing_and_leaves_nothing_if_it_fails(tmp_path, monkeypatch):
    llm.save_model(tmp_path / "a", tiny())
    before = snapshot(tmp_path)
    with pytest.raises(StorageError, match="already exists"):
        llm.save_model(tmp_path / "a", tiny(causal=False))
    with pytest.raises(ConfigError, match="batch of models"):
        llm.save_model(tmp_path / "b", jax.tree.map(lambda x: np.asarray(x)[None], tiny()))

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(hub_tensors, "write_tensors", full_disk)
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
