"""Other libraries, each in a virtual environment of its own."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import jax
import mujoco

from jaxrl.core import ConfigError, JaxrlError
from jaxrl.core.files import cache_home

RELEASE = "050213e"
# brax's trainers fail on jax 0.10 and later.
_BRAX = ("brax==0.14.2", "playground==0.2.0", "flax==0.12.6", "mujoco==3.6.0")
_SBX = ("sbx-rl==0.28.0", "torch==2.13.0", f"mujoco=={mujoco.__version__}")
_TRANSFORMERS = ("transformers==5.27.1", "trl==1.20.0", "peft", "torch==2.13.0")
_REQUIREMENTS = {
    ("brax", "cpu"): (*_BRAX, "jax==0.9.2", "mujoco-mjx==3.6.0"),
    ("brax", "gpu"): (*_BRAX, "jax[cuda12]==0.9.2", "mujoco-mjx[warp]==3.6.0"),
    **dict.fromkeys([("mfglib", "cpu"), ("mfglib", "gpu")], ("mfglib==0.3.0",)),
    ("fla", "cpu"): ("fla-core==0.6.2", "torch==2.13.0", "numpy"),
    ("fla", "gpu"): ("fla-core[cuda]==0.6.2", "numpy"),
    # flax 0.12.12, which tokamax imports, fails on jax 0.12.2.
    ("tokamax", "cpu"): ("tokamax==0.0.18", "jax==0.12.1", "flax==0.12.12"),
    **dict.fromkeys([("transformers", "cpu"), ("transformers", "gpu")], _TRANSFORMERS),
    ("sbx", "cpu"): (*_SBX, "jax==0.10.2"),
    ("sbx", "gpu"): (*_SBX, "jax[cuda13]==0.10.2"),
}


def refuse_tpu() -> None:
    """Benchmarks against peers keep several processes on the device."""
    if jax.default_backend() == "tpu":
        raise ConfigError("This benchmark runs several processes at once, and a TPU admits one.")


def given(name: str, python: str | None) -> str | None:
    """The Python that this value of `--peer_python` names for a peer."""
    peers = "|".join(peer for peer, _ in _REQUIREMENTS)
    if python and re.match(rf"({peers})=", python):
        return dict(re.findall(rf"({peers})=([^,]*)", python)).get(name)
    return python


def peer_command(name: str, script: str, python: str | None) -> tuple[str, ...]:
    """The command that runs one of this folder's scripts with a peer's packages.

    `python` is the value of `--peer_python`. A peer that it does not provide for is installed.
    """
    python = given(name, python) or _install(name, _REQUIREMENTS[name, jax.default_backend()])
    python = os.path.abspath(python) if os.sep in python else python
    # -P keeps the script's neighbours off the import path.
    return python, "-P", str(Path(__file__).with_name(script))


def release_command(script: str, folder: Path) -> tuple[str, ...]:
    """The same with jaxrl's first release, which is taken from this clone into `folder`."""
    clone, packed = Path(__file__).resolve().parents[2], folder / "release.tar"
    try:
        archive = ["git", "-C", str(clone), "archive", f"--output={packed}", RELEASE]
        subprocess.run(archive, check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise JaxrlError(
            f"This needs git, and jaxrl installed from a clone with commit {RELEASE} by "
            "`pip install -e .`. Use --nopeers to time this version alone."
        ) from error
    shutil.unpack_archive(packed, folder, filter="data")
    return "env", f"PYTHONPATH={folder}", *peer_command("release", script, sys.executable)


def _install(name: str, requirements: Sequence[str]) -> str:
    """The Python of an environment with these packages, made on first use."""
    digest = hashlib.sha256(" ".join([sys.version, *requirements]).encode()).hexdigest()[:8]
    directory = cache_home() / "peers" / f"{name}-{digest}"
    python, ready = directory / "bin" / "python", directory / "ready"
    if not ready.exists():
        print(f"Installing {name} in {directory}", file=sys.stderr)
        try:
            subprocess.run([sys.executable, "-m", "venv", "--clear", directory], check=True)
            subprocess.run([python, "-m", "pip", "install", "--quiet", *requirements], check=True)
        except subprocess.CalledProcessError as error:
            raise JaxrlError(
                f"Could not install {name}. Use --peer_python, or --nopeers to time jaxrl alone."
            ) from error
        ready.touch()
    return str(python)
