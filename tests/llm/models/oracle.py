"""Answers from transformers, in a Python that has it and torch, and need not have jaxrl.

python tests/llm/oracle.py make tests/llm/checkpoints      writes the tiny checkpoints
python tests/llm/oracle.py ask FOLDER CONVERSATIONS OUT    scores and continues conversations
python tests/llm/oracle.py gradient FOLDER ROWS OUT        differentiates the scores of replies
"""

import json
import sys
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers

SIZES = {
    "vocab_size": 272,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 50.0,
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}
CONFIGS = {
    "llama": transformers.LlamaConfig(
        **SIZES, head_dim=8, attention_bias=True, mlp_bias=True, rope_parameters=LLAMA_3
    ),
    "qwen2": transformers.Qwen2Config(**SIZES, tie_word_embeddings=True, rope_parameters=LINEAR),
    "qwen3": transformers.Qwen3Config(**SIZES, head_dim=6, rms_norm_eps=0.01),
}
TEMPLATE = """{{ bos_token }}
{% for message in messages %}
  {% if message.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}
  {% if not message.content %}{% continue %}{% endif %}
  {% generation %}
{{ message.role }}: {{ message.content | tojson }}{{ eos_token }}
  {% endgeneration %}
{% endfor %}
{% if add_generation_prompt %}assistant:{% endif %}"""
CONVERSATIONS = [
    [{"role": "user", "content": "Hi"}],
    [{"role": "system", "content": ""}, {"role": "user", "content": "Где <b>東京</b>?\r\n 12"}],
]


def make(root):
    for seed, (name, config) in enumerate(CONFIGS.items()):
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for label, weight in model.named_parameters():  # Gains and biases must matter too.
            weight.data = float("norm" in label) + 0.3 * torch.randn_like(weight)
        model.to(torch.float16 if name == "qwen2" else torch.bfloat16)
        model.save_pretrained(root / name, max_shard_size="16KB" if name == "llama" else "1GB")
        _byte_tokenizer().save_pretrained(root / name)
        ask(root / name, CONVERSATIONS, root / f"{name}.npz", last=4)


def _byte_tokenizer():
    symbols = ["<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(symbols)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def ask(folder, conversations, out, last=0):
    """For each conversation alone: its tokens, the logits of the `last` ones, and its reply."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    answers = {"conversations": json.dumps(conversations), "version": transformers.__version__}
    for index, messages in enumerate(conversations):
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        tokens = inputs["input_ids"][0]
        with torch.no_grad():
            logits = model(**inputs).logits[0, -last:]
        reply = model.generate(**inputs, do_sample=False, max_new_tokens=24)[0, len(tokens) :]
        found = {"tokens": tokens, "logits": logits, "reply": reply}
        found["text"] = tokenizer.decode(reply, skip_special_tokens=True).encode().hex()
        answers |= {f"{name}_{index}": np.asarray(x) for name, x in found.items()}
    np.savez_compressed(out, **answers)


def gradient(folder, rows, out):
    """Of the sum over each reply's tokens of its weight × (log-probability + entropy / 2)."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    # SmolLM2 pads with its end token, whose embedding would get no gradient as an input.
    model.get_input_embeddings().padding_idx = None
    for prompt, reply, weight in rows:
        logits = model(torch.tensor([prompt + reply[:-1]])).logits[0, -len(reply) :]
        drawn = torch.distributions.Categorical(logits=logits)
        (weight * (drawn.log_prob(torch.tensor(reply)) + drawn.entropy() / 2).sum()).backward()
    np.savez(out, **{name: x.grad.numpy() for name, x in model.named_parameters()})


if __name__ == "__main__":
    if sys.argv[1] == "make":
        make(Path(sys.argv[2]))
    else:
        {"ask": ask, "gradient": gradient}[sys.argv[1]](
            sys.argv[2], json.loads(sys.argv[3]), sys.argv[4]
        )
