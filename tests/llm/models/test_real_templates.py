"""Tokens and masks beside those of transformers, on SmolLM2's template and those that trl ships."""

import itertools
import json
import os
import subprocess
from pathlib import Path

import pytest

from jaxrl import ConfigError, llm
from jaxrl.experiments.benchmarks.peers import peer_command
from jaxrl.llm.tasks.examples import read_example
from jaxrl.llm.training.targets import encode, unlearned
from tests.llm.chats import TOOL, said, text_of
from tests.llm.models.test_transformers import SMOLLM2

pytestmark = pytest.mark.slow

_TOOLS = {"tools": [{"type": "function", "function": TOOL}]}
_CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 12}}}
_TURNS = "Привет! 東京?", "Hello  there.\n\n- One", "What is 12 + 5?", "17"
_USE = [
    *said("Add.", {"content": "", "tool_calls": [_CALL]}),
    *said(tool="13", assistant="It is 13."),
]
_THOUGHT = {"content": "Done.", "reasoning_content": "Let me see."}
PLAIN = [{"messages": said(*_TURNS[:2])}, {"messages": said(*_TURNS, system="Be brief.")}]
WITH_TOOLS = [*PLAIN, {"messages": _USE, **_TOOLS}, {"messages": _USE + said(*_TURNS), **_TOOLS}]
THINKING = [
    *WITH_TOOLS,
    {"messages": said("Q", _THOUGHT)},
    {"messages": said("Q", _THOUGHT, "R", _THOUGHT)},
]
CASES = {
    **dict.fromkeys(("smollm2", "llama3", "phi3"), PLAIN),
    **dict.fromkeys(("qwen2_5", "qwen3_instruct_2507", "llama3_1", "llama3_2"), WITH_TOOLS),
    "qwen3": [*THINKING, {"messages": said(*_TURNS), "enable_thinking": False}],
    "qwen3_thinking_2507": THINKING,
}
BEGUN = said("What is 12 + 5?", "The answer is ")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    def requests(cases):
        prompts = [
            x | {"messages": x["messages"][:-1], "add_generation_prompt": True} for x in cases
        ]
        return [*cases, *prompts, {"messages": BEGUN, "continue_final_message": True}]

    folder = tmp_path_factory.mktemp("templates")
    (folder / "asked.json").write_text(json.dumps({k: requests(x) for k, x in CASES.items()}))
    python = peer_command("transformers", "any.py", os.environ.get("TRANSFORMERS_PYTHON"))[0]
    script = Path(__file__).with_name("template_oracle.py")
    subprocess.run([python, "-P", script, SMOLLM2, folder / "asked.json", folder], check=True)
    return folder


def _runs(tokens, mask):
    pairs = itertools.groupby(zip(tokens, mask, strict=False), lambda pair: pair[1])
    return [[token for token, _ in run] for is_learned, run in pairs if is_learned]


@pytest.mark.parametrize("name", CASES)
def test_tokens_and_masks_are_those_of_transformers(name, folder):
    tokenizer, cases = llm.load_tokenizer(folder / name), CASES[name]
    *answers, begun = json.loads((folder / f"{name}.json").read_text())
    assert tokenizer.encode_chat(BEGUN) == begun["tokens"]
    assert any("mask" in answer for answer in answers)
    for row, whole, asked in zip(cases, answers, answers[len(cases) :], strict=False):
        found = encode(tokenizer, read_example(row, "row 1"), None, "completion", False)
        assert found.prompt == asked["tokens"]
        [target] = found.targets
        tokens = found.context + [x if x >= 0 else unlearned(x) for x in target]
        mask = [False] * len(found.context) + [x >= 0 for x in target]
        expected = whole["tokens"]
        if name == "qwen3_thinking_2507":  # Its prompt ends inside what is one token in the whole.
            assert text_of(tokenizer, expected).startswith(text_of(tokenizer, tokens))
        else:
            assert tokens == expected[: len(tokens)]
            assert text_of(tokenizer, expected[len(tokens) :]).strip() in ("", "<|endoftext|>")
        ours = [text_of(tokenizer, run) for run in _runs(tokens, mask)]
        turns = [x for x in row["messages"] if x["role"] == "assistant"]
        end = text_of(tokenizer, [tokenizer.turn_end])
        for text, turn in zip(ours, turns, strict=True):
            assert text.endswith(turn["content"] + end)
            assert "assistant" not in text
        if "mask" in whole:  # trl also learns what follows an end token, and a given think block.
            theirs = [text_of(tokenizer, x) for x in _runs(expected, whole["mask"])]
            theirs = [text.removesuffix("<|endoftext|>").rstrip() for text in theirs]
            for own, other in zip(ours, theirs, strict=True):
                assert other.removesuffix(own.lstrip()) in (
                    "",
                    "<think>\n",
                    "<think>\n\n</think>\n\n",
                )


@pytest.mark.parametrize(
    ("row", "named"), [({"messages": _USE}, "tool_calls"), ({**PLAIN[0], **_TOOLS}, "tools")]
)
def test_smollm2_refuses_what_its_template_ignores(row, named):
    with pytest.raises(ConfigError, match=f"ignores .*{named}"):
        encode(llm.load_tokenizer(SMOLLM2), read_example(row, "row 1"), None, "completion", False)
