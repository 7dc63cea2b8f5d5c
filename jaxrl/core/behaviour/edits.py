"""Notices that the user's code has been edited within a process, as happens in a notebook.

JAX keeps a trace for as long as its function lives, whatever becomes of the names that it read.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import jax

_meanings: dict[tuple[int, str], tuple[Callable[[], Any], Any]] = {}
_count = 0


def count() -> int:
    """How many have been noticed. Nothing that was compiled at a lower count may be used again."""
    return _count


def notice(bindings: Iterable[tuple[Any, str, Any]]) -> None:
    """Takes each name with its owner and its meaning, and drops every trace if one has changed."""
    global _count
    is_edited = False
    for owner, name, meaning in bindings:
        key = id(owner), name
        if key in _meanings:
            keeper, earlier = _meanings[key]
            is_edited |= earlier != meaning
            _meanings[key] = keeper, meaning
        elif isinstance(owner, dict):  # A module's globals, which take no weak reference.
            _meanings[key] = owner.keys, meaning
        elif hasattr(type(owner), "__weakref__") or isinstance(owner, type | type(jax)):
            _meanings[key] = weakref.finalize(owner, _meanings.pop, key, None), meaning
    if is_edited:
        _count += 1
        jax.clear_caches()
