"""The built-in tasks of all families. A search imports only as many as it must."""

from typing import Any

from jaxrl.core import Config, unknown_name
from jaxrl.core.family import DEFAULT, Family, family_names, find_family
from jaxrl.envs.physics.dynamics import Dynamics
from jaxrl.envs.tasks.catalog import mujoco_names


def names(family: str = DEFAULT) -> tuple[str, ...]:
    """The names that `make` accepts: those of a family, such as `text`, or `all`."""
    if family == "all":
        return tuple(name for one in family_names() for name in names(one))
    if family not in family_names():
        raise unknown_name("family", family, (*family_names(), "all"))
    return tuple(find_family(family).built_in_tasks())


def family_of_task(name: Any) -> Family:
    """Refuses a name that is not built in."""
    for family in family_names():
        if name in names(family):
            return find_family(family)
    raise unknown_name("task", name, names("all"))


def find_factory(name: Any) -> Any:
    """What makes a built-in task. If that takes options, it is their `Config`."""
    return family_of_task(name).built_in_tasks()[name]


def summary(name: str) -> str:
    """A task's line in `jaxrl list`: the first of the docstring of what makes it."""
    return (find_factory(name).__doc__ or "").partition("\n")[0]


def default_options(name: str) -> Config | None:
    """Those of a built-in task, if it has any."""
    if isinstance(factory := find_factory(name), type) and issubclass(factory, Config):
        return factory()
    return Dynamics() if name in mujoco_names() else None
