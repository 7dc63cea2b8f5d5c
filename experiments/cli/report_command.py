"""`jaxrl report`."""

import functools
from collections.abc import Sequence
from typing import Any

from absl import flags

import jaxrl
from jaxrl.core import ConfigError, user_code
from jaxrl.experiments.cli.parsing import parse_value

USAGE = "WORKDIR... | SCORES.json... [--out=report.html] [flags]"

_OF_VIDEOS = ("env", "algo", "video_size", "video_seconds")


def define_flags(values: flags.FlagValues) -> None:
    """Adds the command's flags."""
    repeated = functools.partial(flags.DEFINE_multi_string, default=None, flag_values=values)
    boolean = functools.partial(flags.DEFINE_bool, default=False, flag_values=values)
    formats = "A .html page, .pdf figures, .csv spreadsheets, or a .tex or .md table."
    flags.DEFINE_string("out", "report.html", formats, flag_values=values)
    repeated(
        "bounds",
        help="[TASK=]LOW,HIGH: the scores' range, for normalising and diverged seeds. Repeatable.",
    )
    repeated(
        "label",
        help="METHOD=LABEL: your name for a method or directory, or 'METHOD = LABEL' if the label "
        "has an equals sign. Repeatable.",
    )
    first = "The methods that come first, by name or label, with commas between."
    flags.DEFINE_list("order", None, first, flag_values=values)
    boolean("best", help="Report on the policies that --keep_best kept, and not on the last ones.")
    boolean("videos", help="Embed in the page a video of each configuration's median seed.")
    flags.DEFINE_integer("video_size", 320, "The side of their frames.", flag_values=values)
    flags.DEFINE_float("video_seconds", 20.0, "The longest video.", flag_values=values)
    repeated("env", help="[TASK=]FILE.py:name: for videos, your own task named again. Repeatable.")
    repeated("algo", help="For videos, your own algorithm, if it defines the policy. Repeatable.")


def run(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    """Writes the report."""
    pairs = (text.rpartition("=") for text in values.bounds or ())
    bounds = {task: parse_value("bounds", text, tuple[float, ...]) for task, _, text in pairs}
    if not values.videos and (given := [name for name in _OF_VIDEOS if values[name].present]):
        raise ConfigError(f"--{given[0]} serves only videos. Add --videos, or leave it out.")
    labels = _parse_labels(values.label or ())
    for address in values.algo or ():
        user_code.load(address, "algorithm")
    path = jaxrl.report(
        arguments,
        values.out,
        bounds=bounds,
        labels=labels,
        order=values.order or (),
        videos=_VideoTasks(values.env or ()) if values.videos else None,
        **{name: getattr(values, name) for name in ("best", "video_size", "video_seconds")},
    )
    print(f"Wrote {path}")


def _parse_labels(texts: Sequence[str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for text in texts:
        method, equals, label = text.partition(" = ") if " = " in text else text.rpartition("=")
        if not equals:
            raise ConfigError(f"--label={text} must have the form --label=METHOD=LABEL.")
        if labels.setdefault(method, label) != label:
            raise ConfigError(f"{method!r} has two labels: {labels[method]!r} and {label!r}.")
    return labels


class _VideoTasks:
    """Makes each run's task as `jaxrl play` would. A run directory never chooses code to run."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._addresses: dict[str, str] = {}
        for text in texts:
            task, _, address = text.partition("=") if "=" in text else ("", "", text)
            if self._addresses.setdefault(task, address) != address:
                raise ConfigError("To name several tasks, give each as --env=TASK=FILE.py:name.")

    def __call__(self, result: jaxrl.Result, run: jaxrl.Run) -> Any:
        from jaxrl.experiments.cli import saved_runs  # Late, because it imports the simulators.

        name = result.config["env"]["name"]
        saved_runs.define_flags(values := flags.FlagValues())
        values.mark_as_parsed()
        if not result.config["built_in_task"]:
            if not (address := self._addresses.get(name) or self._addresses.get("")):
                raise ConfigError(
                    f"The task of {result.workdir}, {name!r}, is not built in. For its video, name "
                    f"it again with --env={name}=FILE.py:name."
                )
            values["env"].parse(address)
        task = saved_runs.RunTasks(result, values, is_scored=False).of(run)
        if (made := task.describe()["name"]) != name:
            raise ConfigError(
                f"--env={values.env} is the task {made!r}, and {result.workdir} trained on "
                f"{name!r}. Name that one with --env={name}=FILE.py:name."
            )
        return task
