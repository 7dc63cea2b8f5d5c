"""`jaxrl eval`."""

import dataclasses
import functools
import json
import logging
from collections.abc import Sequence
from typing import Any

from absl import flags

import jaxrl
from jaxrl import llm
from jaxrl.config import checked
from jaxrl.errors import ConfigError
from jaxrl.experiments.cli import compilation_cache, tasks
from jaxrl.llm.packs import PackedTask
from jaxrl.mean_field import MeanFieldGame
from jaxrl.mean_field.scoring import MAX_PATHS
from jaxrl.record import type_name
from jaxrl.reporting import groups, tables
from jaxrl.risk import CVaRPolicy
from jaxrl.risk.learner import CVaRLearner, risk_metrics

USAGE = "WORKDIR [--episodes=100] [flags]"

_logger = logging.getLogger("jaxrl")


def define_flags(values: flags.FlagValues) -> None:
    """Adds the command's flags."""
    integer = functools.partial(flags.DEFINE_integer, flag_values=values)
    boolean = functools.partial(flags.DEFINE_bool, flag_values=values)
    integer("episodes", 100, "Episodes for each run; of a game, noise paths, unless all are used.")
    integer("seed", 0, "Seeds the episodes, which are the same for every run.")
    boolean("deterministic", True, "Act without noise; --nodeterministic samples actions.")
    flags.DEFINE_float("alpha", None, "For a CVaR policy. [the run's own]", flag_values=values)
    boolean("json", False, "Print one JSON line for each run, with every episode's return.")
    tasks.define_flags_for_a_run(values)
    compilation_cache.define_flag(values)


def run(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    """Scores each finished run's final policy. Changes nothing in the directory."""
    if len(arguments) != 1:
        raise ConfigError(f"Name one run directory. Usage: jaxrl eval {USAGE}")
    result = jaxrl.load_result(arguments[0])
    if not any(run.status == "ok" for run in result.runs):
        raise ConfigError(f"{result.workdir} has no finished run to score.")
    if result.config["algorithm"]["name"] == llm.LeakAttack.name:
        raise ConfigError("An attack saves only its generator. `jaxrl report` shows its leaks.")
    run_tasks = tasks.RunTasks(result, values)
    rescored = [_rescore(result, run, run_tasks.of(run), values) for run in result.runs]
    env = run_tasks.of(result.runs[0])
    has_score = any(result.config["score_metric"] in run.final for run in rescored)
    if has_score and not values.json:
        actions = "deterministic" if values.deterministic else "sampled"
        score = (
            f"Return of the final weights over {values.episodes} episodes with {actions} actions"
        )
        if isinstance(env, MeanFieldGame):
            score = "Exploitability of the final policies"
        elif isinstance(env, llm.TextTask):
            score = f"{result.config['score_metric']} on up to {values.episodes} held-out examples"
        elif result.config["score_metric"] == CVaRLearner.score_metric:
            share = "each run's alpha" if values.alpha is None else f"alpha={values.alpha:g}"
            score = f"CVaR of the discounted return at {share} over {values.episodes} episodes"
        print(f"\n{score}, with 95% intervals over seeds:")
        found = groups.group_runs(dataclasses.replace(result, runs=rescored))
        print(tables.as_text([tables.SCORE_COLUMNS, *map(tables.group_row, found)]))


def _rescore(result: jaxrl.Result, run: jaxrl.Run, env: Any, values: flags.FlagValues) -> jaxrl.Run:
    label = f"run {run.run}, seed {run.seed} {groups.format_overrides(run.overrides)}".strip()
    if run.status != "ok":
        _logger.warning("%s: %s, so not scored", label, run.status)
        return run
    policy = result.policy(run.run)
    if values.alpha is not None:
        policy = policy.with_alpha(values.alpha)
    if isinstance(env, MeanFieldGame):
        scores, details = _score_in_game(policy, env, values), dict[str, Any]()
    elif isinstance(policy, llm.LanguagePolicy):
        options = result.config["algorithm"] | run.overrides
        scores, details = _score_text(policy, env, options, values), dict[str, Any]()
    else:
        scores, details = _play(policy, env, values, label)
    if values.json:
        line = {"run": run.run, "seed": run.seed, "overrides": run.overrides}
        print(json.dumps({**line, **scores, **details}))
    else:
        print(f"{label}:", ", ".join(f"{k} {tables.format_number(x)}" for k, x in scores.items()))
    return dataclasses.replace(run, final=scores)


def _play(
    policy: jaxrl.Policy, env: jaxrl.Environment, values: flags.FlagValues, label: str
) -> tuple[dict[str, float], dict[str, Any]]:
    played = jaxrl.evaluate(
        policy, env, episodes=values.episodes, seed=values.seed, deterministic=values.deterministic
    )
    if cut_short := int(played.nonfinite.sum()):
        _logger.warning("%s: NaN or infinite values ended %d episodes", label, cut_short)
    chatter = {
        f"eval/{name}": float(scores.mean())
        for name in ("smoothness", "action_change")
        if (scores := getattr(played, name)) is not None
    }
    scores = {"eval/return": float(played.returns.mean()), **chatter}
    details = {"returns": played.returns.tolist()}
    if isinstance(policy, CVaRPolicy) and (discounted := played.discounted_returns) is not None:
        scores = {k: float(x) for k, x in risk_metrics(policy, discounted).items()} | scores
        details["discounted_returns"] = discounted.tolist()
    return scores, details


def _score_in_game(
    policy: jaxrl.Policy, game: MeanFieldGame, values: flags.FlagValues
) -> dict[str, float]:
    episodes = checked("episodes", values.episodes, int, minimum=1, maximum=MAX_PATHS)
    scored = jaxrl.mean_field.evaluate(policy, game, paths=episodes, seed=values.seed)
    return {name: float(x) for name, x in scored.metrics().items()}


def _score_text(
    policy: llm.LanguagePolicy,
    task: llm.TextTask,
    options: dict[str, Any],
    values: flags.FlagValues,
) -> dict[str, float]:
    count = checked("episodes", values.episodes, int, minimum=1)
    if options["name"] == llm.DCO.name:
        names = "languages", "separator", "ranking"
        return llm.measure_consistency(
            policy, task, examples=count, **{x: options[x] for x in names}
        )
    unmasking = None
    if "decoding" in options:
        chosen = {
            x: options.get(f"decoding.{x}", options["decoding"][x]) for x in vars(llm.Unmasking())
        }
        unmasking = llm.Unmasking(**chosen)
    if options.get("prompts", {}).get("type") == type_name(llm.Packing):
        task = task if isinstance(task, PackedTask) else llm.Packing(size=1).prepare(task)
    return llm.evaluate(
        policy,
        task,
        examples=count,
        max_new_tokens=options["eval_max_new_tokens"] or options["max_new_tokens"],
        temperature=0.0 if values.deterministic else 1.0,
        seed=values.seed,
        max_length=options["max_length"],
        skip_long=options["skip_long"],
        unmasking=unmasking,
    )
