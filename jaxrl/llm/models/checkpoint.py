"""Loads and saves models in the layout of the Hugging Face hub."""

import contextlib
import json
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrl.core import ConfigError, StorageError, files, hardware, trees
from jaxrl.llm.models import hub_config, sharding
from jaxrl.llm.models.architecture import Architecture, describe_weights
from jaxrl.llm.models.decoder import Decoder, checked_precision, draw_weights
from jaxrl.llm.models.source import Source, extra
from jaxrl.llm.models.tokenizer import Tokenizer

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_LARGEST_FILE = 5_000_000_000
_FLOATS = ("F64", "F32", "F16", "BF16")
_HUB_NAMES = {
    "embedding": "model.embed_tokens",
    "final_norm": "model.norm",
    "head": "lm_head",
    "mixer_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "output": "self_attn.o_proj",
    **{name: f"self_attn.{name}_proj" for name in "qkv"},
    **{name: f"self_attn.{name}" for name in ("q_norm", "k_norm")},
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}


def load_model(
    name: files.PathLike,
    *,
    dtype: Any = "float32",
    mesh: Mesh | None = None,
    revision: str | None = None,
) -> Decoder:
    """The model in a folder, or of this name on the hub. It runs none of the checkpoint's code.

    With a mesh, each weight goes straight to its devices.
    """
    dtype = checked_precision(dtype)
    mesh = None if mesh is None else sharding.checked_mesh(mesh)
    return read_model(Source(name, revision), dtype, mesh)


def read_model(source: Source, dtype: Any, mesh: Mesh | None) -> Decoder:
    """That of a checkpoint."""
    architecture = read_architecture(source)
    shapes = jax.eval_shape(lambda: draw_weights(jax.random.key(0), architecture))
    _check_memory(source, shapes, dtype, mesh)
    axes = {path: x.axes for path, x in jax.tree.leaves_with_path(describe_weights(architecture))}

    with _tensors(source) as holders:
        _check_tensors(source, holders, shapes)

        def read(path: Any, _: Any) -> Any:
            # A delta layer keeps its own weights in float32.
            array = _read(holders, _hub_name(path)).astype(dtype if path in axes else np.float32)
            place = mesh and sharding.sharding(mesh, array.shape, axes.get(path, ()))
            return jax.device_put(array, place)

        params = jax.tree.map_with_path(read, shapes)
    return Decoder(params=params, architecture=architecture, dtype=dtype, mesh=mesh)


def read_architecture(source: Source) -> Architecture:
    """That of a checkpoint, without its weights."""
    try:
        return hub_config.read_architecture(source.read_json("config.json", required=True))
    except ConfigError as error:
        raise ConfigError(f"In config.json of {source.name}: {error}") from error


def checksum(source: Source) -> str:
    """Of the files that decide what a checkpoint computes from tokens."""
    sums = [*map(source.checksum, ("config.json", "tokenizer.json", *weight_files(source)))]
    return f"{zlib.crc32(repr(sums).encode()):08x}"


def save_model(folder: files.PathLike, model: Decoder, tokenizer: Tokenizer | None = None) -> None:
    """Writes a new folder, whole or not at all, with any adapters merged in."""
    folder = Path(folder).expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise StorageError(f"{folder} already exists. Name a new or an empty folder.")
    if model.params["embedding"].ndim != 2:
        raise ConfigError("This is a batch of models. Save one of them at a time.")
    params = model.merge_lora().params
    dtype = jnp.result_type(*jax.tree.leaves(params))
    tensors = {_hub_name(path): x for path, x in jax.tree.leaves_with_path(params)}
    config = hub_config.write_architecture(model.architecture) | {"torch_dtype": dtype.name}
    # Left out, these would take a family's defaults, which are other tokens.
    config |= {"bos_token_id": None, "eos_token_id": None}
    texts = {}
    if tokenizer is not None:
        config |= tokenizer.token_ids()
        texts = tokenizer.files
    with _staged(folder) as staging:
        for name, text in (texts | {"config.json": json.dumps(config, indent=2)}).items():
            (staging / name).write_text(text, encoding="utf-8", newline="")
        _write_tensors(staging, tensors, dtype)


def _hub_name(path: Any) -> str:
    """From ("layers", 3, "q_bias") to "model.layers.3.self_attn.q_proj.bias"."""
    keys = [str(getattr(x, "key", getattr(x, "idx", None))) for x in path]
    prefix = ["model", *keys[:2]] if keys[0] == "layers" else []
    if "mixer" in keys:
        return ".".join(prefix + keys[2:])
    kind = "bias" if keys[-1].endswith("_bias") else "weight"
    return ".".join([*prefix, _HUB_NAMES[keys[-1].removesuffix("_bias")], kind])


def _check_memory(source: Source, shapes: Any, dtype: str, mesh: Mesh | None) -> None:
    needed = trees.size_in_bytes(shapes) * jnp.dtype(dtype).itemsize // 4
    available = hardware.usable_memory() * (mesh.size if mesh else 1)
    if needed > available:
        raise ConfigError(
            f"In {dtype}, {source.name} takes {needed / 1e9:,.1f} GB, and there are "
            f"{available / 1e9:,.1f}. Use bfloat16, a mesh of more devices or a smaller model."
        )


def weight_files(source: Source) -> list[str]:
    """The one, or the shards."""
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
    safetensors, holders = extra("safetensors"), dict[str, Any]()
    with contextlib.ExitStack() as stack:
        for name in weight_files(source):
            try:
                file = stack.enter_context(safetensors.safe_open(source.require(name), "numpy"))
            except (safetensors.SafetensorError, OSError) as error:
                raise StorageError(
                    f"{name} of {source.name} is damaged, incomplete or a Git LFS pointer: {error}."
                ) from error
            holders |= dict.fromkeys(file.keys(), file)
        yield holders


def _read(holders: dict[str, Any], name: str) -> Any:
    return holders[name].get_tensor(name)


def _check_tensors(source: Source, holders: dict[str, Any], shapes: Any) -> None:
    expected = {_hub_name(path): list(x.shape) for path, x in jax.tree.leaves_with_path(shapes)}
    for name, shape in expected.items():
        if name not in holders:
            raise StorageError(f"{source.name} lacks the tensor {name}.")
        found = holders[name].get_slice(name)
        if found.get_shape() != shape or found.get_dtype() not in _FLOATS:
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


@contextlib.contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    """A folder that takes the name only once it is complete."""
    with files.writing(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(files.PARTIAL_SUFFIX, folder.name, folder.parent))
        try:
            (scratch / "model").mkdir()  # Unlike `scratch`, it has the usual permissions.
            yield scratch / "model"
            for path in (scratch / "model").iterdir():
                files.flush(path)
            (scratch / "model").replace(folder)
        except extra("safetensors").SafetensorError as error:
            raise OSError(str(error)) from error
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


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
        arrays = {name: np.ascontiguousarray(tensors[name], dtype) for name in shard}
        extra("safetensors.numpy").save_file(arrays, folder / file, {"format": "pt"})
        shutil.copymode(folder / "config.json", folder / file)
        index |= dict.fromkeys(shard, file)
    if shards[1:]:
        content = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": index}
        (folder / _INDEX).write_text(json.dumps(content, indent=2), encoding="utf-8")
