"""Beside transformers itself, which is installed apart unless TRANSFORMERS_PYTHON has it."""

import json
import os
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxrl import llm
from jaxrl.experiments.benchmarks.peers import peer_command
from jaxrl.llm.models.hub_tensors import hub_name
from jaxrl.llm.training import packing, updates
from jaxrl.llm.training.rows import Prompts
from tests.llm.helpers import CHECKPOINTS, FAMILIES, KEY, LETTERS, assert_answers, shaken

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


def ask(name, folder, command="ask", data=CONVERSATIONS):
    python = peer_command("transformers", "any.py", os.environ.get("TRANSFORMERS_PYTHON"))[0]
    arguments = command, name, json.dumps(data), folder / "answers.npz"
    subprocess.run([python, "-P", Path(__file__).with_name("oracle.py"), *arguments], check=True)
    return np.load(folder / "answers.npz")


def test_smollm2_answers_as_in_transformers_and_again_once_saved(tmp_path):
    model, tokenizer = llm.load_model(SMOLLM2), llm.load_tokenizer(SMOLLM2)
    original = dict(ask(SMOLLM2, tmp_path))
    assert_answers(original, model, tokenizer, atol=1e-3)
    assert "Paris" in tokenizer.decode(original["reply_0"])
    llm.save_model(tmp_path / "saved", model, tokenizer)
    np.testing.assert_equal(dict(ask(tmp_path / "saved", tmp_path)), original)


class WeightedScores(llm.Loss):
    sums_over = "rows"

    def __call__(self, log_probs, entropies, rows, totals):
        return (rows.mask * (log_probs + entropies / 2)).sum(1) @ rows.advantages, {}


@pytest.mark.parametrize("remat", [False, True])
def test_smollm2s_gradient_over_packs_that_split_a_group_is_that_of_transformers(remat, tmp_path):
    model, tokenizer = llm.load_model(SMOLLM2).replace(remat=remat), llm.load_tokenizer(SMOLLM2)
    prompts = [tokenizer.encode_chat(x) for x in CONVERSATIONS]
    text = tokenizer.encode(" ".join(f"{x} and {x} make {2 * x}." for x in range(60)))
    replies, weights = [text[:260], text[100:300], text[:30], text[:9]], [1.0, -0.5, 2.0, -3.0]
    data = [(prompts[k // 2], replies[k], weights[k]) for k in range(4)]
    expected = ask(SMOLLM2, tmp_path, "gradient", data)

    tokens, mask = llm.pad_left(prompts)
    padded = np.array([x + [-1] * (260 - len(x)) for x in replies], np.int32)
    rows = llm.Rows.given(Prompts(ids=np.arange(2), tokens=tokens, mask=mask), padded)
    rows = jax.device_get(rows).replace(advantages=np.float32(weights))
    options = updates.UpdateOptions(
        loss=WeightedScores(), sampling=llm.Sampling(), length_limit=260, rows_at_once=1
    )
    dataset = llm.GRPO(model=SMOLLM2).dataset(llm.TextTask(LETTERS))
    ours = packing.gradient(model.params, model, dataset, rows, options, packing.Room(320, 1))[0]
    for path, found in jax.tree.leaves_with_path(ours):
        theirs = expected[hub_name(path)]
        assert np.linalg.norm(found - theirs) < 1e-3 * np.linalg.norm(theirs), hub_name(path)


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
