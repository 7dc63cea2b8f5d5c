"""Sends the user's code to the workers, as it is in this process."""

import io
import sys
import types
from collections.abc import Iterable
from typing import Any

import cloudpickle
from absl import flags

from jaxrl.core import ConfigError
from jaxrl.core.behaviour.introspection import Authorship


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A worker parses no flags, and absl refuses to pickle them."""
        if isinstance(value, flags.FlagValues):
            return types.SimpleNamespace, (), value.flag_values_dict()
        if isinstance(value, flags.FlagHolder):
            return types.SimpleNamespace, (), {"name": value.name, "value": value.value}
        return super().reducer_override(value)


def dumps(value: Any, task: str) -> bytes:
    """What the user's loose files define goes by value, like that of a script or a notebook.

    A worker may be unable to import such a file, and would miss what has since been set in it.
    """
    authors = Authorship([])
    loose = [
        module
        for name, module in list(sys.modules.items())
        if isinstance(module, types.ModuleType)
        and vars(module).get("__name__") == name
        and str(vars(module).get("__file__")).endswith(".py")
        and not vars(module).get("__package__")
        and authors.owns(module)
    ]
    # A file that holds such a thing as a loaded library can only be imported again.
    for modules in (loose, [x for x in loose if x.__name__.startswith("jaxrl_user_")]):
        try:
            return _dumps(value, modules)
        except Exception as error:  # Pickling runs the user's code.
            failure = error
    raise ConfigError(
        f"{task} cannot be sent to the worker processes: {failure}. Make that object in the "
        "environment's __init__, and give the class or a function, not an instance."
    ) from failure


def _dumps(value: Any, by_value: Iterable[types.ModuleType]) -> bytes:
    added = [x for x in by_value if x.__name__ not in cloudpickle.list_registry_pickle_by_value()]
    try:
        for module in added:
            cloudpickle.register_pickle_by_value(module)
        _Pickler(file := io.BytesIO()).dump(value)
        return file.getvalue()
    finally:
        for module in added:
            cloudpickle.unregister_pickle_by_value(module)
