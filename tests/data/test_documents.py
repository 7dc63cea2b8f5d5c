"""Files and folders as users have them, read a block at a time."""

import contextlib
import gzip
import json
import os
import random

import pyarrow
import pyarrow.parquet
import pytest

from jaxrl.core import JaxrlError
from jaxrl.data import documents
from jaxrl.data.folders import check_alike, list_files

TEXT = "Ein Gruß\n\n  你好 🙂\tand more"
ROWS = ["one\r\ntwo ", "zwei\u2028é\0", "🙂"]
LINES = "".join(json.dumps({"id": 1, "text": x}, ensure_ascii=False) + "\n" for x in ROWS)


def read(path, content=None, separator=None, column="text", given="auto"):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    blocks = documents.read_documents(path, documents.format_of(path, given), column, separator)
    *found, rest = b"".join(blocks).split(documents.END)
    assert not rest
    return [x.decode() for x in found]


@pytest.fixture(params=[1, 5, 1000])
def any_blocks(request, monkeypatch):
    monkeypatch.setattr(documents, "BLOCK_BYTES", request.param)


@pytest.mark.parametrize(
    "save",
    [
        lambda x: x,
        lambda x: x.rstrip("\n"),
        lambda x: "\ufeff" + x,
        lambda x: x.replace("\n", "\r\n"),
        lambda x: x.replace("\n", "\r"),
        lambda x: f"\n\n{x}\n \n\t\n",
    ],
)
def test_a_file_as_an_editor_saves_it_has_the_same_documents(save, tmp_path, any_blocks):
    assert read(tmp_path / "a.txt", save(TEXT + "\n")) == [TEXT]
    assert read(tmp_path / "a.JSONL", save(LINES)) == ROWS


def test_archives_parquet_and_named_fields(tmp_path):
    assert read(tmp_path / "a.txt.gz", gzip.compress(TEXT.encode())) == [TEXT]
    assert read(tmp_path / "a.json.gz", gzip.compress(LINES.encode())) == ROWS
    assert read(tmp_path / "a.jsonl", LINES, given="text") == [LINES.rstrip()]
    assert read(tmp_path / "a.jsonl", '{"Body": "a"}\n{"body": " "}', column="body") == ["a"]
    table = pyarrow.table({"id": range(900), "text": ROWS * 300})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size=400)
    assert read(tmp_path / "a.parquet") == ROWS * 300


def test_a_separator_cuts_as_it_would_in_the_whole_text(tmp_path, monkeypatch):
    rng = random.Random(0)
    for _ in range(300):
        monkeypatch.setattr(documents, "BLOCK_BYTES", rng.choice([1, 2, 3, 7, 100]))
        separator = rng.choice(["\n", "\n\n", "\n--\n", "aba", "é", None])
        text = "".join(rng.choices(["a", "b", "\n", "\n", " ", "--", "é"], k=rng.randrange(40)))
        parts = (x.rstrip().lstrip("\n") for x in (text.split(separator) if separator else [text]))
        assert read(tmp_path / "a", text, separator) == [x for x in parts if x], (text, separator)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", TEXT.encode("utf-16"), "a.txt: line 1 is not UTF-8 text.*UTF-16"),
        ("a.txt", "English".encode("utf-16-le"), "line 1 is not UTF-8 text"),
        ("a.txt", "a\nb\ncafé au lait\n".encode("latin-1"), "line 3 is not UTF-8"),
        ("a.txt", "a\né".encode()[:-1], "line 2 is not UTF-8"),
        ("a.txt", b"a\n\n\nb\0", "line 4 is not UTF-8 text, but binary"),
        ("a.txt.gz", gzip.compress(TEXT.encode())[:-9], "a.txt.gz: the archive is damaged"),
        ("a.txt.gz", TEXT, "a.txt.gz: Not a gzipped file"),
        ("a.jsonl", LINES + '\n{"text": "a', r"line 5 of \S*a.jsonl: this is not JSON"),
        ("a.jsonl", LINES + '{"body": "a"}', "line 4: .*a.jsonl has no column 'text'.*: body"),
        ("a.jsonl", '{"text": null}', "line 1 of .*: the text is None, and not a string"),
        ("a.jsonl", '{"text": "a\\ud83d"}', "character 2 of the text is not Unicode"),
        ("a.json", '[{"text": "a"}]', "one object on each line"),
        ("a.csv", "text\na\n", "a.csv is a table"),
        ("a.parquet", TEXT, "Could not read .*a.parquet"),
    ],
)
def test_a_fault_is_named_with_its_place(name, content, message, tmp_path, any_blocks):
    with pytest.raises(JaxrlError, match=message):
        read(tmp_path / name, content)


def test_nothing_beyond_the_limit_is_held_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "BLOCK_BYTES", 10)
    monkeypatch.setattr(documents, "MAX_LINE_BYTES", 50)
    assert read(tmp_path / "a.txt", "a" * 200) == ["a" * 200]
    with pytest.raises(JaxrlError, match=r"Line 2 of .* longer than the limit of 50 B"):
        read(tmp_path / "a.jsonl", "\n" + json.dumps({"text": "a" * 60}))
    with pytest.raises(JaxrlError, match="white space beyond the limit of 50 B"):
        read(tmp_path / "a.txt", "a" + " " * 70 + "b")


@pytest.fixture
def folder(tmp_path):
    for name in ("b.txt", "a/z.md", "a/deep/y.txt", "B.txt2", "e\u0301.txt", "f.txt", ".git/x.txt"):
        (path := tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return tmp_path / "in"


def listed(folder, **options):
    return [x.relative_to(folder).as_posix() for x in list_files(folder, **options)]


def test_a_folder_is_listed_in_a_fixed_order_and_says_what_it_leaves_out(folder, caplog):
    assert listed(folder) == ["B.txt2", "a/deep/y.txt", "a/z.md", "b.txt", "f.txt", "e\u0301.txt"]
    assert f"1 hidden files or folders are left out: {folder / '.git'}." in caplog.text
    assert listed(folder, pattern="a/*.txt") == ["a/deep/y.txt"]
    with pytest.raises(JaxrlError, match=r"is empty: it has no file that matches \*.py"):
        listed(folder, pattern="*.py")


def test_links_leave_a_folder_only_on_request_and_never_loop(folder, tmp_path):
    before = listed(folder)
    (folder / "a/up").symlink_to(folder)
    assert listed(folder) == before
    (tmp_path / "private").touch()
    (folder / "0").symlink_to(tmp_path / "private")
    with pytest.raises(JaxrlError, match="is a link out of the folder"):
        listed(folder)
    assert listed(folder, follow_links=True) == ["0", *before]
    (tmp_path / "private").unlink()
    with pytest.raises(JaxrlError, match=r"Could not read .*0: No such file"):
        listed(folder, follow_links=True)


def test_a_pattern_has_any_case_and_depth_and_runs_are_no_text(folder):
    (folder / "UP.TXT").touch()
    expected = ["UP.TXT", "a/deep/y.txt", "b.txt", "f.txt", "e\u0301.txt"]
    (run := folder / "runs/a").mkdir(parents=True)
    for name in ("config.json", "metrics.jsonl", "log.txt"):
        (run / name).touch()
    assert listed(folder, pattern="**/*.txt") == listed(folder, pattern="*.txt") == expected
    (folder / "shown.txt").symlink_to(folder / ".git/x.txt")
    with pytest.raises(JaxrlError, match="is a link that shows a hidden file"):
        listed(folder)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("a.txt b.TXT.gz a.txt~ key", r"2 \.txt, 1 \.txt~, 1 without a suffix.*pattern=\*\.txt"),
        ("wiki.train.raw wiki.valid.raw", r"held-out files beside its training files: .*valid"),
        ("train/0.txt test/0.txt", "held-out files"),
        ("training.txt contest.txt", None),
        ("test_a.py a.py", None),
    ],
)
def test_a_folder_that_is_more_than_a_corpus_is_refused(names, message, tmp_path):
    with pytest.raises(JaxrlError, match=message) if message else contextlib.nullcontext():
        check_alike(tmp_path, [tmp_path / name for name in names.split()])


def test_a_pipe_is_refused_before_it_is_waited_for(folder):
    os.mkfifo(folder / "pipe")
    with pytest.raises(JaxrlError, match="pipe is a pipe or a device"):
        listed(folder)
