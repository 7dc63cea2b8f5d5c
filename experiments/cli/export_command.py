"""`jaxrl export`."""

from collections.abc import Sequence

from absl import flags

import jaxrl
from jaxrl.experiments.cli import saved_runs

USAGE = "WORKDIR [--out=policy.stablehlo] [flags]"


def define_flags(values: flags.FlagValues) -> None:
    """Adds the command's flags."""
    flags.DEFINE_string("out", "policy.stablehlo", "The file to write.", flag_values=values)
    flags.DEFINE_integer("run", 0, "Whose policy to export.", flag_values=values)
    saved_runs.define_flags(values)


def run(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    """Writes one policy."""
    policy, problem = saved_runs.one_policy(arguments, values, f"export {USAGE}", is_played=False)
    print(f"Wrote {jaxrl.export_policy(policy, problem, values.out)}")
