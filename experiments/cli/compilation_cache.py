"""The flag that says where compiled programs are kept."""

from absl import flags


def define_flag(values: flags.FlagValues) -> None:
    """Adds `--compilation_cache`, which holds for the whole command."""
    flags.DEFINE_string(
        "compilation_cache",
        None,
        "A directory for compiled programs, or `none`. [JAX's setting, else under ~/.cache/jaxrl]",
        flag_values=values,
    )
