"""Keeps compiled programs on disk, in JAX's persistent cache."""

import contextlib
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache as jax_cache
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from jaxrl.core import hardware, lockstep, warning_log
from jaxrl.core.files import PathLike, cache_home

MAX_BYTES = 2 * 10**9
# The folder may be the user's own, with other files in it.
_PROGRAMS = f"*-{'[0-9a-f]' * 64}-cache"
# JAX's own second would leave out most of a language trainer's many small programs.
_SHORTEST_COMPILATION_SECONDS = 0.25
# The last of a disk is for results, which cannot be made again as quickly.
_BYTES_TO_LEAVE_FREE = 10**9


@contextlib.contextmanager
def compilation_cache(directory: PathLike | None = None) -> Iterator[None]:
    """Uses `directory`, or else JAX's own setting, or else our folder. `none` turns caching off.

    Afterwards JAX's settings are as they were, so that the caller's programs do not land here.
    """
    current, path = jax.config.values, None
    settings: dict[str, Any] = {}
    is_ours = current["jax_enable_compilation_cache"] and not current["jax_compilation_cache_dir"]
    if directory == "none":
        settings = {"jax_enable_compilation_cache": False}
    elif directory or is_ours:
        path = Path(directory).expanduser() if directory else cache_home() / "compiled"
        settings = _settings_for(path)
    earlier = {name: current[name] for name in settings}, jax_cache.get_file_cache
    _configure(settings, _open_carefully)
    try:
        yield
    finally:
        _configure(*earlier)
        if path:
            trim(path)


@contextlib.contextmanager
def shared_or_none() -> Iterator[None]:
    """In lockstep, turns off a cache that some process cannot see.

    Only the first writes to it, and one that compiles for GPUs waits for all others to do so too.
    On CPUs it is always off: it would put the first ahead, and Gloo waits only 30 s to connect.
    """
    folder = jax.config.values["jax_compilation_cache_dir"]
    is_on = bool(folder and jax.config.values["jax_enable_compilation_cache"])
    is_on = is_on and hardware.platform() != "cpu"
    sign = Path(folder or "") / lockstep.from_leader(f".{uuid.uuid4().hex}")
    with contextlib.ExitStack() as scope:
        if is_on and lockstep.is_leader():
            with contextlib.suppress(OSError):
                sign.touch()
                scope.callback(sign.unlink, missing_ok=True)
        lockstep.gather()
        is_shared = all(lockstep.gather(is_on and ("://" in folder or sign.exists())))
    with contextlib.nullcontext() if is_shared else compilation_cache("none"):
        yield


def trim(directory: Path) -> None:
    """Deletes the programs that were used longest ago, until the rest fit in `MAX_BYTES`.

    JAX's own limit fails in a folder that was ever used without it, and locks every read.
    """
    with contextlib.suppress(OSError):  # Another process is doing the same.
        entries = [(path.stat(), path) for path in directory.glob(_PROGRAMS)]
        total = 0
        for facts, path in sorted(entries, key=lambda x: -max(x[0].st_atime, x[0].st_mtime)):
            if (total := total + facts.st_size) > MAX_BYTES:
                path.unlink(missing_ok=True)


def _settings_for(path: Path) -> dict[str, Any]:
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        warning_log.show(f"No compilation cache in {path}: {error.strerror}.")
        return {"jax_enable_compilation_cache": False}
    return {
        "jax_compilation_cache_dir": str(path),
        "jax_persistent_cache_min_compile_time_secs": _SHORTEST_COMPILATION_SECONDS,
    }


class _CarefulCache:
    """JAX leaves half a program after a full disk or a kill, and then warns of it for ever."""

    def __init__(self, cache: Any, folder: Path) -> None:
        self._cache, self._path = cache, folder

    def get(self, key: str) -> bytes | None:
        try:
            if (content := self._cache.get(key)) is not None:
                jax_cache.decompress_executable(content)
        except Exception:  # Each compression library has its own errors.
            self._discard(key)
            return None
        return None if content is None else bytes(content)

    def put(self, key: str, value: bytes) -> None:
        try:
            if shutil.disk_usage(self._path).free - len(value) >= _BYTES_TO_LEAVE_FREE:
                self._cache.put(key, value)
        except OSError:
            self._discard(key)

    def _discard(self, key: str) -> None:
        for suffix in ("cache", "atime"):
            with contextlib.suppress(OSError):
                (self._path / f"{key}-{suffix}").unlink()


_open_plainly = jax_cache.get_file_cache


def _open_carefully(path: str) -> Any:
    if "://" in str(path) or (opened := _open_plainly(path)) is None:
        return _open_plainly(path)
    return _CarefulCache(opened[0], Path(path)), opened[1]


def _configure(settings: dict[str, Any], open_cache: Any) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    jax_cache.get_file_cache = open_cache  # JAX has no setting for the kind of cache.
    reset_cache()  # JAX reads these settings once.
