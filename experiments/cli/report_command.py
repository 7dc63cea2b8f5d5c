"""`jaxrl report`."""

from collections.abc import Sequence

from absl import flags

import jaxrl

USAGE = "WORKDIR... [--out=report.html]"


def define_flags(values: flags.FlagValues) -> None:
    """Adds the command's flags."""
    flags.DEFINE_string("out", "report.html", "The page to write.", flag_values=values)


def run(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    """Writes the page."""
    print(f"Wrote {jaxrl.report(arguments, values.out)}")
