"""The benchmarks on BANKING77 and GSM8K, with look-alikes of the files and a tiny model."""

import json

import pytest

from jaxrl.experiments import cli
from jaxrl.experiments.benchmarks import gsm8k, public_data
from tests.llm.helpers import copy_of


@pytest.fixture
def measured(tmp_path, monkeypatch):
    model = copy_of("llama", tmp_path, max_position_embeddings=512)
    monkeypatch.setattr(public_data, "MODEL", str(model))
    for split, numbers in {"train": range(30), "test": range(30, 37)}.items():
        rows = [f"Card {k}?,card_{k % 3}\n" for k in numbers]
        (tmp_path / f"banking77_{split}.csv").write_text("".join(["text,category\n", *rows]))
        sums = [
            {"question": f"{k}+1?", "answer": f"<<{k}+1>>{k + 1}\n#### {k + 1}"} for k in numbers
        ]
        (tmp_path / f"gsm8k_{split}.jsonl").write_text("\n".join(map(json.dumps, sums)))

    def measure(name):
        out = tmp_path / "out.json"
        assert cli.run(["bench", name, "--quick", f"--data={tmp_path}", f"--out={out}"]) == 0
        return json.loads(out.read_text())

    return measure


def test_a_missing_file_is_named(tmp_path, capsys):
    assert cli.run(["bench", "banking77", f"--data={tmp_path}"]) != 0
    assert "banking77_train.csv" in capsys.readouterr().err


def test_agreement_counts_both_kinds_of_difference():
    counts = {"jaxrl": "11000", "math_verify": "10110"}
    table = gsm8k.tables(dict.fromkeys(("sampled", "own_numbers", "solutions"), counts))
    assert "| Sampled by GRPO | 5 | 2 | 3 | 40.0% |" in table


@pytest.mark.slow
def test_every_test_row_of_banking77_is_scored(measured):
    results = measured("banking77")
    assert results["is_right"] == "0" * 7 and results["validation"]["steps"][0] == 0


@pytest.mark.slow
def test_the_rewards_of_gsm8k_are_recorded_and_its_solutions_are_paid(measured):
    results = measured("gsm8k")
    assert len(results["sampled"]["jaxrl"]) == 2
    assert results["solutions"] == {"jaxrl": "1" * 7, "math_verify": "1" * 7}


@pytest.mark.slow
def test_rates_are_compared_by_accuracy_only_on_banking77(measured):
    runs = measured("lora_rates")["runs"]
    assert {x["data"]: "eval/accuracy" in x for x in runs} == {"BANKING77": True, "GSM8K": False}
