"""The process of transformers in `jaxrl bench llm`. It runs where jaxrl is not installed."""

import json
import resource
import sys
import time
from typing import Any

import torch
import transformers


def main(settings: dict[str, Any]) -> None:
    """With no end token, every completion has the full length."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    loader = transformers.AutoModelForCausalLM
    model = loader.from_pretrained(settings["model"], dtype=torch.float32).to(device)
    model.generation_config.eos_token_id = None
    prompts = torch.tensor(settings["tokens"], device=device)

    @torch.inference_mode()
    def draw() -> int:
        tokens = model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=settings["new_tokens"],
            num_return_sequences=settings["group_size"],
            do_sample=True,
            top_k=0,
            top_p=settings["top_p"],
        )
        return int(tokens[:, prompts.shape[1] :].cpu().numel())

    _reply(
        score={"tokens": draw(), "peak_bytes": _peak_bytes(device)},
        trained_at=time.time(),
        platform="gpu" if device == "cuda" else "cpu",
        versions={"transformers": transformers.__version__, "torch": torch.__version__},
    )
    for _ in sys.stdin:
        began = time.perf_counter()
        draw()
        _reply(seconds=time.perf_counter() - began)


def _peak_bytes(device: str) -> int:
    if device == "cuda":
        return int(torch.cuda.max_memory_allocated())
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _reply(**values: Any) -> None:
    print("reply " + json.dumps(values), flush=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
