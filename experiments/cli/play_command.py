"""`jaxrl play`."""

import functools
from collections.abc import Sequence

from absl import flags

import jaxrl
from jaxrl.experiments.cli import saved_runs

USAGE = "WORKDIR [--out=policy.mp4] [flags]"


def define_flags(values: flags.FlagValues) -> None:
    """Adds the command's flags."""
    integer = functools.partial(flags.DEFINE_integer, flag_values=values)
    string = functools.partial(flags.DEFINE_string, flag_values=values)
    string("out", "policy.mp4", "The video to write: .mp4 or .gif.")
    integer("run", 0, "Whose policy plays.")
    integer("seed", 0, "Chooses the episode: the first of `jaxrl eval`, or a game's noise path.")
    flags.DEFINE_bool("deterministic", True, "Act without noise.", flag_values=values)
    integer("size", 480, "The side of a frame, in pixels.")
    string("camera", None, "One of a MuJoCo model's. [its first]")
    flags.DEFINE_float("max_seconds", 60.0, "The longest video.", flag_values=values)
    saved_runs.define_flags(values)


def run(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    """Renders one episode."""
    policy, env = saved_runs.one_policy(arguments, values, f"play {USAGE}")
    names = ("seed", "deterministic", "size", "camera", "max_seconds")
    video = jaxrl.play(policy, env, values.out, **{name: getattr(values, name) for name in names})
    print(f"Wrote {video.path}: {video.steps:,} steps, with a return of {video.total_reward:.5g}.")
