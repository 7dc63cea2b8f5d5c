"""The checkpoint that training starts from, read once for all runs."""

import functools
import math
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxrl.errors import ConfigError
from jaxrl.llm import checkpoint, sharding
from jaxrl.llm.decoder import Decoder
from jaxrl.llm.source import Source
from jaxrl.llm.tokenizer import read_tokenizer


class Start:
    """Its small files are read at once, and its weights when they are first needed."""

    def __init__(self, name: str, revision: str | None, checksum: str | None) -> None:
        self._source, self._checksum = Source(name, revision), checksum
        self.architecture = checkpoint.read_architecture(self._source)
        self.tokenizer = read_tokenizer(self._source)
        self.address = *self._source.address, checksum
        self._loaded: dict[Any, Decoder] = {}

    def model(self, dtype: str, mesh: Mesh | None) -> Decoder:
        """Refuses files that are not those of the checksum."""
        if (dtype, mesh) not in self._loaded:
            if self._checksum not in (None, found := checkpoint.checksum(self._source)):
                raise ConfigError(
                    f"{self._source.name} has changed: its checksum is {found}, and "
                    f"model_checksum={self._checksum}. Restore it, or name its earlier revision."
                )
            with jax.core.eval_context():  # Real arrays, even if the caller is being traced.
                self._loaded = {(dtype, mesh): checkpoint.read_model(self._source, dtype, mesh)}
        return self._loaded[dtype, mesh]


_opened = functools.lru_cache(maxsize=2)(Start)
_on_hub = functools.lru_cache(maxsize=8)(Source)


def open_start(name: str, revision: str | None, checksum: str | None) -> Start:
    """The same one for every way to name the same files."""
    return _opened(*_source(name, revision).address, checksum)


def current_checksum(name: str, revision: str | None) -> str:
    """Of a checkpoint's files as they are now."""
    source = _source(name, revision)
    checkpoint.read_architecture(source)  # It may refuse before the weights are fetched.
    return checkpoint.checksum(source)


def make_mesh(shape: tuple[int, ...] | None) -> Mesh | None:
    """Of the first local devices."""
    if shape is None:
        return None
    devices, needed = jax.local_devices(), math.prod(shape)
    if needed > len(devices):
        raise ConfigError(f"mesh={shape} needs {needed} devices, and there are {len(devices)}.")
    return sharding.checked_mesh(Mesh(np.array(devices[:needed]).reshape(shape), ("data", "model")))


def _source(name: str, revision: str | None) -> Source:
    return Source(name) if Path(name).expanduser().is_dir() else _on_hub(name, revision)
