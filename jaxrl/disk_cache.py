"""Keeps compiled programs on disk, in JAX's persistent cache."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from jaxrl.files import PathLike, cache_home

MAX_BYTES = 2 * 10**9
# The folder may be the user's own, with other files in it.
_PROGRAMS = f"*-{'[0-9a-f]' * 64}-cache"
# JAX's own second would leave out most of a language trainer's many small programs.
_SHORTEST_COMPILATION_SECONDS = 0.25


@contextlib.contextmanager
def keeping_programs(directory: PathLike | None = None) -> Iterator[None]:
    """Uses `directory`, or else JAX's own setting, or else our folder. `none` turns caching off.

    Afterwards JAX's settings are as they were, so that the caller's programs do not land here.
    """
    settings = jax.config.values
    if directory == "none":
        with _configured(jax_enable_compilation_cache=False):
            yield
    elif not directory and (
        settings["jax_compilation_cache_dir"] or not settings["jax_enable_compilation_cache"]
    ):
        yield
    else:
        path = Path(directory).expanduser() if directory else cache_home() / "compiled"
        with _configured(**_settings_for(path)):
            try:
                yield
            finally:
                trim(path)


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
        logging.getLogger("jaxrl").warning("No compilation cache in %s: %s.", path, error.strerror)
        return {"jax_enable_compilation_cache": False}
    return {
        "jax_compilation_cache_dir": str(path),
        "jax_persistent_cache_min_compile_time_secs": _SHORTEST_COMPILATION_SECONDS,
    }


@contextlib.contextmanager
def _configured(**settings: Any) -> Iterator[None]:
    def apply(values: dict[str, Any]) -> None:
        for name, value in values.items():
            jax.config.update(name, value)
        reset_cache()  # JAX reads these settings once.

    earlier = {name: jax.config.values[name] for name in settings}
    apply(settings)
    try:
        yield
    finally:
        apply(earlier)
