"""jaxrl's process in `jaxrl bench llm`."""

import functools
import random
import time
from collections.abc import Callable
from typing import Any

import jax

import jaxrl
from jaxrl import llm
from jaxrl.experiments.benchmarks.rounds import Rounds
from jaxrl.experiments.benchmarks.workers import peak_memory, serve

# It does a round's work, and returns what is stored about the first.
_Round = Callable[[], dict[str, Any]]


class _FullLength(llm.Rollout):
    """With no end token, every completion has the full length."""

    def __call__(
        self, key: Any, model: Any, dataset: Any, prompts: Any, **options: Any
    ) -> llm.Rows:
        completions = llm.sample(key, model, prompts.tokens, prompts.mask, **options)
        return llm.Rows.create(prompts, completions)


def sampler(settings: dict[str, Any]) -> _Round:
    """Each call draws a batch."""
    model, sampling = llm.load_model(settings["model"]), llm.Sampling(top_p=settings["top_p"])

    def draw() -> dict[str, Any]:
        completions = llm.sample(
            jax.random.key(0),
            model,
            settings["tokens"],
            max_new_tokens=settings["new_tokens"],
            sampling=sampling,
            group_size=settings["group_size"],
        )
        return {"tokens": int(jax.device_get(completions.mask).sum())}

    return draw


def chatter(settings: dict[str, Any]) -> _Round:
    """Each call replies to all chats. One key gives the same replies, and so no new programs."""
    model, tokenizer = llm.load_model(settings["model"]), llm.load_tokenizer(settings["model"])
    rows = [tokenizer.encode_chat([{"role": "user", "content": x}]) for x in settings["chats"]]

    def draw() -> dict[str, Any]:
        completions = llm.sample(
            jax.random.key(0),
            model,
            *llm.pad_left(rows),
            max_new_tokens=settings["new_tokens"],
            end_tokens=tokenizer.end_tokens if settings["ends"] else (),
            batch_size=settings["slots"],
        )
        return {"lengths": jax.device_get(completions.mask).sum(1).tolist()}

    return draw


def grpo_trainer(settings: dict[str, Any]) -> _Round:
    """Each call is an iteration of the runner, and counts the tokens drawn so far."""
    # jaxrl skips rows with no advantage, which random rewards never give.
    examples = [{"prompt": x} for x in settings["questions"]]
    task = llm.TextTask(examples, reward=lambda reply, example: random.random())
    grpo = llm.GRPO(
        group_size=settings["group_size"],
        max_new_tokens=settings["new_tokens"],
        rollout=_FullLength(),
        **_training_options(settings),
    )
    rounds = Rounds(grpo, task)

    def step() -> dict[str, Any]:
        rounds.train(1)
        tallies: Any = rounds.trainer.run_state.tallies
        return {"tokens": int(tallies["train/length"].total[0])}

    return step


def sft_trainer(settings: dict[str, Any]) -> _Round:
    """Each call is an iteration of the runner on one reply."""
    tokenizer, length = llm.load_tokenizer(settings["model"]), settings["new_tokens"]
    encode = functools.partial(tokenizer.encode, add_special_tokens=False)
    reply = tokenizer.decode(encode(" ".join(f"{x} comes next." for x in range(length)))[:length])
    task = llm.TextTask(
        [{"prompt": "Count.", "completion": reply}], [{"prompt": "Stop.", "completion": "Done."}]
    )
    rounds = Rounds(llm.SFT(**_training_options(settings)), task)

    def step() -> dict[str, Any]:
        rounds.train(1)
        return {"tokens": len(encode(reply))}

    return step


def _training_options(settings: dict[str, Any]) -> dict[str, Any]:
    shared = {name: settings[name] for name in ("model", "lora_rank", "learning_rate", "remat")}
    return shared | {"batch_size": settings["prompts"]}


def main(settings: dict[str, Any]) -> None:
    """Serves one workload."""
    usual = grpo_trainer if "questions" in settings else sampler
    do_round = {"uneven": chatter, "sft_long": sft_trainer}.get(settings["task"], usual)(settings)
    score, peaks = do_round(), peak_memory()
    serve(
        do_round,
        score=score | {"peak_bytes": peaks["device_bytes"] or peaks["host_bytes"]},
        trained_at=time.time(),
        platform=jax.default_backend(),
        versions={"jaxrl": jaxrl.__version__, "jax": jax.__version__},
    )
