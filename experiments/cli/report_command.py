"""`jaxrl report`."""

from collections.abc import Sequence

from absl import flags

import jaxrl
from jaxrl.experiments.cli.parsing import parse_value

USAGE = "WORKDIR... [--out=report.html]"


def define_flags(values: flags.FlagValues) -> None:
    """Adds the command's flags."""
    flags.DEFINE_string("out", "report.html", "A .html, .pdf or .csv file.", flag_values=values)
    flags.DEFINE_multi_string(
        "bounds",
        None,
        "[TASK=]LOW,HIGH: the range of scores, for normalising and diverged seeds. Repeatable.",
        flag_values=values,
    )


def run(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    """Writes the report."""
    pairs = (text.rpartition("=") for text in values.bounds or ())
    bounds = {task: parse_value("bounds", text, tuple[float, ...]) for task, _, text in pairs}
    print(f"Wrote {jaxrl.report(arguments, values.out, bounds=bounds)}")
