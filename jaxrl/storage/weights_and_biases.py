"""A copy of the metrics for Weights & Biases."""

import contextlib
import importlib.util
import json
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxrl.core import ConfigError, StorageError, files, warning_log
from jaxrl.core.behaviour.hashing import digest
from jaxrl.core.problem import as_stored
from jaxrl.storage.dashboard import Dashboard, metrics_of
from jaxrl.storage.manifest import by_run
from jaxrl.storage.paths import WANDB_FILE
from jaxrl.storage.progress import Row, Run

MAX_RUNS = 256

_NAME = r"[^/\\#?%:]{1,128}"
_LONGEST_LABEL = 100
_PASSWORD_IN_A_URL = re.compile(r'(?<=://)[^/\s"@]*@')
_EXIT_CODES = {"diverged": 1, "no_signal": 1, "unfinished": 255}
# The command line, the output and a git remote may hold credentials. And each run of the sweep
# would monitor the same machine.
_NOTHING_ELSE: dict[str, Any] = {
    "console": "off",
    "disable_git": True,
    "save_code": False,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


class WandbLog(Dashboard):
    """One W&B run for each run, open from its first new row until it ends."""

    def __init__(
        self, project: str, configs: Mapping[int, dict[str, Any]], workdir: Path | None, fresh: bool
    ) -> None:
        """Each config has `algorithm`, `env`, `overrides` and `seed`. A fresh sweep has new ids."""
        self._project, self._configs, self._workdir = project, configs, workdir
        stored = {} if fresh else self._stored()
        self._id: str = stored.get("id") or secrets.token_hex(6)
        # By id, the last step of runs that were closed. A kill may lose what an open one was given.
        self._delivered: dict[str, int] = stored.get("steps", {})
        self._open: dict[int, Any] = {}
        self._steps: dict[int, int] = {}
        self._has_started = self._has_failed = False
        self._store()

    @staticmethod
    def check_project(project: object) -> None:
        """Raises `ConfigError` for a name that W&B would refuse, or without its package."""
        if not (isinstance(project, str) and re.fullmatch(f"({_NAME}/)?{_NAME}", project)):
            raise ConfigError(
                f"wandb={project!r} must name a project, as PROJECT or TEAM/PROJECT, in at most "
                "128 characters and without any of \\ # ? % :"
            )
        # A folder of W&B's logs has the package's name, and no origin.
        if not getattr(importlib.util.find_spec("wandb"), "origin", None):
            raise ConfigError("Logging to Weights & Biases needs wandb: pip install wandb.")

    @staticmethod
    def log_in() -> None:
        """Raises `ConfigError` if W&B is online and has no valid key."""
        import wandb

        try:
            if wandb.setup().settings.mode == "online":
                wandb.login()
        except wandb.Error as error:
            raise ConfigError(
                f"Could not log in to Weights & Biases: {error} Run `wandb login`, or set "
                "WANDB_MODE=offline."
            ) from error

    def write_metrics(self, rows: Sequence[Row]) -> None:
        """W&B cannot take a row back, so this only adds those that it lacks."""
        self.append_metrics(rows)

    def append_metrics(self, rows: Sequence[Row]) -> None:
        for run, own in by_run(rows).items():
            self._steps.setdefault(run, self._delivered.get(self._id_of(run), -1))
            if own[-1]["step"] > self._steps[run] and not self._has_failed:
                with self._sparing_training():
                    self._send(run, own)

    def note_runs(self, runs: Sequence[Run]) -> None:
        for run in runs:
            if run.run in self._open and run.status != "unfinished":
                best = {f"best/{name}": x for name, x in run.best.items()}
                self._finish(run.run, run.status, run.final | best)

    def close(self) -> None:
        for run in list(self._open):
            self._finish(run, "unfinished", {})

    def _send(self, run: int, rows: Sequence[Row]) -> None:
        if run not in self._open:
            self._open[run] = self._start(run)
        for row in (x for x in rows if x["step"] > self._steps[run]):
            numbers = metrics_of(row) | {"iteration": row["iteration"]}
            self._open[run].log(numbers, step=row["step"], commit=True)
            self._steps[run] = row["step"]

    def _start(self, run: int) -> Any:
        import wandb

        config = json.loads(_PASSWORD_IN_A_URL.sub("", json.dumps(as_stored(self._configs[run]))))
        swept = (f"{name}={value}" for name, value in config["overrides"].items())
        method = config["algorithm"]["name"] + " fine-tuned" * ("init_from" in config)
        label = " ".join([method, str(config["env"]["name"]), *swept])
        # Sweeps with other fixed options must not share a group, whose runs W&B averages.
        fixed = [config.get(name) for name in ("algorithm", "env", "init_from")]
        options = digest(json.dumps(fixed, sort_keys=True))[:6]
        team, _, project = self._project.rpartition("/")
        silent, self._has_started = self._has_started, True  # The first run shows the links.
        return wandb.init(
            entity=team or None,
            project=project,
            dir=self._workdir,
            id=self._id_of(run),
            resume="allow",
            reinit="create_new",
            group=f"{label[:_LONGEST_LABEL]} ({options})",
            name=f"{label[:_LONGEST_LABEL]} seed={config['seed']}",
            config=config | {"run": run},
            settings=wandb.Settings(quiet=True, silent=silent, **_NOTHING_ELSE),
        )

    def _finish(self, run: int, status: str, scores: Mapping[str, float]) -> None:
        with self._sparing_training():
            opened = self._open.pop(run)
            opened.summary.update({**scores, "status": status})
            opened.finish(exit_code=_EXIT_CODES.get(status, 0))
            self._delivered[self._id_of(run)] = self._steps[run]
            self._store()

    def _id_of(self, run: int) -> str:
        return f"{self._id}-{run}-{self._configs[run]['seed']}"

    @contextlib.contextmanager
    def _sparing_training(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A lost connection or a dead service, under many names.
            if not self._has_failed:
                later = " Repeat the command to send the rest." if self._workdir else ""
                warning_log.show(f"Training goes on without Weights & Biases: {error!r}.{later}")
            self._has_failed = True

    def _stored(self) -> dict[str, Any]:
        if self._workdir is None or not (path := self._workdir / WANDB_FILE).exists():
            return {}
        try:
            stored = files.read_document(path, "project", "id", "steps")
        except StorageError as error:
            raise StorageError(f"{error} Delete it to log to new W&B runs.") from error
        return stored if stored["project"] == self._project else {}

    def _store(self) -> None:
        if self._workdir:
            document = {"project": self._project, "id": self._id, "steps": self._delivered}
            files.write_document(self._workdir / WANDB_FILE, document)
