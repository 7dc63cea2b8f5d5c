"""Replaces parts of MJX while one of our programs is traced. It offers no other way in."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

Patches = Mapping[tuple[ModuleType, str], Any]

# Another thread's trace must not see them.
_tracing = threading.RLock()


@contextlib.contextmanager
def patched(patches: Patches) -> Iterator[None]:
    """Gives each `(module, name)` another value."""
    with _tracing, contextlib.ExitStack() as undo:
        for (module, name), value in patches.items():
            undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)
        yield
