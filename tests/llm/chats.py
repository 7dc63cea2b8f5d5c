"""Small chat templates on a byte tokenizer, and conversations for them."""

import itertools
import json

import tokenizers

from jaxrl import llm
from jaxrl.llm.tasks.examples import read_example
from jaxrl.llm.training.targets import encode, unlearned
from tests.llm.helpers import CHECKPOINTS, copy_of

PLAIN = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}<|eot|>;{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
# It keeps reasoning only after the last question, and gives the last turn a block even without any.
THINKING = (
    "{{ bos_token }}{% if tools %}[tools]{{ tools | tojson }}<|eot|>;{% endif %}"
    "{% for m in messages %}[{{ m.role }}]"
    "{% set is_recent = 'user' not in messages[loop.index0:] | map(attribute='role') %}"
    "{% if m.role == 'assistant' and is_recent and (loop.last or m.reasoning_content) %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function.name }}"
    "{{ call.function.arguments | tojson }}{% endfor %}<|eot|>;{% endfor %}"
    "{% if add_generation_prompt %}[assistant]"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
TOOL = {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}


def files(template, **config):
    backend = tokenizers.Tokenizer.from_file(str(CHECKPOINTS / "llama" / "tokenizer.json"))
    backend.add_special_tokens(["<|eot|>", "<think>", "</think>", "<tool_call>"])
    config = {"bos_token": "<s>", "eos_token": "</s>", **config}
    texts = {"tokenizer.json": backend.to_str(), "tokenizer_config.json": json.dumps(config)}
    return texts | ({"chat_template.jinja": template} if template else {})


def tokenizer_of(template, **config):
    return llm.Tokenizer("a test", files(template, **config))


def checkpoint(template, folder):
    folder = copy_of("qwen3", folder)
    for name, text in files(template).items():
        (folder / name).write_text(text)
    return str(folder)


def said(*texts, **roles):
    """The user and the assistant in turn, after any system message. A mapping adds fields."""
    turns = zip(itertools.cycle(("user", "assistant")), texts, strict=False)
    rest = [{"role": x, **(y if isinstance(y, dict) else {"content": y})} for x, y in turns]
    return [{"role": role, "content": text} for role, text in roles.items()] + rest


def text_of(tokenizer, tokens):
    return tokenizer.decode(tokens, skip_special_tokens=False)


def taught(tokenizer, row, targets="completion", chat=None):
    """Each target's whole text, with what is learned in «»."""
    found = encode(tokenizer, read_example(row, "row 1"), chat, targets, False)
    return [
        text_of(tokenizer, found.context)
        + "".join(
            f"«{text_of(tokenizer, run)}»" if learned else text_of(tokenizer, map(unlearned, run))
            for learned, run in itertools.groupby(target, lambda token: token >= 0)
        )
        for target in found.targets
    ]
