"""Beside transformers itself, which is installed apart unless TRANSFORMERS_PYTHON has it."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from jaxrl import llm
from jaxrl.experiments.benchmarks.peers import peer_command
from tests.llm.helpers import CHECKPOINTS, FAMILIES, KEY, assert_answers, shaken

pytestmark = pytest.mark.slow

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONVERSATIONS = [
    [{"role": "user", "content": "What is the capital of France?"}],
    [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Привет! 東京 🙂"},
        {"role": "assistant", "content": "Hello."},
        {"role": "user", "content": "What is 1234 + 56?\n\tShow  your work."},
    ],
]


def ask(name, folder):
    python = peer_command("transformers", "any.py", os.environ.get("TRANSFORMERS_PYTHON"))[0]
    arguments = "ask", name, json.dumps(CONVERSATIONS), folder / "answers.npz"
    subprocess.run([python, "-P", Path(__file__).with_name("oracle.py"), *arguments], check=True)
    return np.load(folder / "answers.npz")


def test_smollm2_answers_as_in_transformers_and_again_once_saved(tmp_path):
    model, tokenizer = llm.load_model(SMOLLM2), llm.load_tokenizer(SMOLLM2)
    original = dict(ask(SMOLLM2, tmp_path))
    assert_answers(original, model, tokenizer, atol=1e-3)
    assert "Paris" in tokenizer.decode(original["reply_0"])
    llm.save_model(tmp_path / "saved", model, tokenizer)
    np.testing.assert_equal(dict(ask(tmp_path / "saved", tmp_path)), original)


@pytest.mark.parametrize("family", [*FAMILIES, "from scratch"])
def test_transformers_loads_what_we_changed_and_saved(family, tmp_path):
    if family in FAMILIES:
        model = llm.load_model(CHECKPOINTS / family).with_lora(KEY, rank=2, alpha=1)
        model = model.replace(adapters=shaken(model.adapters))
    else:
        model = llm.Decoder.create(KEY, llm.Architecture(vocab_size=272))
    tokenizer = llm.load_tokenizer(CHECKPOINTS / "llama")
    llm.save_model(tmp_path / "saved", model, tokenizer)
    assert_answers(ask(tmp_path / "saved", tmp_path), model, tokenizer, atol=1e-4)
