"""The names that transformers gives to weights, and the safetensors files that hold them."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.core import StorageError, files
from jaxrl.llm.models.source import Source, extra

FLOATS = ("F64", "F32", "F16", "BF16")
EMBEDDING, HEAD = "model.embed_tokens", "lm_head"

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


def write_tensors(path: Path, tensors: Mapping[str, Any], dtype: Any) -> None:
    """Into a folder that `new_folder` gave."""
    arrays = {name: np.ascontiguousarray(x, dtype) for name, x in tensors.items()}
    extra("safetensors.numpy").save_file(arrays, path, {"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors lets only the owner read it.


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
        except extra("safetensors").SafetensorError as error:
            raise OSError(str(error)) from error
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
