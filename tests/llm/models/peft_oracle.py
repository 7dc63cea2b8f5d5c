"""Answers from peft, in a Python that has it and torch, and need not have jaxrl.

python tests/llm/models/peft_oracle.py make OUT BASES [CASE ...]   writes adapters with their logits
python tests/llm/models/peft_oracle.py ask FOLDER ...              writes FOLDER.npy with the logits

Those in tests/llm/checkpoints/adapters were made from the repository's root, with peft 0.22.0:
make tests/llm/checkpoints/adapters tests/llm/checkpoints llama-patterns qwen2-resized qwen3-tables
"""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

TOKENS = torch.tensor([[5, 200, 31, 31, 7, 99]])
TABLES = ["embed_tokens", "lm_head"]
CASES = {
    "default": {},
    "all_linear": {"target_modules": "all-linear", "exclude_modules": ["o_proj"], "lora_alpha": 3},
    "regex": {"target_modules": r".*\.1\.(mlp\.(up|down)|self_attn\.k)_proj", "dtype": "float16"},
    "patterns": {
        "target_modules": ["q_proj", "o_proj", "gate_proj", "model.layers.0.mlp.down_proj"],
        "layers_to_transform": [1],
        "layers_pattern": "layers",
        "rank_pattern": {"o_proj": 3, r"^model\.layers\.0\..*": 1},
        "alpha_pattern": {"1.mlp.gate_proj": 5},
        "use_rslora": True,
        "lora_dropout": 0.5,
        "dtype": "bfloat16",
    },
    "tables": {"target_modules": ["v_proj", *TABLES], "dtype": "bfloat16"},
    "head": {"target_modules": ["v_proj", "lm_head"]},
    "saved_head": {"modules_to_save": ["lm_head", "norm", "input_layernorm"]},
    "saved_embedding": {"modules_to_save": ["embed_tokens"]},
    "kept_tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "resized": {"vocabulary": 280, "dtype": "float16"},
    "resized_and_saved": {"vocabulary": 280, "modules_to_save": TABLES},
    "gaussian": {"init_lora_weights": "gaussian"},
    "orthogonal": {"init_lora_weights": "orthogonal"},
}


def make(out, base, dtype="float32", vocabulary=None, **options):
    """Its logits are those of the adapter as peft loads it again."""
    torch.manual_seed(0)
    model = _load(base, vocabulary)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM", **options))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    model.to(getattr(torch, dtype)).save_pretrained(out)
    (out / "README.md").unlink()
    np.save(f"{out}.npy", _logits(peft.PeftModel.from_pretrained(_load(base, vocabulary), out)))


def ask(folder):
    """Both of peft's ways to load it must agree, and find every tensor."""
    config = json.loads(Path(folder, "adapter_config.json").read_text(encoding="utf-8"))
    stored = peft.load_peft_weights(folder)
    table = stored.get("base_model.model.lm_head.weight")
    vocabulary = None if table is None else len(table)
    base = _load(config["base_model_name_or_path"], vocabulary, config["revision"])
    is_resized = vocabulary and len(base.get_input_embeddings().weight) != base.original_size
    logits = _logits(peft.PeftModel.from_pretrained(base, folder))
    if not is_resized:  # The other way takes the size from the tokenizer, which has no new tokens.
        auto = peft.AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        np.testing.assert_array_equal(_logits(auto), logits)
    np.save(f"{folder}.npy", logits)


def _load(name, vocabulary, revision=None):
    options = {"dtype": torch.float32, "revision": revision}
    model = transformers.AutoModelForCausalLM.from_pretrained(name, **options)
    model.original_size = model.config.vocab_size
    model.resize_token_embeddings(vocabulary, mean_resizing=False)
    return model


def _logits(model):
    with torch.no_grad():
        return model.eval()(TOKENS).logits[:, -2:].numpy()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", message=".*missing adapter keys")
    transformers.utils.logging.disable_progress_bar()
    if sys.argv[1] == "make":
        out, bases, *names = sys.argv[2:]
        families = ("llama", "qwen2", "qwen3")
        for name in names or [f"{family}-{case}" for family in families for case in CASES]:
            family, _, case = name.rpartition("-")
            make(Path(out, name), f"{bases}/{family}", **CASES[case])
    else:
        for folder in sys.argv[2:]:
            ask(folder)
