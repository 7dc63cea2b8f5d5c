"""`jaxrl export`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import flags

import jaxrl
from jaxrl import envs
from jaxrl.core import ConfigError, user_code
from jaxrl.experiments.cli import export_text, saved_runs
from jaxrl.experiments.cli.tasks import find_task
from jaxrl.reporting import exporting

USAGE = "WORKDIR|POLICY.npz|ADAPTER [--out=policy.onnx|policy.stablehlo|FOLDER] [flags]"
_FLAGS_FOR_A_FILE = ("out", "algo", "env", "alpha", *export_text.FLAGS)


def define_flags(values: flags.FlagValues) -> None:
    """Adds the command's flags."""
    help_text = "The file to write: .onnx, or .stablehlo for jax.export. For text, a new folder."
    flags.DEFINE_string("out", "policy.stablehlo", help_text, flag_values=values)
    flags.DEFINE_integer("run", 0, "Whose policy to export.", flag_values=values)
    export_text.define_flags(values)
    saved_runs.define_flags(values)


def run(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    """Writes one policy."""
    source, result = Path(arguments[0]).expanduser() if len(arguments) == 1 else None, None
    if source and source.suffix == ".npz" and not source.is_dir():
        policy = _from_file(source, values)
    elif source and export_text.is_adapter(source, values):
        _check_flags(values, ("out", *export_text.FLAGS), f"{arguments[0]} is an adapter")
        export_text.export_adapter(arguments[0], values)
        return
    else:
        result = saved_runs.load_run(arguments, values, f"export {USAGE}")
        policy = saved_runs.policy_of(result, values.run, values, is_played=False)
    if hasattr(policy, "save_adapters"):
        export_text.export_policy(policy, values)
        return
    if given := [name for name in export_text.FLAGS if values[name].present]:
        raise ConfigError(f"--{given[0]} applies to a language model, and this is another policy.")
    exporting.writer_for(Path(values.out).expanduser())  # Before the task, which is slow to build.
    print(f"Wrote {jaxrl.export_policy(policy, _task(policy, result, values), values.out)}")


def _from_file(path: Path, values: flags.FlagValues) -> jaxrl.Policy:
    _check_flags(values, _FLAGS_FOR_A_FILE, f"{path} is one policy")
    if values.algo:
        user_code.load(values.algo, "algorithm")
    if values.env:
        find_task(values.env)  # Its file may define a class of the policy.
    return jaxrl.load_policy(path, alpha=values.alpha)


def _task(policy: jaxrl.Policy, result: jaxrl.Result | None, values: flags.FlagValues) -> Any:
    if result is None:
        return envs.make(find_task(values.env)) if values.env else None
    has_task = result.config["built_in_task"] or values.env or values.set or values.physics
    if not has_task and policy.example_observation() is not None:
        return None
    return saved_runs.RunTasks(result, values, is_scored=False).of(result.runs[values.run])


def _check_flags(values: flags.FlagValues, allowed: Sequence[str], reason: str) -> None:
    for name in values:
        if values[name].present and name not in allowed:
            raise ConfigError(f"--{name} applies to a run directory, and {reason}.")
