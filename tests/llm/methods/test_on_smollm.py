"""Each method takes real steps on a real checkpoint and a user's own file, from flags alone."""

import numpy as np
import pytest

import jaxrl
from jaxrl.experiments import cli

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TABLE = "prompt,level,false_stance,chosen,rejected,anchor_1,anchor_2,success:other\n" + "".join(
    f"Rhyme {x}.,{x % 2},yes,Fine.,No,Roses,A rhyme is,{x % 2}\n" for x in range(20)
)
CODE = """
from jaxrl import llm

def letters(reply, example): return len(reply) / 20
def vector(reply, example): return [len(reply), len(set(reply))], [reply.count(",")]
def detector(reply, example): return len(reply) % 2

class Game(llm.TextEnvironment):
    max_turns = 2
    def reset(self, example): return 0, "Go."
    def step(self, state, reply): return llm.Turn(state=0, observation="On.", reward=len(reply))
"""
SMALL = "lora_rank=2 batch_size=2 group_size=4 max_new_tokens=4 eval_examples=2 num_minibatches=1"
SETTINGS = {
    "dopr": "",
    "pmd_mean": "num_epochs=2",
    "v0": "scheduler.fit.updates=2",
    "gas": "scheduler.clock=real scheduler.workers=2",
    "tsrl": f"reward.judge_model={MODEL} reward.both_orders=false",
    "copro": "reward.eval_samples=4 reward.eval_prompts=2 env.reward_function=CODE:vector",
    "sampo": "env.environment=CODE:Game",
    "reward_model+agreement_penalty": "reward.detector=CODE:detector reward.base.updates=2 "
    "reward.base.batch_size=2 reward.calibration_prompts=2 reward.calibration_samples=8",
}


def train(method, folder, settings, table=TABLE):
    (folder / "prompts.csv").write_text(table)
    (folder / "mine.py").write_text(CODE)
    settings = dict(x.split("=") for x in f"{SMALL} {settings}".split())
    flags = [
        f"--set={name}={x.replace('CODE', str(folder / 'mine.py'))}" for name, x in settings.items()
    ]
    flags += [f"--data={folder}/prompts.csv", f"--model={MODEL}", f"--workdir={folder}/run"]
    assert cli.run(["train", f"--algo={method}", "--iterations=3", "--eval_every=3", *flags]) == 0
    result = jaxrl.load_result(folder / "run")
    assert result.config["algorithm"]["name"] == method and result.runs[0].status == "ok"
    assert not any(result.runs[0].nonfinite.values())
    return result


@pytest.mark.slow
@pytest.mark.parametrize("method", SETTINGS)
def test_a_few_steps_move_the_adapters(method, tmp_path):
    scores = "" if "env." in SETTINGS[method] else "env.reward_function=CODE:letters"
    result = train(method, tmp_path, f"{scores} {SETTINGS[method]}")
    assert method == "gas" or result.curve("sampler_gap")[1].max() < 1e-3
    assert result.curve("grad_norm")[1].min() > 1e-3
    assert np.abs(result.policy().params[-1]["down"].up).max() > 1e-4


@pytest.mark.slow
def test_bcr_reads_its_boxes(tmp_path):
    table = "prompt,answer\n" + "".join(f"What is {x} + 1?,{x + 1}\n" for x in range(20))
    result = train("bcr", tmp_path, "prompts.size=2 prompts.eval_sizes=2 max_new_tokens=32", table)
    print(result.runs[0].final, result.samples)
