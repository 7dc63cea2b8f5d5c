"""The checkpoints of one batch: `<iteration>/state` from Orbax, and `<iteration>/progress.json`.

The latter holds the checksums of all other files, and one of those holds that of the progress.
`kept.npz` has the policies that the state no longer holds, if there are any.

Orbax's `CheckpointManager` cannot do the rotation. It keeps the newest steps whether or not they
are whole, so it would delete the only good one beside a damaged one. And it can save a step again,
as a run that ends where it was stopped must, only after that step has been deleted.
"""

import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import StorageError, archive, files, lockstep, trees, warning_log
from jaxrl.storage import checksums, migrations
from jaxrl.storage.outcomes import Outcomes
from jaxrl.storage.progress import Progress

_INDEX, _INDEX_CHECKSUM = "progress.json", "progress.crc32"
_KEPT = "kept.npz"
_Tree = TypeVar("_Tree")


class Checkpoints:
    """A checkpoint appears by one rename, and is trusted only if its checksums hold."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    @classmethod
    def of_batch(cls, workdir: Path, index: int) -> Self:
        """Those of a batch in a run directory."""
        return cls(workdir / "checkpoints" / f"batch_{index}")

    def iterations(self) -> list[int]:
        """The checkpoints on disk, whole or not, oldest first."""
        return sorted(int(path.name) for path in self.directory.glob("*") if path.name.isdecimal())

    def latest_progress(
        self, contradicts_log: Callable[[Progress], bool] = lambda progress: False
    ) -> Progress | None:
        """The progress of the newest whole checkpoint.

        Where that has no checksum, only the log of metrics can show a change in it.
        """
        for iteration in reversed(self.iterations()):
            path = self.directory / str(iteration)
            # This raises if the file is there but unreadable, which is no reason to discard it.
            found = None if files.checksum(path / _INDEX) is None else _read_index(path)
            if found is None or any(files.checksum(path / x) != crc for x, crc in found[1].items()):
                fault = "is damaged"
            elif _INDEX_CHECKSUM not in found[1] and contradicts_log(found[0]):
                fault = "disagrees with metrics.jsonl (if that is the damaged one, delete it)"
            else:
                return found[0]
            warning_log.show(f"The checkpoint {path} {fault}. Going back to before it.")
        return None

    def progress_at(self, iteration: int) -> Progress | None:
        """That of one checkpoint, if it is intact and can be seen from here. No array is read."""
        found = _read_index(self.directory / str(iteration))
        return None if found is None else found[0]

    def save(
        self, tree: object, progress: Progress, last_whole: int, kept: Outcomes | None = None
    ) -> None:
        """Adds a checkpoint, and only then drops all others but that of iteration `last_whole`.

        Meanwhile any other processes that hold shards of the tree call `assist`.
        """
        path, arrays = self.directory / str(progress.iteration), _stored_arrays(tree)
        # On a network disk, another host might take a name that was used before for its old folder.
        unique = f"_{uuid.uuid4().hex}" if lockstep.is_on() else ""
        partial = self.directory / f"next{unique}{files.PARTIAL_SUFFIX}"
        with files.writing(path):
            for leftover in self.directory.glob(f"next*{files.PARTIAL_SUFFIX}"):
                shutil.rmtree(leftover, ignore_errors=True)
            try:
                _array_files().save(partial / "state", arrays)
                lockstep.from_leader(partial.name)
                shards = _save_shards(partial, arrays)
                if kept:
                    archive.save(partial / _KEPT, kept)
                _write_index(partial, progress, shards)
                files.replace_folder(partial, path)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
            for iteration in self.iterations():
                is_spare = last_whole == progress.iteration > iteration  # It was saved anew.
                if iteration not in (last_whole, progress.iteration) and not is_spare:
                    shutil.rmtree(self.directory / str(iteration))

    def assist(self, tree: object) -> None:
        """Adds this process's shards to the checkpoint that the leader is saving."""
        arrays = _stored_arrays(tree)
        with files.writing(partial := self.directory / lockstep.from_leader(None)):
            _save_shards(partial, arrays)

    def restore(self, iteration: int, abstract: _Tree) -> _Tree:
        """The saved arrays on the devices that `abstract` names, whichever wrote them."""
        path = self.directory / str(iteration) / "state"
        leaves = [
            _restore_leaf(name, _array_files().find(path, name), like, path)
            for name, like in _stored_names(abstract).items()
        ]
        restored: _Tree = jax.tree.unflatten(jax.tree.structure(abstract), leaves)
        return restored

    def restore_kept(self, iteration: int) -> Outcomes:
        """The policies of stopped runs, and the best ones."""
        kept: Outcomes = archive.load(self.directory / str(iteration) / _KEPT, on_host=True)
        return kept


def _write_index(path: Path, progress: Progress, known: dict[str, int | None]) -> None:
    data = vars(progress)
    (path / _INDEX_CHECKSUM).write_text(f"{checksums.of_json(data)}\n")
    stored = [file for file in sorted(path.rglob("*")) if file.is_file()]
    # The arrays are flushed already.
    for file in (x for x in stored if x.parent in (path, path / "state")):
        files.flush(file)
    names = (file.relative_to(path).as_posix() for file in stored)
    by_file = {name: files.checksum(path / name) for name in names if name not in known} | known
    files.write_document(path / _INDEX, {"progress": data, "checksums": by_file})


def _read_index(path: Path) -> tuple[Progress, dict[str, int]] | None:
    """A checkpoint's progress and the checksums of its files, unless they have been changed."""
    try:
        document = files.read_document(path / _INDEX, "progress", "checksums")
        data, by_file = document["progress"], dict(document["checksums"])
        progress, own = Progress(**data), path / _INDEX_CHECKSUM
        is_due = own.name in by_file or not migrations.predates_checksums(_INDEX, data)
        if (is_due or own.exists()) and int(files.read_text(own)) != checksums.of_json(data):
            return None
    except (StorageError, TypeError, ValueError):
        return None
    return (progress, by_file) if by_file and str(progress.iteration) == path.name else None


def _stored_names(tree: object) -> dict[str, Any]:
    # Orbax would read a slash as a directory.
    return {name.replace("/", ":"): leaf for name, leaf in trees.named_leaves(tree).items()}


def _is_key(leaf: Any) -> bool:
    return bool(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def _array_files() -> Any:
    from jaxrl.storage import array_files  # Late: runs without a directory need not wait for Orbax.

    return array_files


def _stored_arrays(tree: object) -> dict[str, Any]:
    return {
        name: jax.random.key_data(leaf) if _is_key(leaf) else leaf
        for name, leaf in _stored_names(tree).items()
        if leaf.size  # Orbax refuses empty arrays.
    }


def _save_shards(path: Path, arrays: dict[str, Any]) -> dict[str, int | None]:
    """Returns the checksums of those of all processes, once they are all on the disk."""
    written = _array_files().save_shards(path / "state", arrays)
    own = {file.relative_to(path).as_posix(): files.checksum(file) for file in written}
    return {name: crc for each in lockstep.gather(own) for name, crc in each.items()}


def _restore_leaf(name: str, stored: Any, like: Any, path: Path) -> jax.Array:
    # A metric that the writer did not have yet starts from zero.
    if stored is None and (like.size == 0 or not name.startswith("state")):
        return jnp.zeros(like.shape, like.dtype, device=like.sharding)
    if stored is None and migrations.is_unknown_total(name):
        return jnp.full(like.shape, jnp.nan, like.dtype, device=like.sharding)
    if stored is not None:
        # A run that is stepped from Python, as on a mesh, has no axis of runs in its state.
        shape = stored.shape[:-1] if _is_key(like) else stored.shape
        if shape == (1, *like.shape) or like.shape == (1, *shape):
            stored = stored[0] if len(shape) > like.ndim else stored[None]

        def read(index: Any = ...) -> Any:
            try:
                return np.asarray(stored[index].read().result())
            except ValueError as error:
                raise StorageError(f"Could not read {name} of the checkpoint {path}.") from error

        if like.sharding and (stored.shape, stored.dtype.name) == (like.shape, like.dtype.name):
            shards = jax.make_array_from_callback(like.shape, like.sharding, read)
            return jnp.copy(shards)  # XLA must own what is donated.
        leaf = jax.random.wrap_key_data(read()) if _is_key(like) else jnp.array(read())
        if (leaf.shape, leaf.dtype) == (like.shape, like.dtype):
            return lockstep.put(leaf, like.sharding)
    found = "nothing" if stored is None else f"{stored.dtype.name}{list(stored.shape)}"
    raise StorageError(
        f"The checkpoint {path} has {found} for {name}, but this run needs "
        f"{like.dtype}{list(like.shape)}. The environment or the algorithm has changed."
    )
