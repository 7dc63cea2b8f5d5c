"""Tokens and masks from transformers, on the chat templates that trl ships. It needs no jaxrl.

python template_oracle.py TOKENIZER REQUESTS.json FOLDER

For each template it saves a tokenizer with that template's tags, and the answers beside it. A mask
comes from trl's copy of the template that marks the assistant's words, if its tokens are equal.
"""

import importlib.util
import json
import re
import sys
from pathlib import Path

import tokenizers
import transformers

TEMPLATES = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
# As in Qwen's and Llama's own tokenizers, line breaks stay together whatever follows them.
WORDS = r"\s*[\r\n]+| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+"


def with_template(source, template):
    """The source's vocabulary, and the template's tags."""
    backend = tokenizers.Tokenizer.from_str(source.backend_tokenizer.to_str())
    splitters = tokenizers.pre_tokenizers
    words = splitters.Split(tokenizers.Regex(WORDS), "isolated")
    as_bytes = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = splitters.Sequence([words, as_bytes])
    backend.add_special_tokens(re.findall(r"<\|\w+\|>|</?think>|</?tool_call>", template))
    ends = {"bos_token": "<|begin|>", "eos_token": "<|endoftext|>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, **ends
    )


def answer(tokenizer, marked, messages, **options):
    options["date_string"] = "26 Jul 2024"  # In place of today's.
    found = {
        "tokens": tokenizer.apply_chat_template(messages, return_dict=True, **options)["input_ids"]
    }
    if not (options.get("add_generation_prompt") or options.get("continue_final_message")):
        options |= {"chat_template": marked, "return_assistant_tokens_mask": True}
        other = tokenizer.apply_chat_template(messages, return_dict=True, **options)
        if other["input_ids"] == found["tokens"]:
            found["mask"] = other["assistant_masks"]
    return found


def main(source, requests, folder):
    smollm2 = transformers.AutoTokenizer.from_pretrained(source)
    for name, asked in json.loads(Path(requests).read_text()).items():
        template = (TEMPLATES / f"{name}.jinja").read_text()
        tokenizer = smollm2 if name == "smollm2" else with_template(smollm2, template)
        tokenizer.save_pretrained(Path(folder, name))
        marked = (TEMPLATES / f"{name}_training.jinja").read_text()
        answers = [answer(tokenizer, marked, **request) for request in asked]
        Path(folder, f"{name}.json").write_text(json.dumps(answers))


if __name__ == "__main__":
    main(*sys.argv[1:])
