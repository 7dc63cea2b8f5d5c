"""The checkpoints of one batch: `<iteration>/state` from Orbax, and `<iteration>/progress.json`."""

import dataclasses
import logging
import shutil
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl import files, trees
from jaxrl.errors import StorageError
from jaxrl.runner.program import Carry
from jaxrl.runner.progress import Progress

_KEPT = 2
_logger = logging.getLogger("jaxrl")


class Checkpoints:
    """A checkpoint appears by one rename, and is trusted only if its checksums hold."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def iterations(self) -> list[int]:
        """The checkpoints on disk, whole or not, oldest first."""
        return sorted(int(path.name) for path in self.directory.glob("*") if path.name.isdecimal())

    def latest_progress(self) -> Progress | None:
        """The progress of the newest whole checkpoint."""
        for iteration in reversed(self.iterations()):
            path = self.directory / str(iteration)
            if document := _verified_document(path):
                return Progress(**document["progress"])
            _logger.warning("The checkpoint %s is damaged. Going back to before it.", path)
        return None

    def progress_at(self, iteration: int) -> Progress | None:
        """That of a checkpoint that another process has saved, if it can be seen from here."""
        try:
            path = self.directory / str(iteration) / "progress.json"
            return Progress(**files.read_document(path, "progress")["progress"])
        except StorageError:
            return None

    def save(self, carry: Carry, progress: Progress) -> None:
        """Adds a checkpoint, and only then drops the old ones."""
        path = self.directory / str(progress.iteration)
        partial = self.directory / f"next{files.PARTIAL_SUFFIX}"
        with files.writing(path):
            shutil.rmtree(partial, ignore_errors=True)
            try:
                _save_arrays(partial / "state", carry)
                stored = [file for file in sorted(partial.rglob("*")) if file.is_file()]
                checksums = {
                    file.relative_to(partial).as_posix(): files.checksum(file) for file in stored
                }
                document = {"progress": dataclasses.asdict(progress), "checksums": checksums}
                files.write_document(partial / "progress.json", document)
                shutil.rmtree(path, ignore_errors=True)
                partial.rename(path)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
            # Any later ones were found damaged.
            kept = [found for found in self.iterations() if found <= progress.iteration][-_KEPT:]
            for iteration in set(self.iterations()).difference(kept):
                shutil.rmtree(self.directory / str(iteration))

    def restore(self, iteration: int, abstract: Carry) -> Carry:
        """The saved arrays on the devices that `abstract` names, whichever wrote them."""
        path = self.directory / str(iteration) / "state"
        stored = _array_files().load(path)
        leaves = [
            _restore_leaf(name, stored.get(name), like, path)
            for name, like in _stored_names(abstract).items()
        ]
        carry: Carry = jax.tree.unflatten(jax.tree.structure(abstract), leaves)
        return carry


def _verified_document(path: Path) -> dict[str, Any] | None:
    """A checkpoint's `progress.json`, unless any file is missing or changed."""
    index = path / "progress.json"
    # This raises if the file is there but unreadable, which is no reason to discard a checkpoint.
    if files.checksum(index) is None:
        return None
    try:
        document = files.read_document(index, "progress", "checksums")
    except StorageError:
        return None
    is_whole = all(
        files.checksum(path / name) == crc for name, crc in document["checksums"].items()
    )
    return document if is_whole else None


def _stored_names(carry: Carry) -> dict[str, Any]:
    # Orbax would read a slash as a directory.
    return {name.replace("/", ":"): leaf for name, leaf in trees.named_leaves(carry).items()}


def _is_key(leaf: Any) -> bool:
    return bool(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def _array_files() -> Any:
    from jaxrl.runner import array_files  # Late: runs without a directory need not wait for Orbax.

    return array_files


def _save_arrays(path: Path, carry: Carry) -> None:
    # As NumPy arrays, so that no device layout is stored. Orbax refuses empty ones.
    arrays = {
        name: np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
        for name, leaf in _stored_names(carry).items()
        if leaf.size
    }
    _array_files().save(path, arrays)


def _restore_leaf(name: str, stored: Any, like: Any, path: Path) -> jax.Array:
    # A metric that the writer did not have yet starts from zero.
    if stored is None and (like.size == 0 or not name.startswith("state")):
        return jnp.zeros(like.shape, like.dtype, device=like.sharding)
    if stored is not None:
        if like.sharding and (stored.shape, stored.dtype) == (like.shape, like.dtype):
            return jnp.copy(jax.device_put(stored, like.sharding))  # XLA must own what is donated.
        leaf = jax.random.wrap_key_data(stored) if _is_key(like) else jnp.array(stored)
        if (leaf.shape, leaf.dtype) == (like.shape, like.dtype):
            return jax.device_put(leaf, like.sharding)
    found = "nothing" if stored is None else f"{stored.dtype}{list(stored.shape)}"
    raise StorageError(
        f"The checkpoint {path} has {found} for {name}, but this run needs "
        f"{like.dtype}{list(like.shape)}. The environment or the algorithm has changed."
    )
