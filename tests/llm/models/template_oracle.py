"""Tokens and masks from transformers, on the chat templates that trl ships. It needs no jaxrl.

python template_oracle.py TOKENIZER REQUESTS.json FOLDER

For each template it saves a tokenizer with that template's tags, and the answers beside it. A mask
comes from trl's copy of the template, which marks the assistant's words, if that gives equal tokens.
"""

import importlib.util
import json
import re
import sys
from pathlib import Path

import transformers

TEMPLATES = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")


def answer(tokenizer, marked, messages, **options):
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
    for name, asked in json.loads(Path(requests).read_text()).items():
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        if name != "smollm2":
            tokenizer.chat_template = (TEMPLATES / f"{name}.jinja").read_text()
            tags = re.findall(r"<\|\w+\|>|</?think>|</?tool_call>", tokenizer.chat_template)
            tokenizer.add_tokens(sorted(set(tags)), special_tokens=True)
            tokenizer.add_special_tokens({"bos_token": "<|begin|>", "eos_token": "<|endoftext|>"})
        tokenizer.save_pretrained(Path(folder, name))
        marked = (TEMPLATES / f"{name}_training.jinja").read_text()
        answers = [answer(tokenizer, marked, **request) for request in asked]
        Path(folder, f"{name}.json").write_text(json.dumps(answers))


if __name__ == "__main__":
    main(*sys.argv[1:])
