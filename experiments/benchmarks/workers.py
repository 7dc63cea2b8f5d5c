"""Processes that are timed in turns, so that a machine's drift affects them all alike.

A worker gets its settings as one JSON argument. It answers with lines of `REPLY` and JSON, and
waits for a line on standard input before each round.
"""

import contextlib
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from typing import Any

from jaxrl.errors import JaxrlError
from jaxrl.files import cache_home

REPLY = "reply "


class Worker:
    """One such process, started with no compilation cache."""

    def __init__(self, command: Sequence[str], settings: dict[str, Any]) -> None:
        self._command = " ".join(command)
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._directory = tempfile.TemporaryDirectory()  # MuJoCo leaves log files where it runs.
        self.started = time.time()
        try:
            self._process = subprocess.Popen(
                [*command, json.dumps(settings)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                text=True,
                cwd=self._directory.name,
                env={**os.environ, "JAX_ENABLE_COMPILATION_CACHE": "false"},
            )
        except OSError as error:
            raise JaxrlError(f"Could not start {command[0]}: {error.strerror}.") from error

    def reply(self) -> dict[str, Any]:
        """Waits for the worker's next answer."""
        for line in self._process.stdout or ():
            if line.startswith(REPLY):
                return dict(json.loads(line.removeprefix(REPLY)))
        self._errors.seek(0)
        raise JaxrlError(f"{self._command} stopped:\n{self._errors.read()[-2000:]}")

    def time_round(self) -> float:
        """Lets the worker do one round, and returns the seconds that it took."""
        with contextlib.suppress(BrokenPipeError):  # `reply` says what went wrong.
            print(file=self._process.stdin, flush=True)
        return float(self.reply()["seconds"])

    def close(self) -> None:
        """Ends the process."""
        self._process.kill()
        self._process.communicate()
        self._errors.close()
        self._directory.cleanup()


def peer_python(name: str, requirements: Sequence[str]) -> str:
    """The Python of a virtual environment with a peer's packages, made on first use."""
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
