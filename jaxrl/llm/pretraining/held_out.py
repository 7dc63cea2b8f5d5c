"""Chooses the held-out part of a corpus from its text alone.

It works on files of documents, each closed by `END`, and holds only the held-out ones in memory.
"""

import collections
import hashlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from jaxrl.data import documents
from jaxrl.data.documents import END

USUAL_SHARE = 1 / 20
MOST_BYTES = 1_000_000
"""Unless more are asked for."""

_FEWEST_SOURCES = 16
_WHOLE_BYTES = 16_000
_ENDING_BYTES = 64
_LONG_LINE_BYTES = 64
_CANDIDATES = 1 << 16
_DOCUMENT = np.dtype([("hash", "<u8"), ("size", "<i8")])


def write_documents(blocks: Iterable[bytes], path: Path) -> int:
    """Writes them, and an index with the hash and the size of each. Returns the bytes of text."""
    count, size, open_hash = 0, 0, hashlib.sha256()
    with path.open("wb") as text, _index_path(path).open("wb") as index:
        for block in blocks:
            text.write(block)
            *closed, rest = block.split(END)
            for part in closed:
                open_hash.update(part)
                index.write(open_hash.digest()[:8] + (size + len(part)).to_bytes(8, "little"))
                size, open_hash = 0, hashlib.sha256()
            open_hash.update(rest)
            count, size = count + len(closed), size + len(rest)
        return text.tell() - count


def split_off(train: Path, held_out: Path, total: int, budget: int) -> None:
    """Moves up to `budget` of the `total` bytes from one file to the other, which is new."""
    tails = _choose(train, total, budget)
    hashes = np.fromiter(tails, np.uint64)
    found = list(_find(train, hashes))
    in_middle = _with_shared_endings(train, (x for x in found if tails[x[0]] < x[2]))
    cuts = (
        (start, size, tails[key], (size - tails[key]) // 2 * (key in in_middle))
        for key, start, size in found
    )
    with held_out.open("wb") as file:
        for block in _remove(train, cuts):
            file.write(block)
    _index_path(train).unlink()


def drop_repeats(train: Path, held_out: Path) -> int:
    """Removes the held-out passages that the training text has too, and counts their bytes.

    A passage is a run of such lines, of which one is too long to recur by chance.
    """
    texts = [text.split(b"\n") for text in held_out.read_bytes().split(END)[:-1]]
    known, dropped = _lines_in(train, {line for text in texts for line in text}) | {b""}, 0
    with held_out.open("wb") as file:
        for text in texts:
            parts: list[list[bytes]] = [[]]
            for is_known, lines in itertools.groupby(text, known.__contains__):
                run = list(lines)
                if is_known and max(map(len, run)) >= _LONG_LINE_BYTES:
                    dropped += len(b"\n".join(run))
                    parts.append([])
                else:
                    parts[-1] += run
            file.writelines(b"\n".join(part) + END for part in parts if part)
    return dropped


def drop_overlap(train: Path, held_out: Path) -> int:
    """Removes the training documents that are held out too, and counts them."""
    hashes = np.fromfile(_index_path(held_out), _DOCUMENT)["hash"]
    cuts = ((start, size, size, 0) for _, start, size in _find(train, np.unique(hashes)))
    count = sum(block.count(END) for block in _remove(train, cuts))
    for path in (train, held_out):
        _index_path(path).unlink()
    return count


def _choose(path: Path, total: int, budget: int) -> dict[int, int]:
    """How many bytes at the end of a document are held out, by its hash.

    Documents take their turns in the order of their hashes. A short one is held out whole if all
    its copies fit. A long one gives its share of the budget, and at least a sixteenth of that.
    """
    portion, tails, left = max(budget // _FEWEST_SOURCES, 1), dict[int, int](), budget
    longest_whole = max(portion, min(budget, _WHOLE_BYTES))
    count = _index_path(path).stat().st_size // _DOCUMENT.itemsize
    most = max(_CANDIDATES, 2 * count * budget // total)
    for (key, size), copies in _candidates(path, longest_whole, most):
        share = max(-(-size * budget // total), portion)
        tail = size if size <= longest_whole else min(share, left // copies)
        # A sliver of a long document would be scored with hardly any context.
        if tail * copies <= left and (tail == size or 2 * tail >= portion or not tails):
            tails[key], left = tail, left - tail * copies
    return {key: tail for key, tail in tails.items() if tail}


def _candidates(path: Path, longest_whole: int, most: int) -> Iterator[tuple[tuple[int, int], int]]:
    """The first distinct documents, each with its number of copies."""
    kept: np.ndarray = np.empty(0, _DOCUMENT)
    copies: np.ndarray = np.empty(0)
    for entries in _index(path):
        joined = np.concatenate([kept, entries])
        _, first, which = np.unique(joined["hash"], return_index=True, return_inverse=True)
        kept, copies = joined[first], np.bincount(which, np.r_[copies, np.ones(len(entries))])
        # A document comes sooner for being long, or many short ones would crowd it out.
        rank = kept["hash"] / np.maximum(kept["size"] / longest_whole, 1)
        order = np.argsort(rank, kind="stable")[:most]
        kept, copies = kept[order], copies[order]
    return zip(kept.tolist(), map(int, copies), strict=True)


def _with_shared_endings(path: Path, found: Iterable[tuple[int, int, int]]) -> set[int]:
    """The hashes of those that end as another does, such as with a licence."""
    endings = collections.defaultdict(set)
    with path.open("rb") as file:
        for key, start, size in found:
            file.seek(start + max(size - _ENDING_BYTES, 0))
            endings[file.read(min(size, _ENDING_BYTES))].add(key)
    return {key for keys in endings.values() if len(keys) > 1 for key in keys}


def _lines_in(path: Path, wanted: set[bytes]) -> set[bytes]:
    found, rest, longest = set[bytes](), b"", max(map(len, wanted), default=0)
    with path.open("rb") as file:
        for block in documents.blocks_of(file):
            *lines, rest = (rest[: longest + 1] + block).replace(END, b"\n").split(b"\n")
            found |= wanted.intersection(lines)
    return found


def _find(path: Path, hashes: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """The hash, the start and the size of each document that has one of these hashes."""
    offset = 0
    for entries in _index(path):
        sizes, found = entries["size"], np.isin(entries["hash"], hashes)
        ends = offset + np.cumsum(sizes + 1)
        columns = entries["hash"], ends - sizes - 1, sizes
        yield from zip(*(column[found].tolist() for column in columns), strict=True)
        offset = int(ends[-1])


def _remove(path: Path, cuts: Iterable[tuple[int, int, int, int]]) -> Iterator[bytes]:
    """Takes some bytes of some documents out of a file, and yields them as documents.

    A cut is a document's start, its size, that number of bytes and the number after them, which
    stay as a document of their own. The gaps close in place.
    """
    with path.open("rb", buffering=0) as source, path.open("rb+") as target:

        def read(start: int, stop: int) -> Iterator[bytes]:
            source.seek(start)
            for position in range(start, stop, documents.BLOCK_BYTES):
                yield source.read(min(documents.BLOCK_BYTES, stop - position))

        def keep(start: int, stop: int) -> None:
            if target.tell() == start:
                target.seek(stop)
            else:
                target.writelines(read(start, stop))

        def boundary(place: int) -> int:
            while next(read(place, place + 1))[0] & 0xC0 == 0x80:  # Within a character.
                place -= 1
            return place

        position = 0
        for start, size, length, after in cuts:
            stop = boundary(start + size - after)
            cut = boundary(max(stop - length, start))
            keep(position, cut)
            yield from read(cut, stop)
            yield END
            if after and cut > start:
                target.write(END)
            position = stop + (cut == start and not after)  # What stays keeps its end.
        keep(position, path.stat().st_size)
        target.truncate()


def _index(path: Path) -> Iterator[np.ndarray]:
    with _index_path(path).open("rb") as file:
        while block := file.read(4 * _CANDIDATES * _DOCUMENT.itemsize):
            yield np.frombuffer(block, _DOCUMENT)


def _index_path(path: Path) -> Path:
    return path.with_suffix(".index")
