"""The weights that a fine-tuned run starts from: in their source, and in the run's own copy."""

import functools
import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.core import Policy, Record, StorageError, archive, files, static, trees
from jaxrl.storage.checkpoints import Checkpoints
from jaxrl.storage.progress import Progress

FOLDER = "init_from"


class FirstWeights(Record):
    """What one run of a source hands on."""

    policy: Policy
    arrays: dict[str, Any] | None = None
    """The learned arrays of its state, unless only the policy is taken."""
    options: dict[str, Any] = static(default_factory=dict)
    """Its algorithm's, by dotted name, if there are `arrays`."""

    @property
    def taken(self) -> dict[str, Any]:
        """The arrays that a new run reads."""
        return trees.named_leaves(self.policy) if self.arrays is None else self.arrays

    @functools.cached_property
    def sha256(self) -> str:
        """The hash of those."""
        digest = hashlib.sha256()
        for name, value in sorted(self.taken.items()):
            array = np.asarray(value)
            digest.update(f"{name} {array.dtype}{array.shape}".encode() + array.tobytes())
        return digest.hexdigest()


def keep(workdir: Path, weights: FirstWeights) -> None:
    """Copies them into a run directory, so that it does not depend on its source."""
    if kept(workdir, weights.sha256) is None:
        archive.save(workdir / FOLDER / f"{weights.sha256}.npz", weights)


def kept(workdir: Path, sha256: str) -> FirstWeights | None:
    """That copy, if it is there and whole."""
    try:
        found = archive.load(workdir / FOLDER / f"{sha256}.npz")
    except StorageError:
        return None
    return found if isinstance(found, FirstWeights) and found.sha256 == sha256 else None


def read_checkpoint(
    checkpoints: Checkpoints, progress: Progress, names: Iterable[str]
) -> dict[str, np.ndarray]:
    """Those of a batch's state that it has. Its replay, which may be huge, is not loaded."""
    import tensorstore  # Late, as Orbax is.

    folder, arrays = checkpoints.directory / str(progress.iteration) / "state", {}
    for name in names:
        if (path := folder / f"state.{name}".rstrip(".").replace("/", ":")).is_dir():
            spec = {"driver": "zarr", "kvstore": {"driver": "file", "path": str(path)}}
            try:
                arrays[name] = tensorstore.open(spec, read=True).result().read().result()
            except ValueError as error:
                raise StorageError(f"Could not read {path}: {error}") from error
    if files.checksum(folder.parent / "progress.json") is None:  # Missing chunks read as zeros.
        raise StorageError(f"{folder.parent} was replaced while it was read. Try again.")
    return arrays
