"""The flags of `jaxrl train` that start a run from trained weights."""

import dataclasses
import functools

from absl import flags

from jaxrl.core import ConfigError
from jaxrl.experiments.cli import parsing
from jaxrl.runner.plan.init_from import InitFrom

_DETAILS = {"init_runs": tuple[int, ...], "critic_warmup_steps": int}


def define_flags(values: flags.FlagValues) -> None:
    """Adds them to a command's."""
    string = functools.partial(flags.DEFINE_string, flag_values=values)
    string("init_from", None, "A run directory or a policy file whose weights the run starts from.")
    string("init_runs", None, "The numbers of that directory's runs to use, such as 0,2. [all]")
    string(
        "critic_warmup_steps",
        None,
        "Steps for which that policy is held while critics learn. [a tenth, for new critics]",
    )


def chosen(values: flags.FlagValues, recorded: InitFrom | None = None) -> InitFrom | None:
    """The value of `init_from` that they ask for, given that of the run in the workdir."""
    texts = {name: str(values[name].value) for name in _DETAILS if values[name].value is not None}
    given = {name: parsing.parse_value(name, x, _DETAILS[name]) for name, x in texts.items()}
    if values.init_from is None:
        if recorded and "init_runs" not in given:
            return dataclasses.replace(recorded, **given)
        for name in given:
            raise ConfigError(f"--{name} needs --init_from.")
        return None
    return InitFrom(
        values.init_from,
        runs=given.get("init_runs"),
        critic_warmup_steps=given.get("critic_warmup_steps"),
    )
