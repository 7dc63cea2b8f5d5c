"""Prompts through a chat template, and the start and end tokens around them."""

import json

import numpy as np
import pytest

from jaxrl import ConfigError, llm
from jaxrl.llm.generation.text import read_request, texts_of
from jaxrl.llm.tasks.examples import read_example
from tests.llm.chats import PLAIN, THINKING, TOOL, checkpoint, files, said, text_of, tokenizer_of

THINKER = tokenizer_of(THINKING)
ASKED = "<s>[user]Q<|eot|>;[assistant]"


@pytest.mark.parametrize(
    ("begun", "expected"),
    [
        ("It is ", "<think></think>It is "),
        ("", ""),
        ("<think>So", "<think>So"),
        ({"reasoning_content": "So"}, "<think>So"),
    ],
)
def test_the_assistants_first_words_are_continued(begun, expected):
    assert text_of(THINKER, THINKER.encode_chat(said("Q", begun))) == ASKED + expected


def test_a_generation_prompt_can_still_follow_the_assistant():
    tokens = tokenizer_of(PLAIN).encode_chat(said("Q", "A"), add_generation_prompt=True)
    assert text_of(THINKER, tokens) == f"{ASKED}A<|eot|>;[assistant]"


def test_a_rows_options_come_before_those_of_a_request():
    row = read_example({"prompt": "Q", "enable_thinking": "TRUE", "tools": [TOOL]}, "row 1")
    request = llm.Architecture(vocab_size=272), THINKER, ["Q", row], 4, None, None, None
    first, second = read_request(*request, {"enable_thinking": False})[0]
    assert text_of(THINKER, first) == f"{ASKED}<think></think>"
    assert text_of(THINKER, second) == f"<s>[tools]{json.dumps([TOOL])}<|eot|>;{ASKED[3:]}"


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"tools": [TOOL]}, "ignores tools"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "would ignore enable_thinking"),
        ({"chat_template_kwargs": "enable_thinking=false"}, "JSON object"),
        ({"tools": [TOOL], "chat": False}, "plain text"),
    ],
)
def test_generate_refuses_what_the_template_would_not_get(options, named, tmp_path):
    folder = checkpoint(PLAIN, tmp_path)
    with pytest.raises(ConfigError, match=named):
        llm.generate(llm.load_model(folder), llm.load_tokenizer(folder), ["Q"], **options)


def test_the_end_of_a_turn_ends_a_completion_and_tags_survive():
    tokens = np.array([THINKER.encode("<think>a</think><tool_call>b<|eot|>")])
    assert THINKER.end_tokens == (1, tokens[0, -1])
    assert texts_of(THINKER, tokens, tokens >= 0) == ["<think>a</think><tool_call>b"]
    assert THINKER.decode(tokens[0], skip_special_tokens=True) == "ab"


@pytest.mark.parametrize("in_the_backend", [False, True])
@pytest.mark.parametrize("wanted", [None, False, True])
def test_add_bos_token_decides_the_start_of_plain_text(wanted, in_the_backend):
    texts = files(None, add_bos_token=wanted)
    if not in_the_backend:
        backend = json.loads(texts["tokenizer.json"]) | {"post_processor": None}
        texts["tokenizer.json"] = json.dumps(backend)
    tokenizer, starts = llm.Tokenizer("a test", texts), in_the_backend if wanted is None else wanted
    assert text_of(tokenizer, tokenizer.encode("a")) == "<s>" * starts + "a"
    assert text_of(tokenizer, tokenizer.encode("<s>a")) == "<s>a"
