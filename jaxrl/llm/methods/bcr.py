"""Batched contextual reinforcement (arXiv 2604.02322): several problems under one token limit."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxrl.core import ConfigError, Faults, Metrics, option
from jaxrl.llm.cache import derived
from jaxrl.llm.tasks.packs import MAX_PACK_SIZE, PackedTask, deal
from jaxrl.llm.tasks.task import TextTask
from jaxrl.llm.training import evaluation
from jaxrl.llm.training.components import GRPOConfig, StepContext
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.grpo import TaskReward
from jaxrl.llm.training.prompt_samplers import Epochs
from jaxrl.llm.training.rows import Rows, lowest, mean_of_all, token_mean


class Packing(Epochs):
    """Draws packs of problems. `max_new_tokens` is the limit of a whole pack."""

    method: ClassVar[str] = "bcr"
    joins_examples: ClassVar[bool] = True

    size: int = option(3, "The problems in a pack.", minimum=1, maximum=MAX_PACK_SIZE)
    passes: int = option(4, "The different packs that each problem is in.", minimum=1, maximum=1000)
    eval_sizes: tuple[int, ...] = option(
        (1, 2, 3, 4), "Held-out packs of these sizes are scored.", minimum=1, maximum=MAX_PACK_SIZE
    )

    @classmethod
    def prepare_for_scoring(cls, task: TextTask) -> TextTask:
        return task if isinstance(task, PackedTask) else _packed(task, (1,), 1)

    def prepare(self, task: TextTask) -> TextTask:
        return _packed(task, (self.size,) * (self.passes if self.size > 1 else 1), 1)

    def check(self, dataset: TokenizedDataset, grpo: GRPOConfig) -> None:
        _source(dataset).require_answers()
        for size in self.eval_sizes:
            _held_out_packs(dataset, size)

    def evaluate(self, key: jax.Array, context: StepContext) -> Metrics:
        """Here each problem has as many tokens as a whole pack has in training."""
        metrics = dict[str, Any]()
        for size in self.eval_sizes:
            dataset = _held_out_packs(context.dataset, size)
            limit = min(size * context.eval_limit, dataset.max_length - dataset.prompt_length)
            count = max(context.trainer.eval_examples // size, 1)
            scores: Any = evaluation.score_completions(
                key, context.model, dataset, count=count, max_new_tokens=limit
            )
            length = scores["eval/length"]
            metrics |= {
                f"eval/reward_at_{size}": scores["eval/reward"],
                f"eval/tokens_at_{size}": length.replace(weight=length.weight * size),
                f"eval/truncated_at_{size}": scores["eval/truncated"],
                f"eval/nonfinite_at_{size}": scores["eval/nonfinite_episodes"],
            }
            if "eval/skipped" in scores:
                metrics[f"eval/skipped_at_{size}"] = scores["eval/skipped"]
        return metrics


class PackReward(TaskReward):
    """The mean score of a pack's answers, cut short or not. It logs each position's too."""

    method: ClassVar[str] = "bcr"
    reads_text: ClassVar[bool] = True

    def check_within(self, grpo: GRPOConfig) -> None:
        if not isinstance(grpo.prompts, Packing):
            raise ConfigError("PackReward reads numbered answers, so it needs prompts=Packing().")

    def assess(self, key: jax.Array, context: StepContext, rows: Rows) -> Rows:
        task, packing = context.dataset.task, context.trainer.prompts
        assert isinstance(task, PackedTask) and isinstance(packing, Packing)
        marks = context.dataset.score_texts(
            lambda text, pack: task.marks(text, pack.fields, -math.inf), rows, packing.size
        )
        has_box = marks != -math.inf
        notes = {"has_box": has_box, "marks": jnp.where(has_box, marks, task.wrong_mark)}
        return rows.replace(rewards=notes["marks"].mean(1), notes=rows.notes | notes)

    def describe(self, rows: Rows) -> Metrics:
        marks, has_box = rows.notes["marks"], rows.notes["has_box"]
        return {
            "nonfinite/marks": Faults(count=jnp.isnan(marks).sum(), attempts=has_box.sum()),
            "train/boxed": token_mean(has_box.mean(1), rows.was_played),
        }

    def means(self, dataset: TokenizedDataset, rows: Rows) -> Metrics:
        worst, marks = lowest(self.score_range(dataset)), enumerate(rows.notes["marks"].T, 1)
        return {f"train/reward_of_{k}": mean_of_all(x, rows.was_played, worst) for k, x in marks}

    def warnings(self, logged: Mapping[str, float]) -> dict[str, str]:
        if logged.get("train/boxed", 1):
            return {}
        return {
            "max_new_tokens": "No completion has a numbered box. Raise max_new_tokens, or teach "
            "the form by SFT with env.packs."
        }


@derived
def _packed(task: TextTask, sizes: tuple[int, ...], held_out_size: int) -> PackedTask:
    """Without `sizes` it is for evaluation, and has one pack to train on only because it must."""
    train = deal(task.train, sizes) if sizes else [task.train[:1]]
    return PackedTask(task, train, deal(task.held_out, (held_out_size,)))


def _held_out_packs(dataset: TokenizedDataset, size: int) -> TokenizedDataset:
    return dataset.variant(_packed(_source(dataset), (), size), max_new_tokens=1, reserved=0)


def _source(dataset: TokenizedDataset) -> TextTask:
    assert isinstance(dataset.task, PackedTask)
    return dataset.task.source
