"""Loads and saves models in the layout of the Hugging Face hub."""

import contextlib
import dataclasses
import functools
import json
import math
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxrl.core import ConfigError, StorageError, files, hardware
from jaxrl.llm.models import hub_config, hub_tensors, sharding
from jaxrl.llm.models.architecture import Architecture, describe_weights, is_in_delta_layer
from jaxrl.llm.models.decoder import Decoder, checked_precision
from jaxrl.llm.models.hub_tensors import EMBEDDING, FLOATS, HEAD, StoredTensor, fetched, hub_name
from jaxrl.llm.models.layers import Adapter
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
    mesh, a process reads only the parts of each weight that its own devices hold.
    """
    dtype = checked_precision(dtype)
    mesh = None if mesh is None else sharding.checked_mesh(mesh)
    return read_model(Source(name, revision, base=base), dtype, mesh)


def read_model(source: Source, dtype: Any, mesh: Mesh | None, merge_blocks: bool = True) -> Decoder:
    """That of a checkpoint. Without `merge_blocks`, it lacks the adapters of its blocks."""
    abstract = abstract_model(read_architecture(source), dtype, mesh)
    _check_memory(source, abstract)
    with stored_model(source, dtype, merge_blocks) as stored:
        return abstract.replace(params=jax.tree.map(_placed, stored.params, abstract.params))


def abstract_model(architecture: Architecture, dtype: Any, mesh: Mesh | None = None) -> Decoder:
    """With the shapes, dtypes and shardings that its weights have once they are read."""
    shapes = describe_weights(architecture)

    def abstract(path: Any, x: Any, devices: Any = None) -> Any:
        kept_as = "float32" if is_in_delta_layer(path) else dtype
        return jax.ShapeDtypeStruct(x.shape, jnp.dtype(kept_as), sharding=devices)

    shardings = [sharding.of_weights(mesh, architecture, shapes)] if mesh else []
    params = jax.tree.map_with_path(abstract, shapes, *shardings)
    return Decoder(params=params, architecture=architecture, dtype=dtype, mesh=mesh)


@dataclasses.dataclass(frozen=True)
class StoredWeight:
    """A weight that is still in its files. Indexing it with slices reads that part."""

    shape: tuple[int, ...]
    dtype: Any
    read: Callable[[tuple[slice, ...]], Any]

    def __getitem__(self, index: Any) -> np.ndarray:
        index = (slice(None),) * len(self.shape) if index is ... else index
        return np.array(self.read(index), self.dtype, order="C")


@contextlib.contextmanager
def stored_model(source: Source, dtype: Any, merge_blocks: bool = True) -> Iterator[Decoder]:
    """A model of `StoredWeight`s, with any adapter merged in. `save_model` takes it."""
    base, adapter = source.base or source, read_adapter(source)
    architecture = read_architecture(base)
    aliases = {f"{HEAD}.weight": f"{EMBEDDING}.weight"} if architecture.tie_embeddings else {}
    with contextlib.ExitStack() as stack:
        tensors = dict[str, StoredTensor]()
        for file in weight_files(base):
            tensors |= stack.enter_context(hub_tensors.stored_tensors(base, file))
        model = abstract_model(architecture, dtype)
        _check_tensors(base, tensors, model.params)

        def read(name: str, index: tuple[slice, ...]) -> Any:
            module = name.removesuffix(".weight")
            if adapter is None or (array := adapter.replacement(name)) is None:
                array = tensors[aliases.get(name, name)].mapped()
            is_merged = merge_blocks or module in (EMBEDDING, HEAD)
            if adapter and is_merged and module in adapter.modules:
                whole = adapter.low_rank(module)
                part = whole.replace(up=whole.up[index[0]], down=whole.down[:, index[1]])
                return _merged(array[index], part)
            return array[index]

        def stored(path: Any, x: Any) -> StoredWeight:
            return StoredWeight(x.shape, x.dtype, functools.partial(read, hub_name(path)))

        model = abstract_model(adapter.architecture, dtype) if adapter else model
        yield model.replace(params=jax.tree.map_with_path(stored, model.params))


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
    weights = dict(sorted((hub_name(k), x) for k, x in jax.tree.leaves_with_path(model.params)))
    adapters = _named_adapters(model)
    dtype = jnp.result_type(*{x.dtype for x in weights.values()}, *["float32"] * bool(adapters))
    config = hub_config.write_architecture(model.architecture) | {"torch_dtype": dtype.name}
    # Left out, these would take a family's defaults, which are other tokens.
    config |= {"bos_token_id": None, "eos_token_id": None}
    texts = {}
    if tokenizer is not None:
        config |= tokenizer.token_ids()
        texts = tokenizer.files
    texts = texts | {"config.json": json.dumps(config, indent=2)}
    fetches = map(fetched, weights.values())

    def tensor(name: str) -> Any:
        array = next(fetches)[...]
        return _merged(array, adapters[name]) if name in adapters else array

    def write() -> None:
        shapes = {name: x.shape for name, x in weights.items()}
        with hub_tensors.new_folder(folder, texts) as staging:
            _write_tensors(staging, shapes, dtype, tensor)

    hub_tensors.write_once(model, write, fetches)


def check_single(model: Decoder) -> None:
    """Refuses the weights of several models, as `vmap` gives them."""
    if len(model.params["embedding"].shape) != 2 or any(
        x.ndim != 2 for x in jax.tree.leaves(model.adapters)
    ):
        raise ConfigError("This is a batch of models. Save one of them at a time.")


def _named_adapters(model: Decoder) -> dict[str, Adapter]:
    """On the host, by the names of their tensors."""
    named = {}
    for index, layer in enumerate(jax.tree.map(fetched, model.adapters or [])):
        for name, x in layer.items():
            if name in model.params["layers"][index]:
                named[f"{hub_tensors.module_name(index, name)}.weight"] = x
            else:  # Flax's matrices are [inputs, outputs].
                turned = x.replace(down=x.up.T, up=x.down.T)
                named[f"model.layers.{index}.mixer.{name}.kernel"] = turned
    return named


def _merged(matrix: Any, adapter: Adapter) -> np.ndarray:
    """`Adapter.added_to` on the host."""
    merged = np.matmul(adapter.up, adapter.down, dtype=np.float32)
    merged *= adapter.scale
    merged += matrix.astype(np.float32, copy=False)
    return np.asarray(merged)


def _placed(weight: StoredWeight, wanted: Any) -> Any:
    """It waits for the transfer, so that the host holds one weight at a time."""
    if wanted.sharding is None:
        return jax.device_put(weight[...]).block_until_ready()
    indices = wanted.sharding.addressable_devices_indices_map(weight.shape).values()
    parts = {key: weight[index] for key, index in {repr(x): x for x in indices}.items()}

    def part(index: Any) -> np.ndarray:
        return parts[repr(index)]

    return jax.make_array_from_callback(weight.shape, wanted.sharding, part).block_until_ready()


def _check_memory(source: Source, abstract: Decoder) -> None:
    needed = sum(
        math.prod(x.sharding.shard_shape(x.shape) if x.sharding else x.shape) * x.dtype.itemsize
        for x in jax.tree.leaves(abstract.params)
    )
    if needed > (available := hardware.usable_memory()):
        raise ConfigError(
            f"In {abstract.dtype}, {source.name} takes {needed / 1e9:,.1f} GB"
            f"{' of each device' if abstract.mesh else ''}, and there are {available / 1e9:,.1f}. "
            "Use bfloat16, a mesh of more devices or a smaller model."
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


def _check_tensors(source: Source, tensors: dict[str, StoredTensor], shapes: Any) -> None:
    expected = {hub_name(path): x.shape for path, x in jax.tree.leaves_with_path(shapes)}
    for name, shape in expected.items():
        if (found := tensors.get(name)) is None:
            raise StorageError(f"{source.name} lacks the tensor {name}.")
        if found.shape != shape or found.kind not in FLOATS:
            raise StorageError(
                f"{name} of {source.name} is {found.kind} {list(found.shape)}, but its "
                f"config.json implies unquantised floats {list(shape)}."
            )
    table = tensors[f"{EMBEDDING}.weight"]
    for name in sorted(tensors.keys() - expected.keys()):
        found = tensors[name]
        is_head = name == f"{HEAD}.weight" and found.kind in FLOATS and found.shape == table.shape
        is_tied_head = is_head and np.array_equal(found.mapped(), table.mapped())
        if not (is_tied_head or name.endswith("rotary_emb.inv_freq")):
            raise StorageError(f"{source.name} has a tensor {name} that its config.json does not.")


def _write_tensors(
    folder: Path, shapes: dict[str, tuple[int, ...]], dtype: Any, tensor: Callable[[str], Any]
) -> None:
    """It asks for the tensors in the order of `shapes`."""
    sizes = {name: math.prod(shape) * dtype.itemsize for name, shape in shapes.items()}
    shards: list[list[str]] = []
    for name, size in sizes.items():
        if not shards or sum(map(sizes.__getitem__, shards[-1])) + size > _LARGEST_FILE:
            shards.append([])
        shards[-1].append(name)
    index: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else _WEIGHTS
        held = {name: shapes[name] for name in shard}
        hub_tensors.write_tensors(folder / file, held, dtype, map(tensor, shard))
        index |= dict.fromkeys(shard, file)
    if shards[1:]:
        content = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": index}
        (folder / _INDEX).write_text(json.dumps(content, indent=2), encoding="utf-8")
