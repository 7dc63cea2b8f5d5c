"""The `jaxrl` command. Each subcommand has its own absl flags, apart from the global ones."""

import contextlib
import gc
import importlib
import logging
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import jax
from absl import flags

import jaxrl
from jaxrl.core import ConfigError, JaxrlError, unknown_name
from jaxrl.core.files import DISK_IS_FULL
from jaxrl.runner.compile import disk_cache

# Each is a module here, with `USAGE`, `define_flags(values)` and `run(values, arguments)`.
COMMANDS = {
    "train": "Train a sweep, or continue one.",
    "report": "Write a page, figures, tables or spreadsheets on run directories.",
    "eval": "Score saved policies again, or a language model's checkpoint.",
    "play": "Render a video of a saved policy.",
    "export": "Write a saved policy as ONNX or StableHLO, to run without jaxrl.",
    "generate": "Sample a language model's replies to a prompt, or to a file of them.",
    "list": "Show algorithms and tasks, or an algorithm's options.",
    "reproduce": "Run a paper's comparison, and write its table and figure.",
    "bench": "Measure speed beside peers, or the presets' scores.",
}
_HELP_WORDS = {"-h", "-help", "--help", "--helpfull"}
_BAD_USAGE, _FAILED, _INTERRUPTED = 2, 1, 130


def main() -> NoReturn:
    """The entry point."""
    logging.getLogger("jaxrl").addHandler(logging.StreamHandler())
    logging.getLogger("jaxrl").propagate = False
    gc.freeze()  # The modules stay, so collections need not walk through them.
    sys.exit(run(sys.argv[1:]))


def run(arguments: Sequence[str]) -> int:
    """Runs a command line and returns its exit status."""
    try:
        _dispatch(arguments)
        sys.stdout.flush()
    except JaxrlError as error:
        print(f"jaxrl: {error}", file=sys.stderr)
        return _BAD_USAGE if isinstance(error, ConfigError) else _FAILED
    except (KeyboardInterrupt, jax.errors.JaxRuntimeError) as error:
        if message := str(error).partition("JaxrlError: ")[2]:  # From a call to the host.
            print(f"jaxrl: {message}", file=sys.stderr)
            return _FAILED
        # Ctrl-C during a call to the C engine arrives wrapped in XLA's error.
        if "KeyboardInterrupt" not in repr(error):
            raise
        writes = arguments[:1] == ["generate"] and any(x.startswith("--out") for x in arguments)
        continues = writes or arguments[:1] in (["train"], ["reproduce"])
        hint = " The same command continues." if continues else ""
        if continues and any(x.lstrip("-").startswith("overwrite") for x in arguments):
            hint = " To continue what it has saved, leave out --overwrite."
        print(f"\njaxrl: Interrupted.{hint}", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:  # As under `| head`.
        _discard_output()
        return _FAILED
    except OSError as error:  # From standard output, or from a library's own files.
        if error.errno not in DISK_IS_FULL:
            raise
        target = error.filename or "the output or a temporary file"
        print(f"jaxrl: Could not write {target}: {error.strerror}.", file=sys.stderr)
        try:
            sys.stdout.flush()
        except OSError:
            _discard_output()
        return _FAILED
    return 0


def _discard_output() -> None:
    """Keeps the last flush from failing again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _dispatch(arguments: Sequence[str]) -> None:
    name, *rest = arguments or ["--help"]
    if name in _HELP_WORDS or name == "help":
        lines = "\n".join(f"  {command:11}{summary}" for command, summary in COMMANDS.items())
        print(f"usage: jaxrl COMMAND [flags]\n\n{lines}\n\n`jaxrl COMMAND --help` lists its flags.")
        return
    if name == "--version":
        print(f"jaxrl {jaxrl.__version__}")
        return
    if name not in COMMANDS:
        raise unknown_name("command", name, COMMANDS)
    command = importlib.import_module(f"{__name__}.{name}_command")
    values = flags.FlagValues()
    command.define_flags(values)
    if _HELP_WORDS.intersection(rest):
        print(f"usage: jaxrl {name} {command.USAGE}\n\n{COMMANDS[name]}\n")
        for flag in (values[flag_name] for flag_name in values):
            default = "" if flag.default in (None, "") else f" [{flag.default}]"
            print(f"  --{flag.name:19} {flag.help.splitlines()[0].rstrip(';')}{default}")
        return
    try:
        positional = values([name, *rest])[1:]
    except flags.UnrecognizedFlagError as error:
        raise unknown_name("flag", f"--{error.flagname}", (f"--{x}" for x in values)) from None
    except flags.Error as error:
        raise ConfigError(str(error)) from None
    with contextlib.ExitStack() as stack:
        if "compilation_cache" in values:
            stack.enter_context(disk_cache.compilation_cache(values.compilation_cache))
        command.run(values, positional)
