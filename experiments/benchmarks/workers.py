"""Processes that are timed in turns, so that a machine's drift affects them all alike.

A worker gets its settings as one JSON argument. It answers with lines of `REPLY` and JSON, and
waits for a line on standard input before each round.
"""

import contextlib
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jaxrl.core import ConfigError, JaxrlError

REPLY = "reply "


class Worker:
    """One such process. It has a compilation cache only if it is given a folder for one."""

    def __init__(
        self, command: Sequence[str], settings: dict[str, Any], cache_home: str | None = None
    ) -> None:
        caching = {
            "JAX_ENABLE_COMPILATION_CACHE": str(bool(cache_home)),
            "JAX_COMPILATION_CACHE_DIR": "",
            **({"XDG_CACHE_HOME": cache_home} if cache_home else {}),
        }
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
                env={**os.environ, **caching},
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

    def request(self, message: dict[str, Any]) -> dict[str, Any]:
        """The worker's answer to a line of JSON."""
        with contextlib.suppress(BrokenPipeError):  # `reply` says what went wrong.
            print(json.dumps(message), file=self._process.stdin, flush=True)
        return self.reply()

    def time_round(self) -> float:
        """Lets the worker do one round, and returns the seconds that it took."""
        return float(self.request({})["seconds"])

    def close(self) -> None:
        """Ends the process."""
        self._process.kill()
        self._process.communicate()
        self._errors.close()
        self._directory.cleanup()


def own_command(module: str) -> tuple[str, ...]:
    """The command that calls `main(settings)` of a module in this folder."""
    script = f"import json, sys, {__package__}.{module} as own; own.main(json.loads(sys.argv[1]))"
    return sys.executable, "-c", script


def ask(command: Sequence[str], settings: dict[str, Any]) -> dict[str, Any]:
    """The one answer of a worker that has no rounds."""
    with contextlib.closing(Worker(command, settings)) as worker:
        return worker.reply()


def take_turns(
    commands: Mapping[str, Sequence[str]], settings: dict[str, Any], warm_up_rounds: int
) -> dict[str, dict[str, Any]]:
    """Starts a worker for each role, one after another, and times `settings["rounds"]` of each."""
    workers: dict[str, Worker] = {}
    sides: dict[str, dict[str, Any]] = {}
    with contextlib.ExitStack() as stack:
        for role, command in commands.items():
            print(f"{settings['task']}: starting {role}", file=sys.stderr)
            worker = Worker(command, {**settings, "role": role})
            workers[role] = stack.enter_context(contextlib.closing(worker))
            first = worker.reply()
            sides[role] = {
                key: first[key] for key in ("versions", "platform", "score") if key in first
            }
            if (platform := first.get("platform")) not in (None, jax.default_backend()):
                raise ConfigError(f"{role} ran on a {platform}, and jaxrl did not.")
            if "trained_at" in first:
                sides[role]["first_update_seconds"] = first["trained_at"] - worker.started
        print(f"{settings['task']}: timing {settings['rounds']} rounds", file=sys.stderr)
        rounds = [
            {role: worker.time_round() for role, worker in workers.items()}
            for _ in range(settings["rounds"])
        ]
    for role, side in sides.items():
        side["round_seconds"] = [seconds[role] for seconds in rounds[warm_up_rounds:]]
    return sides


def peak_memory() -> dict[str, int | None]:
    """The most that this process has held on the host and, if it says, on the device."""
    unit = 1 if sys.platform == "darwin" else 1024
    return {
        "host_bytes": unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
        "device_bytes": (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"),
    }


def serve(do_round: Callable[[], Any], times_itself: bool = False, **first_reply: Any) -> None:
    """A worker's main loop. A round that `times_itself` returns its seconds."""
    reply(**first_reply)
    for _ in sys.stdin:
        began = time.perf_counter()
        outcome = do_round()
        reply(seconds=outcome if times_itself else time.perf_counter() - began)


def reply(**values: Any) -> None:
    """A worker's answer."""
    print(REPLY + json.dumps(values), flush=True)
