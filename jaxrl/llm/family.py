"""Text tasks, scored on held-out examples."""

from typing import NoReturn

from jaxrl.core import ConfigError, Policy
from jaxrl.core.family import EvalRequest, Family, Scores
from jaxrl.llm.tasks.task import TextTask


def _score(policy: Policy, task: TextTask, request: EvalRequest) -> Scores:
    from jaxrl.llm.training import scoring  # A report needs the family, and no model.

    return scoring.score_saved(policy, task, request)


def _refuse_export(policy: Policy, task: TextTask) -> NoReturn:
    raise ConfigError("A language model is exported for transformers, in models/run_N.")


FAMILY = Family(
    name="text",
    score=_score,
    package="jaxrl.llm",
    tasks="jaxrl.envs.text.catalog",
    example_observation=_refuse_export,
    file_options=("path", "held_out_path"),
    code_options={
        "reward_function": "This run scored with your own code. To run it, add --reward={}.",
        "environment": "This run played in your own code. To run it, add --set=env.environment={}.",
    },
    x_label="examples or completions",
    metric_ranges=dict.fromkeys(
        ("eval/preference_accuracy", "eval/rankc", "eval/worst_leak"), (0.0, 1.0)
    ),
    fault_counts={
        "eval/skipped": "skipped examples",
        "eval/trained_on": "examples also trained on",
    },
)
