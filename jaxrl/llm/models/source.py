"""The files of a checkpoint, in a folder or on the Hugging Face hub."""

import contextlib
import functools
import importlib
import json
import re
import zlib
from pathlib import Path
from typing import Any

from jaxrl.core import ConfigError, JaxrlError, StorageError, files

WEIGHT_FILES = "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_BASE_NAME, _BASE_REVISION = "base_model_name_or_path", "revision"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_SUFFIXES = (".json", ".jinja", ".safetensors")


def extra(module: str, name: str = "llm") -> Any:
    """One of the packages that only text and checkpoints need."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise JaxrlError(
            f'This needs {module}. In a clone of jaxrl, pip install ".[{name}]".'
        ) from error


class Source:
    """Fetches a file only when it is asked for, and all of them from one commit.

    A PEFT adapter has a `base`, which supplies the files that are not the adapter's own.
    Two are equal if they have the same address, and nothing was written there between their making.
    """

    def __init__(
        self,
        name: files.PathLike,
        revision: str | None = None,
        *,
        base: files.PathLike | None = None,
        base_commit: str | None = None,
        is_base: bool = False,
    ) -> None:
        """`base` and `base_commit` take the place of those that an adapter names."""
        self.name, self._folder = str(name), Path(name).expanduser()
        self._listed: list[str] | None = []
        if self.name and self._folder.is_dir():
            self._folder = self._folder.resolve()
            self.address: tuple[str, str | None] = str(self._folder), None
            """The name and revision that find the same files later, from anywhere."""
        elif self._folder.is_file():
            raise StorageError(f"{name} is a file. Name the folder that holds it.")
        elif isinstance(name, str) and _HUB_NAME.fullmatch(name):
            self._folder = self._download_config(revision).parent  # Named after its commit.
            self.address = name, self._folder.name
            self._listed = self._list_files()
        else:
            raise StorageError(f"There is no folder {self.name!r}.")
        self._version = self._current_version()
        self.base: Source | None = None
        if self._find(ADAPTER_CONFIG):
            if is_base:
                raise ConfigError(f"{name} is an adapter itself. Merge it into its own base first.")
            self.base = self._open_base(base, base_commit)
        elif base is not None:
            raise ConfigError(f"base applies to an adapter, and {name} has no {ADAPTER_CONFIG}.")

    @property
    def base_commit(self) -> str | None:
        """That of an adapter's base, if it is on the hub."""
        return self.base.address[1] if self.base else None

    def __hash__(self) -> int:
        return hash((self.address, self._version, self.base))

    def __eq__(self, other: object) -> bool:
        identity = self.address, self._version, self.base
        return isinstance(other, Source) and identity == (other.address, other._version, other.base)

    def check_unchanged(self) -> None:
        """Refuses a folder that was written to after this was made."""
        if self._current_version() != self._version:
            raise StorageError(f"{self.name} was changed while it was in use.")
        if self.base:
            self.base.check_unchanged()

    def find(self, file: str, *, surely: bool = False) -> Path | None:
        """Where a file is on this machine, or None if the checkpoint has no such file.

        Without the hub, the cache may not tell which it is. `surely` then refuses.
        """
        if self.base is None or file in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
            return self._find(file, surely)
        if file == "config.json" or file.endswith((".safetensors", ".index.json")):
            return self.base.find(file, surely=surely)
        path = self._find(file, surely)
        # A tokenizer is never pieced together from two.
        if path or (file != "generation_config.json" and self._has_tokenizer()):
            return path
        return self.base.find(file, surely=surely)

    def require(self, file: str) -> Path:
        """The same for a file that must exist."""
        if path := self.find(file, surely=True):
            return path
        raise StorageError(f"{self.name} has no {file}.")

    def checksum(self, file: str) -> int | None:
        """The CRC-32 of a file that must exist. A base counts by its content, wherever it is."""
        if file == ADAPTER_CONFIG:
            options = self.read_json(file) | {_BASE_NAME: None, _BASE_REVISION: None}
            return zlib.crc32(json.dumps(options, sort_keys=True).encode())
        path = self.require(file)
        return _checksum(path, _stamp(path))

    def read_json(self, file: str, *, required: bool = False) -> dict[str, Any]:
        """The object in a file. A file that may be absent then gives an empty one."""
        path = self.require(file) if required else self.find(file)
        return parse_object(files.read_text(path), f"{file} of {self.name}") if path else {}

    def _find(self, file: str, surely: bool = False) -> Path | None:
        if (self._folder / file).is_file():
            return self._folder / file
        if self._listed is None and surely and not self._absence(file).exists():
            self._listed = self._list_files()
            if self._listed is None:
                raise StorageError(
                    f"The hub cannot be reached, and the cache lacks {file} of {self.name} at "
                    f"commit {self._folder.name}. Connect once, or if that commit has no such "
                    f"file, name its folder instead: {self._folder}"
                )
        if file in (self._listed or ()):
            return self._download(file, self._folder.name)
        if self._listed and self._folder.parent.name == "snapshots":
            with contextlib.suppress(OSError):  # A cache may be read-only.
                self._absence(file).parent.mkdir(parents=True, exist_ok=True)
                self._absence(file).touch()
        return None

    def _has_tokenizer(self) -> bool:
        return any(self._find(file, surely=True) for file in _TOKENIZER_FILES)

    def _open_base(self, name: files.PathLike | None, commit: str | None) -> "Source":
        if name is not None:
            return Source(name, commit, is_base=True)
        if any(x in (self._listed or ()) or (self._folder / x).is_file() for x in WEIGHT_FILES):
            raise ConfigError(
                f"{self.name} holds both a model and an adapter, and does not say whether that is "
                f"merged in. For the model, name a folder without {ADAPTER_CONFIG}. For the "
                f"adapter, run: jaxrl export {self.name} --base=BASE --out=FOLDER"
            )
        config = self.read_json(ADAPTER_CONFIG)
        name, revision = config.get(_BASE_NAME), config.get(_BASE_REVISION)
        try:
            if not (name and isinstance(name, str) and isinstance(revision, str | None)):
                raise StorageError(f"{_BASE_NAME}={name!r} with revision={revision!r} names none.")
            return Source(name, commit or revision or None, is_base=True)
        except StorageError as error:
            raise StorageError(
                f"The base of the adapter {self.name} was not found. {error} Put its place in "
                f"{_BASE_NAME} of {ADAPTER_CONFIG}, or make a copy that names it: "
                f"jaxrl export {self.name} --base=BASE --out=FOLDER"
            ) from error

    def _download_config(self, revision: str | None) -> Path:
        """A model's, or else an adapter's."""
        try:
            return self._download("config.json", revision)
        except StorageError:
            with contextlib.suppress(StorageError):
                return self._download(ADAPTER_CONFIG, revision)
            raise

    def _current_version(self) -> tuple[Any, ...]:
        if self.address[1]:  # A commit never changes.
            return ()
        paths = sorted(x for x in self._folder.glob("*") if x.suffix in _SUFFIXES and x.is_file())
        return tuple((path.name, _stamp(path)) for path in paths)

    def _list_files(self) -> list[str] | None:
        """None if neither the hub nor its cache can tell."""
        hub, commit = extra("huggingface_hub"), self._folder.name
        # Each of the hub's HTTP clients has its own errors, and older ones cache no listing.
        with contextlib.suppress(Exception):
            return list(hub.list_repo_files(self.name, revision=commit))
        with contextlib.suppress(Exception):
            return [file.path for file in hub.get_cached_repo_tree(self.name, revision=commit)]
        return None

    def _absence(self, file: str) -> Path:
        """Where the hub's cache notes that this commit has no such file."""
        return self._folder.parent.parent / ".no_exist" / self._folder.name / file

    def _download(self, file: str, revision: str | None) -> Path:
        hub = extra("huggingface_hub")
        try:
            return Path(hub.hf_hub_download(self.name, file, revision=revision))
        except Exception as error:
            reason = " ".join(str(error.__cause__ or error).split())
            raise StorageError(
                f"There is no folder {self.name}, and the hub did not give its {file}: {reason}"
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


def _stamp(path: Path) -> tuple[int, ...]:
    """A copy may keep the size and the time of modification, but not the time of change."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


@functools.lru_cache(maxsize=256)
def _checksum(path: Path, stamp: tuple[int, ...]) -> int | None:
    return files.checksum(path)
