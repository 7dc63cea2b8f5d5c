"""Text tasks, scored on held-out examples."""

from typing import NoReturn

from jaxrl import llm
from jaxrl.core.config import checked
from jaxrl.core.errors import ConfigError
from jaxrl.core.family import EvalRequest, Family, Scores
from jaxrl.core.policy import Policy
from jaxrl.core.record import type_name
from jaxrl.llm.tasks.packs import PackedTask
from jaxrl.llm.tasks.task import TextTask


def _score(policy: Policy, task: TextTask, request: EvalRequest) -> Scores:
    if not isinstance(policy, llm.LanguagePolicy):
        raise ConfigError(f"{task.name} is a text task, and this policy is no language model.")
    options, count = request.options, checked("episodes", request.episodes, int, minimum=1)
    heading = f"{request.metric} on up to {count} held-out examples"
    if options["name"] == "leak_attack":
        raise ConfigError("An attack saves only its generator. `jaxrl report` shows its leaks.")
    if options["name"] == "dco":
        own = {x: options[x] for x in ("languages", "separator", "ranking")}
        metrics = llm.measure_consistency(policy, task, examples=count, **own)
        return Scores(metrics=metrics, heading=heading)
    if options["name"] == "tms":
        from jaxrl.llm.methods import tms

        task = tms.roles(task)[0]
    unmasking = None
    if "decoding" in options:
        chosen = {
            x: options.get(f"decoding.{x}", options["decoding"][x]) for x in vars(llm.Unmasking())
        }
        unmasking = llm.Unmasking(**chosen)
    if options.get("prompts", {}).get("type") == type_name(llm.Packing):
        task = task if isinstance(task, PackedTask) else llm.Packing(size=1).prepare(task)
    metrics = llm.evaluate(
        policy,
        task,
        examples=count,
        max_new_tokens=options["eval_max_new_tokens"] or options["max_new_tokens"],
        temperature=0.0 if request.deterministic else 1.0,
        seed=request.seed,
        max_length=options["max_length"],
        skip_long=options["skip_long"],
        unmasking=unmasking,
    )
    return Scores(metrics=metrics, heading=heading)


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
    x_label="examples or replies",
    metric_ranges=dict.fromkeys(
        ("eval/preference_accuracy", "eval/rankc", "eval/worst_leak"), (0.0, 1.0)
    ),
    fault_counts={
        "eval/skipped": "skipped examples",
        "eval/trained_on": "examples also trained on",
    },
)
