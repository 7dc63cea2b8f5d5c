"""Which row has which slot and which pages. It is NumPy on the host, and knows no model."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxrl.llm.generation.layout import Layout
from jaxrl.llm.generation.pages import Pass


class _Opened(NamedTuple):
    """A row whose prompt has its pages."""

    row: int
    prompt: list[int]
    pages: list[int]
    ready_at: int
    """How many pages the lane must have read before the row can start."""


class Lane:
    """The rows of one device along `data`. A row that ends gives its slot to the next.

    A prompt's last token is the first that each of its rows decodes. The others are read in pages,
    and a prompt takes over the pages that it has in common with the one before.

    Args:
      waiting: Each row's number and prompt.
    """

    def __init__(self, layout: Layout, waiting: Sequence[tuple[int, list[int]]]) -> None:
        self._layout, slots = layout, layout.slots
        self._waiting, self._opened = collections.deque(waiting), collections.deque[_Opened]()
        self._last = _Opened(-1, [], [], 0)
        self._unread = collections.deque[tuple[list[int], list[int], int, int]]()
        self._pages_read = 0
        self._free = list(range(1 + slots * layout.reply_pages, layout.pages))
        self._users = collections.Counter[int]()
        self._held: dict[int, _Opened] = {}
        """By slot."""
        self._next = self._blank(slots, 1)
        self._rows, self._steps = np.full(slots, -1, np.int32), np.zeros(slots, np.int32)
        self._order = np.arange(slots)

    def pages_due(self) -> int:
        """How many must be read before every free slot can be filled."""
        free = self._layout.slots - len(self._held)
        while self._waiting and len(self._opened) < free:
            self._open()
        starting = min(free, len(self._opened))
        return max(self._opened[starting - 1].ready_at - self._pages_read, 0) if starting else 0

    def read(self, count: int) -> Pass:
        """So many pages. Those of later prompts fill the pass, if there is room to keep them."""
        room = self._layout.prompt_pages
        while self._waiting and len(self._unread) < count and len(self._free) >= room:
            self._open()
        rows = self._blank(count, self._layout.page)
        for index in range(min(count, len(self._unread))):
            tokens, pages, column, gap = self._unread.popleft()
            rows.tokens[index, : len(tokens)], rows.tables[index, : len(pages)] = tokens, pages
            rows.places[index] = place = column * self._layout.page
            rows.gaps[index] = gap if gap < place else 0
            self._pages_read += 1
        return rows

    def fill_slots(self) -> int:
        """Once no page is due. Returns the number of rows that have a slot."""
        layout, rows = self._layout, self._next
        for slot in np.flatnonzero(self._rows < 0)[: len(self._opened)].tolist():
            new = self._held[slot] = self._opened.popleft()
            own = np.arange(layout.columns - len(new.pages)).clip(max=layout.reply_pages - 1)
            rows.tables[slot] = [*new.pages, *(1 + slot * layout.reply_pages + own)]
            rows.tokens[slot], rows.gaps[slot] = new.prompt[-1], self._gap(new.prompt)
            rows.places[slot] = len(new.pages) * layout.page
            self._rows[slot], self._steps[slot] = new.row, 0
        return len(self._held)

    def decode(self, count: int) -> tuple[Pass, np.ndarray, np.ndarray]:
        """A batch of this size, the longest first, with each row's number or -1, and its step."""
        lengths = np.where(self._rows < 0, -1, self._next.places)
        order = self._order = np.argsort(-lengths, kind="stable")[:count]
        rows = Pass(**{name: x[order] for name, x in vars(self._next).items()})
        return rows, self._rows[order], self._steps[order]

    def advance(self, tokens: np.ndarray, has_ended: np.ndarray) -> None:
        """Takes what the last batch drew."""
        rows, is_live = self._next, self._rows[self._order] >= 0
        slots = self._order[is_live]
        rows.tokens[slots, 0] = tokens[is_live]
        rows.places[slots] += 1
        self._steps[slots] += 1
        for slot in self._order[is_live & has_ended].tolist():
            self._release(self._held.pop(slot).pages)
            self._rows[slot] = rows.tokens[slot] = -1
            rows.tables[slot] = rows.places[slot] = rows.gaps[slot] = 0

    def _open(self) -> None:
        (row, prompt), last, pages = self._waiting.popleft(), self._last, list[int]()
        before, is_shared = self._in_pages(last.prompt), True
        for column, tokens in enumerate(self._in_pages(prompt)):
            is_shared = is_shared and [tokens] == before[column : column + 1]
            pages.append(last.pages[column] if is_shared else self._free.pop())
            if not is_shared:
                self._unread.append((tokens, pages, column, self._gap(prompt)))
        self._users.update(pages * 2)  # The row, and `_last`.
        self._release(last.pages)
        self._last = _Opened(row, prompt, pages, self._pages_read + len(self._unread))
        self._opened.append(self._last)

    def _gap(self, prompt: list[int]) -> int:
        """Where its short page ends. A delta rule can skip padding only before the first token."""
        length = len(prompt) - 1
        return length % self._layout.page if self._layout.has_states else length

    def _in_pages(self, prompt: list[int]) -> list[list[int]]:
        """All its tokens but the last."""
        start, page = prompt[:-1], self._layout.page
        first = len(start) % page - page if self._layout.has_states else 0
        cut = (start[max(at, 0) : at + page] for at in range(first, len(start), page))
        return [tokens for tokens in cut if tokens]

    def _release(self, pages: list[int]) -> None:
        self._users.subtract(pages)
        self._free += [x for x in pages if not self._users[x]]

    def _blank(self, rows: int, length: int) -> Pass:
        return Pass(
            tokens=np.full((rows, length), -1, np.int32),
            tables=np.zeros((rows, self._layout.columns), np.int32),
            places=np.zeros(rows, np.int32),
            gaps=np.zeros(rows, np.int32),
        )


def deal(layout: Layout, prompts: Sequence[list[int]], is_wanted: np.ndarray) -> list[Lane]:
    """Lanes with equal shares of the rows. Sorting puts prompts with a common start together."""
    group_size = len(is_wanted) // len(prompts)
    order = sorted(range(len(prompts)), key=prompts.__getitem__)
    dealt = np.concatenate([order[lane :: layout.lanes] for lane in range(layout.lanes)])
    rows = (dealt.astype(int)[:, None] * group_size + np.arange(group_size)).ravel()
    # Evening out groups that lack some rows could give a lane more prompts than it has pages for.
    shares = np.array_split(rows[is_wanted[rows] | (group_size > 1)], layout.lanes)
    return [
        Lane(layout, [(row, prompts[row // group_size]) for row in share.tolist()])
        for share in (x[is_wanted[x]] for x in shares)
    ]
