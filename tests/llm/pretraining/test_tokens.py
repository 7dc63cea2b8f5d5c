"""A corpus's tokens are those of each whole document, however it is cut."""

import functools
import json
import pydoc_data.topics
import random

import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from jaxrl import llm
from jaxrl.core import ConfigError
from jaxrl.data import documents
from jaxrl.llm.generation.text import encode_prompt
from jaxrl.llm.models.tokenizer import corpus_tokenizer
from jaxrl.llm.pretraining import pieces, tokens
from jaxrl.llm.pretraining.tokens import tokenize_corpus
from jaxrl.llm.tasks.examples import read_example
from jaxrl.llm.training import targets
from tests.llm.helpers import CHECKPOINTS

WORDS = [
    "the",
    "then",
    "it's",
    " ",
    " ",
    " ",
    "   ",
    "\n",
    "\n\n",
    ".",
    ",",
    "12345",
    "é",
    "你好",
    "🙂",
]
NAMES = ["<|end|>", "<|endoftext|>", "<|im_end|>", "</s>", "<s>"]
KINDS = ["bytes", "llama", "qwen3", "digit groups", "sentencepiece", "unigram"]


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def prose(rng, count, words=WORDS):
    return "a" + "".join(rng.choices(words, k=count))


@functools.cache
def tokenizer_of(kind):
    """The trained ones have tokens that span spaces, or add a space before any text."""
    if kind in ("bytes", "llama", "qwen3"):
        return corpus_tokenizer(None if kind == "bytes" else CHECKPOINTS / kind)
    backend = tokenizers.Tokenizer(models.Unigram() if kind == "unigram" else models.BPE())
    alphabet = sorted(set("".join(WORDS + NAMES) + "a"))
    if kind == "digit groups":
        words = tokenizers.Regex(r"[^\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|\s*\n+|\s+(?!\S)|\s+|.")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        splitters = [pre_tokenizers.Split(words, "isolated"), as_bytes]
        backend.pre_tokenizer, alphabet = pre_tokenizers.Sequence(splitters), as_bytes.alphabet()
        backend.decoder = decoders.ByteLevel()
    elif kind == "sentencepiece":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        back = [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        backend.normalizer, backend.decoder = normalizers.Sequence(steps), decoders.Sequence(back)
    else:
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    trainer = (trainers.UnigramTrainer if kind == "unigram" else trainers.BpeTrainer)(
        vocab_size=len(alphabet) + 80, initial_alphabet=alphabet, show_progress=False
    )
    rng = random.Random(0)
    backend.train_from_iterator([prose(rng, 30) for _ in range(200)], trainer)
    backend.add_special_tokens(["<s>", "</s>"])
    return wrapped(backend, bos_token="<s>", eos_token="</s>")


def wrapped(backend, **config):
    texts = {"tokenizer.json": backend.to_str(), "tokenizer_config.json": json.dumps(config)}
    return llm.Tokenizer("a test", texts).for_documents()


def whole(tokenizer, texts):
    """The library's own tokens of each."""
    backend = tokenizers.Tokenizer.from_str(tokenizer.files["tokenizer.json"])
    backend.encode_special_tokens = True
    return [backend.encode(text, add_special_tokens=False).ids for text in texts]


def in_a_row(stream, length):
    """Consecutive windows, without their padding."""
    found = stream.windows(np.arange(0, len(stream), length), length)
    return found._make(None if x is None else x[found.mask] for x in found), found


def assert_streams_have(tokenizer, train, held, length):
    streams = tokenize_corpus(llm.Corpus(train, held), tokenizer)
    start, end = tokenizer.start_token, tokenizer.end_token
    for stream, texts in zip(streams, (train, held), strict=True):
        expected, (row, windows) = whole(tokenizer, texts), in_a_row(stream, length)
        assert row.targets.tolist() == [token for x in expected for token in (*x, end)]
        assert row.inputs.tolist() == [token for x in expected for token in (start, *x)]
        owners = np.repeat(np.arange(len(texts)), [len(x) + 1 for x in expected])
        owners = np.pad(owners, (0, -len(owners) % length), constant_values=len(texts))
        assert np.array_equal(np.diff(windows.segment_ids), np.diff(owners.reshape(-1, length)))
    counted = np.bincount(owners[: len(row.targets)], row.num_bytes)
    assert counted.tolist() == [len(x.encode()) for x in held]
    assert windows.num_bytes.sum() == streams.held_out.num_bytes
    return expected


@pytest.mark.parametrize("kind", KINDS)
def test_every_token_is_a_target_once_whatever_the_size_of_the_pieces(kind, monkeypatch):
    rng, tokenizer = random.Random(1), tokenizer_of(kind)
    for piece_length in (1, 7, 60, 5000):
        monkeypatch.setattr(pieces, "PIECE_LENGTH", piece_length)
        monkeypatch.setattr(pieces, "_CONTEXT", 64)
        monkeypatch.setattr(documents, "BLOCK_BYTES", rng.choice([3, 101, 9999]))
        train, held = ([prose(rng, n, WORDS + NAMES) for n in (200, 2, 50)] for _ in range(2))
        expected = assert_streams_have(tokenizer, train, held, rng.choice([1, 16, 100]))
        assert [tokenizer.decode(x) for x in expected] == held


def test_a_long_document_is_really_cut(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_LENGTH", 100)
    text = prose(random.Random(0), 2000, ["你好", ",", "é"])  # It has no spaces.
    found = list(pieces.cut_documents([text.encode() + b"\xff"], tokenizer_of("digit groups")))
    assert "".join(x.text[x.context_length :] for x in found) == text and len(found) > 20
    monkeypatch.setattr(pieces, "MAX_UNCUT", 1000)
    with pytest.raises(ConfigError, match="no end of a word in 1,000 characters"):
        list(pieces.cut_documents([b"a" * 2000 + b"\xff"], tokenizer_of("llama")))


@pytest.mark.slow
def test_a_real_tokenizer_on_a_real_text(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_LENGTH", 500)
    topics = list(pydoc_data.topics.topics.values())
    tokenizer = corpus_tokenizer("HuggingFaceTB/SmolLM2-135M")
    assert_streams_have(tokenizer, ["".join(topics)], [*topics[:9], "a<|endoftext|>b"], 512)


def test_the_byte_table_has_every_character():
    text = "".join(map(chr, [*range(0xD800), *range(0xE000, 0x110000, 97)]))
    assert_streams_have(tokenizer_of("bytes"), [text], ["a"], 4096)


@pytest.mark.parametrize("kind", KINDS)
def test_a_prompt_and_its_completion_are_the_tokens_of_a_document(kind):
    tokenizer = llm.Tokenizer("a saved model", tokenizer_of(kind).files)
    assert tokenizer.for_documents() is tokenizer and tokenizer.end_tokens == (tokenizer.end_token,)
    stream = tokenize_corpus(llm.Corpus(["the " * 30], ["then it's"]), tokenizer).held_out
    row, _ = in_a_row(stream, 8)
    assert encode_prompt(tokenizer, "then it's", None) == row.inputs.tolist()
    assert encode_prompt(tokenizer, "", None) == [row.inputs[0]]
    example = read_example({"prompt": "then it's", "completion": "the"}, "a test")
    encoded = targets.encode(tokenizer, example, None, "completion", False)
    assert encoded.prompt == row.inputs.tolist() and encoded.targets[0][-1] == row.targets[-1]
    others = tokenizers.Tokenizer.from_str(tokenizer.files["tokenizer.json"])
    assert others.encode("then it's").ids == row.inputs.tolist()


def test_a_tokenizers_own_start_token_is_kept():
    assert tokenizer_of("llama").encode("the") == llm.load_tokenizer(CHECKPOINTS / "llama").encode(
        "the"
    )
    assert tokenizer_of("bytes").encode("") == [256] and tokenizer_of("bytes").reads_bytes


@pytest.mark.parametrize("kind", ["bytes", "digit groups"])
def test_each_token_counts_its_own_bytes(kind):
    tokenizer, text = tokenizer_of(kind), prose(random.Random(2), 33_000, WORDS[:12])
    stream = tokenize_corpus(llm.Corpus(["the " * 30], [text]), tokenizer).held_out
    row, _ = in_a_row(stream, 1000)
    sizes = {token: len(tokenizer.decode([token])) for token in set(row.targets.tolist())}
    assert row.num_bytes.tolist() == [sizes[token] for token in row.targets.tolist()]
    for wanted in (10, 70_000):
        count = stream.tokens_in(wanted)
        assert row.num_bytes[:count].sum() <= wanted < row.num_bytes[: count + 1].sum()
    assert stream.tokens_in(len(text)) == len(stream)


def test_a_second_run_tokenises_nothing_and_another_tokenizer_does(monkeypatch):
    texts = [prose(random.Random(3), 500)]
    first = tokenize_corpus(llm.Corpus(texts), tokenizer_of("llama"))
    monkeypatch.delattr(tokens, "cut_documents")
    again = tokenize_corpus(llm.Corpus(texts), corpus_tokenizer(CHECKPOINTS / "llama"))
    assert np.array_equal(again.train.stored, first.train.stored)
    with pytest.raises(NameError, match="cut_documents"):
        tokenize_corpus(llm.Corpus(texts), tokenizer_of("unigram"))


def test_a_tokenizer_that_loses_text_is_reported(caplog):
    backend = tokenizers.Tokenizer(models.WordLevel({"?": 0, "a": 1, "END": 2}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = wrapped(backend, eos_token="END")
    tokenize_corpus(llm.Corpus(["a " * 60], ["a a"]), tokenizer)
    assert not caplog.text
    tokenize_corpus(llm.Corpus(["a " * 60], ["a b"]), tokenizer)
    assert "changes or drops some of the held-out text" in caplog.text
    with pytest.raises(ConfigError, match="The corpus has 'END'"):
        tokenize_corpus(llm.Corpus(["a END " * 30], ["a"]), tokenizer)


def test_tokens_beyond_16_bits_are_kept():
    backend = tokenizers.Tokenizer(models.WordLevel({"END": 0, "a": 1, "b": 65_536}, "END"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    stream = tokenize_corpus(llm.Corpus(["a " * 60], ["b a"]), wrapped(backend, eos_token="END"))[1]
    assert in_a_row(stream, 2)[0].targets.tolist() == [65_536, 1, 0]
