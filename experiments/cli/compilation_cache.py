"""JAX's persistent compilation cache, which the command line turns on."""

import logging
import tempfile
from pathlib import Path

import jax
from absl import flags

from jaxrl.files import cache_home


def define_flag(values: flags.FlagValues) -> None:
    """Adds `--compilation_cache`."""
    flags.DEFINE_string(
        "compilation_cache",
        None,
        "A directory for compiled programs, or `none`. [JAX's setting, else under ~/.cache/jaxrl]",
        flag_values=values,
    )


def enable(directory: str | None) -> None:
    """Must come before the first compilation."""
    if directory == "none":
        jax.config.update("jax_enable_compilation_cache", False)
        return
    if not directory and jax.config.values["jax_compilation_cache_dir"]:
        return
    path = Path(directory).expanduser() if directory else cache_home() / "compiled"
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        logging.getLogger("jaxrl").warning("No compilation cache in %s: %s.", path, error.strerror)
    else:
        jax.config.update("jax_compilation_cache_dir", str(path))
