"""`jaxrl eval`."""

import dataclasses
import functools
import json
import logging
import math
from collections.abc import Sequence
from typing import Any

from absl import flags

import jaxrl
from jaxrl.core import Algorithm, ConfigError
from jaxrl.core.family import EvalRequest, Scores, family_of
from jaxrl.core.score_ranges import OF_THE_PROBLEM, common_range, stated_range, worst_of
from jaxrl.experiments.cli import compilation_cache, eval_data, eval_text, saved_runs
from jaxrl.reporting import groups, tables
from jaxrl.reporting.seeds import FAILED_EPISODES
from jaxrl.reporting.settings import format_overrides
from jaxrl.reporting.statistics import mean

USAGE = "WORKDIR [--episodes=100] [flags], or --model=NAME_OR_FOLDER --data=FILE [flags]"

_SCORED = ("ok", "stopped", "no_signal")
_TERMS = ("eval/reward/", "eval/mean/", "eval/total/")
_logger = logging.getLogger("jaxrl")


def define_flags(values: flags.FlagValues) -> None:
    """Adds the command's flags."""
    integer = functools.partial(flags.DEFINE_integer, flag_values=values)
    boolean = functools.partial(flags.DEFINE_bool, flag_values=values)
    cases = "Episodes for each run; of a game, noise paths; of text, examples, by default all."
    integer("episodes", 100, cases)
    integer("seed", 0, "Seeds the episodes, which are the same for every run.")
    boolean("deterministic", True, "Act without noise; --nodeterministic samples actions.")
    boolean("json", False, "Print one JSON line for each run, with every episode's return.")
    boolean("progress", True, "Show the progress of a language model; --noprogress turns it off.")
    saved_runs.define_flags(values)
    eval_text.define_flags(values)
    compilation_cache.define_flag(values)


def run(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    """Scores the final or best policy of each run that has ended. It changes no run."""
    if values.model is not None:
        eval_text.score_checkpoint(values, arguments)
        return
    result = saved_runs.load_run(arguments, values, f"eval {USAGE}")
    if not any(run.status in _SCORED for run in result.runs):
        raise ConfigError(f"{result.workdir} has no finished run to score.")
    method = saved_runs.algorithm_class(result.config)
    requests = [_request(result, run, values) for run in result.runs]
    planned = max(map(method.plan_eval, requests))
    episodes = values.episodes if values["episodes"].present else planned
    problems = _problems(result, values)
    requests = [dataclasses.replace(request, episodes=episodes) for request in requests]
    # The range is that of the tasks that are played, which flags may have changed.
    own = {"env": problems[0].describe(), "score_range": common_range(problems)}
    if eval_text.is_for(result):
        requests = eval_text.completed(requests, problems, result, values)
    score = method.score_saved
    if values.data and eval_text.is_for(result):
        # A method's own measure would need more of a file than its answers.
        score, metric = Algorithm.score_saved, requests[0].metric
        own |= {"score_metric": metric, "minimizes_score": metric == "eval/loss"}
    played = dataclasses.replace(result, config=result.config | own, metrics=[])
    runs, heading, replies = [], "", []
    for run, problem, request in zip(result.runs, problems, requests, strict=True):
        scored = None
        if run.status in _SCORED:
            policy = saved_runs.policy_of(result, run.run, values)
            if result.is_best and not values.data:
                problem = family_of(problem).unseen(problem, request.options)
            scored = score(policy, problem, request)
            if scored.replies:
                replies.append(eval_text.named(scored.replies, result, run))
            heading = scored.heading.replace("final", "best") if result.is_best else scored.heading
        runs.append(_reviewed(played, run, scored, values))
    saved = eval_text.save(replies, values)
    if not values.json and replies:
        print(*(f"\n{scores}" for scores in replies), sep="\n")
    found = groups.group_runs(dataclasses.replace(played, runs=runs))
    if not values.json and not any(group.having("unscored") for group in found):
        print(f"\n{heading}, with 95% intervals over seeds:")
        print(tables.scores_as_text(found))
    if not values.json and (terms := _table_of_terms(found)):
        print(f"\nReward terms and metrics, with 95% intervals over seeds:\n{terms}")
    if saved and not values.json:
        print(saved)


def _problems(result: jaxrl.Result, values: flags.FlagValues) -> list[Any]:
    """That of each run."""
    family, is_text = family_of(result.config["env"]), eval_text.is_for(result)
    given = [name for name in eval_text.FLAGS if values[name].present]
    given = [name for name in given if name != "data" or not family.data_task]
    if given and not is_text:
        raise ConfigError(
            f"--{given[0]} is for language models on text tasks, and {result.workdir} trained on "
            f"{result.config['env']['name']}."
        )
    if values.data:
        make = eval_text.file_task if is_text else functools.partial(eval_data.data_problem, family)
        return eval_data.for_each_run(result, functools.partial(make, values))
    return list(map(saved_runs.RunTasks(result, values).of, result.runs))


def _table_of_terms(found: Sequence[groups.Group]) -> str:
    """A row for each, and a column for each configuration. Diverged runs have none."""
    finals = [[seed.run.final for seed in group.seeds] for group in found]
    names = {name for own in finals for final in own for name in final if name.startswith(_TERMS)}
    rows = [
        [
            name,
            *(tables.format_estimate(mean([x[name] for x in own if name in x])) for own in finals),
        ]
        for prefix in _TERMS
        for name in sorted(x for x in names if x.startswith(prefix))
    ]
    return tables.as_text([["Metric", *(group.label for group in found)], *rows]) if rows else ""


def _request(result: jaxrl.Result, run: jaxrl.Run, values: flags.FlagValues) -> EvalRequest:
    return EvalRequest(
        episodes=values.episodes,
        seed=values.seed,
        deterministic=values.deterministic,
        metric=result.config["score_metric"],
        options=result.config["algorithm"] | run.overrides,
        policy_changes={} if values.alpha is None else {"alpha": values.alpha},
    )


def _reviewed(
    result: jaxrl.Result, run: jaxrl.Run, scored: Scores | None, values: flags.FlagValues
) -> jaxrl.Run:
    """Prints a run's line, and returns the run with its new scores."""
    label = f"run {run.run}, seed {run.seed} {format_overrides(run.overrides)}".strip()
    if run.status == "unfinished":
        _logger.warning("%s: unfinished, so not scored", label)
        return run
    if run.status in ("stopped", "no_signal"):
        label += f", stopped at step {run.steps:,}"
    if run.status == "no_signal":
        label += " without a signal"
    if result.is_best and run.best_step is not None:
        label += f", best at step {run.best_step:,}"
    scores, details = (dict(scored.metrics), scored.by_episode) if scored else ({}, {})
    if scored is None or _has_failed(scored):
        run, label = dataclasses.replace(run, status="diverged"), f"{label}, diverged"
        config, metric = result.config, result.config["score_metric"]
        scores[metric] = worst_of(stated_range(config, metric), config["minimizes_score"])
    if values.json:
        if scored and scored.replies:
            details = eval_text.details(scored.replies)
        line = {"run": run.run, "seed": run.seed, "overrides": run.overrides, "status": run.status}
        line |= {"best_step": run.best_step} if result.is_best else {}
        numbers = {name: x if math.isfinite(x) else None for name, x in scores.items()}
        print(json.dumps({**line, **numbers, **details}))
    else:
        main = {name: x for name, x in scores.items() if not name.startswith(_TERMS)}
        print(f"{label}:", ", ".join(f"{k} {tables.format_number(x)}" for k, x in main.items()))
    return dataclasses.replace(run, final=scores if run.status in _SCORED else {})


def _has_failed(scored: Scores) -> bool:
    """As at the end of training: most episodes were cut short, or failures left no mean."""
    failed = scored.metrics.get(FAILED_EPISODES, 0)
    is_most = any(2 * failed > len(x) for x in scored.by_episode.values())
    return is_most or (failed > 0 and not scored.metrics.keys() & OF_THE_PROBLEM)
