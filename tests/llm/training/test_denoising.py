import json

import numpy as np
import pytest

import jaxrl
from jaxrl import envs, llm
from jaxrl.experiments import cli
from jaxrl.llm.training.denoising import denoising_rows
from tests.llm.helpers import CHECKPOINTS, KEY, LETTERS, SMALL_MODEL, rows_saying

LLAMA = str(CHECKPOINTS / "llama")


def test_end_tokens_fill_the_gap_and_a_full_completion_needs_none():
    rows = [{"prompt": "a", "completion": "x", "suffix": "!"}, {"prompt": "b", "completion": "xyz"}]
    dataset = llm.Denoising(max_new_tokens=3).dataset(
        llm.TextTask(rows, [rows[0] | {"prompt": "c"}])
    )
    views, encode = denoising_rows(KEY, dataset, np.arange(2), 257), dataset.tokenizer.encode
    assert views.tokens.tolist() == [[*encode("x"), 256, 256], encode("xyz")]
    assert views.prompts.tokens[0, -1] == encode("!")[0] and not views.prompts.mask[1, -1]


def test_an_answer_that_fills_the_gap_is_right_without_an_end():
    task = llm.TextTask([{"prompt": "a", "answer": "xy"}], [{"prompt": "b", "answer": "x"}])
    llm.Denoising(max_new_tokens=2).check(task)
    dataset = llm.Denoising(max_new_tokens=2).dataset(task)
    rows = rows_saying(dataset, ["xy", "x", "xy", "x"], [0, 0, 1, 1])
    rows = rows.replace(tokens=rows.tokens[:, :2], mask=rows.mask[:, :2])
    assert dataset.score(rows).tolist() == [1, 0, 0, 1]


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        (llm.Denoising(max_new_tokens=2), "more than 2 tokens for their completion"),
        (llm.Denoising(decoding=llm.Unmasking(steps=5)), "steps=5 must divide the completion's 64"),
        (llm.AGRPO(rollout=llm.Infilling(block_length=5)), "block_length=5"),
        (llm.AGRPO(model=LLAMA), "is causal, and agrpo needs a diffusion model"),
    ],
)
def test_what_cannot_work_is_refused(algorithm, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        algorithm.check(llm.TextTask([row | {"answer": "long"} for row in LETTERS]))


@pytest.mark.parametrize("flag", ["--suffix=x", "--steps=2"])
def test_a_causal_model_takes_no_flag_of_diffusion(flag, capsys):
    assert cli.run(["generate", f"--model={LLAMA}", "--prompt=a", flag]) == 2
    assert "diffusion model" in capsys.readouterr().err


@pytest.mark.slow
def test_it_learns_to_fill_a_gap_from_the_text_after_it(tmp_path, capsys):
    rows = [
        {"prompt": f"{n}:", "completion": 2 * x, "suffix": x} for n in range(40) for x in "abcd"
    ]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    flags = [f"--data={tmp_path}/rows.json", f"--workdir={tmp_path}/run", "--set=max_new_tokens=4"]
    assert cli.run(["train", "--algo=denoising", "--iterations=300", *flags]) == 0
    result = jaxrl.load_result(tmp_path / "run")
    assert result.curve("eval/loss")[1][0] > 3 > 0.05 > result.runs[0].final["eval/loss"]
    capsys.readouterr()
    for order, suffix in [("random", "c"), ("confidence", "a")]:
        flags = [f"--model={tmp_path}/run/models/run_0", f"--order={order}", f"--suffix={suffix}"]
        assert cli.run(["generate", "--prompt=7:", "--temperature=0", "--steps=2", *flags]) == 0
        assert capsys.readouterr().out == f"{2 * suffix}\n"
    assert cli.run(["eval", f"{tmp_path}/run", "--json"]) == 0
    again = json.loads(capsys.readouterr().out)["eval/loss"]
    assert again == pytest.approx(result.runs[0].final["eval/loss"], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("lora_rank", [None, 4])
def test_a_checkpoint_becomes_bidirectional_and_goes_on_to_agrpo(lora_rank, tmp_path):
    task = llm.TextTask(LETTERS, reward=lambda reply, example: sum(reply.encode()))
    denoising = llm.Denoising(
        model=LLAMA, lora_rank=lora_rank, max_new_tokens=4, learning_rate=0.01
    )
    result = jaxrl.train(denoising, task, iterations=30, workdir=tmp_path, progress=False)
    losses, folder = result.curve("eval/loss")[1], str(tmp_path / "models" / "run_0")
    assert losses[-1] < 0.8 * losses[0]
    tokens = np.array([[5, 6, denoising.mask_token, 7]])
    exported = llm.load_model(folder)
    np.testing.assert_allclose(exported(tokens), result.policy().model(tokens), atol=1e-4)
    assert np.abs(exported(tokens)[0, 0] - exported(tokens[:, :2])[0, 0]).max() > 1e-3

    sampling = llm.Sampling(top_k=20, top_p=0.9)
    agrpo = llm.AGRPO(model=folder, sampling=sampling, num_epochs=2, learning_rate=0.03)
    tuned = jaxrl.train(agrpo, task, iterations=3, progress=False)
    assert agrpo.gap_length == 4 and tuned.curve("sampler_gap")[1].max() < 1e-3
    assert tuned.curve("clip_fraction")[1].max() > 0
    with pytest.raises(jaxrl.ConfigError, match="needs causal=True"):
        llm.SFT(model=folder).check(task)


@pytest.mark.slow
def test_both_policy_gradients_raise_the_reward_on_countdown(tmp_path):
    task = envs.make("Countdown", levels=(2,), max_number=9)
    denoising = llm.Denoising(max_new_tokens=4, batch_size=64, learning_rate=3e-3)
    jaxrl.train(denoising, task, iterations=200, workdir=tmp_path, progress=False)
    for kind in (llm.AGRPO, llm.DiffuGRPO):
        algorithm = kind(model=str(tmp_path / "models/run_0"), num_epochs=2, learning_rate=3e-4)
        algorithm = algorithm.replace(batch_size=16, loss=algorithm.loss.replace(kl_weight=None))
        result = jaxrl.train(algorithm, task, iterations=300, eval_every=30, progress=False)
        rewards = result.curve("train/reward")[1]
        assert rewards[-1] > rewards[0] + 0.1, rewards


def test_a_new_model_is_bidirectional_whatever_its_architecture_says():
    denoising = llm.Denoising(architecture=SMALL_MODEL, max_new_tokens=6)
    policy = denoising.policy(denoising.init(KEY, llm.TextTask(LETTERS)))
    assert not policy.architecture.causal and policy.tokenizer.gap_length == 6
    with pytest.raises(jaxrl.ConfigError, match="no next token"):
        policy(np.zeros((1, 2), int))
