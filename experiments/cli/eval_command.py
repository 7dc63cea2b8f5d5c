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
from jaxrl import llm
from jaxrl.control.pixels.encoder import PixelPolicy
from jaxrl.core.config import checked
from jaxrl.core.errors import ConfigError
from jaxrl.core.record import type_name
from jaxrl.core.score_ranges import stated_range, worst_of
from jaxrl.experiments.cli import compilation_cache, tasks
from jaxrl.llm.methods import tms
from jaxrl.llm.tasks.packs import PackedTask
from jaxrl.mean_field import MeanFieldGame
from jaxrl.mean_field.scoring import MAX_PATHS
from jaxrl.reporting import groups, tables
from jaxrl.reporting.seeds import FAILED_EPISODES
from jaxrl.reporting.settings import format_overrides
from jaxrl.risk import CVaRPolicy
from jaxrl.risk.learner import CVaRLearner, least_episodes, risk_metrics
from jaxrl.rl.evaluation import MAX_EPISODES

USAGE = "WORKDIR [--episodes=100] [flags]"

_EPISODES = 100
_MEANS = {"eval/return", "eval/reward"}
_logger = logging.getLogger("jaxrl")


def define_flags(values: flags.FlagValues) -> None:
    """Adds the command's flags."""
    integer = functools.partial(flags.DEFINE_integer, flag_values=values)
    boolean = functools.partial(flags.DEFINE_bool, flag_values=values)
    integer(
        "episodes", _EPISODES, "Episodes for each run; of a game, noise paths, unless all are used."
    )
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
    env, episodes = run_tasks.of(result.runs[0]), _episodes(result, values)
    # The range is that of the tasks that are played, which flags may have changed.
    ranges = {getattr(run_tasks.of(run), "score_range", None) for run in result.runs}
    own = {"env": env.describe(), "score_range": ranges.pop() if len(ranges) == 1 else None}
    played = dataclasses.replace(result, config=result.config | own, metrics=[])
    rescored = [_rescore(played, run, run_tasks.of(run), episodes, values) for run in result.runs]
    found = groups.group_runs(dataclasses.replace(played, runs=rescored))
    if not values.json and not any(group.having("unscored") for group in found):
        print(f"\n{_heading(result, env, episodes, values)}, with 95% intervals over seeds:")
        print(tables.scores_as_text(found))


def _episodes(result: jaxrl.Result, values: flags.FlagValues) -> int:
    """The worst of a few episodes is better than a CVaR, so by default the tail holds enough."""
    if values["episodes"].present or result.config["score_metric"] != CVaRLearner.score_metric:
        return int(values.episodes)
    alphas = [(result.config["algorithm"] | run.overrides)["alpha"] for run in result.runs]
    alpha = checked("alpha", min(alphas) if values.alpha is None else values.alpha, float, above=0)
    return min(max(_EPISODES, least_episodes(alpha)), MAX_EPISODES)


def _heading(result: jaxrl.Result, env: Any, episodes: int, values: flags.FlagValues) -> str:
    if isinstance(env, MeanFieldGame):
        return "Exploitability of the final policies"
    if isinstance(env, llm.TextTask):
        return f"{result.config['score_metric']} on up to {episodes} held-out examples"
    if result.config["score_metric"] == CVaRLearner.score_metric:
        share = "each run's alpha" if values.alpha is None else f"alpha={values.alpha:g}"
        return f"CVaR of the discounted return at {share} over {episodes} episodes"
    actions = "deterministic" if values.deterministic else "sampled"
    return f"Return of the final weights over {episodes} episodes with {actions} actions"


def _rescore(
    result: jaxrl.Result, run: jaxrl.Run, env: Any, episodes: int, values: flags.FlagValues
) -> jaxrl.Run:
    label = f"run {run.run}, seed {run.seed} {format_overrides(run.overrides)}".strip()
    scores, details = dict[str, Any](), dict[str, Any]()
    if run.status == "unfinished":
        _logger.warning("%s: unfinished, so not scored", label)
        return run
    if run.status == "ok":
        scores, details = _score(result, run, env, episodes, values)
        # As at the end of training: most episodes were cut short, or failures left no mean.
        failed = scores.get(FAILED_EPISODES, 0)
        if (details and 2 * failed > episodes) or (failed and not scores.keys() & _MEANS):
            run = dataclasses.replace(run, status="diverged")
    if run.status == "diverged":
        config, metric = result.config, result.config["score_metric"]
        scores[metric] = worst_of(
            stated_range(config, metric), config.get("minimizes_score", False)
        )
        label += ", diverged"
    if values.json:
        line = {"run": run.run, "seed": run.seed, "overrides": run.overrides, "status": run.status}
        numbers = {name: x if math.isfinite(x) else None for name, x in scores.items()}
        print(json.dumps({**line, **numbers, **details}))
    else:
        print(f"{label}:", ", ".join(f"{k} {tables.format_number(x)}" for k, x in scores.items()))
    return dataclasses.replace(run, final=scores if run.status == "ok" else {})


def _score(
    result: jaxrl.Result, run: jaxrl.Run, env: Any, episodes: int, values: flags.FlagValues
) -> tuple[dict[str, float], dict[str, Any]]:
    """A run's metrics, and the lists by episode that a control task has."""
    policy = result.policy(run.run)
    if values.alpha is not None:
        policy = policy.with_alpha(values.alpha)
    if values.set and isinstance(policy, PixelPolicy):  # Only `--set` can change the camera.
        policy = policy.for_any_camera()
    if isinstance(env, MeanFieldGame):
        return _score_in_game(policy, env, values), {}
    if isinstance(policy, llm.LanguagePolicy):
        return _score_text(policy, env, result.config["algorithm"] | run.overrides, values), {}
    return _play(policy, env, episodes, values)


def _play(
    policy: jaxrl.Policy, env: jaxrl.Environment, episodes: int, values: flags.FlagValues
) -> tuple[dict[str, float], dict[str, Any]]:
    played = jaxrl.evaluate(
        policy, env, episodes=episodes, seed=values.seed, deterministic=values.deterministic
    )
    chatter = {
        f"eval/{name}": float(scores.mean())
        for name in ("smoothness", "action_change")
        if (scores := getattr(played, name)) is not None
    }
    scores = {"eval/return": float(played.returns.mean()), **chatter}
    if failed := int(played.nonfinite.sum()):
        scores[FAILED_EPISODES] = failed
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
    if options["name"] == tms.TMS.name:
        task = tms.roles(task)[0]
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
