"""`jaxrl eval` on language models."""

import json
import re
from pathlib import Path

import pytest

import jaxrl
from jaxrl.experiments import cli
from tests.llm.helpers import CHECKPOINTS

MODEL = f"--model={CHECKPOINTS / 'qwen2'}"
COLUMNS = "--set=env.prompt_column=text --set=answer_column=category"


def write(name, numbers):
    Path(name).write_text("text,category\n" + "".join(f"Card {k}?,{k % 2}\n" for k in numbers))


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write("test.csv", range(115, 235))

    def run(line, status=0):
        cache = ["--compilation_cache=none"] * (not line.startswith("report"))
        code, printed = cli.run([*line.split(), *cache]), capsys.readouterr()
        assert code == status, printed.err
        return printed

    return run


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Name what to score"),
        ("runs/a --data=test.csv", "leave runs/a out"),
        ("--data=test.csv --best", "leave --best out"),
        ("--data=test.csv --env=Arithmetic", "Give one of them"),
        ("--data=test.csv --set=prompt_column=text", "answer_column"),
        ("--data=test.csv --set=held_out_path=b.csv", "leave held_out_path out"),
        ("--data=test.csv --set=temperature=1", "Use --temperature=1"),
        ("--env=Sorting --out=test.csv", "must end in .json"),
        ("--env=Sorting --out=taken.json", "exists"),
        ("--env=Sorting --overwrite", "needs --out"),
        (f"--data=test.csv {COLUMNS} --num_samples=2 --deterministic", "would be the same"),
        ("--env=CraterWalk", "no text task"),
    ],
)
def test_bad_uses_are_refused_by_name(flags, message, command):
    Path("taken.json").touch()
    assert message in command(f"eval {MODEL} {flags}", 2).err


@pytest.mark.slow
def test_a_model_before_and_after_training_on_a_whole_file(command):
    write("train.csv", range(120))
    options = "--set=max_new_tokens=3 --set=learning_rate=0.02 --set=batch_size=8"
    flags = f"--data=train.csv {COLUMNS} {options} --iterations=40 --eval_every=40 --num_seeds=2"
    trained = command(f"train --algo=sft {MODEL} {flags} --workdir=run")
    assert re.search(r"eval/loss [\d.]+, eval/accuracy [\d.]+ \(seed", trained.err)
    assert re.search(r"Best +eval/accuracy", trained.out)

    scoring = f"--data=test.csv {COLUMNS} --max_new_tokens=3"
    printed = command(f"eval {MODEL} {scoring} --out=before.json").out
    assert "all 120 examples of test.csv" in printed and "is not known" in printed
    task = jaxrl.envs.make("Data", path="train.csv", prompt_column="text")
    seen = sum(int(x.prompt[5:-1]) >= 115 for x in task.train)
    printed = command("eval run --data=test.csv --out=after.json").out
    assert printed.count(f"trained on {seen} of these 120") == 2 and seen
    assert "over prompts" in printed and "intervals over seeds" in printed and "loss" not in printed

    line = json.loads(
        command(f"eval --model=run/models/run_1 {scoring} --json --out=again.json").out
    )
    (before,), after = jaxrl.load_scores("before.json"), jaxrl.load_scores("after.json")
    assert [x.prompt for x in before.prompts] == [f"Card {k}?" for k in range(115, 235)]
    assert line["trained_on"] == seen and "eval/loss" not in line
    (again,) = jaxrl.load_scores("again.json")
    replies = [[x.replies for x in one.prompts] for one in (before, after[1], again)]
    assert replies[0] != replies[1] == replies[2]
    command("report before.json after.json --out=table.md")
    table = Path("table.md").read_text()
    assert "| after, run 1 \N{MINUS SIGN} before | " in table and "\N{DOUBLE DAGGER}" not in table

    Path("mine.py").write_text("def short(reply, example): return float(len(reply) < 2)")
    command(f"eval {MODEL} {scoring} --reward=mine.py:short --out=mine.json")
    assert "cannot be paired" in command("report before.json mine.json", 2).err
    write("train.csv", range(60))
    assert "is not known" in command("eval run --data=test.csv --episodes=120").out
