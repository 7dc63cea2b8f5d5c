"""The flags of `jaxrl train` that watch a sweep."""

import functools
from typing import Any

from absl import flags

import jaxrl
from jaxrl.core import user_code


def define_flags(values: flags.FlagValues) -> None:
    """Adds them."""
    string = functools.partial(flags.DEFINE_string, flag_values=values)
    boolean = functools.partial(flags.DEFINE_bool, flag_values=values)
    string("wandb", None, "Also log to this project of Weights & Biases: [TEAM/]PROJECT.")
    string("callback", None, "FILE.py:function. It gets each logged row, and may stop its run.")
    boolean("keep_best", False, "Also keep each run's best policy, and score it on fresh episodes.")
    boolean("allow_no_signal", False, "Go on with runs that have nothing to learn from.")


def arguments(values: flags.FlagValues) -> dict[str, Any]:
    """Those of `jaxrl.train` that the flags give."""
    callback = None if values.callback is None else user_code.load(values.callback, "function")
    plain = {name: values[name].value for name in ("wandb", "keep_best", "allow_no_signal")}
    return plain | {"callback": callback}


def print_best(result: jaxrl.Result) -> None:
    """The table of the best policies' scores, if the sweep kept any."""
    from jaxrl.reporting import groups, tables  # Late, so that errors need not wait for SciPy.

    if result.config.get("keep_best"):
        print(f"The best policies' {result.config['score_metric']}, on fresh episodes:")
        print(tables.scores_as_text(groups.group_runs(result.at_best())))
