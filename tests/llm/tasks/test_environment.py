"""Conversations with tools, on the manual's calculator."""

import json
import runpy

import numpy as np
import pytest

import jaxrl
from jaxrl import llm
from jaxrl.llm.training import episodes
from jaxrl.llm.training.dataset import pad_right
from tests.helpers import ROOT
from tests.llm.helpers import CHECKPOINTS, copy_of
from tests.promises.manual.stand_ins import TOOL_TEMPLATE


@pytest.fixture(scope="module")
def calculator(tmp_path_factory):
    page = (ROOT / "docs/guides/several_turns.md").read_text(encoding="utf-8")
    path = tmp_path_factory.mktemp("tools") / "calculator.py"
    path.write_text(page.partition('title="calculator.py"\n')[2].partition("```")[0])
    return runpy.run_path(str(path))


@pytest.fixture(scope="module")
def grpo(tmp_path_factory):
    folder = copy_of("qwen2", tmp_path_factory.mktemp("model"), max_position_embeddings=2048)
    (folder / "chat_template.jinja").write_text(TOOL_TEMPLATE)
    return llm.GRPO(model=str(folder), lora_rank=2, rollout=llm.MultiTurn())


def task_of(environment, prompt="6 * 7?", **fields):
    held_out = [{"prompt": "1 + 1?", "answer": 2}]
    return llm.TextTask(
        [{"prompt": prompt, "answer": 42, **fields}], held_out, environment=environment
    )


def call(a, op, b):
    return f"<tool_call>{json.dumps({'arguments': {'a': a, 'op': op, 'b': b}})}</tool_call>"


def played(dataset, *replies):
    """The prompts that one episode was shown, and its rewards."""
    tokenizer = dataset.tokenizer
    tokens = pad_right([tokenizer.encode(x, add_special_tokens=False) for x in replies])[:, None]
    episode = episodes.Episodes(dataset, np.array([0]), episodes.prompt_width(dataset))
    log = episode.after(tokens, tokens >= 0, len(replies))
    shown = [x[mask].tolist() for x, mask in zip(log.tokens[0], log.mask[0], strict=True)]
    return [tokenizer.decode(x) for x in shown[: log.is_played.sum()]], log.reward[0].tolist()


def test_each_turn_shows_the_tools_and_the_whole_conversation(calculator, grpo):
    dataset = grpo.dataset(task_of(calculator["Calculator"](), tools=calculator["TOOLS"]))
    first, second = call(6, "*", 7) + call(1, "/", 4), call("__import__('os')", "+", 1)
    prompts, rewards = played(dataset, first, second, "The answer is 42.")
    start = "[calculate]user: 6 * 7?;assistant:"
    then = f"{start} {first};tool: 42;tool: 0.25;assistant:"
    assert prompts[:2] == [start, then] and prompts[2].startswith(f"{then} {second};tool: Error")
    assert len(prompts) == 3 and rewards == [0, 0, 1, 0]


class Asks(llm.ChatEnvironment):
    role = "tool"

    def reset(self, example):
        return None, "Go."

    def step(self, state, reply):
        return llm.Turn(state=state, observation="Sure?", role="user")


def test_a_reply_continues_the_first_words_and_a_turn_may_be_the_users(grpo):
    prompt = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "It"}]
    prompts, _ = played(grpo.dataset(task_of(Asks(), prompt)), " is", "")
    start = "user: Hi\n\nGo.;assistant: It"
    then = f"{start} is;user: Sure?;assistant:"
    assert prompts == [start, then, f"{then} ;user: Sure?;assistant:"]


@pytest.mark.parametrize("model", [str(CHECKPOINTS / "llama"), None])
def test_a_model_that_cannot_be_shown_a_tools_result_is_refused(model):
    with pytest.raises(jaxrl.ConfigError, match="messages of the role tool"):
        llm.GRPO(model=model, rollout=llm.MultiTurn()).check(task_of(Asks()))


def test_a_plain_environment_cannot_give_roles(grpo, caplog):
    plain = type("Plain", (llm.TextEnvironment,), {"reset": Asks.reset, "step": Asks.step})
    assert np.isnan(played(grpo.dataset(task_of(plain())), "A")[1][0])
    assert "needs a llm.ChatEnvironment" in caplog.text
