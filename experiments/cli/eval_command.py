"""`jaxrl eval`."""

import dataclasses
import functools
import json
import logging
from collections.abc import Sequence
from typing import Any

from absl import flags

import jaxrl
from jaxrl import envs
from jaxrl.errors import ConfigError
from jaxrl.experiments.cli import compilation_cache
from jaxrl.reporting import groups, tables

USAGE = "WORKDIR [--episodes=100] [flags]"

_logger = logging.getLogger("jaxrl")


def define_flags(values: flags.FlagValues) -> None:
    """Adds the command's flags."""
    integer = functools.partial(flags.DEFINE_integer, flag_values=values)
    boolean = functools.partial(flags.DEFINE_bool, flag_values=values)
    integer("episodes", 100, "Episodes for each run.")
    integer("seed", 0, "Seeds the episodes, which are the same for every run.")
    boolean("deterministic", True, "Act without noise; --nodeterministic samples actions.")
    boolean("json", False, "Print one JSON line for each run, with every episode's return.")
    flags.DEFINE_string("physics", None, "The engine. [the run's own]", flag_values=values)
    compilation_cache.define_flag(values)


def run(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    """Scores each finished run's final policy. Changes nothing in the directory."""
    if len(arguments) != 1:
        raise ConfigError(f"Name one run directory. Usage: jaxrl eval {USAGE}")
    result = jaxrl.load_result(arguments[0])
    if not any(run.status == "ok" for run in result.runs):
        raise ConfigError(f"{result.workdir} has no finished run to score.")
    compilation_cache.enable(values.compilation_cache)
    env = _rebuild_env(result.config["env"], values.physics)
    rescored = [_rescore(result, run, env, values) for run in result.runs]
    if not values.json:
        actions = "deterministic" if values.deterministic else "sampled"
        print(
            f"\nReturn of the final weights over {values.episodes} episodes with {actions} "
            "actions, with 95% intervals over seeds:"
        )
        found = groups.group_runs(dataclasses.replace(result, runs=rescored))
        print(tables.as_text([tables.SCORE_COLUMNS, *map(tables.group_row, found)]))


def _rescore(
    result: jaxrl.Result, run: jaxrl.Run, env: jaxrl.Environment, values: flags.FlagValues
) -> jaxrl.Run:
    label = f"run {run.run}, seed {run.seed} {groups.format_overrides(run.overrides)}".strip()
    if run.status != "ok":
        _logger.warning("%s: %s, so not scored", label, run.status)
        return run
    played = jaxrl.evaluate(
        result.policy(run.run),
        env,
        episodes=values.episodes,
        seed=values.seed,
        deterministic=values.deterministic,
    )
    score, cut_short = float(played.returns.mean()), int(played.nonfinite.sum())
    if cut_short:
        _logger.warning("%s: NaN or infinite values ended %d episodes", label, cut_short)
    chatter = {
        f"eval/{name}": float(scores.mean())
        for name in ("smoothness", "action_change")
        if (scores := getattr(played, name)) is not None
    }
    if values.json:
        line = {"run": run.run, "seed": run.seed, "overrides": run.overrides, "eval/return": score}
        print(json.dumps({**line, **chatter, "returns": played.returns.tolist()}))
    else:
        shown = {"eval/return": score, **chatter}
        print(f"{label}:", ", ".join(f"{k} {tables.format_number(x)}" for k, x in shown.items()))
    return dataclasses.replace(run, final={"eval/return": score})


def _rebuild_env(recorded: dict[str, Any], physics: str | None) -> jaxrl.Environment:
    if recorded["name"] not in envs.names():
        raise ConfigError(
            f"This run's task, {recorded['name']!r}, is not built in. Score it from Python, with "
            "jaxrl.evaluate(jaxrl.load_result(workdir).policy(run), env)."
        )
    physics = physics or recorded.get("physics", "auto")
    env = envs.make(recorded["name"], physics=physics, **recorded.get("solver_changes", {}))
    current = env.describe()
    if changed := [name for name, value in recorded.items() if current.get(name) != value]:
        _logger.warning("The task's %s is not what the run trained on.", ", ".join(changed))
    return env
