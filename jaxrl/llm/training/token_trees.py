"""Rows without padding: as a tree of tokens, in which rows share whatever they start with.

Everything here is NumPy on the host.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxrl.core import Record
from jaxrl.llm.training.rows import Rows


class Size(NamedTuple):
    """The tokens that a model reads, and the number that it scores."""

    read: int
    scored: int


class TokenTree(Record):
    """Its nodes are in depth-first order, so each one's descendants follow it directly."""

    tokens: np.ndarray
    depths: np.ndarray
    ends: np.ndarray
    """One past each node's last descendant."""
    sources: np.ndarray
    """[scored]: the node that precedes each scored token."""
    targets: np.ndarray
    """[scored]: that token."""


class Pack(NamedTuple):
    """Some prompts with all their rows."""

    tree: TokenTree
    places: np.ndarray
    """[rows, L]: each token's place among the scored ones, or -1 if this pack lacks it."""


class Layout:
    """The tokens that each of some rows needs to be read."""

    def __init__(self, rows: Rows) -> None:
        self._tokens, self._mask = np.asarray(rows.tokens), np.asarray(rows.mask)
        prompts = zip(np.asarray(rows.prompts.tokens), np.asarray(rows.prompts.mask), strict=True)
        self._paths: dict[int, np.ndarray] = {}
        self._families: list[list[int]] = []
        for index, (tokens, mask) in enumerate(prompts):
            own = range(index * rows.per_prompt, (index + 1) * rows.per_prompt)
            if live := [row for row in own if self._mask[row].any()]:
                self._families.append(live)
            for row in live:
                last = np.flatnonzero(self._mask[row])[-1]
                self._paths[row] = np.concatenate([tokens[mask], self._tokens[row, :last]])
        self._shared = min((n for _, n in self._in_order(list(self._paths))[1:]), default=0)
        self.sizes = [self._size(family) for family in self._families]
        """Of each prompt with its rows, alone."""

    def deal(self, size: Size, most_prompts: int) -> list[tuple[Size, list[int]]]:
        """The size and the rows of each pack, by first fit. A larger prompt gets a larger pack."""
        bins: list[tuple[np.ndarray, list[list[int]]]] = []
        oversize = []
        for own, family in sorted(zip(self.sizes, self._families, strict=True), reverse=True):
            if own.read > size.read or own.scored > size.scored:
                oversize.append((Size(*map(_doubled_to_hold, size, own)), family))
                continue
            needed = np.array([own.read - self._shared, own.scored])
            fitting = (x for x in bins if (needed <= x[0]).all() and len(x[1]) < most_prompts)
            if (found := next(fitting, None)) is None:
                bins.append(found := (np.array([size.read - self._shared, size.scored]), []))
            found[0][:] -= needed
            found[1].append(family)
        return [(size, [row for x in families for row in x]) for _, families in bins] + oversize

    def packs(self, size: Size, most_prompts: int) -> Iterator[Pack]:
        """Those of `deal`. Rows with nothing to score still make one, which is all padding."""
        return (self._pack(*x) for x in self.deal(size, most_prompts) or [(size, [])])

    def _pack(self, size: Size, rows: Sequence[int]) -> Pack:
        tokens, depths = np.zeros((2, size.read), np.int32)
        sources, targets = np.zeros((2, size.scored), np.int32)
        ends = np.arange(1, size.read + 1, dtype=np.int32)
        places = np.full(self._mask.shape, -1, np.int32)
        nodes, read, scored = np.zeros(0, int), 0, 0
        for row, common in self._in_order(rows):
            path, columns = self._paths[row], np.flatnonzero(self._mask[row])
            nodes = np.concatenate([nodes[:common], read + np.arange(len(path) - common)])
            read += len(path) - common
            tokens[nodes], depths[nodes], ends[nodes] = path, np.arange(len(path)), read
            own = places[row, columns] = scored + np.arange(len(columns))
            sources[own] = nodes[columns - columns[-1] - 1]
            targets[own] = self._tokens[row, columns]
            scored += len(columns)
        tree = TokenTree(tokens=tokens, depths=depths, ends=ends, sources=sources, targets=targets)
        return Pack(tree, places)

    def _size(self, rows: Sequence[int]) -> Size:
        read = sum(len(self._paths[row]) - common for row, common in self._in_order(rows))
        return Size(read, int(self._mask[rows].sum()))

    def _in_order(self, rows: Sequence[int]) -> list[tuple[int, int]]:
        """Sorted by their tokens, each with the number that it shares with the one before."""
        order = sorted(rows, key=lambda row: self._paths[row].tolist())
        paths = [self._paths[row] for row in order]
        return list(zip(order, [0, *map(_common_start, paths, paths[1:])], strict=False))


def _common_start(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


def _doubled_to_hold(size: int, needed: int) -> int:
    return size << ((needed - 1) // size).bit_length()
