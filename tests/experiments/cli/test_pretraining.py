"""Pretraining from the command line, and what the other commands make of its run."""

import json
import math
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import pytest

import jaxrl
from jaxrl import llm
from jaxrl.experiments import cli
from jaxrl.experiments.cli import tasks
from tests.helpers import assert_trees_equal, cpu_only, saved_arrays
from tests.llm.helpers import CHECKPOINTS
from tests.promises.write import ctrl_c_at

TEXT = "".join(f"Line {k} says {k * k}.\n\n" for k in range(200))
SIZES = "--set=architecture.hidden_size=16 --set=architecture.mlp_size=32 --set=sequence_length=16"
SMALL = f"{SIZES} --set=batch_size=2 --eval_every=2 --iterations=2"
OWN = """
from jaxrl import llm

class OwnPretrain(llm.Pretrain):
    pass

class OwnFineTuning(llm.SFT):
    pass

class OwnStranger(llm.SFT):
    data_family = "corpora"
"""


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("corpus.txt").write_text(TEXT)

    def run(line, status=0):
        cache = ["--compilation_cache=none"] * line.startswith(("train", "eval"))
        code, printed = cli.run([*line.split(), *cache]), capsys.readouterr()
        assert code == status, printed.err
        return printed.err if status else printed.out

    return run


def test_each_algorithm_names_the_task(tmp_path):
    (own := tmp_path / "own_data_algorithms.py").write_text(OWN)
    names = ["pretrain", f"{own}:OwnPretrain", "sft", "dopr+pmd_mean", f"{own}:OwnFineTuning"]
    assert list(map(tasks.data_task, names)) == ["Corpus", "Corpus", "Data", "Data", "Data"]
    with pytest.raises(jaxrl.ConfigError, match="Unknown data_family 'corpora'"):
        tasks.data_task(f"{own}:OwnStranger")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--algo=ppo --data=corpus.txt", "ppo cannot train on --data"),
        ("--algo=pretrian --data=corpus.txt", "Did you mean pretrain"),
        ("--algo=pretrain --data=corpus.txt --env=Data", "Give one of them"),
        ("--algo=pretrain --data=corpus.txt --reward=answer", "leave --reward out"),
        ("--algo=pretrain --data=corpus.txt --set=env.colum=a", "Did you mean text_column"),
        ("--algo=pretrain --env=Corpus", "--data=PATH"),
        ("--algo=sft --env=Corpus", "These can: pretrain"),
        ("--data=corpus.txt", "--algo is required"),
    ],
)
def test_bad_uses_are_refused_by_name(flags, message, command):
    assert message in command(f"train {flags} --workdir=run", 2)


@pytest.mark.parametrize(
    ("content", "status", "message"),
    [
        (b"", 2, "bad.txt is empty"),
        (b"\x89PNG\r\n\x1a\n\0" * 50, 1, "bad.txt: line 1 is not UTF-8 text, but binary"),
        (b"Hello.", 2, "bad.txt is too short: it has 6 bytes"),
        (b"a" * 120, 2, "bad.txt is too short: it has 115 tokens"),
    ],
    ids=["empty", "binary", "few bytes", "no window"],
)
def test_a_corpus_that_cannot_serve_is_refused_by_name(content, status, message, command):
    Path("bad.txt").write_bytes(content)
    assert message in command("train --algo=pretrain --data=bad.txt --workdir=run", status)
    assert not Path("run/config.json").exists()


@cpu_only
@pytest.mark.slow(optimized=False)
def test_a_file_a_folder_and_json_lines_of_one_text_give_one_run(command):
    documents = TEXT.strip().split("\n\n")
    Path("rows.jsonl").write_text("".join(json.dumps({"text": x}) + "\n" for x in documents))
    Path("folder").mkdir()
    for number, document in enumerate(documents):
        Path(f"folder/{number:03}.txt").write_text(document)
    flags = f"train --algo=pretrain {SMALL} --set=tokenizer={CHECKPOINTS / 'qwen2'}"
    for number, data in enumerate([r"corpus.txt --set=separator=\n\n", "rows.jsonl", "folder"]):
        command(f"{flags} --data={data} --workdir=run{number}")
        assert_trees_equal(saved_arrays(Path(f"run{number}")), saved_arrays(Path("run0")))
    vocabulary = jaxrl.load_result("run0").policy().architecture.vocab_size
    assert vocabulary == llm.load_tokenizer(CHECKPOINTS / "qwen2").vocab_size != 257


@cpu_only
@pytest.mark.slow(optimized=False)
def test_an_interrupted_sweep_with_a_hybrid_ends_as_an_unbroken_one(command, ctrl_c_enabled):
    flags = f"train --algo=pretrain --data=corpus.txt {SMALL} --iterations=6 --num_seeds=2"
    flags += " --sweep=architecture.mixer=attention,[pkda,attention]"
    command(f"{flags} --workdir=unbroken")
    with ctrl_c_at({"run": 2, "iteration": 2}):
        command(f"{flags} --workdir=broken", 130)
    assert jaxrl.load_result("broken").runs[2].steps < 6 * 32
    command("train --workdir=broken")
    for run in range(4):
        assert_trees_equal(*(saved_arrays(Path(x), run) for x in ("broken", "unbroken")))
    runs = jaxrl.load_result("broken").runs
    assert len({run.final["eval/loss"] for run in runs}) == 4
    assert len({run.final["eval/tokens"] for run in runs}) == 1
    command("report broken --out=report.html")
    assert "eval/bits_per_byte" in Path("report.html").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("mixer", ["pgdn", "pgdn,attention"])
def test_generate_sft_and_grpo_begin_with_what_it_learned(mixer, command):
    facts = [{"prompt": f"{x}=", "answer": x.upper()} for x in "abc"]
    Path("facts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in facts))
    lines = [row["prompt"] + row["answer"] for row in facts] * 60 + ["0123456789" * 30]
    Path("lines.txt").write_text("\n".join(lines))
    command(
        rf"train --algo=pretrain --data=lines.txt --set=separator=\n {SIZES} --workdir=run "
        f"--set=held_out_path=corpus.txt --set=eval_bytes=99 --set=architecture.mixer={mixer} "
        "--set=architecture.max_length=16 --set=batch_size=8 "
        "--set=learning_rate=0.02 --iterations=300 --eval_every=300"
    )
    model = "--model=run/models/run_0"
    generate = f"generate {model} --temperature=0"
    assert command(f"{generate} --prompt=c= --max_new_tokens=4") == "C\n"
    long = f"{generate} --prompt=012 --max_new_tokens=97"
    if mixer == "pgdn":
        assert command(long) == ("0123456789" * 10)[3:] + "\n"
    else:
        assert "more than the model's 16" in command(long, 2)
    for algorithm in ("sft", "grpo"):
        command(
            f"train --algo={algorithm} {model} --data=facts.jsonl --set=held_out_path=facts.jsonl "
            f"--set=drop_overlap=false --set=batch_size=2 --iterations=1 --workdir={algorithm}"
        )
        assert jaxrl.load_result(algorithm).curve("eval/accuracy")[1][0] == 1


@pytest.mark.slow
def test_a_run_on_a_corpus_from_its_start_to_its_export(command):
    command(rf"train --algo=pretrain --data=corpus.txt --set=separator=\n\n {SMALL} --workdir=run")
    command("train --workdir=run --iterations=4")
    shutil.move("corpus.txt", "moved.txt")
    assert "Could not read corpus.txt" in command("train --workdir=run --iterations=6", 1)
    Path("edited.txt").write_text(TEXT.replace("says", "said", 1))
    assert "env.train" in command("train --workdir=run --iterations=6 --data=edited.txt", 2)
    command("train --workdir=run --iterations=6 --data=moved.txt")
    [run] = jaxrl.load_result("run").runs
    assert run.steps == 6 * 32

    def scores(flags=""):
        return json.loads(command(f"eval run --json {flags}"))

    assert scores()["eval/loss"] == pytest.approx(run.final["eval/loss"], rel=1e-5)
    Path("other.txt").write_text("Two.\n\nDocuménts.")  # The run's separator parts them.
    other = scores("--data=other.txt")
    assert other["eval/tokens"] == 15 + 2
    assert other["eval/bits_per_byte"] == pytest.approx(other["eval/loss"] * 17 / 15 / 0.693147)
    assert scores("--data=other.txt --set=separator=none")["eval/tokens"] == 17 + 1
    assert "leave held_out_bytes out" in command("eval run --data=a --set=held_out_bytes=9", 2)
    assert "on text tasks" in command("eval run --temperature=1", 2)

    assert "--model=RUN" in command("train --init_from=run --data=edited.txt --workdir=new", 2)
    command("report run --out=report.html")
    command("export run --out=exported")
    assert llm.load_tokenizer("exported").encode("") == [256]
    Path("moved.txt").write_text(TEXT[5:])
    assert "not what the run trained on" in command("eval run", 2)


@pytest.mark.slow
def test_a_sweep_over_corpora_notices_a_change_of_any(command):
    Path("second.txt").write_text(TEXT.upper())
    line = f"train --algo=pretrain --data=corpus.txt --sweep=path=corpus.txt,second.txt {SMALL}"
    command(f"{line} --workdir=run")
    Path("second.txt").write_text(TEXT.lower())
    assert "the corpus has changed" in command("train --workdir=run --iterations=4", 2)


@pytest.mark.slow(optimized=False)
def test_a_run_within_its_corpus_continues_and_records_what_it_used(command):
    sizes = SMALL.replace("--set=sequence_length=16", "--sweep=sequence_length=8,16")
    command(f"train --algo=pretrain --data=. {sizes} --set=optimizer=sgd --workdir=runs/a")
    command("train --workdir=runs/a --iterations=4")
    result = jaxrl.load_result("runs/a")
    assert [run.steps for run in result.runs] == [64, 128]
    assert result.config["algorithm"]["weight_decay"] is None
    assert {"model", "sequence_length"} <= set(result.config["score_options"])


@pytest.mark.slow
@pytest.mark.parametrize("corpus", ["--env=PythonManual", "--data=topics.txt"])
def test_the_default_model_learns_pythons_manual(corpus, command):
    Path("topics.txt").write_text("\n\n".join(topics.values()), encoding="utf-8")
    command(f"train --algo=pretrain {corpus} --preset=cpu --workdir=run")
    steps, losses = jaxrl.load_result("run").curve("eval/loss")
    assert steps[-1] == 300 * 4096 and losses[0] > 5 and losses[-1] < 2.2
    scores = json.loads(command("eval run --json"))
    assert scores["eval/loss"] == pytest.approx(losses[-1], rel=1e-5)
    assert scores["eval/bits_per_byte"] * math.log(2) < 2.2  # Its end tokens count as no bytes.
