"""jaxrl's process in `jaxrl bench llm`. With no end token, every completion has the full length."""

import time
from collections.abc import Callable
from typing import Any

import jax

import jaxrl
from jaxrl import llm
from jaxrl.experiments.benchmarks.rounds import Rounds
from jaxrl.experiments.benchmarks.workers import peak_memory, serve


class _FullLength(llm.Rollout):
    def __call__(
        self, key: Any, model: Any, dataset: Any, prompts: Any, **options: Any
    ) -> llm.Rows:
        completions = llm.sample(key, model, prompts.tokens, prompts.mask, **options)
        return llm.Rows.create(prompts, completions)


def sampler(settings: dict[str, Any]) -> Callable[[], int]:
    """Each call draws a batch, and returns its new tokens."""
    model, sampling = llm.load_model(settings["model"]), llm.Sampling(top_p=settings["top_p"])

    def draw() -> int:
        completions = llm.sample(
            jax.random.key(0),
            model,
            settings["tokens"],
            max_new_tokens=settings["new_tokens"],
            sampling=sampling,
            group_size=settings["group_size"],
        )
        return int(jax.device_get(completions.mask).sum())

    return draw


def trainer(settings: dict[str, Any]) -> Callable[[], int]:
    """Each call is an iteration of the runner, and returns the tokens drawn so far."""
    task = llm.TextTask([{"prompt": x} for x in settings["questions"]], reward=lambda x, _: len(x))
    grpo = llm.GRPO(
        batch_size=settings["prompts"],
        max_new_tokens=settings["new_tokens"],
        rollout=_FullLength(),
        **{name: settings[name] for name in ("model", "group_size", "lora_rank", "learning_rate")},
    )
    rounds = Rounds(grpo, task)

    def step() -> int:
        rounds.train(1)
        return int(rounds.trainer.run_state.tallies["train/length"].total[0])  # type: ignore[union-attr]

    return step


def main(settings: dict[str, Any]) -> None:
    """Serves one of the two."""
    do_round = (trainer if "questions" in settings else sampler)(settings)
    tokens, peaks = do_round(), peak_memory()
    serve(
        do_round,
        score={"tokens": tokens, "peak_bytes": peaks["device_bytes"] or peaks["host_bytes"]},
        trained_at=time.time(),
        platform=jax.default_backend(),
        versions={"jaxrl": jaxrl.__version__, "jax": jax.__version__},
    )
