"""Tokenizers, chat templates, `generate` and its command."""

import shutil

import huggingface_hub
import jax
import numpy as np
import pytest

from jaxrl import ConfigError, JaxrlError, StorageError, llm
from jaxrl.experiments import cli
from tests.llm.helpers import CHECKPOINTS, GREEDY, copy_of, edit_json

FOLDER = CHECKPOINTS / "qwen3"
HI = [{"role": "user", "content": "Hi"}]


def test_any_text_comes_back_from_its_tokens():
    tokenizer, rng = llm.load_tokenizer(FOLDER), np.random.default_rng(0)
    for _ in range(50):
        text = "".join(map(chr, rng.choice([10, 13, 32, 65, 0xE9, 0x416, 0x6771, 0x1F600], 12)))
        tokens = tokenizer.encode(text)
        assert (tokens[0], len(tokens)) == (0, 1 + len(text.encode()))
        assert tokenizer.decode(np.array(tokens)) == text


def test_a_tokenizer_that_asks_to_cut_text_does_not(tmp_path):
    folder = copy_of("qwen3", tmp_path)
    cut = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    edit_json(folder / "tokenizer.json", truncation=cut)
    assert len(llm.load_tokenizer(folder).encode("a" * 50)) == 51


def test_older_files_give_the_template_and_the_end_tokens(tmp_path):
    folder = copy_of("qwen3", tmp_path)
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(ConfigError, match="no chat template"):
        llm.load_tokenizer(folder).encode_chat(HI)
    template = "{{ messages[0].content }}{{ mood }}{{ eos_token }}"
    templates = [{"name": "tool_use", "template": ""}, {"name": "default", "template": template}]
    edit_json(folder / "tokenizer_config.json", chat_template=templates)
    edit_json(folder / "tokenizer_config.json", eos_token={"content": "</s>", "special": True})
    edit_json(folder / "generation_config.json", eos_token_id=[7, 9])
    tokenizer = llm.load_tokenizer(folder)
    tokens = tokenizer.encode_chat(HI, mood="!")
    assert tokenizer.decode(tokens, skip_special_tokens=False) == "Hi!</s>"
    assert tokenizer.end_tokens == (7, 9, 1)


def test_a_message_is_never_read_as_a_template():
    tokenizer = llm.load_tokenizer(FOLDER)
    tokens = tokenizer.encode_chat([{"role": "user", "content": "{{ 2 * 3 }}"}])
    assert '"{{ 2 * 3 }}"' in tokenizer.decode(tokens)


def test_a_template_cannot_reach_into_python(tmp_path):
    folder = copy_of("qwen3", tmp_path)
    (folder / "chat_template.jinja").write_text("{{ messages.__class__.__name__ }}")
    with pytest.raises(ConfigError, match="unsafe"):
        llm.load_tokenizer(folder).encode_chat(HI)


@pytest.mark.parametrize(
    ("prompts", "named"),
    [
        ("Hi", "in brackets"),
        (HI, "list of messages"),
        ([[{"role": "user"}]], "Message 0 needs"),
        ([[{"role": "tool", "content": "1"}]], "no tools here"),
        (["Hi", "a" * 300], "Prompt 1 has 3.. tokens.*nothing is cut"),
        (["\udce9"], "not Unicode"),
    ],
)
def test_bad_prompts_are_named(prompts, named):
    with pytest.raises(ConfigError, match=named):
        llm.generate(llm.load_model(FOLDER), llm.load_tokenizer(FOLDER), prompts, max_new_tokens=4)


@pytest.mark.slow(optimized=False)
def test_replies_keep_their_order_whatever_the_batches():
    model, tokenizer = llm.load_model(FOLDER), llm.load_tokenizer(FOLDER)
    prompts = ["the longest one", "a", "middling", "bc", "def"]
    options = {"max_new_tokens": 8, "sampling": GREEDY, "chat": False}
    alone = [llm.generate(model, tokenizer, [x], **options)[0] for x in prompts]
    assert len(set(alone)) == 5
    assert llm.generate(model, tokenizer, prompts, batch_size=2, **options) == alone
    assert llm.generate(model, tokenizer, [], **options) == []
    drawn = llm.generate(model, tokenizer, ["a"] * 4, batch_size=2, max_new_tokens=8, chat=False)
    assert len(set(drawn)) == 4
    with pytest.raises(JaxrlError, match="NaN"):
        llm.generate(jax.tree.map(lambda x: x * np.nan, model), tokenizer, ["a"], **options)


def test_the_command_prints_the_reply_alone(capsys):
    flags = ["--prompt=Hi", "--max_new_tokens=24", "--temperature=0", "--compilation_cache=none"]
    assert cli.run(["generate", f"--model={FOLDER}", *flags]) == 0
    expected = bytes.fromhex(str(np.load(CHECKPOINTS / "qwen3.npz")["text_0"])).decode()
    assert capsys.readouterr() == (f"{expected}\n", "")


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["two", "words"], "in quotes"),
        (["--top_p=0"], "top_p"),
        (["--temperature=-1"], "temperature"),
        (["--dtype=float16"], "bfloat16"),
        (["--max_new_tokens=255"], "256"),
        (["--system=Be brief", "--nochat"], "--nochat"),
    ],
)
def test_the_command_refuses_before_it_reads_weights(flags, named, tmp_path, capsys):
    folder = copy_of("qwen3", tmp_path)
    (folder / "model.safetensors").unlink()
    assert cli.run(["generate", f"--model={folder}", "--prompt=Hi", *flags]) == 2
    assert named in capsys.readouterr().err


def test_a_hub_model_comes_from_one_commit_and_then_loads_offline(tmp_path, monkeypatch):
    asked, cached = [], tmp_path / "abc123"
    cached.mkdir()

    def download(name, file, revision):
        if name != "maker/tiny":
            raise OSError("404")
        asked.append((file, revision))
        return shutil.copy(FOLDER / file, cached)

    def offline(*_, **__):
        raise ConnectionError

    listed = [path.name for path in FOLDER.iterdir()]
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: listed)
    model = llm.load_model("maker/tiny", revision="v2")
    assert asked == [("config.json", "v2"), ("model.safetensors", "abc123")]
    monkeypatch.setattr(huggingface_hub, "list_repo_files", offline)
    assert llm.load_model("maker/tiny").architecture == model.architecture
    with pytest.raises(StorageError, match=r"no folder maker/absent, and the hub.*404"):
        llm.load_model("maker/absent")
