"""What a corpus holds out, how it is known again, and its cache."""

import collections
import random
import shutil
import sys

import pytest

from jaxrl import envs, llm
from jaxrl.core import JaxrlError
from jaxrl.core.behaviour import comparison, fingerprints
from jaxrl.data import documents
from jaxrl.llm.pretraining import held_out, store
from tests.helpers import run_python, start_python
from tests.llm.helpers import CHECKPOINTS

LINES = [f"Line {k} says é{k * k}." for k in range(400)]


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def sides(corpus):
    texts = corpus.train, corpus.held_out
    found = [[x.decode() for x in text.path.read_bytes().split(b"\xff")[:-1]] for text in texts]
    for text, own in zip(texts, found, strict=True):
        assert (text.num_bytes, text.num_documents) == (size(own), len(own))
    return found


def size(texts):
    return len("".join(texts).encode())


def of_file(content, name="corpus.txt", **options):
    with open(name, "wb") as file:
        file.write(content if isinstance(content, bytes) else content.encode())
    return envs.make("Corpus", path=name, **options)


def test_one_long_document_holds_out_its_last_twentieth():
    text = "".join(f"{k:04} " for k in range(399)) + "last."
    assert sides(of_file(text)) == [[text[:1900]], [text[1900:]]]
    assert sides(of_file(text, held_out_bytes=7)) == [[text[:-7]], [text[-7:]]]
    assert sides(llm.Corpus(["🙂" * 50], held_out_bytes=5)) == [["🙂" * 48], ["🙂" * 2]]


def test_a_few_long_documents_each_give_their_share():
    books = [letter * length for letter, length in {"a": 20_000, "b": 60_000, "c": 120_000}.items()]
    assert sides(llm.Corpus(books))[1] == ["a" * 1000, "b" * 3000, "c" * 6000]


def test_short_documents_are_held_out_whole_whatever_their_order():
    train, held = sides(llm.Corpus(LINES))
    assert train == [x for x in LINES if x not in held] and set(held) < set(LINES)
    assert 0 <= size(LINES) // 20 - size(held) < 25
    assert sides(llm.Corpus(reversed(LINES)))[1] == held[::-1]
    assert sides(of_file("\n\n".join(LINES), separator=r"\n\n")) == [train, held]
    # Stored runs record the digests, so a change of this choice would stop them from continuing.
    assert [int(x.split()[1]) for x in held[:5]] == [13, 23, 30, 44, 56]


def test_every_byte_is_on_one_side_and_copies_stay_together(monkeypatch):
    monkeypatch.setattr(held_out, "_CANDIDATES", 4)
    rng = random.Random(0)
    for _ in range(40):
        monkeypatch.setattr(documents, "BLOCK_BYTES", rng.choice([13, 1000]))
        lengths = [rng.choice([3, 9, 40, 700]) for _ in range(rng.randint(1, 60))] + [700]
        distinct = [
            f"<{k}:{''.join(rng.choices('abé你🙂', k=n))}:{k}>" for k, n in enumerate(lengths)
        ]
        texts = rng.sample(distinct + rng.choices(distinct, k=len(distinct)), 2 * len(distinct))
        train, held = sides(llm.Corpus(texts))
        assert held and not set(train) & set(held)
        whole = collections.Counter(x for x in train + held if x in distinct)
        heads, tails = ([x for x in side if x not in distinct] for side in (train, held))
        assert whole + collections.Counter(map("".join, zip(heads, tails, strict=True))) == (
            collections.Counter(texts)
        )
        assert size(held) <= size(texts) / 20 + 3 * len(tails)


def test_books_with_one_footer_give_their_middles():
    footer = "\n".join(f"Clause {k} of the licence." for k in range(200))
    books = ["".join(f"{book}{k:04}é " for k in range(3000)) + footer for book in "abc"]
    train, held = sides(llm.Corpus(books))
    assert list(map("".join, zip(train[::2], held, train[1::2], strict=True))) == books
    assert "licence" not in "".join(held) and size(held) >= size(books) / 20 - 6


def test_a_passage_that_is_trained_on_is_not_held_out(monkeypatch, caplog):
    monkeypatch.setattr(documents, "BLOCK_BYTES", 50)
    passage = f"Title\n\n{'A long line. ' * 6}\nIts end."
    start, end = "\n".join([*LINES[:50], passage, "Yes."]), f"\nOne.\n{passage}\nTwo.\nYes."
    corpus = of_file(start + end, held_out_bytes=len(end))
    assert sides(corpus) == [[start], ["\nOne.", "Two.\nYes."]]
    assert f"{len(passage)} held-out bytes are left out" in caplog.text


def test_a_separator_may_have_the_line_ends_of_windows():
    expected = sides(llm.Corpus(LINES))
    assert sides(of_file("\r\n\r\n".join(LINES), separator=r"\r\n\r\n")) == expected


def test_the_users_own_held_out_text_is_never_trained_on(caplog):
    own = ["Something else.", LINES[3], LINES[-1]]
    for _ in range(2):  # The cache repeats the warning.
        caplog.clear()
        assert sides(llm.Corpus(LINES * 2, own)) == [[x for x in LINES * 2 if x not in own], own]
        assert "4 training documents are left out" in caplog.text


def test_a_folder_has_a_document_for_each_file_and_row(tmp_path):
    (tmp_path / "texts/b").mkdir(parents=True)
    (tmp_path / "texts/a.md").write_text("First.\n" * 20)
    (tmp_path / "texts/b/rows.jsonl").write_text('{"text": "Second."}\n{"text": "Third."}')
    (tmp_path / "texts/blank.txt").touch()
    (tmp_path / "own.txt").write_text("Mine.\n")
    with pytest.raises(JaxrlError, match="has files of several kinds"):
        envs.make("Corpus", path="texts")
    corpus = envs.make("Corpus", path=tmp_path / "texts", pattern="**", held_out_path="own.txt")
    assert sides(corpus) == [[("First.\n" * 20).rstrip(), "Second.", "Third."], ["Mine."]]
    (tmp_path / "texts/photo.png").write_bytes(b"\x89PNG\r\n\x1a\n\0")
    with pytest.raises(JaxrlError, match=r"photo.png: line 1 is not UTF-8 text.*pattern=\*.txt"):
        envs.make("Corpus", path="texts", pattern="**")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: of_file(""), "corpus.txt is empty"),
        (lambda: of_file("\ufeff \r\n\r\n"), "corpus.txt is empty"),
        (lambda: of_file("Hello."), "corpus.txt is too short: it has 6 bytes"),
        (lambda: of_file(bytes(range(256))), "corpus.txt: line 3 is not UTF-8 text, but binary"),
        (lambda: of_file("a" * 200, held_out_bytes=101), "more than half of corpus.txt"),
        (lambda: of_file("a" * 200, held_out_path="corpus.txt"), "leaves none to train on"),
        (lambda: of_file("a" * 200, separator=""), "separator is empty"),
        (lambda: of_file("a" * 200, separator="nn"), "a shell has probably taken"),
        (lambda: of_file("a" * 200, separator="<eod>"), "'<eod>' occurs nowhere in corpus.txt"),
        (lambda: of_file(("a" * 99 + "\n") * 19 + "a" * 99, held_out_bytes=99), "repeats all"),
        (lambda: envs.make("Corpus", path="lost.txt"), "lost.txt: No such file"),
        (lambda: envs.make("Corpus"), "needs a file or a folder"),
        (lambda: llm.Corpus("corpus.txt"), "needs a list of strings"),
        (lambda: llm.Corpus(["a", b"b"]), "In document 2: the text is b'b'"),
        (lambda: llm.Corpus(LINES, []), "held_out is empty"),
        (lambda: llm.Corpus(LINES, ["a"], held_out_bytes=5), "leave held_out_bytes out"),
        (lambda: llm.Corpus(["same"] * 100), "Nothing of Corpus can be held out"),
    ],
)
def test_a_corpus_that_cannot_serve_is_refused_by_name(make, message):
    with pytest.raises(JaxrlError, match=message):
        make()
    assert not [x for x in store.home().iterdir() if x.is_dir()]


def test_a_corpus_is_known_by_its_text_and_not_by_its_place():
    def recorded(corpus):
        return fingerprints.without_addresses(corpus.describe()), fingerprints.of_task(corpus)

    text = "\n".join(LINES)
    first = recorded(of_file(text))
    assert recorded(of_file(text.replace("\n", "\r\n"), "moved.txt")) == first
    edited = recorded(of_file(text.replace("Line 7 ", "Lime 7 ")))
    assert edited[0]["train"] != first[0]["train"] and edited[0]["held_out"] == first[0]["held_out"]
    changes = comparison.task_changes(first[1], edited[1])
    assert changes == ["the corpus has changed in: training text"]


def test_the_cache_is_read_once_and_mends_itself(monkeypatch):
    expected = sides(corpus := of_file("\n".join(LINES)))
    assert store.home().stat().st_mode & 0o077 == 0
    with monkeypatch.context() as patch:
        patch.delattr(documents, "read_documents")
        assert sides(envs.make("Corpus", path=shutil.copy("corpus.txt", "copy.txt"))) == expected
    corpus.train.path.write_bytes(b"cut short")
    corpus.train.path.parent.with_suffix(".partial").mkdir()  # As a killed process leaves it.
    assert sides(envs.make("Corpus", path="corpus.txt")) == expected


def test_a_file_that_changes_while_it_is_read_is_not_cached(monkeypatch):
    usual = documents.read_documents

    def edit_first(path, *arguments):
        path.write_text("Another text. " * 20)
        return usual(path, *arguments)

    with monkeypatch.context() as patch, pytest.raises(JaxrlError, match="changed while"):
        patch.setattr(documents, "read_documents", edit_first)
        of_file("a" * 200)
    assert sides(of_file("a" * 200)) == [["a" * 190], ["a" * 10]]


SCRIPT = """
import sys, time, zlib
from jaxrl import envs
from jaxrl.llm.models.tokenizer import corpus_tokenizer
from jaxrl.llm.pretraining import tokens

def tokenised(path, name):
    return tokens.tokenize_corpus(envs.make("Corpus", path=path), corpus_tokenizer(name))
"""


@pytest.mark.slow
def test_of_several_processes_one_tokenises_and_all_get_the_same(tmp_path):
    (tmp_path / "corpus.txt").write_text("\n".join(LINES))
    script = f"""{SCRIPT}
usual = tokens._write
tokens._write = lambda *x: print("wrote", file=sys.stderr) or time.sleep(1) or usual(*x)
print([zlib.crc32(x.stored) for x in tokenised("corpus.txt", sys.argv[1])])
"""
    processes = [start_python("-c", script, CHECKPOINTS / "llama") for _ in range(3)]
    outputs, errors = zip(*(x.communicate() for x in processes), strict=True)
    assert [x.returncode for x in processes] == [0] * 3, errors
    assert len(set(outputs)) == 1 and "".join(errors).count("wrote") == 2  # Once for each side.


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
@pytest.mark.parametrize(
    ("name", "megabytes", "tokenizer"),
    [("line.txt", 200, None), ("rows.jsonl", 200, None), ("line.txt", 8, "llama")],
)
def test_a_large_corpus_stays_small_in_memory(name, megabytes, tokenizer, tmp_path):
    with open(name, "w", encoding="utf-8") as file:
        for number in range(megabytes * 100):
            text = f"{number} {' '.join(LINES)}".ljust(10_000, "x")
            file.write(text if name == "line.txt" else f'{{"text": "{text}"}}\n')
    script = f"""{SCRIPT}
# getrusage would start from the peak of the process that ran this one.
peak = lambda: 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
envs.names("all"), corpus_tokenizer(None)
before = peak()
stream = tokenised({name!r}, {tokenizer and str(CHECKPOINTS / tokenizer)!r}).train
assert stream.windows([0, len(stream) - 512], 512).mask.all()
print(stream.num_bytes, peak() - before)
"""
    try:
        num_bytes, growth = map(int, run_python("-c", script).split())
    finally:
        shutil.rmtree(tmp_path)
    assert num_bytes > 0.94e6 * megabytes and growth < (200e6 if tokenizer else 40e6)
