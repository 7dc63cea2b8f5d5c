"""Documents to pretrain on, of which some are held out."""

import contextlib
import dataclasses
import functools
import hashlib
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from jaxrl.core import ConfigError, checked, warning_log
from jaxrl.core.behaviour.hashing import Table
from jaxrl.data.documents import END, blocks_of, count_byte
from jaxrl.llm.pretraining import held_out as splitting, store
from jaxrl.llm.pretraining.sources import Documents, from_strings

MIN_BYTES = 100

_SIDES = ("train", "held_out")
_logger = logging.getLogger("jaxrl")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Text:
    """One side of a corpus: a file of UTF-8 in the cache, in which `END` closes each document."""

    path: Path
    num_bytes: int
    num_documents: int
    digest: str


class Corpus:
    """Text to pretrain a language model on. For files, use `envs.make("Corpus", path=...)`.

    Args:
      documents: A string for each. They are read once, into a cache on disk, so a generator may
        give more than fits in memory. Blank ones are left out.
      held_out: Documents to evaluate on. By default the text itself decides which part is.
      held_out_bytes: The size of that part. By default a twentieth of the text, and at most 1 MB.
      name: For logs and reports.
    """

    train: Text
    held_out: Text
    is_unseen: bool = False
    """Whether evaluation takes other held-out text than that which has chosen a best policy."""

    @warning_log.remembered
    def __init__(
        self,
        documents: Iterable[str],
        held_out: Iterable[str] | None = None,
        *,
        held_out_bytes: int | None = None,
        name: str = "Corpus",
    ) -> None:
        self.name = self.origin = checked("name", name, str)
        self.options: dict[str, Any] | None = None
        """Those that `envs.make` took, if it made this corpus."""
        with contextlib.ExitStack() as stack:
            train, held = stack.enter_context(from_strings(documents, name, "document")), None
            if held_out is not None:
                held = stack.enter_context(from_strings(held_out, "held_out", "held-out document"))
            self._prepare(train, held, held_out_bytes)

    @classmethod
    def of_files(
        cls, train: Documents | None, held_out: Documents | None, options: dict[str, Any]
    ) -> Self:
        """For `envs.make`. Without `train`, it can only be evaluated on."""
        corpus = cls.__new__(cls)
        corpus.name, corpus.options = "Corpus", options
        corpus.origin = options["path"] or options["held_out_path"]
        corpus._prepare(train, held_out, options["held_out_bytes"])
        return corpus

    def describe(self) -> dict[str, Any]:
        """JSON data that identifies the corpus, by its content."""
        sides = zip(_SIDES, (self.train, self.held_out), strict=True)
        return {
            "name": self.name,
            "family": "corpus",
            **{side: f"{x.num_bytes} bytes, {x.digest[:16]}" for side, x in sides},
            **({} if self.options is None else {"options": self.options}),
        }

    def _behaviour_parts(self) -> dict[str, Any]:
        """A sweep over files describes only one of them, and records this for each."""
        digests = {"training text": self.train.digest, "held-out text": self.held_out.digest}
        return {"corpus": Table(lambda: digests)}

    def _prepare(self, train: Documents | None, held: Documents | None, size: int | None) -> None:
        size = checked("held_out_bytes", size, int | None, minimum=1)
        if held and size:
            raise ConfigError("The held-out text is given, so leave held_out_bytes out.")
        key = [train and train.key, held and held.key, size]
        folder, summary = store.cached("text", key, functools.partial(_write, train, held, size))
        self.train, self.held_out = (Text(path=folder / x, **summary[x]) for x in _SIDES)
        if dropped := summary["dropped"]:
            _logger.warning("%d training documents are left out, being held out too.", dropped)
        if repeated := summary["repeated"]:
            _logger.warning("%d held-out bytes are left out, being trained on too.", repeated)


def _write(
    train: Documents | None, held: Documents | None, budget: int | None, folder: Path
) -> store.Summary:
    train_path, held_path = (folder / side for side in _SIDES)
    total, dropped, repeated = _copy(train, train_path), 0, 0
    if train and total < MIN_BYTES:
        raise ConfigError(
            f"{train.name} is too short: it has {total} bytes of text, and a corpus needs at least "
            f"{MIN_BYTES}."
        )
    if held:
        _copy(held, held_path)
        dropped = splitting.drop_overlap(train_path, held_path)
    elif train:
        if budget and 2 * budget > total:
            raise ConfigError(
                f"held_out_bytes={budget} is more than half of {train.name}, which has {total}."
            )
        budget = budget or min(int(total * splitting.USUAL_SHARE), splitting.MOST_BYTES)
        splitting.split_off(train_path, held_path, total, budget)
        repeated = splitting.drop_repeats(train_path, held_path)
    summary = {side: _summary(folder / side) for side in _SIDES}
    if train and not summary["train"]["num_bytes"]:
        raise ConfigError(f"All of {train.name} is held out too, which leaves none to train on.")
    if train and repeated and not summary["held_out"]["num_bytes"]:
        raise ConfigError(
            f"Nothing of {train.name} can be held out: the rest of the text repeats all "
            "of that part. Remove the repeats, or give held-out text of your own."
        )
    if train and not summary["held_out"]["num_bytes"]:
        raise ConfigError(
            f"Nothing of {train.name} can be held out: the copies of each document fill more than "
            f"held_out_bytes={budget}. Raise that, or give held-out text of your own."
        )
    return summary | {"dropped": dropped, "repeated": repeated}


def _copy(source: Documents | None, path: Path) -> int:
    """Returns the bytes of text."""
    blocks = store.with_progress(source.blocks(), f"Reading {source.name}") if source else ()
    total = splitting.write_documents(blocks, path)
    if source and not total:
        raise ConfigError(f"{source.name} is empty: it has no text but white space.")
    return total


def _summary(path: Path) -> dict[str, Any]:
    digest, count = hashlib.sha256(), 0
    with path.open("rb") as file:
        for block in blocks_of(file):
            digest.update(block)
            count += count_byte(block, END)
        size = file.tell() - count
    return {"num_bytes": size, "num_documents": count, "digest": digest.hexdigest()}
