"""The files of a checkpoint, in a folder or on the Hugging Face hub."""

import importlib
import json
import logging
import re
from pathlib import Path
from typing import Any

from jaxrl import files
from jaxrl.errors import JaxrlError, StorageError

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)

_logger = logging.getLogger("jaxrl")


def extra(module: str, name: str = "llm") -> Any:
    """One of the packages that only text and checkpoints need."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise JaxrlError(
            f'This needs {module}. In a clone of jaxrl, pip install ".[{name}]".'
        ) from error


class Source:
    """Fetches a file only when it is asked for, and all of them from one commit."""

    def __init__(self, name: files.PathLike, revision: str | None = None) -> None:
        self.name, self._folder = str(name), Path(name).expanduser()
        self._on_hub: list[str] = []
        if self.name and self._folder.is_dir():
            self._folder = self._folder.resolve()
            self.address: tuple[str, str | None] = str(self._folder), None
            """The name and revision that find the same files later, from anywhere."""
            return
        if self._folder.is_file():
            raise StorageError(f"{name} is a file. Name the folder that holds config.json.")
        if not (isinstance(name, str) and _HUB_NAME.fullmatch(name)):
            raise StorageError(f"There is no folder {self.name!r}.")
        self._folder = self._download("config.json", revision).parent  # Named after its commit.
        self.address = name, self._folder.name
        try:
            hub = extra("huggingface_hub")
            self._on_hub = hub.list_repo_files(name, revision=self._folder.name)
        except Exception as error:  # Each of the hub's HTTP clients has its own errors.
            _logger.warning("Using only the cached files of %s: %s", name, _one_line(error))

    def find(self, file: str) -> Path | None:
        """Where a file is on this machine, or None if the checkpoint has no such file."""
        if (self._folder / file).is_file():
            return self._folder / file
        return self._download(file, self._folder.name) if file in self._on_hub else None

    def require(self, file: str) -> Path:
        """The same for a file that must exist."""
        if path := self.find(file):
            return path
        raise StorageError(f"{self.name} has no {file}.")

    def read_json(self, file: str, *, required: bool = False) -> dict[str, Any]:
        """The object in a file. A file that may be absent then gives an empty one."""
        path = self.require(file) if required else self.find(file)
        return parse_object(files.read_text(path), f"{file} of {self.name}") if path else {}

    def _download(self, file: str, revision: str | None) -> Path:
        hub = extra("huggingface_hub")
        try:
            return Path(hub.hf_hub_download(self.name, file, revision=revision))
        except Exception as error:
            raise StorageError(
                f"There is no folder {self.name}, and the hub did not give its {file}: "
                f"{_one_line(error.__cause__ or error)}"
            ) from error


def parse_object(text: str, origin: str) -> dict[str, Any]:
    """A JSON object."""
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise StorageError(f"{origin} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise StorageError(f"{origin} must hold a JSON object.")
    return content


def _one_line(error: BaseException) -> str:
    return " ".join(str(error).split())
