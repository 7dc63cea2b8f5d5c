"""Each method takes real steps on a real checkpoint and a user's own file, from flags alone."""

import numpy as np
import pytest

import jaxrl
from jaxrl.experiments import cli

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = "lora_rank=2 batch_size=2 group_size=4 max_new_tokens=4 eval_examples=2"
SETTINGS = {"dopr": "", "pmd_mean": "num_minibatches=2"}


@pytest.mark.slow
@pytest.mark.parametrize("method", SETTINGS)
def test_a_few_steps_move_the_adapters(method, tmp_path):
    (tmp_path / "prompts.csv").write_text("prompt\n" + "".join(f"Rhyme {x}.\n" for x in range(10)))
    (tmp_path / "reward.py").write_text("def letters(reply, example): return len(reply) / 20\n")
    flags = [f"--data={tmp_path}/prompts.csv", f"--reward={tmp_path}/reward.py:letters"]
    flags += [f"--set={x}" for x in f"{SMALL} {SETTINGS[method]}".split()]
    flags += [f"--model={MODEL}", "--iterations=3", f"--workdir={tmp_path}/run"]
    assert cli.run(["train", f"--algo={method}", *flags]) == 0
    result = jaxrl.load_result(tmp_path / "run")
    assert result.config["algorithm"]["name"] == method and result.runs[0].status == "ok"
    assert result.curve("sampler_gap")[1].max() < 1e-3 < result.curve("grad_norm")[1].min()
    assert np.abs(result.policy().params[-1]["down"].up).max() > 1e-4
