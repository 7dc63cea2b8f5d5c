"""The checkpoint that training starts from, read once for all runs."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxrl.core.errors import ConfigError
from jaxrl.llm.models import checkpoint, sharding
from jaxrl.llm.models.decoder import Decoder
from jaxrl.llm.models.source import Source
from jaxrl.llm.models.tokenizer import read_tokenizer, tokenizer_files

_Name = tuple[str, str | None]
# For each sweep under way: the commits that its directory recorded, and the sources that it uses.
_sweeps: dict[object, tuple[dict[_Name, str], dict[_Name, Source]]] = {}


class Start:
    """Its small files are read at once, and its weights when they are first needed."""

    def __init__(self, source: Source, checksum: str | None) -> None:
        source.check_unchanged()
        self._source, self._checksum = source, checksum
        self.architecture = checkpoint.read_architecture(self._source)
        self.tokenizer = read_tokenizer(self._source)
        self.address = *self._source.address, checksum
        self._loaded: dict[Any, Decoder] = {}

    def check_content(self) -> None:
        """Refuses files that are not those of the checksum."""
        self._source.check_unchanged()
        if self._checksum and self._checksum != (found := checkpoint.checksum(self._source)):
            raise ConfigError(
                f"{self._source.name} has changed: its checksum is {found}, and "
                f"model_checksum={self._checksum}. Restore it, or name its earlier revision."
            )

    def model(self, dtype: str, mesh: Mesh | None) -> Decoder:
        """That of the checksum."""
        if (dtype, mesh) not in self._loaded:
            self.check_content()
            with jax.core.eval_context():  # Real arrays, even if the caller is being traced.
                self._loaded = {(dtype, mesh): checkpoint.read_model(self._source, dtype, mesh)}
        return self._loaded[dtype, mesh]


_opened = functools.lru_cache(maxsize=2)(Start)
_on_hub = functools.lru_cache(maxsize=8)(Source)


def open_start(name: str, revision: str | None, checksum: str | None) -> Start:
    """The same one for every way to name the same files."""
    return _opened(_source(name, revision), checksum)


@contextlib.contextmanager
def following(recorded: Sequence[Mapping[str, Any]]) -> Iterator[None]:
    """Within it a name keeps one meaning, which on the hub is any commit recorded for it."""
    commits = {(x["name"], x["revision"]): x["commit"] for x in recorded if x.get("commit")}
    _sweeps[token := object()] = commits, {}
    try:
        yield
    finally:
        del _sweeps[token]


def describe_source(option: str, name: str, revision: str | None = None) -> dict[str, Any]:
    """The checkpoint that an option names, for `Algorithm.sources`."""
    source = _source(name, revision)
    checkpoint.read_architecture(source)  # It may refuse before the weights are fetched.
    names = sorted({"config.json", *tokenizer_files(source), *checkpoint.weight_files(source)})
    return {
        "option": option,
        "name": name,
        "revision": revision,
        "commit": source.address[1],
        "files": {file: f"{source.checksum(file):08x}" for file in names},
    }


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
    for commits, sources in list(_sweeps.values())[-1:]:
        if (name, revision) not in sources:
            source = Source(name, commits.get((name, revision), revision))
            sources[name, revision] = sources.setdefault(source.address, source)
        return sources[name, revision]
    return Source(name) if Path(name).expanduser().is_dir() else _on_hub(name, revision)
