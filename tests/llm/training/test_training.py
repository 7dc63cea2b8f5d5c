"""SFT, DPO and GRPO through the runner."""

import json

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import envs, llm
from jaxrl.experiments import cli
from jaxrl.llm.training.prompt_samplers import Epochs
from tests.helpers import (
    assert_trees_close,
    assert_trees_equal,
    cpu_only,
    run_python,
    saved_arrays,
)
from tests.llm.helpers import (
    CHECKPOINTS,
    KEY,
    LETTERS,
    SMALL_MODEL,
    LowTokens,
    copy_of,
    edit_json,
    logits_of,
)

TASK, LLAMA = llm.TextTask(LETTERS), str(CHECKPOINTS / "llama")
OTHERS = [row | {"prompt": row["prompt"].upper()} for row in LETTERS[:2]]
ADAPTED = {"model": LLAMA, "lora_rank": 2, "batch_size": 2, "learning_rate": 0.01}
ON_HOST = llm.GRPO(**ADAPTED, group_size=4, max_new_tokens=4, loss=llm.ClippedLoss(kl_weight=0.1))
REWARD = "def variety(reply, example): return len(set(reply)) * int(example['worth'])\n"


@pytest.fixture(scope="module")
def own_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    rows = "".join(f"<b>{index}?;{index % 2 + 1}\r\n" for index in range(10))
    (folder / "prompts.csv").write_text(f"\ufeffPrompt;Worth\r\n{rows}", encoding="utf-8")
    (folder / "rewards.py").write_text(REWARD)
    return folder


def train_from_flags(folder, workdir, iterations):
    settings = ["lora_rank=2", "batch_size=2", "group_size=4", "max_new_tokens=4"]
    settings += ["loss.kl_weight=0.1", "learning_rate=0.01"]
    flags = [f"--data={folder}/prompts.csv", f"--reward={folder}/rewards.py:variety"]
    flags += [f"--model={LLAMA}", f"--iterations={iterations}", f"--workdir={workdir}"]
    flags += ["--compilation_cache=", "--num_seeds=2", *(f"--set={x}" for x in settings)]
    assert cli.run(["train", "--algo=grpo", *flags]) == 0
    return jaxrl.load_result(workdir)


@pytest.fixture(scope="module")
def own_run(own_files):
    return train_from_flags(own_files, own_files / "run", 4)


@cpu_only
def test_a_run_on_text_resumes_to_the_bits_and_files_of_an_unbroken_one(own_files, own_run):
    for iterations in (2, 4):
        resumed = train_from_flags(own_files, own_files / "resumed", iterations)
    assert_trees_equal(saved_arrays(resumed.workdir), saved_arrays(own_run.workdir))
    for name in ("metrics.jsonl", "samples.jsonl", "models/run_1/model.safetensors"):
        assert (resumed.workdir / name).read_bytes() == (own_run.workdir / name).read_bytes()


def test_it_logs_the_gap_the_divergence_and_samples_with_their_rewards(own_run, tmp_path):
    _, divergences = own_run.curve("kl")
    assert divergences[0] == pytest.approx(0, abs=1e-9) and divergences[-1] > 1e-6
    assert own_run.curve("sampler_gap")[1].max() < 1e-4
    assert [row["step"] for row in own_run.samples if row["run"] == 1] == [0, 8, 16, 24, 32]
    for row in own_run.samples:
        assert row["reward"] == len(set(row["completion"])) * (int(row["prompt"][3]) % 2 + 1)
    page = jaxrl.report(own_run, tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Held-out replies" in page and "&lt;b&gt;" in page and "<b>" not in page


def test_the_exported_checkpoint_is_the_policy_with_its_adapters_merged(own_run):
    policy, folder, tokens = own_run.policy(1), own_run.workdir / "models/run_1", [[5, 6, 7]]
    trained, start = logits_of(policy.model, np.array(tokens)), llm.load_model(LLAMA)
    np.testing.assert_allclose(llm.load_model(folder)(tokens), trained, atol=1e-4)
    assert np.abs(start(tokens) - trained).max() > 0.01
    assert policy(tokens[0]) == trained[0, -1].argmax()
    last = own_run.samples[-1]
    greedy = {"max_new_tokens": 4, "sampling": llm.Sampling(temperature=0)}
    assert policy.generate([last["prompt"]], **greedy) == [last["completion"]]


def test_eval_runs_a_reward_function_only_when_it_is_named_again(own_files, own_run, capsys):
    command = ["eval", str(own_run.workdir), "--json", "--compilation_cache="]
    assert cli.run(command) == 2 and "add --reward=" in capsys.readouterr().err
    assert cli.run([*command, f"--reward={own_files}/rewards.py:variety"]) == 0
    scores = [json.loads(line)["eval/reward"] for line in capsys.readouterr().out.splitlines()]
    assert scores == [run.final["eval/reward"] for run in own_run.runs]


def test_a_reward_that_fails_is_counted_and_stops_the_run_if_it_persists():
    def failing(period):
        calls = iter(range(1, 10**6))
        return llm.TextTask(LETTERS, reward=lambda reply, _: len(reply) / (next(calls) % period))

    (run,) = jaxrl.train(ON_HOST, failing(8), iterations=2, eval_every=2).runs
    assert (run.status, run.nonfinite) == ("ok", {"rewards": 2, "updates": 0})
    with pytest.raises(jaxrl.DivergedError, match=r"step 40: .*nonfinite/rewards"):
        jaxrl.train(ON_HOST, failing(1), iterations=20, eval_every=10)


def test_a_run_refuses_to_go_on_from_another_checkpoint_of_the_same_name(tmp_path):
    folder = copy_of("llama", tmp_path)
    grpo, task = ON_HOST.replace(model=str(folder)), llm.TextTask(LETTERS, reward=lambda x, _: 1)
    jaxrl.train(grpo, task, iterations=1, workdir=tmp_path / "run")
    edit_json(folder / "config.json", rms_norm_eps=0.1)
    with pytest.raises(jaxrl.ConfigError, match="model_checksum"):
        jaxrl.train(grpo, task, iterations=2, workdir=tmp_path / "run")


def test_an_epoch_has_each_example_once_and_the_next_another_order():
    dataset, seen = llm.SFT().dataset(TASK), []
    state = Epochs().init(KEY, dataset)
    for key in jax.random.split(KEY, 6):
        state, prompts = Epochs().draw(key, state, dataset, 6)
        seen += prompts.ids.tolist()
    assert sorted(seen[:18]) == sorted(seen[18:]) == list(range(18)) and seen[:18] != seen[18:]


def test_an_exact_reply_is_the_answer_and_then_the_end_token():
    dataset = llm.SFT().dataset(llm.TextTask([{"prompt": "é?", "answer": "да"}], LETTERS))
    right = dataset.targets(np.array([0]))
    assert dataset.tokenizer.decode(right.tokens[0]) == "да" and right.tokens[0, -1] == 256
    unended, other = (
        right.replace(tokens=right.tokens % 256),
        right.replace(tokens=right.tokens - 1),
    )
    assert [dataset.score(rows) for rows in (right, unended, other)] == [1, 0, 0]


def test_long_examples_are_refused_by_name_or_left_out_aloud(caplog):
    task = llm.TextTask([*LETTERS, {"prompt": "x" * 30, "answer": "y"}], OTHERS)
    with pytest.raises(jaxrl.ConfigError, match=r"1 of 23 .* example 20 needs 32.*Nothing is cut"):
        llm.SFT(max_length=31).check(task)
    assert llm.SFT(max_length=31, skip_long=True).dataset(task).train_size == 20
    assert "left out" in caplog.text and llm.SFT(max_length=32).dataset(task).train_size == 21


@pytest.mark.parametrize(
    ("make", "rows", "message"),
    [
        (llm.SFT, [{"prompt": "a"}], "example 0: there is no completion"),
        (llm.DPO, [{"prompt": "a", "chosen": "b"}], "example 0: a chosen and a rejected"),
        (llm.GRPO, [{"prompt": "a"}], "example 0: there is no answer"),
        (lambda: llm.GRPO(max_new_tokens=1), LETTERS, "limit of 1 new tokens is too low"),
        (lambda: llm.GRPO(num_minibatches=3), LETTERS, "must divide batch_size"),
        (lambda: llm.GRPO(sampling=llm.Sampling(temperature=0)), LETTERS, "all the same"),
        (lambda: llm.SFT(lora_rank=4), LETTERS, "lora_rank applies to a checkpoint"),
        (lambda: llm.SFT(model=LLAMA, architecture=SMALL_MODEL), LETTERS, "own architecture"),
        (lambda: llm.SFT(architecture=SMALL_MODEL.replace(causal=False)), LETTERS, "causal"),
        (lambda: llm.SFT(mesh=(64, 64)), LETTERS, "needs 4096 devices"),
        (lambda: llm.SFT(chat=True), LETTERS, "example 0: .*no chat template"),
        (lambda: llm.GRPO(group_size=10**9), LETTERS, "GB"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(make, rows, message, tmp_path):
    with pytest.raises(jaxrl.ConfigError, match=message):
        jaxrl.train(make(), llm.TextTask(rows, OTHERS), steps=1, workdir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_stepping_from_python_trains_as_the_compiled_program_does():
    class OnHost(LowTokens):
        def needs_host(self, dataset):
            return True

    grpo = llm.GRPO(architecture=SMALL_MODEL, num_minibatches=2, num_epochs=2, learning_rate=1e-3)
    variants = grpo.replace(reward=LowTokens()), grpo.replace(reward=OnHost())
    assert [x.is_compiled(TASK) for x in variants] == [True, False]
    compiled, stepped = (jaxrl.train(x, TASK, iterations=3, seeds=[4, 5]) for x in variants)
    assert_trees_close(stepped.policy(1), compiled.policy(1), atol=1e-5)
    assert stepped.metrics[-1] == pytest.approx(compiled.metrics[-1], abs=1e-4)


@pytest.mark.slow
def test_four_devices_train_and_resume_as_one_does(tmp_path):
    script = f"""
import os, sys
os.environ.update(XLA_FLAGS="--xla_force_host_platform_device_count=4", JAX_PLATFORMS="cpu")
import jax, jaxrl, numpy as np
from jaxrl import llm
task = llm.TextTask({LETTERS}, reward=lambda reply, _: len(set(reply)))
grpo = llm.GRPO(model={LLAMA!r}, batch_size=2, max_new_tokens=4, remat=True)
alone = jaxrl.train(grpo, task, iterations=3)
for count in (2, 3):
    spread = jaxrl.train(grpo.replace(mesh=(2, 2)), task, iterations=count, workdir=sys.argv[1])
live = jaxrl.train(grpo.replace(mesh=(2, 2)), task, iterations=1).policy().params["embedding"]
assert live.sharding.shard_shape(live.shape) != live.shape
start = llm.load_model({LLAMA!r}).params
gap = lambda a, b: np.mean([np.abs(x - y).mean() for x, y in zip(*map(jax.tree.leaves, (a, b)))])
print(gap(alone.policy().params, spread.policy().params) / gap(alone.policy().params, start))
"""
    assert float(run_python("-c", script, tmp_path)) < 1e-3


@pytest.mark.slow
def test_sft_teaches_sorting_and_grpo_and_dpo_improve_on_it(tmp_path):
    task = envs.make("Sorting", levels=(5,))
    sft = llm.SFT(batch_size=64, learning_rate=3e-3, ramp_steps=6400)
    start = jaxrl.train(sft, task, iterations=160, workdir=tmp_path).runs[0].final["eval/accuracy"]
    assert 0.1 < start < 0.85
    model = str(tmp_path / "models/run_0")
    grpo = llm.GRPO(model=model, batch_size=16)
    assert grpo.is_compiled(task)
    for run in jaxrl.train(grpo, task, iterations=300, seeds=range(2), eval_every=300).runs:
        assert run.final["eval/accuracy"] > start + 0.1
    dpo = jaxrl.train(llm.DPO(model=model, learning_rate=1e-4), task, iterations=100)
    assert dpo.curve("eval/loss")[1][0] == pytest.approx(np.log(2), abs=1e-4)
    assert dpo.runs[0].final["eval/preference_accuracy"] > 0.9
