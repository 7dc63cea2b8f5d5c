"""Empties a run directory of what jaxrl wrote, and of nothing else.

The run ends by one rename, which moves its `config.json` aside. Until the new config is written,
that marks the directory, so no command can take what is left of the old run for a run.
"""

import contextlib
import re
import shutil
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxrl.core import StorageError, files
from jaxrl.storage.directory import RunDirectory
from jaxrl.storage.paths import ADAPTER_FOLDER, CONFIG_FILE

ASIDE_FOLDER = ".overwritten"

_UNFINISHED = r"(\.next)?(\.partial|\.old)?"
_TOKENIZER_FILE = (
    r"(generation_config|tokenizer|tokenizer_config|special_tokens_map)\.json|chat_template\.jinja"
)
# By the pattern of its name: None for what goes whole, or what a folder holds of ours.
_Layout = dict[str, "_Layout | None"]
_MODEL: _Layout = {
    _TOKENIZER_FILE: None,
    r"(config|jaxrl_run)\.json|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?": None,
    ADAPTER_FOLDER: {_TOKENIZER_FILE: None, r"adapter_(config\.json|model\.safetensors)": None},
}
_ARTIFACTS: _Layout = {
    "policies|snapshots": {rf"run_\d+\.npz{_UNFINISHED}": None},
    "models": {r"run_\d+": _MODEL, r"run_\d+\.(partial|old)": None},
}
_OURS: _Layout = {
    rf"((summary|wandb)\.json|(metrics|samples)\.jsonl){_UNFINISHED}": None,
    "checkpoints": {r"batch_\d+": {rf"(\d+|next){_UNFINISHED}": None}},
    **_ARTIFACTS,
    "best|diverged": _ARTIFACTS,
    "init_from": {rf"[0-9a-f]{{64}}\.npz{_UNFINISHED}": None},
    "tensorboard": {r"run_\d+": {rf"events\.out\.tfevents\.jaxrl{_UNFINISHED}": None}},
}


def config_folder(workdir: Path) -> Path:
    """Where the config of a directory is, also if overwriting it was interrupted."""
    return workdir if (workdir / CONFIG_FILE).exists() else workdir / ASIDE_FOLDER


def was_interrupted(workdir: Path) -> bool:
    """Whether a command began to remove the run, and did not get as far as starting its own."""
    return (workdir / ASIDE_FOLDER / CONFIG_FILE).exists() and config_folder(workdir) != workdir


class Removal:
    """That of the run in a locked directory. Making it checks all, and removes nothing."""

    def __init__(self, directory: RunDirectory, spared: Container[str] = ()) -> None:
        """`spared` are the hashes of first weights that the new run starts from too."""
        self._directory, path = directory, directory.path
        # An edited config still shows that this is a run. Another program's does not.
        required = ("algorithm", "env", "seeds", "batches")
        self._config = files.read_document(config_folder(path) / CONFIG_FILE, *required)
        self._entries, self._folders = list[Path](), list[Path]()
        self._find(path, _OURS)
        self._entries = [x for x in self._entries if x.stem not in spared]
        found = (*self._entries, *self._folders)
        for link in filter(Path.is_symlink, (*self._folders, path / ASIDE_FOLDER)):
            if link.name == ASIDE_FOLDER or any(link in x.parents for x in found):
                raise StorageError(
                    f"{link} is a link, which overwrite does not follow. Remove the link, or what "
                    "the run left behind it. Nothing has been removed."
                )
        # A new model takes the place of the whole folder, as does that of a run that diverges.
        models = (x for x in self._folders if "models" in x.relative_to(path).parent.parts)
        ours = {*self._entries, *self._folders}
        if foreign := next((x for y in models for x in y.iterdir() if x not in ours), None):
            raise StorageError(
                f"jaxrl did not write {foreign}, and a new model would replace its folder. Move it "
                "first. Nothing has been removed."
            )

    def takes(self, paths: Sequence[Path]) -> Path | None:
        """The first of these that leads to anything that will be removed, or to its folder."""
        doomed, folders = set(self._entries), set(self._folders)
        for path in paths:
            with contextlib.suppress(OSError, ValueError, RuntimeError):  # Any text may be given.
                real = path.expanduser().resolve(strict=True)
                if real in folders or doomed.intersection((real, *real.parents)):
                    return path
        return None

    def describe(self) -> str:
        """What goes, in one sentence."""
        path, config = self._directory.path, self._config
        runs = sum(len(batch["runs"]) for batch in config["batches"])
        tops = {x.relative_to(path).parts[0] for x in self._entries}
        names = [CONFIG_FILE, *sorted(x + "/" * (path / x).is_dir() for x in tops)]
        found = (x for entry in self._entries for x in _files_in(entry))
        return (
            f"Overwriting {path}: removing {runs:,} run{'s' * (runs != 1)} of "
            f"{config['algorithm'].get('name')} on {config['env'].get('name')}, with jaxrl's "
            f"{files.format_bytes(sum(x.lstat().st_size for x in found))} in {', '.join(names)}."
        )

    def replace_by(self, config: dict[str, Any]) -> None:
        """Leaves only the new config, and the user's own files."""
        path = self._directory.path
        aside = path / ASIDE_FOLDER / CONFIG_FILE
        try:
            aside.parent.mkdir(exist_ok=True)
            if (path / CONFIG_FILE).exists():
                (path / CONFIG_FILE).replace(aside)
            for entry in self._entries:
                (shutil.rmtree if _is_folder(entry) else Path.unlink)(entry)
            self._directory.write_config(config)
            aside.unlink()
        except OSError as error:
            raise StorageError(
                f"Could not remove {error.filename}: {error.strerror}. Put that right and repeat "
                "the command."
            ) from error
        for folder in (*reversed(self._folders), aside.parent):
            with contextlib.suppress(OSError):  # It holds something of the user's, or is a link.
                folder.rmdir()

    def _find(self, folder: Path, layout: _Layout) -> None:
        for path in sorted(folder.iterdir()):
            for pattern, inner in layout.items():
                if not re.fullmatch(pattern, path.name):
                    continue
                if inner is None:
                    self._entries.append(path)
                elif path.is_dir():
                    self._folders.append(path)
                    self._find(path, inner)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _files_in(path: Path) -> Iterator[Path]:
    if not _is_folder(path):
        yield path
        return
    for inner in path.iterdir():
        yield from _files_in(inner)
