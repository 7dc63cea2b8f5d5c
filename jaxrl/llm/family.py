"""Text tasks, scored on held-out examples."""

from collections.abc import Mapping
from typing import Any, NoReturn

from jaxrl.core import ConfigError, Policy
from jaxrl.core.family import EvalRequest, Family, Scores
from jaxrl.core.problem import variant
from jaxrl.llm.tasks.task import TextTask


def _score(policy: Policy, task: TextTask, request: EvalRequest) -> Scores:
    from jaxrl.llm.training import scoring  # A report needs the family, and no model.

    return scoring.score_saved(policy, task, request)


def _unseen(task: TextTask, options: Mapping[str, Any]) -> TextTask:
    count, size = options.get("eval_examples", 0), len(task.held_out)
    if count >= size:
        raise ConfigError(
            f"The best policy is chosen on eval_examples={count} held-out examples and scored on "
            f"others, but {task.name} holds out only {size}. Set "
            f"eval_examples={max(size // 2, 1)}, or hold out more."
        )
    return variant(task.with_examples(task.train, task.held_out), _passed_over=count)


def _refuse_export(policy: Policy, task: TextTask) -> NoReturn:
    raise ConfigError(
        "A language model is exported for transformers or PEFT, as a folder: use "
        "policy.save_model or policy.save_adapters."
    )


FAMILY = Family(
    name="text",
    score=_score,
    package="jaxrl.llm",
    tasks="jaxrl.envs.text.catalog",
    example_observation=_refuse_export,
    unseen=_unseen,
    data_task="Data",
    scored_data=lambda path: {"path": path, "held_out_path": path, "drop_overlap": False},
    file_options=("path", "held_out_path"),
    code_options={
        "reward_function": "This run scored with your own code. To run it, add --reward={}.",
        "environment": "This run played in your own code. To run it, add --set=env.environment={}.",
    },
    x_label="examples or completions",
    metric_ranges=dict.fromkeys(
        ("eval/preference_accuracy", "eval/rankc", "eval/worst_leak"), (0.0, 1.0)
    ),
    companion_metrics=("eval/accuracy", "eval/reward"),
    fault_counts={
        "eval/skipped": "skipped examples",
        "eval/trained_on": "examples also trained on",
    },
)
