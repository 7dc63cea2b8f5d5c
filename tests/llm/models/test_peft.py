"""Beside peft itself, which is installed apart unless TRANSFORMERS_PYTHON has it."""

import os
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxrl import llm
from jaxrl.experiments.benchmarks.peers import peer_command
from tests.helpers import read_json
from tests.llm.helpers import CHECKPOINTS, FAMILIES
from tests.llm.models.test_adapters import assert_logits, trained_from

pytestmark = pytest.mark.slow(optimized=False)

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def oracle(*arguments):
    python = peer_command("transformers", "any.py", os.environ.get("TRANSFORMERS_PYTHON"))[0]
    script = Path(__file__).with_name("peft_oracle.py")
    subprocess.run([python, "-P", script, *arguments], check=True)


def test_every_kind_of_adapter_comes_from_peft_and_goes_back_after_more_training(tmp_path):
    oracle("make", tmp_path, CHECKPOINTS)
    theirs = sorted(path for path in tmp_path.iterdir() if path.is_dir())
    assert len(theirs) == 39
    for folder in theirs:
        assert_logits(llm.load_model(folder), np.load(f"{folder}.npy"), folder.name)

    ours = {}
    for start in (*theirs, *(CHECKPOINTS / family for family in FAMILIES)):
        ours[folder := tmp_path / f"{start.name}-ours"] = model = trained_from(start)
        llm.save_adapters(folder, model, llm.load_tokenizer(start), base=start)
    oracle("ask", *ours)
    for folder, model in ours.items():
        assert_logits(model, np.load(f"{folder}.npy"), folder.name)
        assert_logits(llm.load_model(folder), np.load(f"{folder}.npy"), folder.name)


def test_adapters_of_smollm2_go_both_ways(tmp_path):
    owner, name = SMOLLM2.split("/")
    oracle("make", tmp_path, owner, f"{name}-regex")
    theirs = tmp_path / f"{name}-regex"
    assert_logits(llm.load_model(theirs), np.load(f"{theirs}.npy"), atol=1e-3)

    model = trained_from(SMOLLM2)
    model = model.replace(adapters=jax.tree.map(lambda x: x / 10, model.adapters))
    llm.save_adapters(tmp_path / "ours", model, llm.load_tokenizer(SMOLLM2), base=SMOLLM2)
    config = read_json(tmp_path / "ours/adapter_config.json")
    assert config["base_model_name_or_path"] == SMOLLM2 and len(config["revision"]) == 40
    oracle("ask", tmp_path / "ours")
    assert_logits(model, np.load(tmp_path / "ours.npy"), atol=1e-3)
