"""The part of `jaxrl export` that is for language models."""

from pathlib import Path
from typing import Any

from absl import flags

from jaxrl.core import ConfigError

FLAGS = ("base", "merge")


def define_flags(values: flags.FlagValues) -> None:
    """Adds those flags."""
    help_text = "Where the base of a language model's adapters is, if it has moved."
    flags.DEFINE_string("base", None, help_text, flag_values=values)
    help_text = "Write a whole language model for transformers, and not its adapters for PEFT."
    flags.DEFINE_bool("merge", False, help_text, flag_values=values)


def export_policy(policy: Any, values: flags.FlagValues) -> None:
    """Its adapters, or the whole model."""
    out = _folder(values)
    policy = policy.with_base(values.base) if values.base else policy
    is_whole = values.merge or policy.base is None
    (policy.save_model if is_whole else policy.save_adapters)(out)
    _announce(out, is_whole)


def is_adapter(path: Path, values: flags.FlagValues) -> bool:
    """A name that is no folder is looked for on the hub only if a flag asks for that."""
    if path.exists():
        return (path / "adapter_config.json").is_file()
    return bool(values.base or values.merge)


def export_adapter(name: str, values: flags.FlagValues) -> None:
    """Merged into its base, or as a copy that names a base which has moved."""
    from jaxrl.llm.models import adapters, checkpoint, source, tokenizer  # Few exports need them.

    out, found = _folder(values), source.Source(name, base=values.base)
    its_tokenizer = tokenizer.read_tokenizer(found)
    if values.merge:
        with checkpoint.stored_model(found, "float32") as merged:
            checkpoint.save_model(out, merged, its_tokenizer)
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
