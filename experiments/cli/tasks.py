"""From `--env`, `--algo` and their `--set` flags to a problem and an algorithm."""

from collections.abc import Sequence
from typing import Any

from absl import flags

from jaxrl import envs
from jaxrl.core import Algorithm, Config, ConfigError, unknown_name, user_code
from jaxrl.core.config import list_options
from jaxrl.core.family import Family, family_names, find_family
from jaxrl.envs import adapters
from jaxrl.envs.physics.dynamics import Dynamics
from jaxrl.envs.registry import default_options
from jaxrl.experiments import presets


def find_task(text: str) -> Any:
    """What `envs.make` takes for the value of `--env`."""
    if adapters.library_of(text) == "gymnasium" and ":" in text and ".py:" not in text:
        module, _, name = text.partition("/")[2].partition(":")
        user_code.load(f"{module}:__name__", "task")  # Importing it registers the name.
        return f"gymnasium/{name}"
    return user_code.load(text, "task") if user_code.is_address(text) else text


def load_algorithm(address: str) -> Algorithm:
    """A user's own, from an instance, a class or a function."""
    found = user_code.load(address, "algorithm")
    try:
        algorithm = found() if callable(found) else found
    except TypeError as error:
        raise ConfigError(f"Could not call {address} without arguments: {error}.") from error
    if not isinstance(algorithm, Algorithm):
        raise ConfigError(f"{address} must be a jaxrl.extend.Algorithm, not {algorithm!r:.100}.")
    return algorithm


def data_task(algo: str) -> str:
    """The built-in task that `--data` makes for the value of `--algo`."""
    if not user_code.is_address(algo):
        return presets.data_task(algo)
    name = load_algorithm(algo).data_family or "text"
    if name not in family_names():
        raise unknown_name("data_family", name, family_names())
    return data_task_of(find_family(name))


def data_task_of(family: Family) -> str:
    """The same for a family."""
    if not family.data_task:
        raise ConfigError(f"The {family.name} family has no task that reads --data. Use --env.")
    return family.data_task


def check_data_task(task: str, values: flags.FlagValues) -> None:
    """Refuses the flags that do not go with the task that `--data` makes."""
    if values.env not in (None, task):
        raise ConfigError("--data takes the place of --env. Give one of them.")
    if values.reward and "reward_function" not in option_types(task, None)[0]:
        raise ConfigError(f"A {task} has no replies to score, so leave --reward out.")


def reward_option(given: Sequence[str] | None) -> dict[str, Any]:
    """The option of a text task that the `--reward` flags give, if there are any."""
    names = tuple(filter(None, given or ()))
    return {"reward_function": names if len(names) > 1 else names[0]} if names else {}


def option_types(task: Any, pixels: Config | None) -> tuple[dict[str, Any], bool]:
    """The annotations of a task's known options, and whether it may have others."""
    is_open = not isinstance(task, str) or adapters.library_of(task) is not None
    own = task if isinstance(task, Config) else None
    if not is_open:
        own = default_options(task)
    elif isinstance(task, envs.MujocoTask):
        own, is_open = Dynamics(), False
    configs = filter(None, (own, pixels))
    return {x.name: x.annotation for config in configs for x in list_options(config)}, is_open


def as_typed(name: str, choices: list[Any]) -> list[Any]:
    """A fixed factor is labelled 2.0, and not as a range with one end."""
    is_factor = name in vars(Dynamics())
    return [x[0] if is_factor and isinstance(x, tuple) and len(x) == 1 else x for x in choices]
