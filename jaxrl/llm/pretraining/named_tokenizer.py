"""The tokenizer that an option names. Within a sweep the name keeps one meaning."""

import functools
import zlib
from pathlib import Path
from typing import Any

from jaxrl.llm.models.pretrained import open_source
from jaxrl.llm.models.tokenizer import Tokenizer, corpus_tokenizer


@functools.cache
def open_tokenizer(name: str | None) -> Tokenizer:
    """That of bytes, if there is no name. A sweep empties this cache as it begins and ends."""
    return corpus_tokenizer(name, name and _commit(name))


def describe_tokenizer(name: str) -> dict[str, Any]:
    """For `Algorithm.sources`."""
    texts = open_tokenizer(name).files
    return {
        "option": "tokenizer",
        "name": name,
        "revision": None,
        "commit": _commit(name),
        "files": {file: f"{zlib.crc32(texts[file].encode()):08x}" for file in sorted(texts)},
    }


def _commit(name: str) -> str | None:
    return None if Path(name).expanduser().exists() else open_source(name, None).address[1]
