"""Follows a page as a reader would, but with small budgets, and checks what comes out."""

import contextlib
import glob
import inspect
import math
import re
import shlex
import sys
import types
from pathlib import Path
from unittest import mock

import jax

import jaxrl
from jaxrl.core.config import list_options, override
from jaxrl.experiments import cli
from tests.helpers import run_python
from tests.promises.manual import expected
from tests.promises.manual.pages import jaxrl_commands

_ITERATIONS = _SEEDS = 2
_VIDEO = {"size": 64, "max_seconds": 0.2}
# The most that an option of this name may be, in any algorithm or component. None is more.
_LIMITS = {
    "batch_size": 4,
    "calibration_prompts": 2,
    "calibration_samples": 16,
    "context_length": 4,
    "eval_episodes": 2,
    "eval_examples": 4,
    "eval_samples": 4,
    "group_size": 4,
    "max_new_tokens": 16,
    "num_contexts": 2,
    "num_envs": 4,
    "num_epochs": 2,
    "num_minibatches": 2,
    "num_updates": 2,
    "refit_steps": 64,
    "replay_size": 512,
    "retain_size": 4,
    "round_prompts": 4,
    "unroll_length": 4,
    "updates": 2,
    "warmup_steps": 4,
}
_USUAL_IMPORTS = """
from pathlib import Path
import jax, jax.numpy as jnp, numpy as np
import jaxrl
from jaxrl import llm
key = jax.random.key(0)
"""
_NAMED_FILE = re.compile(r'"([\w/]+\.(?:csv|gif|html|mp4|npz|pdf|png|stablehlo))"')


def save_files(page):
    """The blocks that a page tells its reader to save, some of which follow their first use."""
    for name in {example.file for example in page} - {None}:
        blocks = [example.text for example in page if example.file == name]
        Path(name).write_text("\n\n".join(blocks), encoding="utf-8")


def follow(page):
    save_files(page)
    script = types.ModuleType("__main__")
    exec(_USUAL_IMPORTS, vars(script))
    usual = sys.modules["__main__"]
    sys.modules["__main__"] = script
    try:
        for place, example in enumerate(page):
            print(f"\n>>> {example.text}")
            _follow_example(example, vars(script), Path(f"block_{place}.py"))
    finally:
        sys.modules["__main__"] = usual


def _follow_example(example, variables, path):
    def call(function):
        known = variables | {"shell": _shell, "example": example}
        return function(*(known[name] for name in inspect.signature(function).parameters))

    checks = checks_of(example)
    with _budgets(is_cut=not checks):
        for text, prepare in expected.BEFORE.items():
            variables.update(call(prepare) or {} if text in example.text else {})
        if example.language == "bash":
            _shell(example.text)
        elif example.file and example.file.startswith("test_"):
            assert " passed" in run_python("-m", "pytest", example.file)
        else:
            path.write_text(example.text, encoding="utf-8")  # A run records its classes' source.
            exec(compile(example.text, path.resolve(), "exec"), variables)
            for name in _NAMED_FILE.findall(re.sub(r"#.*", "", example.text)):
                assert Path(name).stat().st_size
        for check in checks:
            call(check)


def checks_of(example):
    return [check for text, check in expected.AFTER.items() if text in example.text]


def is_known(example):
    """Whether `follow` can run it."""
    return example.language == "python" or bool(re.match(r"(python -m )?jaxrl\b", example.text))


def _shell(command):
    (words,) = jaxrl_commands(command)
    arguments = [x for word in words for x in (sorted(glob.glob(word)) if "*" in word else [word])]
    assert cli.run(arguments) == 0, command
    flags = dict(word.split("=", 1) for word in shlex.split(command) if "=" in word)
    if "--out" in flags:
        assert Path(flags["--out"]).stat().st_size
    if "--workdir" in flags:
        result = jaxrl.load_result(flags["--workdir"])
        _check_scores(result)
        assert all(Path(result.workdir, f"policies/run_{x.run}.npz").exists() for x in result.runs)


@contextlib.contextmanager
def _budgets(is_cut):
    """Every budget is cut here, since the commands call `jaxrl.train` and `jaxrl.play` too."""
    train, play = jaxrl.train, jaxrl.play

    def short_play(*arguments, **options):
        return play(*arguments, **options | _VIDEO)

    def checked_train(algorithm, problem, **options):
        if is_cut:
            algorithm, options = _cut(algorithm, options)
        _check_scores(result := train(algorithm, problem, **options))
        return result

    # What is cut spends its time compiling.
    jax.config.update("jax_disable_most_optimizations", is_cut)
    try:
        with mock.patch.multiple(jaxrl, train=checked_train, play=short_play):
            yield
    finally:
        jax.config.update("jax_disable_most_optimizations", False)


def _cut(algorithm, options):
    limits = ((x, _LIMITS.get(x.name.rpartition(".")[2])) for x in list_options(algorithm))
    smaller = {x.name: most for x, most in limits if most and (x.value is None or x.value > most)}
    seeds = list(options.get("seeds", [0]))[:_SEEDS]
    budget = {"steps": None, "iterations": _ITERATIONS, "eval_every": _ITERATIONS, "seeds": seeds}
    return override(algorithm, smaller), options | budget


def _check_scores(result):
    for run in result.runs:
        assert run.status == "ok" and run.steps > 0, run
        assert math.isfinite(run.final[result.config["score_metric"]]), run
