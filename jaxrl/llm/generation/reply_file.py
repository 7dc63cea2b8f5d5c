"""A file of replies in JSON Lines, which the command that began it continues."""

import base64
import contextlib
import datetime
import itertools
import json
import math
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

from jaxrl.core import ConfigError, StorageError, activity, files, lockstep
from jaxrl.core.behaviour.hashing import digest
from jaxrl.core.differences import differences
from jaxrl.data.names import field_name
from jaxrl.data.tables import Number
from jaxrl.llm.generation.job import Job, JobOptions, Reply
from jaxrl.llm.generation.token_distribution import Sampling
from jaxrl.llm.generation.unmasking import Unmasking
from jaxrl.llm.tasks.columns import Columns

SETTINGS_SUFFIX = ".settings.json"

_ADDED_FIELDS = ("sample", "reply", "cut_off")
_DIGESTS = {
    "model": "the model's files",
    "tokenizer": "the tokenizer, or the chat template or its options",
    "data": "the rows of the data",
    "prompts": "the prompts' tokens",
}
# JSON allows these in a string, but some readers end a line at them.
_LINE_ENDS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
_ELSEWHERE = "Name another file to write, or delete that one."


def generate_file(
    model: files.PathLike,
    data: files.PathLike,
    out: files.PathLike,
    *,
    num_samples: int = 1,
    max_new_tokens: int | None = None,
    sampling: Sampling | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    chat: bool | None = None,
    system: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | str | None = None,
    unmasking: Unmasking | None = None,
    suffix: str | None = None,
    dtype: Any = "float32",
    revision: str | None = None,
    progress: bool = True,
    **columns: Any,
) -> Path:
    """Samples a checkpoint's replies to each row of `data`, and returns the path of `out`.

    `out` gets a line of JSON for each reply: the row's columns, then `sample`, `reply` and
    `cut_off`. The same call continues a file that it has begun, and any other is refused.

    `system` and `suffix` are for the rows that have none. `columns` are those options of the task
    `Data` that say how to read a file, such as `prompt_column`. The others are as in `generate`
    and `load_model`.
    """
    options = JobOptions(
        num_samples=num_samples,
        max_new_tokens=max_new_tokens,
        sampling=Sampling() if sampling is None else sampling,
        unmasking=unmasking,
        seed=seed,
        batch_size=batch_size,
        chat=chat,
        system=system,
        suffix=suffix,
    )
    reader, path = Columns(**columns), checked_path(out, data)
    rows = reader.rows(os.fspath(data))
    loading = {"chat_template_kwargs": chat_template_kwargs, "dtype": dtype, "revision": revision}
    with activity.shown(progress):
        job = Job(model, reader.by_role(rows), options, **loading)
        write_replies(job, list(rows.values()), path, progress)
    return path


def checked_path(out: files.PathLike, data: files.PathLike | None) -> Path:
    """Refuses a place for replies that cannot be written, or that holds something else."""
    path = Path(out).expanduser()
    if path.suffix.lower() not in (".jsonl", ".ndjson"):
        raise ConfigError(f"Replies are written as JSON Lines, so {out} must end in .jsonl.")
    if data is not None and path.resolve() == Path(data).expanduser().resolve():
        raise ConfigError(f"{out} is the data itself. Name another file for the replies.")
    files.check_writable(path)
    if _is_begun(path) and not _settings_path(path).exists():
        raise ConfigError(
            f"{out} exists, and there is no {_settings_path(path).name} to say what wrote it. "
            f"{_ELSEWHERE}"
        )
    return path


class Lines:
    """The text of a file of replies to some rows."""

    def __init__(self, rows: Sequence[Mapping[str, Any]], num_samples: int) -> None:
        taken = {field_name(name) for row in rows for name in row}
        endings = itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
        choices = ([name + ending for name in _ADDED_FIELDS] for ending in endings)
        self.names = next(filter(taken.isdisjoint, choices))
        """Those of the fields that it adds, which no row has."""
        self._rows, self._num_samples = [_one_line(row) for row in rows], num_samples

    def digest(self) -> str:
        """Of the rows."""
        return digest(*map(digest, self._rows))

    def start(self, index: int) -> str:
        """The part of a line that comes before its reply."""
        row, sample = divmod(index, self._num_samples)
        return f'{self._rows[row][:-1]}, "{self.names[0]}": {sample}, "{self.names[1]}": '

    def text(self, first: int, replies: Iterable[Reply]) -> str:
        """The lines from one index on."""
        return "".join(
            f'{self.start(index)}{_one_line(text)}, "{self.names[2]}": {json.dumps(is_cut_off)}}}\n'
            for index, (text, is_cut_off) in enumerate(replies, first)
        )


def write_replies(job: Job, rows: Sequence[Mapping[str, Any]], path: Path, progress: bool) -> None:
    """Adds the replies that a file lacks. `rows` are as the lines should repeat them."""

    def announce(message: str) -> None:
        if progress:
            with contextlib.suppress(OSError):  # The work goes on if a log file's disk is full.
                print(message, file=sys.stderr, flush=True)

    if not lockstep.is_leader():  # It only lends its devices.
        for _ in _remaining(job, 0):
            pass
        return
    lines = Lines(rows, job.options.num_samples)
    with _locked(path):
        if _is_begun(path):
            stored = files.read_document(_settings_path(path), "settings")["settings"]
            job.prefer_batch_size(stored.get("batch_size"))
            _check_settings(path, stored, _settings(job, lines))
            done, cut_off = _keep_whole_lines(path, lines, job.size)
        else:
            name, commit = job.source.address
            document = {"model": name, "commit": commit, "settings": _settings(job, lines)}
            files.write_document(_settings_path(path), document)
            done = cut_off = 0
        if done < job.size:
            begun = f", after the {done:,} that it has" if done else ""
            announce(f"Sampling {job.size - done:,} replies into {path}{begun}.")
        for replies in _remaining(job, done):
            files.append(path, lines.text(done, replies).encode())
            with files.writing(path):
                files.flush(path)
            done, cut_off = done + len(replies), cut_off + sum(x.is_cut_off for x in replies)
    announce(
        f"{path} has all {done:,} replies, in the field {lines.names[1]}. "
        f"Cut off at {job.limit:,} tokens: {cut_off:,}."
    )


def _remaining(job: Job, done: int) -> Iterator[list[Reply]]:
    """Only the leader has read the file, so every process goes on as it does."""
    done, batch_size = lockstep.from_leader([done, job.options.batch_size])
    job.prefer_batch_size(batch_size)
    return job.replies(done)


def _settings(job: Job, lines: Lines) -> dict[str, Any]:
    return job.describe() | {"data": lines.digest()}


def _is_begun(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _settings_path(path: Path) -> Path:
    return path.with_name(path.name + SETTINGS_SUFFIX)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The lock dies with the process, however that ends."""
    real = path.resolve()
    lock = filelock.FileLock(real.with_name(f".{real.name}.lock"), blocking=False)
    with files.writing(path):
        try:
            lock.acquire()
        except filelock.Timeout:
            raise StorageError(
                f"Another process is writing {path}. Wait for it, or name another file."
            ) from None
    try:
        yield
    finally:
        lock.release()


def _check_settings(path: Path, stored: dict[str, Any], settings: dict[str, Any]) -> None:
    found = list(differences((), stored, json.loads(json.dumps(settings))))
    # Most other changes change the tokens too.
    found = [x for x in found if x.path != ("prompts",)] or found
    if any(x.path == ("draws",) for x in found):
        raise ConfigError(
            f"{path} was begun by a version of jaxrl that draws other replies from the same seed. "
            f"Its lines are sound, but only that version can continue it. {_ELSEWHERE}"
        )
    if found:
        named = "; ".join(_DIGESTS.get(str(x.path[0]), str(x)) for x in found)
        raise ConfigError(f"{path} was written with other settings: {named}. {_ELSEWHERE}")


def _keep_whole_lines(path: Path, lines: Lines, size: int) -> tuple[int, int]:
    """Drops a last line that a kill has torn. Counts the others, and those that were cut off."""
    done = cut_off = length = 0
    with files.writing(path), path.open("rb") as file:
        for line in file:
            start = lines.start(done).encode() if done < size else b"\n"
            is_whole = line.endswith(b"\n")
            # After a power cut, a file may end in zeros.
            is_ours = line.startswith(start) or start.startswith(line.rstrip(b"\0"))
            try:
                if done == size or not is_ours:
                    raise ValueError(line)
                cut_off += is_whole and json.loads(line)[lines.names[2]] is True
            except (ValueError, KeyError):
                raise ConfigError(
                    f"{path} was edited: line {done + 1} is not the one that was written there. "
                    f"{_ELSEWHERE}"
                ) from None
            if not is_whole:
                os.truncate(path, length)
                break
            done, length = done + 1, length + len(line)
    return done, cut_off


def _one_line(value: Any) -> str:
    return _as_json(value).translate(_LINE_ENDS).encode(errors="backslashreplace").decode()


def _as_json(value: Any) -> str:
    """Numbers keep their spelling. What only Parquet can hold becomes text."""
    if isinstance(value, Mapping):
        items = (f"{_as_json(str(name))}: {_as_json(x)}" for name, x in value.items())
        return f"{{{', '.join(items)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_as_json, value))}]"
    if isinstance(value, Number):
        return str(value)
    if isinstance(value, float) and not math.isfinite(value):
        return "null"
    if isinstance(value, bytes):
        value = base64.b64encode(value).decode()
    elif isinstance(value, datetime.date | datetime.time):
        value = value.isoformat()
    return json.dumps(value, ensure_ascii=False, default=str)
