"""Files as people save them, and their reward functions."""

import csv
import io
import json
import math
import pathlib
import random
import re

import pyarrow.parquet
import pytest

import jaxrl
from jaxrl import envs, llm
from jaxrl.data import delimited, tables
from jaxrl.experiments import cli
from jaxrl.reporting import settings
from jaxrl.runner.plan import resuming

ROWS = [
    {"prompt": "What is 1,5 + 2; roughly?", "answer": "3,5"},
    {"prompt": 'Say "да"\non two lines', "answer": "да"},
    {"prompt": "二加二\u2028是多少", "answer": "007"},
    {"prompt": "=SUM(A1)", "answer": "null"},
]


def as_csv(rows, header=("prompt", "answer"), **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *map(dict.values, rows)])
    return text.getvalue()


def as_lines(rows, **options):
    return "".join(f"{json.dumps(row, **options)}\n" for row in rows)


def as_parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def load(folder, name, text, **options):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return envs.make("Data", path=str(folder / name), **options)


def content(task):
    return sorted((x.prompt, x.answer) for x in task.train + task.held_out)


@pytest.mark.parametrize(
    ("name", "text"),
    {
        "plain.jsonl": as_lines(ROWS),
        "windows.jsonl": "\ufeff\r\n"
        + as_lines(ROWS, ensure_ascii=False).replace("\n", "\r\n\r\n"),
        "case.JSONL": as_lines({"Prompt ": x["prompt"], "ANSWER": x["answer"]} for x in ROWS),
        "array.json": json.dumps(ROWS, indent=2),
        "lines.json": as_lines(ROWS),
        "joined.jsonl": "".join(f"\ufeff{as_lines([row])}" for row in ROWS),
        "table.parquet": as_parquet([{"Prompt": x["prompt"], "answer": x["answer"]} for x in ROWS]),
        "plain.csv": as_csv(ROWS),
        "excel.csv": "\ufeff" + as_csv(ROWS, delimiter=";").replace("\n", "\r\n") + ";\r\n\r\n",
        "titled.csv": "sep=;\nMy questions\n\n"
        + as_csv(ROWS, (" Prompt", "Answer "), delimiter=";"),
        "quoted.csv": as_csv(ROWS, quoting=csv.QUOTE_ALL),
        "spare.csv": as_csv([x | {"": ""} for x in ROWS], ("prompt", "answer", "")),
        "typed.csv": as_csv(ROWS, quoting=csv.QUOTE_ALL).replace('","', '", "'),
        "tabs.tsv": as_csv(ROWS, delimiter="\t"),
    }.items(),
    ids=lambda x: x[:12] if isinstance(x, str) else "",
)
def test_a_file_reads_the_same_however_it_was_saved(name, text, tmp_path):
    task, clean = load(tmp_path, name, text), llm.TextTask(ROWS)
    assert content(task) == sorted(tuple(row.values()) for row in ROWS)
    assert all(task.describe()[part] == clean.describe()[part] for part in ("train", "held_out"))


@pytest.mark.parametrize("column", ["key_span", "Key Span", "falseStance", "notes"])
def test_only_a_change_in_a_column_that_methods_read_makes_another_task(column, tmp_path):
    files = [as_csv([x | {"": y} for x in ROWS], ("prompt", "answer", column)) for y in "ab"]
    first, second = (load(tmp_path, "a.csv", text).describe() for text in files)
    assert (first == second) == (column == "notes")


def test_random_text_survives_every_format(tmp_path):
    rng = random.Random(0)
    for index in range(60):
        texts = ["".join(["x", *rng.choices("ab ,;|\t\n\"'[]{}\\é字\x85", k=8)]) for _ in range(8)]
        rows = [{"prompt": a, "answer": b} for a, b in zip(texts[:4], texts[4:], strict=True)]
        saved = {"a.csv": as_csv(rows, delimiter=",;\t"[index % 3]), "a.jsonl": as_lines(rows)}
        for name, text in saved.items():
            assert content(load(tmp_path, name, text)) == sorted(tuple(x.values()) for x in rows)


def test_a_single_column_keeps_its_commas_and_other_columns_can_be_named(tmp_path):
    single = load(tmp_path, "a.csv", "Prompt\nwell, well\na; b\n")
    assert content(single) == [("a; b", None), ("well, well", None)]
    names = {"prompt_column": "Question", "answer_column": "result"}
    named = load(tmp_path, "b.csv", "id,question,Result\n1,a,2\n2,b,0\n", **names)
    assert content(named) == [("a", "2"), ("b", "0")]


def test_parquet_keeps_messages_numbers_and_lists(tmp_path):
    said = [[{"role": "user", "content": x}] for x in "ab"]
    rows = [{"prompt": x, "answer": k, "anchors": ["y", "z"]} for k, x in enumerate(said)]
    task = load(tmp_path, "a.parquet", as_parquet(rows))
    found = sorted(task.train + task.held_out, key=lambda x: x.answer)
    assert [(x.prompt, x.answer) for x in found] == [(said[0], "0"), (said[1], "1")]
    assert found[0].texts("anchors", "anchor") == ["y", "z"]


def test_conversations_split_into_a_prompt_and_replies():
    def said(*texts):
        return [
            {"role": x, "content": y} for x, y in zip(("user", "assistant"), texts, strict=False)
        ]

    taught = {"messages": said("hi", "hello")}
    ranked = {"chosen": said("bye", "see you"), "rejected": said("bye", "no")}
    task = llm.TextTask([taught], [ranked])
    assert (task.train[0].prompt, task.train[0].completion) == (said("hi"), "hello")
    assert (task.held_out[0].prompt, task.held_out[0].pair) == (said("bye"), ("see you", "no"))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": "b"\n{"prompt": "c"}', "line 3 .*not JSON"),
        ("a.jsonl", '{"prompt": "a"}\n{"question": "b"}', "line 2 .*no prompt.* has question"),
        ("a.json", '[{"prompt": "a"},\n\n "b"]', "row 2 .*named fields"),
        ("a.json", '[{"prompt": "a"},\n{"prompt": "b"}', "line 2 .*not JSON"),
        ("a.json", '{\n"prompt": "a"\n}', "line 1 .*one object on each line"),
        ("a.csv", "```csv\nprompt\na\nb\n```\n", "line 1 .*Markdown fence"),
        ("a.parquet", "prompt\na\n", "Could not read .*[Pp]arquet"),
        pytest.param(
            "a.parquet",
            as_parquet([{"prompt": x} for x in ("a", None)]),
            "row 2 .*no prompt",
            id="null",
        ),
        ("a.jsonl", '{"prompt": "a", "answer": {"x": 1}}', "line 1 .*answer must be text"),
        ("a.jsonl", '{"prompt": [{"role": "user"}]}', "line 1 .*role and content"),
        ("a.csv", 'prompt,answer\n"a\nb",1\n\n,2\n', "line 5 .*no prompt"),
        ("a.csv", "prompt,answer\na,1\nwell, well,2\n", "line 3 .*3 cells for 2 columns"),
        ("a.csv", 'prompt,answer\na,1\n"b,2\nc,3\n', "line 3 .*quote"),
        ("a.csv", "prompt,Prompt\na,b\n", "line 1 .*'prompt' appears 2 times"),
        ("a.csv", "question,answer\na,1\n", "no column 'prompt'.*prompt_column"),
        ("a.csv", "prompt\né\n".encode("cp1252"), "not UTF-8"),
        ("a.csv", "prompt,answer\n", "no examples"),
        ("a.jsonl", "", "no examples"),
        ("a.jsonl", '{"prompt": "a"}', "only one prompt"),
        ("a.xlsx", "", "must be a .jsonl"),
    ],
)
def test_a_bad_file_is_refused_by_line(name, text, message, tmp_path):
    with pytest.raises(jaxrl.JaxrlError, match=message):
        load(tmp_path, name, text)


def test_a_file_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_BYTES", 10)
    with pytest.raises(jaxrl.ConfigError, match="larger than the limit"):
        load(tmp_path, "a.jsonl", as_lines(ROWS))


def test_a_reward_function_sees_the_row_and_its_failures_are_logged_once(tmp_path, caplog):
    (tmp_path / "mine.py").write_text(
        "def score(reply, example): return reply and int(example['worth']) / float(reply)\n"
        "def unary(reply): return 1\n"
    )
    text, place = "prompt,Worth\na,6\nb,6\n", tmp_path / "mine.py"
    task = load(tmp_path, "a.csv", text, reward_function=f"{place}:score")
    good, *bad = (task.score(x, task.train[0]) for x in ("4", "0", "0", "nan", ""))
    assert good == 1.5 and all(map(math.isnan, bad))
    assert caplog.text.count("ZeroDivisionError") == 1
    assert "returned nan (not a finite number) on line 2" in caplog.text
    for address, message in {
        f"{place}:scor": "Did you mean score",
        f"{place}:unary": r"must take \(reply, example\)",
        f"{place}": "must be FILE.py:function",
        f"{tmp_path}/none.py:score": "Could not import",
    }.items():
        with pytest.raises(jaxrl.ConfigError, match=message):
            load(tmp_path, "a.csv", text, reward_function=address)


@pytest.mark.parametrize("header", ["key_span", "Key Span", "key-span", "keySpan"])
def test_a_methods_column_may_be_headed_in_words(header, tmp_path):
    path = tmp_path / "facts.csv"
    path.write_text(f"prompt,{header}\n" + "".join(f"{x}?,Oslo\n" for x in range(10)))
    example = envs.make("Data", path=str(path)).train[0]
    assert example.text("key_span") == "Oslo"
    with pytest.raises(jaxrl.ConfigError, match="there is no false_stance"):
        example.flag("false_stance")


SOLVED = [{"question": f"{x}+1", "answer": "worked", "final": f"{x + 1}"} for x in range(4)]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
@pytest.mark.parametrize("role", ["prompt", "answer", "completion", "level"])
def test_a_column_option_that_names_no_column_is_refused(role, name, tmp_path):
    texts = {"a.csv": as_csv(SOLVED, list(SOLVED[0])), "a.jsonl": as_lines(SOLVED)}
    options = {"prompt_column": "question", f"{role}_column": "finall"}
    message = f"no column 'finall'. Did you mean final.*question, answer, final.*--set={role}_col"
    with pytest.raises(jaxrl.ConfigError, match=message):
        load(tmp_path, name, texts.get(name) or as_parquet(SOLVED), **options)


@pytest.mark.parametrize("role", ["answer", "completion", "level"])
def test_a_columns_usual_name_must_be_in_the_file_if_it_is_given(role, tmp_path):
    named, text = {f"{role}_column": role}, f"prompt,{role}\na,1\nb,2\n"
    with pytest.raises(jaxrl.ConfigError, match=f"no column '{role}'"):
        load(tmp_path, "a.csv", text.replace(role, "final"), **named)
    given, found = (load(tmp_path, "a.csv", text, **options) for options in (named, {}))
    assert given.describe() == found.describe()


@pytest.mark.slow
def test_a_stored_run_continues_only_if_its_file_reads_as_it_did(tmp_path, monkeypatch, capsys):
    path, workdir = tmp_path / "a.csv", tmp_path / "run"
    path.write_text("prompt,answer\na,1\nb,2\nprompt,answer\nc,3\n")
    alone = ["train", f"--workdir={workdir}"]
    whole = [*alone, "--algo=sft", f"--data={path}", "--set=batch_size=2"]
    with monkeypatch.context() as patch:  # Version 0.1.0 took a second header for an example.
        patch.setattr(delimited, "_is_a_header", lambda *_: False)
        assert cli.run([*whole, "--iterations=1"]) == 0
        assert cli.run([*alone, "--iterations=1"]) == 0
    before = (workdir / "metrics.jsonl").read_bytes()
    for command in (alone, whole):
        capsys.readouterr()
        assert cli.run([*command, "--iterations=2"]) == 2
        assert re.search(r"other settings:\n +env\.(train|held_out)", capsys.readouterr().err)
    assert (workdir / "metrics.jsonl").read_bytes() == before


OLD_ROWS = r"""{"prompt": "a", "answer": 2.50, "system": "Be brief.", "tools": "hammer"}
{"prompt": 0.00001, "answer": true, "completion": " "}
{"prompt": "[{\"role\": \"user\", \"content\": \"b\"}]", "answer": 0}
{"messages": [{"role": "user", "content": "c", "tool_calls": null}, \
{"role": "assistant", "content": "d"}], "answer": "d"}
""".replace("\\\n", "")


def test_legacy_rows_are_those_of_the_first_release(tmp_path):
    task = load(tmp_path, "a.jsonl", OLD_ROWS, legacy_rows=True)
    recorded = {
        "train": "3 examples, 9dafbbeb",
        "held_out": "1 examples, 6837840f",
    }  # By version 0.1.0.
    assert recorded.items() <= task.describe().items()
    model = pathlib.Path(__file__).parents[2] / "llm/checkpoints/llama"
    scores = llm.score_model(model, task, whole=True, max_new_tokens=1, progress=False)
    assert sorted(x.answers[0] for x in scores.prompts) == ["0", "2.5", "d", "true"]
    with pytest.raises(jaxrl.ConfigError, match=r"line 1 of .*set legacy_rows=false"):
        load(tmp_path, "a.jsonl", '{"prompt": "a", "answer": [1, 2]}', legacy_rows=True)


@pytest.mark.parametrize(("answer", "is_asked"), [("2.5", False), ("2.50", True)])
def test_an_older_run_is_asked_for_legacy_rows_only_if_they_differ(answer, is_asked, tmp_path):
    def config(**options):
        text = "".join(f'{{"prompt": "{x}", "answer": {answer}}}\n' for x in "ab")
        task = json.loads(json.dumps(load(tmp_path, "a.jsonl", text, **options).describe()))
        return {"algorithm": {"name": "sft"}, "sweep": {}, "env": task}

    stored = config(legacy_rows=True)
    assert bool(list(resuming.changed_settings(stored, config()))) == is_asked
    tasks = [settings._split_task(x["env"], {}) for x in (stored, config())]
    assert (tasks[0] != tasks[1]) == is_asked  # A report takes equal examples for one task.
    del stored["env"]["options"]["legacy_rows"]
    changes = list(resuming.changed_settings(stored, config()))
    assert bool(changes) == ("set env.legacy_rows=true" in str(changes)) == is_asked
    assert not list(resuming.changed_settings(stored, config(legacy_rows=True)))


def test_held_out_rows_need_every_named_column_but_the_level(tmp_path):
    (tmp_path / "b.jsonl").write_text(as_lines([{"question": "9+1", "answer": "10"}]))
    options = {"prompt_column": "question", "held_out_path": str(tmp_path / "b.jsonl")}
    task = load(tmp_path, "a.jsonl", as_lines(SOLVED), level_column="final", **options)
    assert [x.given("level") for x in task.train] == ["1", "2", "3", "4"]
    with pytest.raises(jaxrl.ConfigError, match=r"b\.jsonl has no column 'final'"):
        load(tmp_path, "a.jsonl", as_lines(SOLVED), answer_column="final", **options)


def test_a_reward_gets_a_column_that_an_option_shadows(tmp_path):
    text = as_lines(row | {"original_answer": "older"} for row in SOLVED)
    task = load(tmp_path, "a.jsonl", text, prompt_column="question", answer_column="final")
    fields = task.train[0].fields
    assert fields["answer"] == fields["final"] and fields["prompt"] == fields["question"]
    assert (fields["original_answer"], fields["original_original_answer"]) == ("older", "worked")


def test_messages_that_pandas_printed_into_a_cell_are_refused(tmp_path):
    rows = [{"prompt": [{"role": "user", "content": x}], "answer": "1"} for x in "ab"]
    with pytest.raises(jaxrl.ConfigError, match=r"line 2 .*as Python prints them"):
        load(tmp_path, "a.csv", as_csv(rows))


@pytest.mark.parametrize("column", ["completion", "working"])
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_a_blank_completion_never_becomes_the_answer(name, column, tmp_path):
    rows = [{"prompt": x, "answer": "1", column: "So 1." if x < "c" else None} for x in "abc"]
    present = [{name: x for name, x in row.items() if x} for row in rows]
    texts = {"a.csv": as_csv(rows, list(rows[0])), "a.jsonl": as_lines(present)}
    task = load(tmp_path, name, texts.get(name) or as_parquet(rows), completion_column=column)
    found = {x.prompt: x.completion for x in task.train + task.held_out}
    assert found == {"a": "So 1.", "b": "So 1.", "c": None}
    with pytest.raises(jaxrl.ConfigError, match=r"(line|row) [34] .*completion"):
        llm.SFT().check(task)


def test_a_json_number_is_the_answer_as_it_is_spelt(tmp_path):
    text = '{"prompt": "a", "answer": 2.50}\n{"prompt": "b", "answer": [0.00001, 1E3]}'
    task = load(tmp_path, "a.jsonl", text)
    found = {x.prompt: x.answers for x in task.train + task.held_out}
    assert found == {"a": ("2.50",), "b": ("0.00001", "1E3")}


def test_a_table_may_hold_conversations_as_json(tmp_path):
    said = [[{"role": role, "content": x} for role in ("user", "assistant")] for x in "ab"]
    rows = [{"id": k, "messages": json.dumps(x)} for k, x in enumerate(said)]
    task = load(tmp_path, "a.csv", as_csv(rows, ("id", "Messages")))
    assert sorted(x.completion for x in task.train + task.held_out) == ["a", "b"]
