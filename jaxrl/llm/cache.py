"""What is computed from a task or a dataset is kept by that object, and is freed with it."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from jaxrl.core import warning_log

_Function = TypeVar("_Function", bound=Callable[..., Any])
_ATTRIBUTE = "_derived"


class _Cache(dict[Any, Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of its owner starts without it."""
        return _Cache, ()


def derived(function: _Function, most: int = 32) -> _Function:
    """The function, whose `most` latest results are kept by its first argument."""

    @functools.wraps(function, updated=())
    def wrapped(owner: Any, *arguments: Any, **options: Any) -> Any:
        cache = vars(owner).setdefault(_ATTRIBUTE, _Cache())
        if function not in cache:
            cache.setdefault(function, warning_log.cached(most)(function))
        return cache[function](owner, *arguments, **options)

    return cast(_Function, wrapped)


def forget(owner: Any) -> None:
    """Drops all that was derived from an object."""
    vars(owner).pop(_ATTRIBUTE, None)
