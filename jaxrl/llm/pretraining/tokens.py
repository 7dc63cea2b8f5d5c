"""The tokens of a corpus, written once to the cache and mapped."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxrl.core import ConfigError, files
from jaxrl.data.documents import blocks_of
from jaxrl.llm.cache import derived
from jaxrl.llm.models.source import extra
from jaxrl.llm.models.tokenizer import Tokenizer
from jaxrl.llm.pretraining import store
from jaxrl.llm.pretraining.corpus import Corpus, Text
from jaxrl.llm.pretraining.pieces import Piece, cut_documents

_BATCH_LENGTH = 1 << 19
_BATCH_PIECES = 4096
_TOKENS, _SIZES = "tokens", "sizes"
_SIZE = np.dtype("<u4")
_logger = logging.getLogger("jaxrl")


class Windows(NamedTuple):
    """Stretches of a stream, as arrays [B, T].

    Attributes:
      inputs: The token before each target, or the start token before a document's first.
      targets: The tokens of each document, and then the end token.
      segment_ids: They rise wherever a document begins.
      mask: False past the end of the stream.
      num_bytes: The bytes of UTF-8 that each target stands for. Only held-out text has them.
    """

    inputs: np.ndarray
    targets: np.ndarray
    segment_ids: np.ndarray
    mask: np.ndarray
    num_bytes: np.ndarray | None


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class TokenStream:
    """Documents in a row. Its length is the number of targets, which end tokens count among.

    Attributes:
      stored: The mapped tokens, or the mapped bytes if there is a `table` from those to tokens.
      sizes: The bytes of each token, if they were counted and it is not one for each.
      num_bytes: Of all its text.
    """

    stored: np.ndarray
    table: np.ndarray | None = None
    sizes: np.ndarray | None = None
    num_bytes: int
    start_token: int
    end_token: int
    is_held_out: bool

    def __len__(self) -> int:
        return len(self.stored)

    def windows(self, starts: Any, length: int) -> Windows:
        """`length` targets from each of the `starts`."""
        positions = np.asarray(starts, np.int64)[:, None] + np.arange(-1, length)
        is_inside = (positions >= 0) & (positions < len(self))
        positions = positions.clip(0, len(self) - 1)
        tokens = self.stored[positions]
        tokens = tokens if self.table is None else self.table[tokens]
        tokens = np.where(is_inside, tokens, self.end_token).astype(np.int32)
        is_first, targets = tokens[:, :-1] == self.end_token, tokens[:, 1:]
        mask = is_inside[:, 1:]
        sizes = targets != self.end_token if self.sizes is None else self.sizes[positions[:, 1:]]
        return Windows(
            inputs=np.where(is_first, np.int32(self.start_token), tokens[:, :-1]),
            targets=targets,
            segment_ids=np.cumsum(is_first & is_inside[:, :-1], axis=1, dtype=np.int32),
            mask=mask,
            num_bytes=(sizes * mask).astype(np.int32) if self.is_held_out else None,
        )

    def tokens_in(self, num_bytes: Any) -> np.ndarray:
        """How many targets cover the first bytes of held-out text, for each number of them."""
        wanted, step, before = np.asarray(num_bytes), 1 << 20, 0
        counts = np.zeros(wanted.shape, np.int64)
        for start in range(0, len(self), step):
            if self.table is None:
                assert self.sizes is not None
                sizes = self.sizes[start : start + step]
            else:
                sizes = self.table[self.stored[start : start + step]] != self.end_token
            covered = before + sizes.cumsum(dtype=np.int64)
            counts, before = counts + np.searchsorted(covered, wanted, "right"), int(covered[-1])
        return counts


class TokenizedCorpus(NamedTuple):
    """Both sides of a corpus."""

    train: TokenStream
    held_out: TokenStream


@derived
def tokenize_corpus(corpus: Corpus, tokenizer: Tokenizer) -> TokenizedCorpus:
    """Each side is tokenised only if the cache lacks it. Bytes need no file besides the text."""
    tokenizer = tokenizer.for_documents()
    return TokenizedCorpus(
        _stream(corpus.train, tokenizer, False), _stream(corpus.held_out, tokenizer, True)
    )


def _stream(text: Text, tokenizer: Tokenizer, is_held_out: bool) -> TokenStream:
    stream = functools.partial(
        TokenStream,
        num_bytes=text.num_bytes,
        start_token=tokenizer.start_token,
        end_token=tokenizer.end_token,
        is_held_out=is_held_out,
    )
    if tokenizer.reads_bytes:
        return stream(stored=_mapped(text.path, np.uint8), table=_byte_table(tokenizer))
    dtype = np.dtype("<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4")
    rules = tokenizer.files["tokenizer.json"], tokenizer.end_token, extra("tokenizers").__version__
    write = functools.partial(_write, text, tokenizer, dtype, is_held_out)
    folder, summary = store.cached("tokens", [text.digest, rules, is_held_out], write)
    if summary["is_lossy"]:
        _logger.warning(
            "The tokenizer changes or drops some of the held-out text, so its bits a byte are too "
            "low to compare with another's."
        )
    sizes = _mapped(folder / _SIZES, _SIZE) if is_held_out else None
    return stream(stored=_mapped(folder / _TOKENS, dtype), sizes=sizes)


def _mapped(path: Path, dtype: Any) -> np.ndarray:
    with files.reading(path):
        return (
            np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)
        )


def _byte_table(tokenizer: Tokenizer) -> np.ndarray:
    """The token of each byte, read off a text that has every byte that UTF-8 uses."""
    text = "".join(map(chr, [*range(0x801), *range(0x1000, 0x110000, 0x1000)]))
    table = np.full(256, tokenizer.end_token, np.int32)
    table[list(text.encode())] = tokenizer.encode_plain([text])[0].ids
    return table


def _write(
    text: Text, tokenizer: Tokenizer, dtype: np.dtype, is_held_out: bool, folder: Path
) -> store.Summary:
    is_lossy, end = False, tokenizer.end_token
    with contextlib.ExitStack() as stack:
        with files.reading(text.path):
            source = stack.enter_context(text.path.open("rb"))
        tokens, sizes = (stack.enter_context((folder / x).open("wb")) for x in (_TOKENS, _SIZES))
        blocks = store.with_progress(blocks_of(source), "Tokenising", text.num_bytes)
        for batch in _batches(cut_documents(blocks, tokenizer)):
            encoded = tokenizer.encode_plain([x.text for x in batch], offsets=is_held_out)
            for piece, encoding in zip(batch, encoded, strict=True):
                own = encoding.ids[piece.context_tokens :]
                if end in own:
                    raise ConfigError(
                        f"The corpus has {tokenizer.decode([end], skip_special_tokens=False)!r}, "
                        "or text that this tokenizer can only spell with that, its end token. Make "
                        "it the separator, remove it, or use another tokenizer."
                    )
                tokens.write(np.array(own + [end] * piece.is_last, dtype).tobytes())
                if is_held_out:
                    sizes.write(_sizes(piece, encoding.offsets).tobytes())
                    decoded = tokenizer.decode(encoding.ids, skip_special_tokens=False)
                    is_lossy = is_lossy or decoded.strip() != piece.text.strip()
    return {"is_lossy": is_lossy}


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """The library shares a batch among all cores."""
    batch, length = list[Piece](), 0
    for piece in pieces:
        batch.append(piece)
        length += len(piece.text)
        if length >= _BATCH_LENGTH or len(batch) == _BATCH_PIECES:
            yield batch
            batch, length = [], 0
    yield batch


def _sizes(piece: Piece, offsets: list[tuple[int, int]]) -> np.ndarray:
    """Each target's bytes. A character counts for the last of its tokens, and none is missed."""
    encoded = np.frombuffer(piece.text.encode(), np.uint8)
    characters = np.r_[np.flatnonzero(encoded & 0xC0 != 0x80), len(encoded)]
    starts = [start for start, _ in offsets[piece.context_tokens + 1 :]]
    bounds = np.maximum.accumulate([piece.context_length, *starts, len(piece.text)])
    sizes = np.diff(characters[bounds])
    if len(offsets) == piece.context_tokens:  # The tokenizer has dropped all of it.
        return sizes[: piece.is_last].astype(_SIZE)
    return np.pad(sizes, (0, int(piece.is_last))).astype(_SIZE)
