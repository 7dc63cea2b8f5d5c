"""Open checkpoints, which all who use the same files share.

A checkpoint stays open while something holds it: the sweep under way, a task that is trained on
outside any sweep, or a policy. Its weights are freed with the last of those.
"""

import contextlib
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from jaxrl.core import ConfigError, activity
from jaxrl.llm.cache import derived, forget
from jaxrl.llm.models import checkpoint
from jaxrl.llm.models.decoder import Decoder
from jaxrl.llm.models.source import Source
from jaxrl.llm.models.tokenizer import read_tokenizer, tokenizer_files

_Name = tuple[str, str | None, str | None]  # With a revision, and the commit of an adapter's base.


class Pretrained:
    """Its small files are read at once, and its weights when they are first needed."""

    def __init__(self, source: Source, checksum: str | None) -> None:
        source.check_unchanged()
        self.source, self._checksum = source, checksum
        self.architecture = checkpoint.read_architecture(self.source)
        self.tokenizer = read_tokenizer(self.source)
        self.address = *self.source.address, checksum
        self._loaded: dict[Any, Decoder] = {}

    def check_content(self) -> None:
        """Refuses files that are not those of the checksum."""
        self.source.check_unchanged()
        if self._checksum and self._checksum != (found := checkpoint.checksum(self.source)):
            raise ConfigError(
                f"{self.source.name} has changed: its checksum is {found}, and "
                f"model_checksum={self._checksum}. Restore it, or name its earlier revision."
            )

    def model(self, dtype: str, mesh: Mesh | None) -> Decoder:
        """That of the checksum, which is read once and kept."""
        if (dtype, mesh) not in self._loaded:
            self._loaded = {(dtype, mesh): self.read(dtype, mesh)}
        return self._loaded[dtype, mesh]

    def read(self, dtype: str, mesh: Mesh | None) -> Decoder:
        """The same in new arrays that only the caller holds, and so may train in place."""
        self.check_content()
        # Real arrays, even if the caller is being traced.
        with jax.core.eval_context(), activity.working(f"Loading {self.source.name}"):
            return checkpoint.read_model(self.source, dtype, mesh)

    def shapes(self, dtype: str, mesh: Mesh | None) -> Decoder:
        """The same with abstract weights. It reads none."""
        return checkpoint.abstract_model(self.architecture, dtype, mesh)

    @contextlib.contextmanager
    def for_saving(self, dtype: str) -> Iterator[Decoder]:
        """The same for `save_model`, with no more device memory and no other process's help."""
        for (kept_as, mesh), model in self._loaded.items():
            if kept_as == dtype and not (mesh and mesh.is_multi_process):
                yield model  # It is right even if the files have changed since.
                return
        self.check_content()
        with checkpoint.stored_model(self.source, dtype) as stored:
            yield stored


class _Sweep:
    """The commits that its directory recorded, and what each name has led to."""

    def __init__(self, recorded: Sequence[Mapping[str, Any]]) -> None:
        self.commits = {
            (x["name"], x["revision"]): (x["commit"] or x["revision"], x.get("base_commit"))
            for x in recorded
            if "commit" in x
        }
        self.sources: dict[_Name, Source] = {}


_sweeps: list[_Sweep | None] = [None]  # The last is the one under way.
# These two keep nothing alive.
_in_use = weakref.WeakValueDictionary[tuple[Source, str | None], Pretrained]()
_on_hub = weakref.WeakValueDictionary[_Name, Source]()


def open_pretrained(
    name: str,
    revision: str | None = None,
    checksum: str | None = None,
    holder: Any = None,
    *,
    base_commit: str | None = None,
) -> Pretrained:
    """The same one for every way to name the same files. Outside a sweep, `holder` keeps it.

    `base_commit` takes the place of the revision that a PEFT adapter names for its base.
    """
    holder, source = _sweeps[-1] or holder, open_source(name, revision, base_commit)
    return (_open if holder is None else _open_and_hold)(holder, source, checksum)


@contextlib.contextmanager
def following(recorded: Sequence[Mapping[str, Any]]) -> Iterator[None]:
    """A sweep. Within it a name keeps one meaning, which on the hub is any commit recorded."""
    _sweeps.append(sweep := _Sweep(recorded))
    try:
        yield
    finally:
        _sweeps.remove(sweep)
        forget(sweep)


def describe_source(option: str, name: str, revision: str | None = None) -> dict[str, Any]:
    """The checkpoint that an option names, for `Algorithm.sources`."""
    source = open_source(name, revision)
    checkpoint.read_architecture(source)  # It may refuse before the weights are fetched.
    names = sorted({"config.json", *tokenizer_files(source), *checkpoint.weight_files(source)})
    return {
        "option": option,
        "name": name,
        "revision": revision,
        "commit": source.address[1],
        "files": {file: f"{source.checksum(file):08x}" for file in names},
    } | ({"base": source.base.name, "base_commit": source.base_commit} if source.base else {})


def current_checksum(name: str, revision: str | None) -> str:
    """Of a checkpoint's files as they are now."""
    source = open_source(name, revision)
    checkpoint.read_architecture(source)  # It may refuse before the weights are fetched.
    return checkpoint.checksum(source)


def _open(holder: Any, source: Source, checksum: str | None) -> Pretrained:
    key = source, checksum
    return _in_use.get(key) or _in_use.setdefault(key, Pretrained(source, checksum))


_open_and_hold = derived(_open, most=2)  # A model, and its judge or its opponent.


def open_source(name: str, revision: str | None, base_commit: str | None = None) -> Source:
    """A checkpoint's files. A name on the hub keeps its commit within a run."""
    if (sweep := _sweeps[-1]) is None and Path(name).expanduser().is_dir():
        return Source(name, base_commit=base_commit)
    commits, sources = (sweep.commits, sweep.sources) if sweep else ({}, _on_hub)
    if (source := sources.get(key := (name, revision, base_commit))) is None:
        commit, recorded = commits.get((name, revision), (revision, None))
        source = Source(name, commit, base_commit=base_commit or recorded)
        source = sources[key] = sources.setdefault((*source.address, source.base_commit), source)
    return source
