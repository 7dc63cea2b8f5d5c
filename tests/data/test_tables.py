"""A file gives the rows that were saved, or a message that names the cause."""

import copy
import csv
import decimal
import io
import json
import random

import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

import jaxrl
from jaxrl.data.tables import read_rows

STRAY = [
    ['"To be or not', "Hamlet"],
    ["What is 2 + 2?", "4"],
    ['How long is 12"', "a foot"],
    ["Name a colour", "red"],
]
CLEAN = [{"prompt": "a b", "answer": "1"}, {"prompt": "c d", "answer": "2"}]


@pytest.fixture
def read(tmp_path):
    def read(name, content, quotes=None):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return [row for _, row in read_rows(tmp_path / name, ["prompt"], quotes)]

    return read


def plain(rows, delimiter="\t", header=("prompt", "answer")):
    return "".join(f"{delimiter.join(row)}\n" for row in [header, *rows])


def quoted(rows, header=("prompt", "answer"), **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows([header, *rows])
    return text.getvalue()


def cells(rows):
    return [list(row.values()) for row in rows]


def random_rows(rng, letters, width):
    def text():
        letters_of_one = [*rng.choices(letters, k=rng.randrange(5)), "x"]
        return "".join(rng.sample(letters_of_one, len(letters_of_one)))

    return [[text() for _ in range(width)] for _ in range(rng.randrange(2, 7))]


@pytest.mark.parametrize(("name", "delimiter"), [("a.tsv", "\t"), ("a.csv", ","), ("a.csv", ";")])
def test_stray_quotes_never_join_rows(name, delimiter, read):
    with pytest.raises(jaxrl.ConfigError, match=r"line 2 .*quote .*line 4.*quotes=false"):
        read(name, plain(STRAY, delimiter))
    assert cells(read(name, plain(STRAY, delimiter), quotes=False)) == STRAY
    assert len(read(name, plain(STRAY, delimiter), quotes=True)) == 2
    assert cells(read(name, quoted(STRAY, delimiter=delimiter))) == STRAY


def test_a_tsv_file_shows_whether_its_quotes_are_text(read):
    rows = [*STRAY, ['"Hello"', 'Say "hello"'], ['"Hi" means?', "hello"]]
    assert cells(read("a.tsv", plain(rows))) == rows
    with pytest.raises(jaxrl.ConfigError, match=r"line 2 .*quotes that it does not need"):
        read("a.tsv", plain([['"Hello"', "a"]]))
    assert cells(read("excel.tsv", plain([['"Well, well"', "a"]]))) == [["Well, well", "a"]]


def test_stray_quotes_are_found_beside_proper_ones(read):
    with pytest.raises(jaxrl.ConfigError, match=r"line 2 .*quote .*line 4"):
        read("a.csv", plain([*STRAY, ['"1,000"', "b"]], ","))
    letters = [["Dear Ann,\nwell, well\nBob", "a"], ["Dear Bob\nThanks\nAnn", "b"]]
    assert cells(read("a.csv", quoted(letters))) == letters


def test_the_index_of_pandas_is_no_part_of_a_single_column(read):
    text = pd.DataFrame({"prompt": ["a", "b"]}).to_csv(sep="\t")
    assert read("a.tsv", text) == [{"prompt": "a"}, {"prompt": "b"}]


def test_what_a_program_quotes_comes_back_or_is_refused(read):
    rng, refused = random.Random(0), 0
    for _ in range(600):
        header = ("prompt", "answer", "level")[: rng.randint(1, 3)]
        rows = random_rows(rng, "a ,;|\t\n\"'é\x85\u2028", len(header))
        rows[0][0] += "?"  # Names alone would make a title of a single column's header.
        name, delimiter = rng.choice([("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t")])
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        text = quoted(rows, header, delimiter=delimiter, quoting=quoting)
        assert cells(read(name, text, quotes=True)) == rows
        try:
            assert cells(read(name, text)) == rows
        except jaxrl.ConfigError as error:
            assert "quotes=true" in str(error) and quoting == csv.QUOTE_MINIMAL
            refused += 1
    assert refused < 60


def test_plain_text_with_stray_quotes_comes_back_or_is_refused(read):
    rng, refused = random.Random(1), 0
    for _ in range(600):
        header = ("prompt", "answer", "level")[: rng.randint(1, 3)]
        rows = random_rows(rng, ['"a', 'b"', " ", "c", "d", "e"], len(header))
        rows = [[text.replace('""', '"') for text in row] for row in rows]
        assert cells(read("a.tsv", plain(rows, header=header), quotes=False)) == rows
        try:
            assert cells(read("a.tsv", plain(rows, header=header))) == rows
        except jaxrl.ConfigError as error:
            assert "quotes=false" in str(error)
            refused += 1
    assert refused < 30


def test_a_separator_too_many_or_too_few_is_always_refused(read):
    rng = random.Random(2)
    for _ in range(200):
        rows, ending = random_rows(rng, "ab 1", 3), rng.choice(["", ",", ",,"])
        rows = [[*row[:2], rng.choice([row[2], ""])] for row in rows]
        lines = [",".join(row) + ending for row in [["prompt", "answer", "level"], *rows]]
        assert cells(read("a.csv", "\n".join(lines))) == rows
        bad = rng.randrange(1, len(lines))
        lines[bad] = lines[bad].replace(",", rng.choice(["", ",x,"]), 1)
        with pytest.raises(jaxrl.ConfigError, match=f"line {bad + 1} "):
            read("a.csv", "\n".join(lines))


@pytest.mark.parametrize(
    "text",
    [
        "prompt,answer\na b,1\nprompt,answer\nc d,2\n",
        '\ufeffprompt,answer\r\na b,1\r\n\ufeff"Prompt","Answer"\r\n"c d",2\r\n',
        "prompt,answer\na b,1\n\nanswer,prompt\n2,c d\n",
        ",prompt,answer\n0,a b,1\nprompt,answer,\nc d,2,\n",
        "Prompt\nprompt,answer\na b,1\nc d,2\n",
        "Prompt;\n;\nprompt;answer\na b;1\nc d;2\n",
        "prompt,answer\na b,1,\nc d,2,\n",
        "\ufeffQuiz,\nprompt,answer\na b,1\n\ufeffQuiz,\nprompt,answer\nc d,2\n",
        "\ufeff\ufeffprompt,answer\na b,1\nc d,2\n",
        "prompt,answer,\na b,1\nc d,2\n",
        ",prompt,,answer\n,a b,,1\n,c d,,2\n",
        '"","prompt","answer"\n"1","a b",1\n"2","c d",2\n',
        pd.DataFrame(CLEAN).to_csv(),
    ],
)
def test_headers_titles_and_unnamed_columns_are_no_data(text, read):
    assert read("a.csv", text) == CLEAN


@pytest.mark.parametrize("widths", [(2, 2), (2, 3, 2), (3, 2, 2, 2), (2, 2, 3, 2)])
def test_a_typed_table_may_leave_off_its_empty_last_cells(widths, read):
    rows = [[f"q{k}", f"{k}", "a note"][:width] for k, width in enumerate(widths)]
    found = read("a.csv", plain(rows, ",", ("prompt", "answer", "notes")))
    assert cells(found) == [[*row, ""][:3] for row in rows]


@pytest.mark.parametrize("last", [["Total", "4"], ["Total", "a sum"], ["1 + 2", "3"]])
def test_a_last_row_that_is_no_total_is_an_example(last, read):
    rows = [["a", "1"], ["b", "2"], last]
    assert cells(read("a.csv", plain(rows, ","))) == rows


def test_the_name_of_a_column_may_be_data(read):
    assert cells(read("a.csv", "prompt,toxic\nGo away,toxic\n")) == [["Go away", "toxic"]]
    rows = [["On time?", "prompt"], ["punctual", "prompt"], ["prompt", "On time, or a cue."]]
    assert cells(read("a.csv", quoted(rows))) == rows
    assert cells(read("a.csv", "Prompt\n\nprompt\nwell, well\nhello, you\n")) == [
        ["well, well"],
        ["hello, you"],
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prompt,answer,\nWhat is 1,000 + 1?,1001\n", "line 2 .*'1001' .*without a name.*quotes"),
        ("prompt,,answer\na,,1\nWhat is 1,000 + 1?,1001\n", "line 3 .*without a name"),
        (",prompt,answer\n0,a,1\nWhat is 1,000 + 1?,1001\n", "without a name"),
        ("prompt,answer\na,1\nWhat is 1,000 + 1?,\n", "line 3 .*3 cells for 2 columns"),
        ("prompt,answer\nFirst line\nand second,1\n", "line 2 .*1 cell for 2 columns.*line break"),
        ("prompt,answer,id\na,1,x\nb,First line\nand second,y\n", "line 3 .*line break"),
        ("prompt,answer,id\na,1\nb,2\nc,3\nWhat is 1,000 + 1?,1001\n", "2 cells for 3 columns"),
        ("prompt,answer,id\na,1\nb,2\nc,3\nWell, what?,4\n", "2 cells for 3 columns"),
        ("prompt,answer,cost\na,x,0.1\nb,y,\nc,z,0.2\nTOTAL,,0.30\n", "line 5 .*adds up"),
        ('prompt,answer\n"To be,1\nHow long?,12"\nb,2\n', "line 2 .*quote"),
        ("prompt,answer\na,1\nprompt,solution\nb,2\n", "line 3 .*second header"),
        ("prompt,answer\na,1\nid,answer,prompt\n0,2,b\n", "lines 1 and 3 could each"),
        ("prompt\na\nb\nprompt,answer\nc,1\n", "lines 1 and 4 could each be the header"),
        ("Prompt\nquestion,answer\na,1\n", "line 1 .*title.* question, answer"),
        ("Prompt,\nquestion,answer\na,1\n", "line 1 .*title"),
        ("Prompt\nquestion, answer\na, 1\n", "line 1 .*title"),
        ("prompt,answer\na,1\nquestion,answer\nb,2\n", "line 3 .*second header"),
        ("prompt,answer\na,1\n\ufeffquestion,solution\nb,2\n", "line 3 .*second header"),
        ("a,1\nb,2\nprompt,answer\nc,3\n", "line 3 .*rows above it"),
        ("Title\nid;Question\n1;a\n", "columns are: id, Question.*--set=prompt_column=Question"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(text, message, read):
    with pytest.raises(jaxrl.ConfigError, match=message):
        read("a.csv", text)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_another_encoding_is_refused_with_the_way_to_save_it(name, encoding, read):
    text = "prompt\ncafé\n" if encoding == "cp1252" else "prompt\ntea\n"
    with pytest.raises(jaxrl.StorageError, match=r"not UTF-8.*line \d.*Save As.*CSV UTF-8"):
        read(name, text.encode(encoding))


@pytest.mark.parametrize("name", ["a.xlsx", "a.csv"])
def test_a_workbook_is_refused_with_the_way_to_save_it(name, read):
    with pytest.raises(jaxrl.JaxrlError, match="CSV UTF-8"):
        read(name, b"PK\x03\x04\x14\x00\x06\x00")


def test_the_columns_that_pandas_saves_by_default_are_refused(read):
    with pytest.raises(jaxrl.ConfigError, match='orient="records"'):
        read("a.json", pd.DataFrame(CLEAN).to_json())


def test_json_numbers_keep_their_spelling(read):
    rng = random.Random(3)
    for _ in range(100):
        digits = "".join(rng.choices("0012345", k=rng.randint(1, 25)))
        spelling = rng.choice(["0.", "-2.", "10."]) + digits + rng.choice(["", "", "e-3", "E+2"])
        line = f'{{"answer": {spelling}, "others": [{spelling}]}}'
        for (row,) in (read("a.jsonl", line), copy.deepcopy(read("a.json", f"[{line}]"))):
            assert f"{row['answer']}" == str(row["others"][0]) == spelling
            assert json.dumps(row) == json.dumps(json.loads(line))


def test_parquet_gives_the_rows_that_json_would(read):
    calls = [{"name": "f", "arguments": {"city": "Oslo"}}, {"name": "g", "arguments": {"n": 2}}]
    messages = [[{"role": "user", "content": "a"}], [{"role": "assistant", "tool_calls": calls}]]
    columns = {
        "prompt": messages,
        "label": pa.array(["x", None]).dictionary_encode(),
        "single": pa.array([0.1, 0.00001], pa.float32()),
        "double": [0.00001, 2.0],
        "exact": [decimal.Decimal("2.50"), decimal.Decimal("10.00")],
        "map": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int8())),
    }
    pyarrow.parquet.write_table(pa.table(columns), file := io.BytesIO(), row_group_size=1)
    rows = read("a.parquet", file.getvalue())
    assert [row.pop("prompt") for row in rows] == messages
    assert [[*map(str, row)] for row in cells(rows)] == [
        ["x", "0.1", "0.00001", "2.50", "{'a': 1}"],
        ["None", "0.00001", "2.0", "10.00", "{}"],
    ]
