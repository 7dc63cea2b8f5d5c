"""Each method takes real steps on a real checkpoint and a user's own file, from flags alone."""

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import llm
from jaxrl.experiments import cli
from jaxrl.llm.methods.self_rewarding import judge
from tests.llm.methods.cases import ALIGNED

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
SMALL = "lora_rank=2 batch_size=2 max_new_tokens=4 eval_examples=2"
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


def train(method, folder, settings, table=TABLE, model=MODEL):
    (folder / "prompts.csv").write_text(table, encoding="utf-8")
    (folder / "mine.py").write_text(CODE)
    grouped = "" if method in ("tms", "temporal_sr", "dco") else "group_size=4 num_minibatches=1"
    settings = dict(x.split("=") for x in f"{SMALL} {grouped} {settings}".split())
    flags = [
        f"--set={name}={x.replace('CODE', str(folder / 'mine.py'))}" for name, x in settings.items()
    ]
    flags += [f"--data={folder}/prompts.csv", f"--model={model}", f"--workdir={folder}/run"]
    assert cli.run(["train", f"--algo={method}", "--iterations=3", "--eval_every=3", *flags]) == 0
    result = jaxrl.load_result(folder / "run")
    assert result.config["algorithm"]["name"] == method and result.runs[0].status == "ok"
    assert not any(result.runs[0].nonfinite.values())
    return result


def assert_it_moved(result):
    assert result.curve("grad_norm")[1].min() > 1e-3
    assert np.abs(result.policy().params[-1]["down"].up).max() > 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("method", SETTINGS)
def test_a_few_steps_move_the_adapters(method, tmp_path):
    scores = "" if "env." in SETTINGS[method] else "env.reward_function=CODE:letters"
    result = train(method, tmp_path, f"{scores} {SETTINGS[method]}")
    assert method == "gas" or result.curve("sampler_gap")[1].max() < 1e-3
    assert_it_moved(result)


@pytest.mark.slow
def test_bcr_reads_its_boxes(tmp_path):
    table = "prompt,answer\n" + "".join(f"What is {x} + 1?,{x + 1}\n" for x in range(20))
    (tmp_path / "prompts.csv").write_text(table)
    # It writes no box by itself, so SFT teaches it the form first.
    flags = [f"--data={tmp_path}/prompts.csv", f"--model={MODEL}", f"--workdir={tmp_path}/start"]
    settings = "packs=2,1 batch_size=4 learning_rate=1e-3 max_new_tokens=28 eval_examples=1"
    flags += [f"--set={x}" for x in settings.split()]
    assert cli.run(["train", "--algo=sft", "--iterations=12", "--eval_every=12", *flags]) == 0
    settings = "prompts.size=2 prompts.eval_sizes=2 max_new_tokens=28"
    result = train("bcr", tmp_path, settings, table, tmp_path / "start/models/run_0")
    assert result.curve("train/boxed")[1].min() > 0.5 and result.curve("train/reward")[1].min() > 0
    assert_it_moved(result)


@pytest.mark.slow
def test_tms_takes_both_stages(tmp_path):
    table = "prompt,answer\n" + "".join(f"What is {x} + 1?,{x + 1}\n" for x in range(8))
    result = train("tms", tmp_path, "teacher_steps=4 num_checkpoints=2", table)
    final, divergences = result.runs[0].final, result.curve("eval/label_divergence")[1]
    assert final["is_student"] == pytest.approx(1 / 3) and "eval/copied_labels_2" in final
    assert divergences[-1] != divergences[0]
    assert_it_moved(result)


@pytest.mark.slow
def test_it_judges_its_own_replies_in_a_temporal_round(tmp_path):
    result = train("temporal_sr", tmp_path, "round_prompts=2 num_samples=3")
    final = result.runs[0].final
    assert final["train/pairs"] == 1 and 0 < final["eval/judged_score"] < 5
    assert final["loss"] == pytest.approx(np.log(2), abs=1e-4)  # Each run has one step.
    assert_it_moved(result)

    dataset = llm.SelfRewarding(model=MODEL).dataset(llm.TextTask(ALIGNED))
    question = judge._question(dataset, judge._TEMPLATE, dataset.examples[0], "zero")
    chances = jax.nn.softmax(result.policy().model(np.array([question]))[0, -1])
    assert chances[judge._digits(dataset)].sum() > 0.5


@pytest.mark.slow
def test_dco_reads_three_scripts(tmp_path):
    table = "question_id,language,prompt,candidate_1,candidate_2\n" + "".join(
        f"{x['question_id']},{x['language']},{x['prompt']},{','.join(x['candidates'][:2])}\n"
        for x in ALIGNED
    )
    result = train("dco", tmp_path, "", table)
    assert 1 / (1 + np.e) <= result.runs[0].final["eval/rankc"] <= 1
    assert_it_moved(result)
