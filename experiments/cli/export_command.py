"""`jaxrl export`."""

from collections.abc import Sequence

from absl import flags

import jaxrl
from jaxrl.experiments.cli import tasks

USAGE = "WORKDIR [--out=policy.stablehlo] [flags]"


def define_flags(values: flags.FlagValues) -> None:
    """Adds the command's flags."""
    flags.DEFINE_string("out", "policy.stablehlo", "The file to write.", flag_values=values)
    flags.DEFINE_integer("run", 0, "Whose policy to export.", flag_values=values)
    tasks.define_flags_for_a_run(values)


def run(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    """Writes one policy."""
    policy, problem = tasks.one_policy(arguments, values, f"export {USAGE}", is_played=False)
    print(f"Wrote {jaxrl.export_policy(policy, problem, values.out)}")
