"""Chooses the held-out part of a corpus from its text alone.

It works on files of documents, each closed by `END`, and holds a bounded number in memory.
"""

import hashlib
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
    cuts = ((start, size, tails[key]) for key, start, size in _find(train, hashes))
    with held_out.open("wb") as file:
        for block in _remove(train, cuts):
            file.write(block)
    _index_path(train).unlink()


def drop_overlap(train: Path, held_out: Path) -> int:
    """Removes the training documents that are held out too, and counts them."""
    hashes = np.fromfile(_index_path(held_out), _DOCUMENT)["hash"]
    cuts = ((start, size, size) for _, start, size in _find(train, np.unique(hashes)))
    count = sum(block.count(END) for block in _remove(train, cuts))
    for path in (train, held_out):
        _index_path(path).unlink()
    return count


def _choose(path: Path, total: int, budget: int) -> dict[int, int]:
    """How many bytes at the end of a document are held out, by its hash.

    Documents take their turns in the order of their hashes. A short one is held out whole if all
    its copies fit. A long one gives its share of the budget, and at least a sixteenth of that.
    """
    portion, tails, left = max(budget // _FEWEST_SOURCES, 1), {}, budget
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
    kept, copies = np.empty(0, _DOCUMENT), np.empty(0)
    for entries in _index(path):
        joined = np.concatenate([kept, entries])
        _, first, which = np.unique(joined["hash"], return_index=True, return_inverse=True)
        kept, copies = joined[first], np.bincount(which, np.r_[copies, np.ones(len(entries))])
        # A document comes sooner for being long, or many short ones would crowd it out.
        rank = kept["hash"] / np.maximum(kept["size"] / longest_whole, 1)
        order = np.argsort(rank, kind="stable")[:most]
        kept, copies = kept[order], copies[order]
    return zip(kept.tolist(), map(int, copies), strict=True)


def _find(path: Path, hashes: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """The hash, the start and the size of each document that has one of these hashes."""
    offset = 0
    for entries in _index(path):
        sizes, found = entries["size"], np.isin(entries["hash"], hashes)
        ends = offset + np.cumsum(sizes + 1)
        columns = entries["hash"], ends - sizes - 1, sizes
        yield from zip(*(column[found].tolist() for column in columns), strict=True)
        offset = int(ends[-1])


def _remove(path: Path, cuts: Iterable[tuple[int, int, int]]) -> Iterator[bytes]:
    """Takes the last bytes of some documents out of a file, and yields them as documents.

    A cut is a document's start, its size and that number of bytes. The gaps close in place.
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

        position = 0
        for start, size, tail in cuts:
            cut, end = start + size - tail, start + size
            while next(read(cut, cut + 1))[0] & 0xC0 == 0x80:  # Within a character.
                cut -= 1
            keep(position, cut)
            yield from read(cut, end + 1)
            position = end + (cut == start)  # What stays of a document keeps its end.
        keep(position, path.stat().st_size)
        target.truncate()


def _index(path: Path) -> Iterator[np.ndarray]:
    with _index_path(path).open("rb") as file:
        while block := file.read(4 * _CANDIDATES * _DOCUMENT.itemsize):
            yield np.frombuffer(block, _DOCUMENT)


def _index_path(path: Path) -> Path:
    return path.with_suffix(".index")
