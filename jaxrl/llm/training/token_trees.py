"""Rows without padding: as trees of tokens, in which rows share whatever they start with.

Everything here is NumPy on the host.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxrl.core import Record, static
from jaxrl.llm.training.rows import Rows


class Size(NamedTuple):
    """The tokens that a model reads, and the number that it scores."""

    read: int
    scored: int


class TokenTrees(Record):
    """A tree in each row, in depth-first order: a node's descendants follow it directly."""

    tokens: np.ndarray
    depths: np.ndarray
    ends: np.ndarray
    """One past each node's last descendant."""
    sources: np.ndarray
    """[packs, scored]: the node that precedes each scored token."""
    targets: np.ndarray
    """[packs, scored]: that token."""
    places: np.ndarray
    """[packs, scored]: its index in the flattened [rows, L], or one past their end."""
    branches: bool = static()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Packing:
    """How rows are dealt into packs."""

    size: Size
    """The usual one. What it cannot hold gets a pack of twice the size, or four times."""
    most: int
    """The tokens that the memory allows in one."""
    width: int = 1
    """The packs of a pass, one for each shard of the mesh's `data` axis."""
    most_prompts: int | None = None
    keeps_prompts: bool = False
    """Whether a prompt's rows stay in one pack, where the memory allows."""

    def size_for(self, needed: Size) -> Size:
        """The smallest that holds so much."""
        times = max(-(-x // usual) for x, usual in zip(needed, self.size, strict=True))
        doubled = [usual << (times - 1).bit_length() for usual in self.size]
        limit = self.most if max(needed) <= self.most else max(doubled)
        return Size(*(min(x, limit) for x in doubled))


class Pass(NamedTuple):
    """Packs that are read at once, each as its rows' numbers."""

    size: Size
    packs: list[list[int]]


@dataclasses.dataclass
class _Pack:
    size: Size
    common: np.ndarray
    """For every row, the tokens at its start that are here already."""
    read: int = 0
    scored: int = 0
    rows: list[int] = dataclasses.field(default_factory=list)
    prompts: set[int] = dataclasses.field(default_factory=set)


class Layout:
    """The tokens that each of some rows needs to be read. Without `branches`, they share none."""

    def __init__(self, rows: Rows, branches: bool = True) -> None:
        self._tokens, self._mask = np.asarray(rows.tokens), np.asarray(rows.mask)
        self._per_prompt, self._branches = rows.per_prompt, branches
        prompts, masks = np.asarray(rows.prompts.tokens), np.asarray(rows.prompts.mask)
        self._paths: dict[int, np.ndarray] = {}
        for row in np.flatnonzero(self._mask.any(1)).tolist():
            prompt, last = row // rows.per_prompt, np.flatnonzero(self._mask[row])[-1]
            self._paths[row] = np.hstack([prompts[prompt, masks[prompt]], self._tokens[row, :last]])
        order = sorted(self._paths, key=lambda row: self._paths[row].astype(">u4").tobytes())
        self._rank = {row: rank for rank, row in enumerate(order)}
        pairs = itertools.pairwise(self._paths[row] for row in order)
        self._with_next = np.array([branches * _common_start(*pair) for pair in pairs], np.int64)
        self._alone = {row: self._size([row]) for row in self._paths}
        families = (list(x) for _, x in itertools.groupby(self._paths, self._prompt_of))
        self._families = sorted(((self._size(x), x) for x in families), reverse=True)

    def units(self, keeps_prompts: bool, most: int) -> list[tuple[Size, list[int]]]:
        """What is never split, with the size that it has alone. The largest prompts come first."""
        found = []
        for size, family in self._families:
            alone = sorted(((self._alone[row], [row]) for row in family), reverse=True)
            found += [(size, family)] if keeps_prompts and max(size) <= most else alone
        return found

    def deal(self, packing: Packing) -> list[Pass]:
        """Each row goes to the pack that has room and already holds most of its start."""
        packs: list[_Pack] = []
        for own, rows in self.units(packing.keeps_prompts, packing.most):
            ranks, prompt = [self._rank[row] for row in rows], self._prompt_of(rows[0])
            choices = [
                (added, index)
                for index, x in enumerate(packs)
                if x.scored + own.scored <= x.size.scored
                and x.read + (added := own.read - x.common[ranks].max()) <= x.size.read
                and (prompt in x.prompts or len(x.prompts) != packing.most_prompts)
            ]
            if not choices:
                packs.append(_Pack(packing.size_for(own), np.zeros(len(self._rank), int)))
            added, index = min(choices, default=(own.read, -1))
            pack = packs[index]
            pack.read, pack.scored = pack.read + added, pack.scored + own.scored
            pack.rows += rows
            pack.prompts.add(prompt)
            for row in rows:
                np.maximum(pack.common, self._common_with(row), out=pack.common)
        packs.sort(key=lambda x: x.size, reverse=True)
        passes = (packs[k : k + packing.width] for k in range(0, len(packs), packing.width))
        return [
            Pass(Size(*np.max([x.size for x in one], 0).tolist()), [x.rows for x in one])
            for one in passes
        ]

    def splits_a_prompt(self, passes: Sequence[Pass]) -> bool:
        """Whether one has rows in several of these."""
        prompts = ({self._prompt_of(row) for pack in x.packs for row in pack} for x in passes)
        return sum(map(len, prompts)) > len(self._families)

    def trees(self, dealt: Pass, width: int) -> TokenTrees:
        """So many, of which the last may be all padding."""
        tokens, depths = np.zeros((2, width, dealt.size.read), np.int32)
        ends = np.tile(np.arange(1, dealt.size.read + 1, dtype=np.int32), (width, 1))
        sources, targets = np.zeros((2, width, dealt.size.scored), np.int32)
        places = np.full_like(sources, self._mask.size)
        for pack, rows in enumerate(dealt.packs):
            nodes, read, scored = np.zeros(0, int), 0, 0
            for row, common in self._in_order(rows):
                path, columns = self._paths[row], np.flatnonzero(self._mask[row])
                nodes = np.concatenate([nodes[:common], read + np.arange(len(path) - common)])
                read += len(path) - common
                tokens[pack, nodes], depths[pack, nodes] = path, np.arange(len(path))
                ends[pack, nodes] = read
                own = pack, slice(scored, scored := scored + len(columns))
                sources[own] = nodes[columns - columns[-1] - 1]
                targets[own] = self._tokens[row, columns]
                places[own] = row * self._mask.shape[1] + columns
        return TokenTrees(
            tokens=tokens,
            depths=depths,
            ends=ends,
            sources=sources,
            targets=targets,
            places=places,
            branches=self._branches,
        )

    def _prompt_of(self, row: int) -> int:
        return row // self._per_prompt

    def _size(self, rows: Sequence[int]) -> Size:
        read = sum(len(self._paths[row]) - common for row, common in self._in_order(rows))
        return Size(int(read), int(self._mask[rows].sum()))

    def _in_order(self, rows: Sequence[int]) -> list[tuple[int, int]]:
        """Sorted by their tokens, each with the number that it shares with the one before."""
        order = sorted(rows, key=self._rank.__getitem__)
        ranks = itertools.pairwise(map(self._rank.__getitem__, order))
        return list(zip(order, [0, *(self._with_next[a:b].min() for a, b in ranks)], strict=True))

    def _common_with(self, row: int) -> np.ndarray:
        """By rank. Two sorted rows share the least of what the neighbours between them share."""
        rank, least = self._rank[row], np.minimum.accumulate
        before, after = least(self._with_next[:rank][::-1])[::-1], least(self._with_next[rank:])
        return np.concatenate([before, [0], after])


def _common_start(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())
