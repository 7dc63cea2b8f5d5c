"""Loads and saves models in the layout of the Hugging Face hub."""

import contextlib
import json
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrl.core import ConfigError, StorageError, files, hardware, trees
from jaxrl.llm.models import hub_config, hub_tensors, sharding
from jaxrl.llm.models.architecture import Architecture, describe_weights
from jaxrl.llm.models.decoder import Decoder, checked_precision, draw_weights
from jaxrl.llm.models.hub_tensors import EMBEDDING, FLOATS, HEAD, hub_name
from jaxrl.llm.models.peft_adapter import PeftAdapter
from jaxrl.llm.models.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, WEIGHT_FILES, Source
from jaxrl.llm.models.tokenizer import Tokenizer

_WEIGHTS, _INDEX = WEIGHT_FILES
_LARGEST_FILE = 5_000_000_000


def load_model(
    name: files.PathLike,
    *,
    dtype: Any = "float32",
    mesh: Mesh | None = None,
    revision: str | None = None,
    base: files.PathLike | None = None,
) -> Decoder:
    """The model in a folder, or of this name on the hub. It runs none of the checkpoint's code.

    A PEFT adapter is merged into the base that it names, or into `base` if that has moved. With a
    mesh, each weight goes straight to its devices.
    """
    dtype = checked_precision(dtype)
    mesh = None if mesh is None else sharding.checked_mesh(mesh)
    return read_model(Source(name, revision, base=base), dtype, mesh)


def read_model(source: Source, dtype: Any, mesh: Mesh | None, merge_blocks: bool = True) -> Decoder:
    """That of a checkpoint. Without `merge_blocks`, it lacks the adapters of its blocks."""
    architecture = read_architecture(source)
    shapes = _shapes(architecture)
    _check_memory(source, shapes, dtype, mesh)
    axes = {path: x.axes for path, x in jax.tree.leaves_with_path(describe_weights(architecture))}

    with reading_weights(source, merge_blocks) as read:

        def place(path: Any, _: Any) -> Any:
            # A delta layer keeps its own weights in float32.
            array = read(hub_name(path)).astype(dtype if path in axes else np.float32)
            devices = mesh and sharding.sharding(mesh, array.shape, axes.get(path, ()))
            return jax.device_put(array, devices)

        params = jax.tree.map_with_path(place, shapes)
    return Decoder(params=params, architecture=architecture, dtype=dtype, mesh=mesh)


@contextlib.contextmanager
def reading_weights(source: Source, merge_blocks: bool = True) -> Iterator[Callable[[str], Any]]:
    """A function from the name of a tensor to its value, with any adapter merged in."""
    base, adapter = source.base or source, read_adapter(source)
    architecture = read_architecture(base)
    aliases = {f"{HEAD}.weight": f"{EMBEDDING}.weight"} if architecture.tie_embeddings else {}
    with _tensors(base) as holders:
        _check_tensors(base, holders, _shapes(architecture))

        def read(name: str) -> Any:
            module = name.removesuffix(".weight")
            if adapter is None or (array := adapter.replacement(name)) is None:
                array = _read(holders, aliases.get(name, name))
            is_merged = merge_blocks or module in (EMBEDDING, HEAD)
            if adapter and is_merged and module in adapter.modules:
                low_rank = adapter.low_rank(module)
                return array.astype(np.float32) + low_rank.scale * (low_rank.up @ low_rank.down)
            return array

        yield read


def read_architecture(source: Source) -> Architecture:
    """That of a checkpoint, without its weights."""
    if adapter := read_adapter(source):
        return adapter.architecture
    try:
        return hub_config.read_architecture(source.read_json("config.json", required=True))
    except ConfigError as error:
        raise ConfigError(f"In config.json of {source.name}: {error}") from error


def read_adapter(source: Source) -> PeftAdapter | None:
    """None if the checkpoint is a whole model."""
    return PeftAdapter(source, read_architecture(source.base)) if source.base else None


def checksum(source: Source) -> str:
    """Of the files that decide what a checkpoint computes from tokens."""
    sums = [*map(source.checksum, ("config.json", "tokenizer.json", *weight_files(source)))]
    return f"{zlib.crc32(repr(sums).encode()):08x}"


def save_model(folder: files.PathLike, model: Decoder, tokenizer: Tokenizer | None = None) -> None:
    """Writes a new folder, whole or not at all, with any adapters merged in."""
    check_single(model)
    params = model.merge_lora().params
    dtype = jnp.result_type(*jax.tree.leaves(params))
    tensors = {hub_name(path): x for path, x in jax.tree.leaves_with_path(params)}
    config = hub_config.write_architecture(model.architecture) | {"torch_dtype": dtype.name}
    # Left out, these would take a family's defaults, which are other tokens.
    config |= {"bos_token_id": None, "eos_token_id": None}
    texts = {}
    if tokenizer is not None:
        config |= tokenizer.token_ids()
        texts = tokenizer.files
    texts = texts | {"config.json": json.dumps(config, indent=2)}
    with hub_tensors.new_folder(folder, texts) as staging:
        _write_tensors(staging, tensors, dtype)


def check_single(model: Decoder) -> None:
    """Refuses the weights of several models, as `vmap` gives them."""
    if model.params["embedding"].ndim != 2:
        raise ConfigError("This is a batch of models. Save one of them at a time.")


def _shapes(architecture: Architecture) -> Any:
    return jax.eval_shape(lambda: draw_weights(jax.random.key(0), architecture))


def _check_memory(source: Source, shapes: Any, dtype: str, mesh: Mesh | None) -> None:
    needed = trees.size_in_bytes(shapes) * jnp.dtype(dtype).itemsize // 4
    available = hardware.usable_memory() * (mesh.size if mesh else 1)
    if needed > available:
        raise ConfigError(
            f"In {dtype}, {source.name} takes {needed / 1e9:,.1f} GB, and there are "
            f"{available / 1e9:,.1f}. Use bfloat16, a mesh of more devices or a smaller model."
        )


def weight_files(source: Source) -> list[str]:
    """The one or the shards, and the two files of any adapter."""
    if source.base:
        return [*weight_files(source.base), ADAPTER_CONFIG, ADAPTER_WEIGHTS]
    if source.find(_WEIGHTS, surely=not source.find(_INDEX)):
        return [_WEIGHTS]
    index = source.read_json(_INDEX).get("weight_map")
    if not isinstance(index, dict):
        raise StorageError(
            f"{source.name} has neither {_WEIGHTS} nor an index of its shards. Weights in "
            ".bin or .pt files are pickles, which jaxrl never opens: convert them to safetensors."
        )
    names = sorted(set(map(str, index.values())))
    if elsewhere := [name for name in names if Path(name).name != name]:
        raise StorageError(f"{_INDEX} of {source.name} names {elsewhere[0]}, outside its folder.")
    return names


@contextlib.contextmanager
def _tensors(source: Source) -> Iterator[dict[str, Any]]:
    """The open file that holds each tensor."""
    holders = dict[str, Any]()
    with contextlib.ExitStack() as stack:
        for name in weight_files(source):
            file = stack.enter_context(hub_tensors.open_tensors(source, name))
            holders |= dict.fromkeys(file.keys(), file)
        yield holders


def _read(holders: dict[str, Any], name: str) -> Any:
    return holders[name].get_tensor(name)


def _check_tensors(source: Source, holders: dict[str, Any], shapes: Any) -> None:
    expected = {hub_name(path): list(x.shape) for path, x in jax.tree.leaves_with_path(shapes)}
    for name, shape in expected.items():
        if name not in holders:
            raise StorageError(f"{source.name} lacks the tensor {name}.")
        found = holders[name].get_slice(name)
        if found.get_shape() != shape or found.get_dtype() not in FLOATS:
            raise StorageError(
                f"{name} of {source.name} is {found.get_dtype()} {found.get_shape()}, but its "
                f"config.json implies unquantised floats {shape}."
            )
    for name in sorted(holders.keys() - expected.keys()):
        is_tied_head = name == "lm_head.weight" and np.array_equal(
            _read(holders, name), _read(holders, "model.embed_tokens.weight")
        )
        if not (is_tied_head or name.endswith("rotary_emb.inv_freq")):
            raise StorageError(f"{source.name} has a tensor {name} that its config.json does not.")


def _write_tensors(folder: Path, tensors: dict[str, jax.Array], dtype: Any) -> None:
    sizes = {name: x.size * dtype.itemsize for name, x in tensors.items()}
    shards: list[list[str]] = []
    for name, size in sizes.items():
        if not shards or sum(map(sizes.__getitem__, shards[-1])) + size > _LARGEST_FILE:
            shards.append([])
        shards[-1].append(name)
    index: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else _WEIGHTS
        hub_tensors.write_tensors(folder / file, {name: tensors[name] for name in shard}, dtype)
        index |= dict.fromkeys(shard, file)
    if shards[1:]:
        content = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": index}
        (folder / _INDEX).write_text(json.dumps(content, indent=2), encoding="utf-8")
