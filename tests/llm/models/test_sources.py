"""Outside files are those that were recorded, and nothing stale outlives an edit."""

import dataclasses
import os
import shutil

import huggingface_hub
import numpy as np
import pytest

import jaxrl
from jaxrl import envs, llm
from jaxrl.llm.methods import tms
from jaxrl.llm.methods.tsrl.judges import Match
from jaxrl.llm.models import chat_template, pretrained
from jaxrl.runner.plan import sources
from tests.llm.helpers import CHECKPOINTS, LETTERS, copy_of, edit_json, rows_saying

pytestmark = pytest.mark.usefixtures("unoptimized_programs")

NAME, OLD, NEW = "maker/cached", "a" * 40, "b" * 40
TASK = llm.TextTask([{"prompt": row["prompt"], "chosen": "a", "rejected": "b"} for row in LETTERS])
ADAPTED = llm.DPO(model=NAME, lora_rank=1, batch_size=2)


class Cache:
    """A cache of the hub with two commits of one model, and no hub."""

    def __init__(self, folder):
        self.repository = folder / "models--maker--cached"
        for commit in (OLD, NEW):
            shutil.copytree(CHECKPOINTS / "llama", self.snapshot(commit))
        edit_json(self.snapshot(NEW) / "config.json", rms_norm_eps=0.1)
        (self.repository / "refs").mkdir()
        self.move_main(OLD)

    def snapshot(self, commit):
        return self.repository / "snapshots" / commit

    def move_main(self, commit):
        (self.repository / "refs" / "main").write_text(commit)
        pretrained._on_hub.clear()  # As in a new process.


@pytest.fixture
def cache(tmp_path, monkeypatch):
    def download(name, file, revision):
        return real(name, file, revision=revision, local_files_only=True)

    def offline(*_, **__):
        raise ConnectionError

    real = huggingface_hub.hf_hub_download
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", offline)
    return Cache(tmp_path / "hub")


def edit_template(folder):
    path = folder / "chat_template.jinja"
    path.write_text("!" + path.read_text())


@pytest.mark.slow(optimized=False)
def test_a_run_and_its_policy_keep_their_commit_when_main_moves(cache, tmp_path):
    def train(algorithm, iterations):
        return jaxrl.train(algorithm, TASK, iterations=iterations, workdir=tmp_path / "run")

    assert train(ADAPTED, 1).config["sources"][0]["commit"] == OLD
    cache.move_main(NEW)
    policy = train(ADAPTED, 2).policy()
    assert policy.base[1] == OLD and policy.model.params
    with pytest.raises(jaxrl.ConfigError, match=r"has another config\.json"):
        train(ADAPTED.replace(revision=NEW), 2)

    moved = shutil.move(cache.snapshot(OLD), tmp_path / "moved")
    cache.move_main(NEW)
    for use in (lambda: train(ADAPTED, 2), lambda: policy.replace().model):
        with pytest.raises(jaxrl.StorageError, match="the hub did not give"):
            use()
    assert train(ADAPTED.replace(model=str(moved)), 2).runs[0].status == "ok"
    assert policy.with_base(moved).model.params
    with pytest.raises(jaxrl.ConfigError, match="has changed"):
        policy.with_base(cache.snapshot(NEW))
    edit_template(moved)
    with pytest.raises(jaxrl.ConfigError, match=r"has another chat_template\.jinja"):
        train(ADAPTED.replace(model=str(moved)), 2)


@pytest.mark.parametrize(
    ("algorithm", "option"),
    [
        (llm.GRPO(reward=llm.Tournament(judge_model=NAME)), "reward.judge_model"),
        (llm.Unlearning(generator=llm.ContextGenerator(model=NAME)), "generator.model"),
    ],
)
def test_a_judge_and_a_generator_keep_their_commits_too(algorithm, option, cache):
    stored = {"sources": algorithm.sources()}
    cache.move_main(NEW)
    with algorithm.following(stored["sources"]):
        assert algorithm.sources() == stored["sources"]
    changes = sources.changes(stored, {"sources": algorithm.sources()})
    assert list(changes) == [f"{option}: {NAME} has another config.json"]


def test_a_run_that_recorded_only_a_checksum_may_name_its_commit(cache):
    def config(algorithm):
        return {"algorithm": vars(algorithm.pinned()), "sources": algorithm.sources()}

    stored = {"algorithm": config(ADAPTED)["algorithm"]}
    cache.move_main(NEW)
    assert not sources.moves(stored, config(ADAPTED))
    assert ("algorithm", "revision") in sources.moves(stored, config(ADAPTED.replace(revision=OLD)))


@pytest.mark.parametrize("file", ["chat_template.jinja", "generation_config.json"])
def test_a_file_that_the_cache_lacks_is_taken_for_absent_only_on_the_hubs_word(
    file, cache, monkeypatch
):
    assert llm.load_tokenizer(NAME).has_chat_template
    (cache.snapshot(OLD) / file).unlink()
    with pytest.raises(jaxrl.StorageError, match=f"cannot be reached, and the cache lacks {file}"):
        llm.load_tokenizer(NAME)
    with monkeypatch.context() as online:
        listed = os.listdir(cache.snapshot(OLD))
        online.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: listed)
        expected = llm.load_tokenizer(NAME).files
    assert llm.load_tokenizer(NAME).files == expected


def test_an_edited_checkpoint_is_read_again_but_not_by_a_sweep_under_way(tmp_path):
    folder = copy_of("llama", tmp_path)
    dpo = llm.DPO(model=str(folder)).pinned()
    lengths, recorded = dpo.dataset(TASK).prompt_lengths, dpo.sources()
    with dpo.following([]):
        dpo.check(TASK)
        edit_template(folder)
        assert dpo.dataset(TASK).prompt_lengths == lengths
    assert dpo.dataset(TASK).prompt_lengths > lengths and dpo.sources() != recorded


def test_a_checksum_notices_weights_that_were_replaced_with_their_times(tmp_path):
    folder = copy_of("qwen2", tmp_path)
    path, sft = folder / "model.safetensors", llm.SFT(model=str(folder))
    before, status = sft.pinned().model_checksum, path.stat()
    (other := tmp_path / "other").write_bytes(path.read_bytes()[:-4] + b"\0\0\x80?")
    os.utime(other, ns=(status.st_atime_ns, status.st_mtime_ns))
    other.replace(path)
    assert sft.pinned().model_checksum != before


def test_an_edited_judge_is_read_again(tmp_path):
    def verdict(reward):
        (grpo := llm.GRPO(reward=reward)).check(task)
        match = Match(task.train[0], "", "x", "y")
        return reward.verdicts(None, grpo.dataset(task), [match]).item()

    task = llm.TextTask([row | {"anchors": ["z"]} for row in LETTERS])
    for value in ("0", "0.25"):
        (tmp_path / "mine.py").write_text(f"def judge(a, b, c, d): return [{value}]\n")
        assert verdict(llm.Tournament(judge=f"{tmp_path}/mine.py:judge")) == float(value)
    folder = copy_of("llama", tmp_path)
    edit_json(folder / "config.json", max_position_embeddings=1024)
    assert np.isfinite(verdict(llm.Tournament(judge_model=str(folder))))
    edit_json(folder / "config.json", max_position_embeddings=8)
    assert np.isnan(verdict(llm.Tournament(judge_model=str(folder))))


def test_a_value_model_is_known_by_its_content_and_by_its_encoders_template(tmp_path):
    folder, path = copy_of("llama", tmp_path), tmp_path / "value.npz"
    opened = pretrained.open_pretrained(
        str(folder), None, pretrained.current_checksum(str(folder), None)
    )
    value = llm.ValueModel(
        network=None,
        encoder=opened.address,
        chat=None,
        tokenizer_checksum=opened.tokenizer.checksum,
    )
    grpo, found = llm.GRPO(scheduler=llm.Allocation(value_model=str(path))), []
    for chat in (None, False):
        value.replace(chat=chat).save(path)
        found.append({"sources": grpo.sources()})
    assert "scheduler.value_model" in next(sources.changes(*found))
    moved = folder.rename(tmp_path / "moved")
    edit_template(moved)
    with pytest.raises(jaxrl.ConfigError, match=r"chat template .* has changed"):
        value.with_encoder(moved).predict(["a"], {"b": 1})


@pytest.mark.parametrize("algorithm", [llm.SFT(), llm.TMS(), llm.GRPO()], ids=lambda x: x.name)
def test_edited_examples_are_tokenised_again(algorithm):
    rows = [row | {"retention": n == 5} for n, row in enumerate(LETTERS)]
    task = llm.TextTask(rows[:10], rows[10:])
    algorithm.check(task)
    before, dataset = task.describe(), algorithm.dataset(task)
    algorithm.check(task)
    assert algorithm.dataset(task) is dataset
    task.train[0] = dataclasses.replace(task.train[0], prompt="longer")
    algorithm.check(task)
    assert algorithm.dataset(task).prompt_lengths[0] == 6 and task.describe() != before
    task.train[1].fields["retention"] = True
    algorithm.check(task)
    assert len(tms.roles(task)[1].held_out) == 2


def test_a_new_reward_replaces_the_comparison_with_answers():
    def score():
        dataset = llm.GRPO().dataset(task)
        return dataset.score(rows_saying(dataset, ["abc"])).item()

    task = envs.make("Arithmetic", train_size=4, held_out_size=2)
    assert score() == 0
    task.reward = lambda reply, example: len(reply)
    assert score() == 3 and not task.is_verifiable and task.lenient_reward is None


def test_a_prompt_does_not_depend_on_the_day():
    messages = [{"role": "user", "content": ""}]
    template = chat_template.ChatTemplate(source="{{ strftime_now('%F') }}", variables={})
    assert template.render(messages) == "2024-07-26"
