"""Cuts documents into pieces whose tokens, in a row, are those of the whole document."""

import codecs
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jaxrl.core import ConfigError
from jaxrl.data.documents import END
from jaxrl.llm.models.tokenizer import Tokenizer

PIECE_LENGTH = 1 << 15
MAX_UNCUT = 1_000_000
"""The most characters without a place to cut, since a tokenizer takes some 100 bytes for each."""

_CONTEXT = 256
_TRIES = 32
_END = END.decode(errors="surrogateescape")
# The end of a word, or else of a run of letters or of anything else.
_PLACES = (re.compile(r"(?<=\S)(?=\s)"), re.compile(r"\b"))


class Piece(NamedTuple):
    """Part of a document, after the text that precedes it.

    Attributes:
      text: The context and then the piece. Without the context, some tokenizers would add a space.
      context_length: In characters.
      context_tokens: How many tokens are the context's.
      is_last: Whether the document ends with it.
    """

    text: str
    context_length: int
    context_tokens: int
    is_last: bool


def cut_documents(blocks: Iterable[bytes], tokenizer: Tokenizer) -> Iterator[Piece]:
    """The pieces of a stream of documents."""
    text, context = "", (0, 0)
    for block in codecs.iterdecode(blocks, "utf-8", "surrogateescape"):
        parts = block.split(_END)
        for number, part in enumerate(parts, 1):
            text += part
            while len(text) > PIECE_LENGTH and (found := _find_cut(text, context[0], tokenizer)):
                start, cut, tokens = found
                yield Piece(text[:cut], *context, False)
                text, context = text[start:], (cut - start, tokens)
            if number < len(parts):
                yield Piece(text, *context, True)
                text, context = "", (0, 0)


def _find_cut(text: str, done: int, tokenizer: Tokenizer) -> tuple[int, int, int] | None:
    """The start of a context, the cut that ends it, and its number of tokens.

    The tokenizer itself confirms the place: what follows it must change no token before it.
    """
    last = len(text) - _CONTEXT
    for first in range(done + PIECE_LENGTH, last, PIECE_LENGTH):
        if first - done > MAX_UNCUT:
            raise ConfigError(
                f"The tokenizer finds no end of a word in {MAX_UNCUT:,} characters, which is the "
                f"limit, after {text[done : done + 40]!r}. Break that text into lines."
            )
        places = (x.finditer(text, first, min(first + PIECE_LENGTH, last)) for x in _PLACES)
        for place in (x for found in places for x in itertools.islice(found, _TRIES)):
            if (cut := place.start()) == place.endpos:  # A search takes its end for a word's.
                continue
            start = max(cut - _CONTEXT, 0)
            alone, followed = tokenizer.encode_plain([text[start:x] for x in (cut, cut + _CONTEXT)])
            if followed.ids[: len(alone)] == alone.ids:
                return start, cut, len(alone)
    return None
