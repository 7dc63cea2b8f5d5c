"""The process of transformers or TRL in `jaxrl bench llm`. It runs where jaxrl is not installed."""

import importlib.metadata
import json
import random
import resource
import sys
import time
from typing import Any

import torch
import transformers

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def sample(settings: dict[str, Any], model: Any) -> None:
    """With no end token, every completion has the full length."""
    model.generation_config.eos_token_id = None
    prompts = torch.tensor(settings["tokens"], device=_DEVICE)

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

    _announce({"tokens": draw()}, "transformers", "torch")
    for _ in sys.stdin:
        began = time.perf_counter()
        draw()
        _reply(seconds=time.perf_counter() - began)


@torch.inference_mode()
def chat(settings: dict[str, Any], model: Any) -> None:
    """One batch, which runs until its last reply has ended."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings["model"], padding_side="left")
    prompts = tokenizer.apply_chat_template(
        [[{"role": "user", "content": text}] for text in settings["chats"]],
        add_generation_prompt=True,
        padding=True,
        return_dict=True,
        return_tensors="pt",
    ).to(_DEVICE)
    torch.manual_seed(0)
    model.generate(**prompts, max_new_tokens=1)  # The first call pages the weights in.
    began = time.perf_counter()
    tokens = model.generate(
        **prompts, max_new_tokens=settings["new_tokens"], do_sample=True, top_k=0, top_p=1.0
    ).cpu()
    seconds = time.perf_counter() - began
    is_end = (tokens[:, prompts["input_ids"].shape[1] :] == tokenizer.eos_token_id).int()
    lengths = (is_end.cumsum(1) == is_end).sum(1).tolist()
    _announce({"lengths": lengths, "seconds": seconds}, "transformers", "torch")


def train(settings: dict[str, Any], model: Any) -> None:
    """One update a rollout, in float32, with no reference model."""
    import datasets
    import peft
    import trl

    lengths: list[int] = []

    def reward(completions: Any, completion_ids: Any, **_: Any) -> list[float]:
        lengths.extend(map(len, completion_ids))
        return [random.random() for _ in completions]

    class Turns(transformers.TrainerCallback):
        began = 0.0

        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if _DEVICE == "cuda":
                torch.cuda.synchronize()
            if state.global_step == 1:
                _announce({"tokens": sum(lengths)}, "trl", "peft", "transformers", "torch")
            else:
                _reply(seconds=time.perf_counter() - self.began)
            control.should_training_stop = not sys.stdin.readline()
            self.began = time.perf_counter()

    config = trl.GRPOConfig(
        per_device_train_batch_size=settings["prompts"] * settings["group_size"],
        num_generations=settings["group_size"],
        max_completion_length=settings["new_tokens"],
        generation_kwargs={"min_new_tokens": settings["new_tokens"]},
        learning_rate=settings["learning_rate"],
        beta=0.0,
        loss_type="grpo",
        bf16=False,
        gradient_checkpointing=settings["remat"],
        use_cpu=_DEVICE == "cpu",
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )
    rank = settings["lora_rank"]
    prompts = [[{"role": "user", "content": text}] for text in settings["questions"]]
    trl.GRPOTrainer(
        model,
        reward_funcs=reward,
        args=config,
        train_dataset=datasets.Dataset.from_dict({"prompt": prompts}),
        callbacks=[Turns()],
        peft_config=rank and peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear"),
    ).train()


def main(settings: dict[str, Any]) -> None:
    """Serves one workload."""
    loader = transformers.AutoModelForCausalLM
    model = loader.from_pretrained(settings["model"], dtype=torch.float32).to(_DEVICE)
    usual = train if "questions" in settings else sample
    (chat if "chats" in settings else usual)(settings, model)


def _announce(score: dict[str, Any], *packages: str) -> None:
    _reply(
        score=score | {"peak_bytes": _peak_bytes()},
        trained_at=time.time(),
        platform="gpu" if _DEVICE == "cuda" else "cpu",
        versions={name: importlib.metadata.version(name) for name in packages},
    )


def _peak_bytes() -> int:
    if _DEVICE == "cuda":
        return int(torch.cuda.max_memory_allocated())
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _reply(**values: Any) -> None:
    print("reply " + json.dumps(values), flush=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
