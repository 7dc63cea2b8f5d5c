"""The checkpoints of one batch: `<iteration>/state` from Orbax, and `<iteration>/progress.json`.

The latter holds the checksums of all other files, and one of those holds that of the progress.
"""

import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import files, trees, warning_log
from jaxrl.core.errors import StorageError
from jaxrl.runner.compile.program import RunState
from jaxrl.storage.checksums import checksum as json_checksum
from jaxrl.storage.progress import Progress

_INDEX, _SEAL = "progress.json", "progress.crc32"
_logger = logging.getLogger("jaxrl")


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

        That of version 0.1.0 has no checksum, and only the log of metrics can show a change in it.
        """
        for iteration in reversed(self.iterations()):
            path = self.directory / str(iteration)
            # This raises if the file is there but unreadable, which is no reason to discard it.
            found = None if files.checksum(path / _INDEX) is None else _read_index(path)
            if found is None or any(files.checksum(path / x) != crc for x, crc in found[1].items()):
                fault = "is damaged"
            elif _SEAL not in found[1] and contradicts_log(found[0]):
                fault = "disagrees with metrics.jsonl (if that is the damaged one, delete it)"
            else:
                return found[0]
            message = "The checkpoint %s %s. Going back to before it."
            _logger.warning(message, path, fault, extra=warning_log.NOT_STORED)
        return None

    def progress_at(self, iteration: int) -> Progress | None:
        """That of one checkpoint, if it is intact and can be seen from here. No array is read."""
        found = _read_index(self.directory / str(iteration))
        return None if found is None else found[0]

    def save(self, run_state: RunState, progress: Progress, last_whole: int) -> None:
        """Adds a checkpoint, and only then drops all others but that of iteration `last_whole`."""
        path = self.directory / str(progress.iteration)
        partial = self.directory / f"next{files.PARTIAL_SUFFIX}"
        with files.writing(path):
            shutil.rmtree(partial, ignore_errors=True)
            try:
                _save_arrays(partial / "state", run_state)
                _write_index(partial, progress)
                files.replace_folder(partial, path)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
            for iteration in self.iterations():
                is_spare = last_whole == progress.iteration > iteration  # It was saved anew.
                if iteration not in (last_whole, progress.iteration) and not is_spare:
                    shutil.rmtree(self.directory / str(iteration))

    def restore(self, iteration: int, abstract: RunState) -> RunState:
        """The saved arrays on the devices that `abstract` names, whichever wrote them."""
        path = self.directory / str(iteration) / "state"
        stored = _array_files().load(path)
        leaves = [
            _restore_leaf(name, stored.get(name), like, path)
            for name, like in _stored_names(abstract).items()
        ]
        run_state: RunState = jax.tree.unflatten(jax.tree.structure(abstract), leaves)
        return run_state


def _write_index(path: Path, progress: Progress) -> None:
    data = vars(progress)
    (path / _SEAL).write_text(f"{json_checksum(data)}\n")
    stored = [file for file in sorted(path.rglob("*")) if file.is_file()]
    # The arrays are flushed already.
    for file in (x for x in stored if x.parent in (path, path / "state")):
        files.flush(file)
    checksums = {file.relative_to(path).as_posix(): files.checksum(file) for file in stored}
    files.write_document(path / _INDEX, {"progress": data, "checksums": checksums})


def _read_index(path: Path) -> tuple[Progress, dict[str, int]] | None:
    """A checkpoint's progress and the checksums of its files, unless they have been changed."""
    try:
        document = files.read_document(path / _INDEX, "progress", "checksums")
        data, checksums = document["progress"], dict(document["checksums"])
        progress = Progress(**data)
        # Version 0.1.0 wrote neither a seal nor warnings.
        is_sealed = _SEAL in checksums or "warnings" in data or (path / _SEAL).exists()
        if is_sealed and int(files.read_text(path / _SEAL)) != json_checksum(data):
            return None
    except (StorageError, TypeError, ValueError):
        return None
    return (progress, checksums) if checksums and str(progress.iteration) == path.name else None


def _stored_names(run_state: RunState) -> dict[str, Any]:
    # Orbax would read a slash as a directory.
    return {name.replace("/", ":"): leaf for name, leaf in trees.named_leaves(run_state).items()}


def _is_key(leaf: Any) -> bool:
    return bool(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def _array_files() -> Any:
    from jaxrl.storage import array_files  # Late: runs without a directory need not wait for Orbax.

    return array_files


def _save_arrays(path: Path, run_state: RunState) -> None:
    # As NumPy arrays, so that no device layout is stored. Orbax refuses empty ones.
    arrays = {
        name: np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
        for name, leaf in _stored_names(run_state).items()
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
