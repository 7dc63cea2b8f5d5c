"""`jaxrl export`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import flags

import jaxrl
from jaxrl import envs
from jaxrl.core import ConfigError, user_code
from jaxrl.experiments.cli import saved_runs
from jaxrl.experiments.cli.tasks import find_task
from jaxrl.reporting import exporting

USAGE = "WORKDIR|POLICY.npz [--out=policy.onnx|policy.stablehlo] [flags]"
_FLAGS_FOR_A_FILE = ("out", "algo", "env", "alpha")


def define_flags(values: flags.FlagValues) -> None:
    """Adds the command's flags."""
    help_text = "The file to write: .onnx, or .stablehlo for jax.export."
    flags.DEFINE_string("out", "policy.stablehlo", help_text, flag_values=values)
    flags.DEFINE_integer("run", 0, "Whose policy to export.", flag_values=values)
    saved_runs.define_flags(values)


def run(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    """Writes one policy."""
    exporting.writer_for(Path(values.out).expanduser())  # Before the task, which is slow to build.
    source = Path(arguments[0]).expanduser() if len(arguments) == 1 else None
    if source and source.suffix == ".npz" and not source.is_dir():
        policy, problem = _from_file(source, values)
    else:
        policy, problem = _from_run(arguments, values)
    print(f"Wrote {jaxrl.export_policy(policy, problem, values.out)}")


def _from_file(path: Path, values: flags.FlagValues) -> tuple[jaxrl.Policy, Any]:
    for name in values:
        if values[name].present and name not in _FLAGS_FOR_A_FILE:
            raise ConfigError(f"--{name} applies to a run directory, and {path} is one policy.")
    if values.algo:
        user_code.load(values.algo, "algorithm")
    problem = envs.make(find_task(values.env)) if values.env else None
    return jaxrl.load_policy(path, alpha=values.alpha), problem


def _from_run(arguments: Sequence[str], values: flags.FlagValues) -> tuple[jaxrl.Policy, Any]:
    result = saved_runs.load_run(arguments, values, f"export {USAGE}")
    policy = saved_runs.policy_of(result, values.run, values, is_played=False)
    has_task = result.config["built_in_task"] or values.env or values.set or values.physics
    if not has_task and policy.example_observation() is not None:
        return policy, None
    return policy, saved_runs.RunTasks(result, values, is_scored=False).of(result.runs[values.run])
