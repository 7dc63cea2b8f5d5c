"""`generate_file`, and `jaxrl generate` on a file."""

import datetime
import decimal
import json
import random
import shutil
import signal
import subprocess
import sys
import time

import filelock
import pyarrow.parquet
import pytest

import jaxrl
from jaxrl import llm
from jaxrl.core import hardware
from jaxrl.experiments import cli
from jaxrl.llm.generation import slots, text, unmasking
from tests.helpers import ROOT
from tests.llm.helpers import CHECKPOINTS, GREEDY, copy_of

MODEL = CHECKPOINTS / "qwen3"
ROWS = [{"ID": k, "prompt": f"{k}{'?' * (k * 7 % 11)}"} for k in range(19)]
SMALL = {"num_samples": 2, "batch_size": 4, "max_new_tokens": 6, "chat": False}
FLAGS = [f"--{name}={value}" for name, value in SMALL.items()] + ["--compilation_cache=none"]


def save(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def parse(lines):
    return [json.loads(line) for line in lines.splitlines()]


@pytest.fixture
def generate(tmp_path):
    def generate(rows=ROWS, model=MODEL, **options):
        data = save(tmp_path / "data.jsonl", rows) if isinstance(rows, list) else rows
        return llm.generate_file(model, data, tmp_path / "out.jsonl", **SMALL | options)

    return generate


@pytest.fixture
def prompts_seen(monkeypatch):
    """The text of each prompt that reaches the model, which always says `a`."""
    seen, tokenizer = [], llm.load_tokenizer(MODEL)

    def sample(key, model, prompts, mask, **options):
        rows = zip(prompts, mask, strict=True)
        seen.extend(tokenizer.decode(x[own], skip_special_tokens=False) for x, own in rows)
        tokens, mask = llm.pad_left([tokenizer.encode("a")] * len(prompts))
        return llm.Completions(tokens=tokens, mask=mask, log_probs=0, entropies=0)

    monkeypatch.setattr(text, "sample", sample)
    return seen


def test_each_row_gets_its_own_replies_in_order(generate):
    model, tokenizer = llm.load_model(MODEL), llm.load_tokenizer(MODEL)
    prompts, options = [row["prompt"] for row in ROWS], {"max_new_tokens": 6, "chat": False}
    expected = llm.generate(model, tokenizer, prompts, sampling=GREEDY, **options)
    assert len(set(expected)) > 10
    lines = parse(generate(sampling=GREEDY).read_text())
    assert [list(line.items())[:4] for line in lines] == [
        [*row.items(), ("sample", sample), ("reply", reply)]
        for row, reply in zip(ROWS, expected, strict=True)
        for sample in range(2)
    ]


def test_samples_and_repeated_rows_are_independent_and_share_their_programs(generate):
    generate(ROWS[:9]).unlink()
    programs = slots._apply_blocks._cache_size()
    replies = [line["reply"] for line in parse(generate(ROWS[:1] * 16).read_text())]
    assert len(set(replies)) == 32 and slots._apply_blocks._cache_size() == programs


def test_the_replies_are_those_of_generate_whatever_the_batch_size(generate):
    model, tokenizer = llm.load_model(MODEL), llm.load_tokenizer(MODEL)
    prompts = [row["prompt"] for row in ROWS for _ in range(2)]
    expected = llm.generate(model, tokenizer, prompts, max_new_tokens=6, chat=False)
    for batch_size in (4, None):
        out = generate(batch_size=batch_size)
        assert [line["reply"] for line in parse(out.read_text())] == expected
        out.unlink()


@pytest.mark.parametrize(("samples", "batch"), [(4, 8), (5, 4), (7, 3)])
def test_a_file_continues_within_a_rows_samples(samples, batch, generate, prompts_seen):
    out = generate(ROWS[:6], num_samples=samples, batch_size=batch)
    whole = out.read_text()
    assert [(x["ID"], x["sample"]) for x in parse(whole)] == [
        divmod(index, samples) for index in range(6 * samples)
    ]
    assert len(prompts_seen) == 6 * samples
    for kept in (1, samples - 1, 2 * samples, 5 * samples + 1):
        out.write_text("".join(whole.splitlines(keepends=True)[:kept]))
        assert generate(ROWS[:6], num_samples=samples, batch_size=batch).read_text() == whole


def test_a_reply_is_cut_off_unless_it_has_an_end_token(generate, monkeypatch, capsys):
    tokenizer = llm.load_tokenizer(MODEL)
    end, letter = tokenizer.end_token, tokenizer.encode("a")[-1]
    tokens, mask = llm.pad_left([[letter] * 6, [letter] * 5 + [end]])
    drawn = llm.Completions(tokens=tokens, mask=mask, log_probs=0, entropies=0)
    monkeypatch.setattr(text, "sample", lambda *_, **__: drawn)
    for _ in range(2):
        lines = parse(generate(ROWS[:1]).read_text())
        assert [(x["reply"], x["cut_off"]) for x in lines] == [("aaaaaa", True), ("aaaaa", False)]
        assert "Cut off at 6 tokens: 1." in capsys.readouterr().err


def test_a_file_that_ends_at_any_byte_continues_to_the_same_bytes(generate):
    whole, rng = (out := generate()).read_bytes(), random.Random(0)
    for length in [0, 1, whole.index(b"\n") + 1, len(whole) - 1, *rng.sample(range(len(whole)), 5)]:
        out.write_bytes(whole[:length] + rng.choice([b"", b"\0" * 9]))
        assert generate().read_bytes() == whole


def test_finished_batches_are_not_sampled_again(generate, prompts_seen):
    lines = (out := generate()).read_text().splitlines(keepends=True)
    for kept, prompts in [(38, 0), (32, 6), (17, 22)]:
        prompts_seen.clear()
        out.write_text("".join(lines[:kept]))
        assert generate().read_text() == "".join(lines) and len(prompts_seen) == prompts


def test_a_file_keeps_its_batch_size_on_a_machine_with_another_default(generate, prompts_seen):
    lines = (out := generate(batch_size=4)).read_text().splitlines(keepends=True)
    prompts_seen.clear()
    out.write_text("".join(lines[:33]))
    with pytest.raises(jaxrl.ConfigError, match="batch_size: 4 -> 5"):
        generate(batch_size=5)
    assert generate(batch_size=None).read_text() == "".join(lines) and len(prompts_seen) == 6


def test_another_command_model_or_data_is_refused(generate, prompts_seen, tmp_path):
    part = (out := generate()).read_text()[:300]
    out.write_text(part)
    for change, message in [
        ({"seed": 1}, "seed: 0 -> 1"),
        ({"sampling": llm.Sampling(top_p=0.5)}, "top_p: 1.0 -> 0.5"),
        ({"num_samples": 3}, "num_samples: 2 -> 3"),
        ({"dtype": "bfloat16"}, "dtype"),
        ({"model": CHECKPOINTS / "qwen2"}, "the model's files"),
        ({"rows": [row | {"note": 1} for row in ROWS]}, "the rows of the data"),
        ({"prompt_column": "id"}, "the prompts' tokens"),
    ]:
        with pytest.raises(jaxrl.ConfigError, match=message):
            generate(**change)
        assert out.read_text() == part
    assert len(parse(generate(model=shutil.copytree(MODEL, tmp_path / "moved")).read_text())) == 38


def test_a_file_with_an_earlier_versions_draws_is_not_mixed(generate, prompts_seen, tmp_path):
    part = (out := generate()).read_text()[:300]
    out.write_text(part)
    stored = json.loads((path := tmp_path / "out.jsonl.settings.json").read_text())
    del stored["settings"]["draws"]
    path.write_text(json.dumps(stored))
    with pytest.raises(jaxrl.ConfigError, match="only that version can continue it"):
        generate()
    assert out.read_text() == part


def test_a_file_that_it_did_not_write_is_left_alone(generate, prompts_seen, tmp_path):
    lines = (out := generate()).read_text().splitlines(keepends=True)
    for edited in ["".join(lines[1:]), "".join(lines) + lines[0], lines[0] + "my notes"]:
        out.write_text(edited)
        with pytest.raises(jaxrl.ConfigError, match="was edited"):
            generate()
        assert out.read_text() == edited
    lock = filelock.FileLock(tmp_path / ".out.jsonl.lock")
    with lock, pytest.raises(jaxrl.StorageError, match="Another process"):
        generate()
    with pytest.raises(jaxrl.ConfigError, match="is the data itself"):
        generate(out)
    (tmp_path / "out.jsonl.settings.json").unlink()
    with pytest.raises(jaxrl.ConfigError, match="to say what wrote it"):
        generate()


def test_lines_repeat_a_row_as_it_was_written(generate, prompts_seen, tmp_path):
    row = '{"Question": "é\\u2028", "x": [2.50], "y": "\\ud83d", "Reply": {}, "answer": {"a": 1}'
    (data := tmp_path / "a.json").write_text(f'[{row}}}, {{"question": "b", "sample_2": 0}}]')
    first = generate(data, prompt_column="question").read_text().splitlines()[0]
    assert first == row + ', "sample_3": 0, "reply_3": "a", "cut_off_3": true}'


def test_what_only_parquet_holds_becomes_json(generate, prompts_seen, tmp_path):
    row = {"prompt": "a", "on": datetime.date(2024, 1, 2), "raw": b"hi", "nan": float("nan")}
    table = pyarrow.Table.from_pylist([row | {"price": decimal.Decimal("2.50")}])
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    start = '{"prompt": "a", "on": "2024-01-02", "raw": "aGk=", "nan": null, "price": 2.50, '
    assert generate(tmp_path / "a.parquet").read_text().startswith(start)


def test_conversations_tools_and_options_reach_the_template(generate, prompts_seen, tmp_path):
    (folder := copy_of("qwen3", tmp_path)).joinpath("chat_template.jinja").write_text(
        "{{ mood }}{% for x in tools or [] %}{{ x.function.name }}{% endfor %}"
        "{% for x in messages %}[{{ x.role }} {{ x.content }}]{% endfor %}"
    )
    said = [{"role": "user", "content": "b"}, {"role": "assistant", "content": "c"}]
    rows = [
        {"prompt": "a", "tools": [{"type": "function", "function": {"name": "add"}}]},
        {"messages": said, "system": "own"},
        {"prompt": said},
    ]
    options = {"chat": None, "system": "any", "chat_template_kwargs": {"mood": "!"}}
    generate(rows, folder, batch_size=1, num_samples=1, **options)
    assert set(prompts_seen) == {
        "!add[system any][user a]",
        "![system own][user b]",
        "![system any][user b][assistant c",
    }
    with pytest.raises(jaxrl.ConfigError, match="the chat template or its options"):
        generate(
            rows, folder, batch_size=1, num_samples=1, **options | {"chat_template_kwargs": {}}
        )


def test_every_bad_row_is_refused_before_the_weights_are_read(generate, tmp_path, monkeypatch):
    (folder := copy_of("qwen3", tmp_path)).joinpath("model.safetensors").unlink()
    rows = [*ROWS, {"prompt": " "}, {"prompt": "a" * 300}, {"prompt": [{"role": "user"}]}]
    message = r"(?s)3 of 22 rows.*line 20 .*no prompt.*line 21 .*301 tokens.*line 22 "
    with pytest.raises(jaxrl.ConfigError, match=message):
        generate(rows, folder)
    monkeypatch.setattr(hardware, "usable_memory", lambda: 1000)
    with pytest.raises(jaxrl.ConfigError, match="smaller batch"):
        generate(ROWS, folder)
    assert not list(tmp_path.glob("out*"))


def test_the_command_writes_or_prints_what_the_function_writes(generate, tmp_path, capsys):
    expected = generate([{"Text": row["prompt"]} for row in ROWS], prompt_column="text").read_text()
    (data := tmp_path / "a.csv").write_text("\n".join(["Text", *(x["prompt"] for x in ROWS)]))
    command = ["generate", f"--model={MODEL}", f"--data={data}", "--set=prompt_column=text", *FLAGS]
    capsys.readouterr()
    assert cli.run([*command, f"--out={tmp_path}/new/b.jsonl"]) == 0
    printed = capsys.readouterr()
    assert not printed.out and "has all 38 replies" in printed.err
    assert cli.run(command) == 0
    assert capsys.readouterr().out == (tmp_path / "new/b.jsonl").read_text() == expected


def test_several_replies_to_one_prompt_are_printed_as_lines(prompts_seen, capsys):
    assert cli.run(["generate", f"--model={MODEL}", "--prompt=Hi", *FLAGS]) == 0
    lines = [{"prompt": "Hi", "sample": x, "reply": "a", "cut_off": True} for x in range(2)]
    assert parse(capsys.readouterr().out) == lines and len(set(prompts_seen)) == 1


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--prompt=Hi", "one prompt in quotes or a file"),
        ("--out=replies.csv", "must end in .jsonl"),
        ("--num_samples=0", "num_samples=0"),
        ("--set=answer_column=idd", "Did you mean ID"),
        ("--set=prompt_colum=ID", "prompt_column"),
        ("--set=max_new_tokens=3", "--max_new_tokens=VALUE"),
    ],
)
def test_a_bad_flag_is_named(flag, message, tmp_path, capsys):
    data = save(tmp_path / "a.jsonl", ROWS)
    assert cli.run(["generate", f"--model={MODEL}", f"--data={data}", flag]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow(optimized=False)
def test_a_diffusion_model_fills_each_rows_gap_with_few_programs(generate, tmp_path):
    model, tokenizer = llm.load_model(MODEL), llm.load_tokenizer(MODEL)
    model = model.replace(architecture=model.architecture.replace(causal=False))
    llm.save_model(tmp_path / "diffusion", model, tokenizer)
    rows = [{"prompt": "abcdefghijklmnop"[: 8 + k], "suffix": "xyz" * (k % 2)} for k in range(8)]
    options = {"sampling": GREEDY, "unmasking": llm.Unmasking(steps=3)}
    programs = unmasking.unmask_until._cache_size()
    lines = parse(generate(rows, tmp_path / "diffusion", suffix="uvw", **options).read_text())
    assert unmasking.unmask_until._cache_size() == programs + 1
    prompts, suffixes = [x["prompt"] for x in rows], [x["suffix"] or "uvw" for x in rows]
    options |= {"suffixes": suffixes, "max_new_tokens": 6, "chat": False}
    expected = llm.generate(llm.load_model(tmp_path / "diffusion"), tokenizer, prompts, **options)
    assert [x["reply"] for x in lines] == [x for x in expected for _ in range(2)]
    assert len(set(expected)) > 1


@pytest.mark.slow
def test_a_killed_command_continues_to_the_file_of_an_unbroken_one(generate, tmp_path):
    expected, out = generate(ROWS * 20).read_bytes(), tmp_path / "killed.jsonl"
    command = ["generate", f"--model={MODEL}", f"--data={tmp_path}/data.jsonl", f"--out={out}"]
    with subprocess.Popen([sys.executable, "-m", "jaxrl", *command, *FLAGS], cwd=ROOT) as process:
        while process.poll() is None and not (out.exists() and out.stat().st_size):
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL and len(out.read_bytes()) < len(expected)
    assert cli.run([*command, *FLAGS]) == 0 and out.read_bytes() == expected
