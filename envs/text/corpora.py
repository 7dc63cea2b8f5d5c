"""A corpus from a user's own files, and one that every Python has."""

import os
from collections.abc import Iterator
from pydoc_data.topics import topics

from jaxrl.core import ConfigError, describe, option
from jaxrl.llm.pretraining.corpus import Corpus
from jaxrl.llm.pretraining.sources import CorpusReader


class CorpusFiles(CorpusReader):
    """Your own text to pretrain on: a plain file, JSON Lines, Parquet, or a folder of those."""

    path: str | None = option(None, "The file or folder, as --data gives it.")
    held_out_path: str | None = option(None, "A file or folder to evaluate on. [part of the text]")
    held_out_bytes: int | None = option(
        None, "The size of that part. [a twentieth of the text, and at most 1 MB]", minimum=1
    )

    def __post_init__(self) -> None:
        for name in ("path", "held_out_path"):
            if isinstance(given := getattr(self, name), os.PathLike):
                object.__setattr__(self, name, os.fspath(given))
        super().__post_init__()

    def build(self) -> Corpus:
        """The corpus, with these options in its description."""
        if not (self.path or self.held_out_path):
            raise ConfigError("A corpus needs a file or a folder: --data=PATH, or path in Python.")
        train = self.documents(self.path, needs_separator=True) if self.path else None
        held_out = self.documents(self.held_out_path) if self.held_out_path else None
        options = {name: x for name, x in describe(self).items() if name != "type"}
        return Corpus.of_files(train, held_out, options)


def python_manual() -> Corpus:
    """The language reference that comes with Python, as `help()` shows it: about 370 kB."""
    return Corpus(_without_repeats(sorted(topics.values(), key=len)), name="PythonManual")


def _without_repeats(documents: list[str]) -> Iterator[str]:
    """Long topics repeat short ones, which would put held-out paragraphs into the training text."""
    seen = set[str]()
    for document in documents:
        paragraphs = dict.fromkeys(document.strip().split("\n\n"))
        yield "\n\n".join(x for x in paragraphs if x not in seen)
        seen.update(paragraphs)


TASKS = {"Corpus": CorpusFiles, "PythonManual": python_manual}
