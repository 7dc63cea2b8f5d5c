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

USAGE = "WORKDIR|POLICY.npz|ADAPTER [--out=policy.onnx|policy.stablehlo|FOLDER] [flags]"
_FLAGS_FOR_LANGUAGE = ("base", "merge")
_FLAGS_FOR_A_FILE = ("out", "algo", "env", "alpha", *_FLAGS_FOR_LANGUAGE)


def define_flags(values: flags.FlagValues) -> None:
    """Adds the command's flags."""
    help_text = "The file to write: .onnx, or .stablehlo for jax.export. For text, a new folder."
    flags.DEFINE_string("out", "policy.stablehlo", help_text, flag_values=values)
    flags.DEFINE_integer("run", 0, "Whose policy to export.", flag_values=values)
    help_text = "Where the base of a language model's adapters is, if it has moved."
    flags.DEFINE_string("base", None, help_text, flag_values=values)
    help_text = "Write a whole language model for transformers, and not its adapters for PEFT."
    flags.DEFINE_bool("merge", False, help_text, flag_values=values)
    saved_runs.define_flags(values)


def run(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    """Writes one policy."""
    source, result = Path(arguments[0]).expanduser() if len(arguments) == 1 else None, None
    if source and source.suffix == ".npz" and not source.is_dir():
        policy = _from_file(source, values)
    elif source and _is_adapter(source, values):
        _export_adapter(arguments[0], values)
        return
    else:
        result = saved_runs.load_run(arguments, values, f"export {USAGE}")
        policy = saved_runs.policy_of(result, values.run, values, is_played=False)
    if hasattr(policy, "save_adapters"):
        _export_language(policy, values)
        return
    if given := [name for name in _FLAGS_FOR_LANGUAGE if values[name].present]:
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


def _export_language(policy: Any, values: flags.FlagValues) -> None:
    out = _folder(values)
    policy = policy.with_base(values.base) if values.base else policy
    is_whole = values.merge or policy.base is None
    (policy.save_model if is_whole else policy.save_adapters)(out)
    _announce(out, is_whole)


def _is_adapter(path: Path, values: flags.FlagValues) -> bool:
    """A name that is no folder is looked for on the hub only if a flag asks for that."""
    if path.exists():
        return (path / "adapter_config.json").is_file()
    return bool(values.base or values.merge)


def _export_adapter(name: str, values: flags.FlagValues) -> None:
    from jaxrl.llm.models import adapters, checkpoint, source, tokenizer  # Few exports need them.

    _check_flags(values, ("out", *_FLAGS_FOR_LANGUAGE), f"{name} is an adapter")
    out, found = _folder(values), source.Source(name, base=values.base)
    its_tokenizer = tokenizer.read_tokenizer(found)
    if values.merge:
        checkpoint.save_model(out, checkpoint.read_model(found, "float32", None), its_tokenizer)
    else:
        adapters.write_adapters(out, [], its_tokenizer, found)
    _announce(out, values.merge)


def _folder(values: flags.FlagValues) -> str:
    if Path(values.out).suffix.lower() in (".onnx", ".stablehlo"):
        raise ConfigError(
            "A language model is exported for transformers or PEFT, as a folder. Name a new one "
            "with --out=FOLDER."
        )
    return str(values.out)


def _announce(out: str, is_whole: bool) -> None:
    print(f"Wrote {out}, {'a model for transformers' if is_whole else 'an adapter for PEFT'}")


def _check_flags(values: flags.FlagValues, allowed: Sequence[str], reason: str) -> None:
    for name in values:
        if values[name].present and name not in allowed:
            raise ConfigError(f"--{name} applies to a run directory, and {reason}.")
