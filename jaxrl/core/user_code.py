"""Imports what a user names on the command line, as `FILE.py:name` or `module:name`."""

import functools
import importlib
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from jaxrl.core.errors import ConfigError, unknown_name


def is_address(text: str) -> bool:
    """No registered name has a colon."""
    return ":" in text


def load(address: str, noun: str) -> Any:
    """The object at an address. `noun` says what it should be, for errors."""
    place, _, name = address.rpartition(":")
    if not (place and name.isidentifier()):
        raise ConfigError(f"{address!r} must be FILE.py:{noun} or module:{noun}.")
    try:
        if place.endswith(".py"):
            path = Path(place).expanduser().resolve()
            module = _import_file(path, path.read_bytes())
        else:
            _search_last(Path.cwd())
            module = importlib.import_module(place)
    except Exception as error:  # Importing runs the user's code.
        raise ConfigError(f"Could not import {place}: {type(error).__name__}: {error}") from error
    if name not in vars(module) and not hasattr(module, name):
        known = [x for x in vars(module) if not x.startswith("_")]
        raise unknown_name(f"{noun} in {place}", name, known)
    return getattr(module, name)


def loaded(text: str) -> Any:
    """What is at an address, or None if this is none. It imports no module."""
    place, _, name = text.rpartition(":")
    if place.endswith(".py") and Path(place).expanduser().is_file():
        return load(text, "function")
    return getattr(sys.modules.get(place), name, None)


class _SourceLoader(importlib.machinery.SourceFileLoader):
    """Cached bytecode would hide an edit that keeps a file's size and its second."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


@functools.cache
def _import_file(path: Path, content: bytes) -> ModuleType:
    """Once for each content. As when it is run as a script, it can import its neighbours."""
    name = f"jaxrl_user_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path, loader=_SourceLoader(name, str(path)))
    assert spec and spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    _search_last(path.parent)
    spec.loader.exec_module(module)
    return module


def _search_last(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
