"""What SFT and DPO learn of each layout of a conversation."""

import json
import random

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import ConfigError, llm
from jaxrl.llm.training.micro_batches import log_probs_of
from tests.llm.chats import PLAIN, THINKING, TOOL, checkpoint, said, taught, text_of, tokenizer_of
from tests.llm.helpers import KEY, logits_of

PLAINLY, THINKER = tokenizer_of(PLAIN), tokenizer_of(THINKING)
ONE = "<s>[user]Q<|eot|>;[assistant]«A<|eot|>»"
TWO = ONE + ";[user]R<|eot|>;[assistant]«B<|eot|>»"
LAST = "<s>[user]Q<|eot|>;[assistant]A<|eot|>;[user]R<|eot|>;[assistant]«B<|eot|>»"
BRIEF = ONE.replace("<s>", "<s>[system]S<|eot|>;")
CALL = {"function": {"name": "add", "arguments": {"a": 1}}}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "Q", "completion": "A"}, ONE),
        ({"prompt": "<s>Q<|eot|>", "completion": "<s>A<|eot|>\n</s>"}, ONE),
        ({"messages": said("Q", "A", "R")}, ONE),
        ({"messages": said("Q", ""), "answer": "A"}, ONE),
        ({"messages": said("Q", {"content": [{"type": "text", "text": "A", "url": None}]})}, ONE),
        ({"messages": said("Q", "A", "R", "B")}, TWO),
        ({"messages": json.dumps(said("Q", "A</s>", "R", "B"))}, TWO),
        ({"messages": said("Q", "A", "R"), "answer": "B"}, TWO),
        ({"prompt": "Q", "messages": said("Q", "A", "R", "B")}, TWO),
        ({"prompt": said("Q"), "completion": said("Q", "A", "R", "B")[1:]}, TWO),
        ({"prompt": "Q", "completion": said("Q", "A", "R", "B")}, TWO),
        ({"prompt": said("Q", "A", "R"), "completion": "B"}, LAST),
        ({"prompt": said("Q", "A"), "completion": said("R", "B")}, LAST),
        ({"prompt": "R", "messages": said("Q", "A", "R", "B")}, LAST),
        ({"messages": said("Q", {"content": "A", "weight": 0}, "R", "B")}, LAST),
        ({"system": "S", "prompt": "Q", "completion": "A"}, BRIEF),
        ({"system": "S", "messages": said("Q", "A", system="S")}, BRIEF),
        ({"prompt": "Q", "completion": said("Q", "A", system="S")}, BRIEF),
        ({"prompt": said("Q", "It is "), "completion": "A"}, ONE.replace("«", "It is «")),
        (
            {"messages": said("Q", "A", assistant="Hi")},
            ONE.replace("<s>", "<s>[assistant]«Hi<|eot|>»;"),
        ),
    ],
)
def test_every_turn_is_learned_and_a_prompt_is_not(row, expected):
    assert taught(PLAINLY, row) == [expected]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"chosen": said("Q", "A", "R", "B"), "rejected": said("Q", "C")},
            [TWO, ONE.replace("A", "C")],
        ),
        (
            {"chosen": said("Q", "A", "R", "B"), "rejected": said("Q", "A", "X", "C")},
            [LAST, LAST.replace("R", "X").replace("B", "C")],
        ),
        (
            {"chosen": said("Q", "A", system="S"), "rejected": said("Q", "A", "R", "B")},
            [BRIEF, TWO],
        ),
        (
            {"prompt": "Q", "chosen": said("Q", "A", "R", "B"), "rejected": "C"},
            [TWO, ONE.replace("A", "C")],
        ),
        (
            {"chosen": "The sky is blue.", "rejected": "The sky is black."},
            ["<s>The sky is« blue.</s>»", "<s>The sky is« black.</s>»"],
        ),
    ],
)
def test_a_pair_is_compared_from_where_it_differs(row, expected):
    assert taught(PLAINLY, row, "pair") == expected


def test_a_template_that_rewrites_earlier_turns_loses_none():
    call = {"content": None, "tool_calls": [CALL], "reasoning_content": "x"}
    messages = [*said("Q", call), *said(tool="2", assistant="A")]
    assert taught(THINKER, {"messages": messages}) == [
        '<s>[user]Q<|eot|>;[assistant]«<think>x</think><tool_call>add{"a": 1}<|eot|>»;'
        "[tool]2<|eot|>;[assistant]«<think></think>A<|eot|>»"
    ]
    row = {
        "messages": messages + said("R", "B"),
        "chat_template_kwargs": {"enable_thinking": False},
    }
    assert taught(THINKER, row) == [
        '<s>[user]Q<|eot|>;[assistant]«<tool_call>add{"a": 1}<|eot|>»;[tool]2<|eot|>;'
        "[assistant]«A<|eot|>»;[user]R<|eot|>;[assistant]<think></think>«B<|eot|>»"
    ]


def test_random_conversations_are_the_templates_text_with_the_assistants_part_learned():
    rng = random.Random(0)
    for _ in range(100):
        pieces = ["a", " ", "\n", "[assistant]", "<", ";", "東"]
        texts = ["".join(rng.choices(pieces, k=3)) + "." for _ in range(2 * rng.randint(1, 4))]
        thinks = rng.random() < 0.5
        [text] = taught(THINKER, {"messages": said(*texts), "enable_thinking": thinks})
        whole = text_of(THINKER, THINKER.encode_chat(said(*texts), add_generation_prompt=False))
        assert text.replace("«", "").replace("»", "") + ";" == whole
        texts[-1] = "<think></think>" * thinks + texts[-1]
        assert [x.split("»")[0] for x in text.split("«")[1:]] == [
            f"{x}<|eot|>" for x in texts[1::2]
        ]


def test_the_last_turn_keeps_reasoning_that_the_template_would_drop():
    dropping = PLAIN.replace("m.content", "m.content.split('</think>')[-1]")
    tokenizer = tokenizer_of(dropping.replace("%}[assistant]", "%}[assistant]<think>"))
    row = {"prompt": "Q", "completion": "<think>x</think>A"}
    assert taught(tokenizer, row) == [ONE.replace("«", "<think>«x</think>")]


@pytest.mark.parametrize("words", ["So<think>x</think>A", "<think>x</think>A</think>B"])
def test_the_last_turn_keeps_words_that_the_template_would_cut(words):
    cut = "m.content.split('<think>')[-1].split('</think>')"
    tokenizer = tokenizer_of(PLAIN.replace("m.content", f"{cut}[-2:] | join('</think>')"))
    assert taught(tokenizer, {"prompt": "Q", "completion": words}) == [ONE.replace("A", words)]


def test_a_template_without_end_tokens_gets_one_at_the_end():
    tokenizer = tokenizer_of(PLAIN.replace("<|eot|>", ""))
    assert taught(tokenizer, {"messages": said("Q", "A", "R", "B")}) == [
        "<s>[user]Q;[assistant]«A;»[user]R;[assistant]«B;</s>»"
    ]


def test_plain_text_gets_one_start_token_and_one_end_token():
    row = {"prompt": "<s>Q", "completion": "A</s>"}
    assert taught(PLAINLY, row, chat=False) == ["<s>Q«A</s>»"]


def test_tools_and_calls_read_alike_in_every_spelling():
    def row(tools, **turn):
        return {"messages": said("Q", turn), "tools": tools}

    expected = taught(THINKER, row([TOOL], content="", tool_calls=[CALL]))
    assert f"[tools]{json.dumps([TOOL])}" in expected[0]
    quoted = {"id": None, "function": {"name": "add", "arguments": '{"a": 1}'}}
    padded = {
        "name": "add",
        "strict": None,
        "parameters": {"properties": {"a": {"type": "integer"}, "b": None}},
    }
    for spelling in (
        row(json.dumps([TOOL]), tool_calls=[quoted]),
        row([padded], content=None, reasoning_content=None, tool_calls=[CALL["function"]]),
    ):
        assert taught(THINKER, spelling) == expected


_MOVING = PLAIN.replace("<|eot|>", "{{ loop.revindex if m.role == 'user' else '<|eot|>' }}")
_NO_TOOL = PLAIN.replace("in messages", "in messages if m.role in ('user', 'assistant')")


@pytest.mark.parametrize(
    ("template", "row", "named"),
    [
        (PLAIN, {"messages": said("Q", "A"), "tools": [TOOL]}, "ignores tools"),
        (PLAIN, {"messages": said("Q", {"tool_calls": [CALL]})}, "ignores the tool_calls"),
        (PLAIN, {"messages": said("Q", {"reasoning_content": "x"}, "R", "B")}, "reasoning_content"),
        (_NO_TOOL, {"messages": said("Q", "A") + said(tool="A", assistant="B")}, "role is tool"),
        (_NO_TOOL, {"messages": said("Q", "A"), "system": "S"}, "role is system"),
        (None, {"prompt": "Q", "answer": "A", "system": "S"}, "system needs a chat template"),
        (None, {"prompt": "Q", "answer": "A", "tools": [TOOL]}, "tools would need a chat template"),
        (None, {"prompt": "Q", "completion": said("Q", "A", "R", "B")}, "need a chat template"),
        (
            THINKING,
            {"prompt": "Q", "answer": "A", "chat_template_kwargs": '{"enable_thinkng": 0}'},
            "Did you mean enable_thinking",
        ),
        (
            THINKING,
            {"prompt": "Q", "answer": "A", "chat_template_kwargs": {"enable_thinking": "False"}},
            "quotes",
        ),
        (THINKING, {"prompt": "Q", "answer": "A", "tools": "a saw"}, "JSON schemas"),
        (_MOVING, {"messages": said("Q", "A")}, "no longer follows"),
        (PLAIN, {"prompt": "Q", "completion": "A<|eot|>B"}, "goes on after the end token"),
        (PLAIN, {"prompt": "[user]Q<|eot|>;[assistant]", "answer": "A"}, "wrapped again"),
        (PLAIN, {"prompt": "Q", "completion": said("R", "A")}, "lacks the prompt"),
        (PLAIN, {"messages": said("Q", "A", system="S"), "system": "T"}, "system differs"),
        (PLAIN, {"messages": said({"content": [{"type": "image"}]}, "A")}, "type text"),
        (PLAIN, {"prompt": "Q", "answer": "A", "completion": " "}, "field is blank"),
        (PLAIN, {"prompt": "Q", "category": "A"}, "has prompt, category.*answer_column"),
    ],
)
def test_what_would_be_lost_is_refused_by_name(template, row, named):
    with pytest.raises(ConfigError, match=f"In row 1: .*{named}"):
        taught(tokenizer_of(template), row)


def test_legacy_tokens_are_the_last_message_and_the_files_end_token():
    legacy = PLAINLY.with_template_kwargs(None, legacy=True)
    row = {"messages": said("Q", "A", "R", "B</s>"), "tools": "a saw"}
    assert taught(legacy, row) == [LAST.replace("B<|eot|>", "B</s></s>")]
    assert legacy.end_tokens == (1,)


def _task(turns=2):
    rows = [{"messages": said(*[f"{k}{'?' * k}", "A", "R", "B"][: 2 * turns])} for k in range(4)]
    return llm.TextTask(rows[:2], rows[2:])


def test_the_loss_is_on_each_turn_given_all_before_it(tmp_path):
    folder = checkpoint(PLAIN, tmp_path)
    model, dataset = llm.load_model(folder), llm.SFT(model=folder).dataset(_task())
    ids = np.array([3, 0])
    rows = dataset.targets(ids)
    jax.tree.map(np.testing.assert_array_equal, jax.jit(dataset.targets)(ids).tokens, rows.tokens)
    found = np.asarray(log_probs_of(model, rows, llm.Sampling(), 2))[0, rows.mask[0]]
    tokens = np.array(PLAINLY.encode_chat(said("3???", "A", "R", "B"), add_generation_prompt=False))
    starts = np.flatnonzero(np.isin(tokens, PLAINLY.encode("AB", add_special_tokens=False)))
    places = np.add.outer(starts, [0, 1]).ravel()
    log_probs = jax.nn.log_softmax(logits_of(model, tokens[None])[0])
    np.testing.assert_allclose(found, log_probs[places - 1, tokens[places]], atol=1e-4)
    asked = dataset.prompts(ids[:1])
    assert text_of(PLAINLY, asked.tokens[asked.mask]).endswith("R<|eot|>;[assistant]")
    with pytest.raises(ConfigError, match=f"needs {len(tokens) - 1}"):
        llm.SFT(model=folder, max_length=len(tokens) - 2).dataset(_task())


@pytest.mark.parametrize(("kind", "named"), [(llm.TMS, "tms"), (llm.Denoising, "diffusion model")])
def test_methods_of_one_completion_refuse_several_turns(kind, named, tmp_path):
    trainer = kind(model=checkpoint(PLAIN, tmp_path))
    trainer.check(_task(turns=1))
    with pytest.raises(ConfigError, match=f"example 0: .*{named} learns one completion"):
        trainer.check(_task())


def test_dropped_reasoning_is_counted(tmp_path, caplog):
    turn = {"content": "A", "reasoning_content": "Let me see."}
    task = llm.TextTask([{"messages": said("Q", turn, "R", turn)}], [{"messages": said("S", turn)}])
    llm.SFT(model=checkpoint(THINKING, tmp_path)).dataset(task)
    assert "reasoning of earlier turns in 1 examples, such as example 0" in caplog.text


def test_a_trainers_template_options_stay_with_its_policy_and_model(tmp_path):
    folder = checkpoint(THINKING, tmp_path)
    sft = llm.SFT(model=folder, chat_template_kwargs={"enable_thinking": False})
    asked = sft.dataset(_task()).prompts(np.array([0]))
    assert text_of(THINKER, asked.tokens[asked.mask]).endswith("[assistant]<think></think>")
    policy = sft.policy(sft.init(KEY, _task()))
    llm.save_model(tmp_path / "saved", policy.model, policy.tokenizer)
    saved = llm.load_tokenizer(tmp_path / "saved")
    assert text_of(saved, saved.encode_chat(said("Q"))).endswith("</think>")
    assert text_of(saved, saved.encode_chat(said("Q"), enable_thinking=True)).endswith("]")
    with pytest.raises(ConfigError, match="Did you mean enable_thinking"):
        sft.replace(chat_template_kwargs={"thinking": False}).check(_task())


@pytest.mark.slow
@pytest.mark.parametrize("kind", [llm.SFT, llm.DPO])
def test_training_raises_an_earlier_turn(kind, tmp_path):
    """The last turns are the same everywhere, so only the first can teach a preference."""
    folder = checkpoint(PLAIN, tmp_path)
    sides = {"messages": "yes", "chosen": "yes", "rejected": "no"}
    rows = [{x: said(f"{k}?", y, "R", "B") for x, y in sides.items()} for k in range(20)]
    for row in rows:
        for name in ("messages",) if kind is llm.DPO else ("chosen", "rejected"):
            del row[name]
    trainer = kind(model=folder, learning_rate=1e-2, batch_size=6)
    result = jaxrl.train(trainer, llm.TextTask(rows), iterations=60)
    policy, tokens = result.policy(), PLAINLY.encode_chat(said("77?"))
    yes, no = PLAINLY.encode("yn", add_special_tokens=False)
    models = policy.model, llm.load_model(folder)
    after, before = (logits_of(x, np.array([tokens]))[0, -1] for x in models)
    assert after[yes] - after[no] > before[yes] - before[no] + 1
