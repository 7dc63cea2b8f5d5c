"""The names that transformers gives to weights, and the safetensors files that hold them."""

import contextlib
import json
import math
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from jaxrl.core import StorageError, files, lockstep
from jaxrl.llm.models.source import Source, extra

FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
EMBEDDING, HEAD = "model.embed_tokens", "lm_head"

_METADATA = "__metadata__"
_HUB_NAMES = {
    "embedding": EMBEDDING,
    "final_norm": "model.norm",
    "head": HEAD,
    "mixer_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "output": "self_attn.o_proj",
    **{name: f"self_attn.{name}_proj" for name in "qkv"},
    **{name: f"self_attn.{name}" for name in ("q_norm", "k_norm")},
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}


def hub_name(path: Any) -> str:
    """From the tree path of ("layers", 3, "q_bias") to "model.layers.3.self_attn.q_proj.bias"."""
    keys = [str(getattr(x, "key", getattr(x, "idx", None))) for x in path]
    prefix = ["model", *keys[:2]] if keys[0] == "layers" else []
    if "mixer" in keys:
        return ".".join(prefix + keys[2:])
    kind = "bias" if keys[-1].endswith("_bias") else "weight"
    return ".".join([*prefix, _HUB_NAMES[keys[-1].removesuffix("_bias")], kind])


def module_name(layer: int, name: str) -> str:
    """From 3 and "q" to "model.layers.3.self_attn.q_proj"."""
    return f"model.layers.{layer}.{_HUB_NAMES[name]}"


def open_tensors(source: Source, name: str) -> Any:
    """A file whose tensors are read when they are asked for."""
    safetensors = extra("safetensors")
    try:
        return safetensors.safe_open(source.require(name), "numpy")
    except (safetensors.SafetensorError, OSError) as error:
        raise StorageError(
            f"{name} of {source.name} is damaged, incomplete or a Git LFS pointer: {error}."
        ) from error


class StoredTensor:
    """One in a safetensors file. It is mapped anew for each use, so none of it stays in memory."""

    def __init__(self, file: Any, start: int, entry: dict[str, Any]) -> None:
        self.shape, self.kind = tuple(entry["shape"]), entry["dtype"]
        self._file, self._offset = file, start + entry["data_offsets"][0]

    def mapped(self) -> np.ndarray:
        """A view of floats, of which only the pages that are used are read."""
        dtype = jnp.dtype(FLOATS[self.kind])
        return np.asarray(np.memmap(self._file, dtype, "r", self._offset, self.shape))


@contextlib.contextmanager
def stored_tensors(source: Source, name: str) -> Iterator[dict[str, StoredTensor]]:
    """Those of a file, whose header safetensors has checked."""
    open_tensors(source, name)
    with source.require(name).open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop(_METADATA, None)
        yield {key: StoredTensor(file, file.tell(), entry) for key, entry in header.items()}


def write_tensors(
    path: Path, shapes: Mapping[str, tuple[int, ...]], dtype: Any, arrays: Iterable[Any]
) -> None:
    """Takes one array for each shape, and holds one at a time. safetensors would want them all."""
    dtype, end = jnp.dtype(dtype), 0
    kind = next(kind for kind, name in FLOATS.items() if name == dtype.name)
    header: dict[str, Any] = {_METADATA: {"format": "pt"}}
    for name, shape in shapes.items():
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        arrays = iter(arrays)
        for _ in shapes:
            file.write(np.ascontiguousarray(next(arrays), dtype).view(np.uint8).data)


def fetched(x: Any) -> Any:
    """A device's array on the host. If it spans processes, all of them must ask together."""
    if not isinstance(x, jax.Array):
        return x
    # JAX keeps the host's copy for as long as the array lives, so this asks a passing alias.
    shards = [shard.data for shard in x.addressable_shards]
    return lockstep.to_host(jax.make_array_from_single_device_arrays(x.shape, x.sharding, shards))


def write_once(tree: Any, write: Callable[[], None], fetches: Iterable[Any] = ()) -> None:
    """If the tree spans processes, the first writes, and all take part in its `fetches`."""
    if not any(map(lockstep.is_spread, jax.tree.leaves(tree))):
        return write()
    is_written = False
    try:
        if jax.process_index() == 0:
            write()
            is_written = True
    finally:
        for _ in fetches:
            pass
        is_written = bool(multihost_utils.broadcast_one_to_all(np.int32(is_written)))
    if not is_written:
        raise StorageError("The first process could not write the folder. Its error says why.")


@contextlib.contextmanager
def new_folder(name: files.PathLike, texts: Mapping[str, str]) -> Iterator[Path]:
    """One with these files, which takes the name only once the block has completed it."""
    folder = Path(name).expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise StorageError(f"{folder} already exists. Name a new or an empty folder.")
    with files.writing(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(files.PARTIAL_SUFFIX, folder.name, folder.parent))
        try:
            (staging := scratch / "model").mkdir()  # Unlike `scratch`, it has usual permissions.
            for file, text in texts.items():
                (staging / file).write_text(text, encoding="utf-8", newline="")
            yield staging
            for path in staging.iterdir():
                files.flush(path)
            staging.replace(folder)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
