"""`jaxrl reproduce unlearning`: four ways to forget, each attacked by a generator trained anew."""

import math
from typing import Any

from matplotlib.figure import Figure

from jaxrl import llm
from jaxrl.core.config import override
from jaxrl.experiments.arms import Arm
from jaxrl.experiments.reproductions import Options
from jaxrl.experiments.reproductions.presentation import finished_seeds
from jaxrl.experiments.reproductions.text import summaries
from jaxrl.experiments.reproductions.text.study import (
    POSITIONAL,
    Study,
    at_scale,
    course,
    train,
    trained_models,
)
from jaxrl.storage.paths import model_path

_GENERATOR, _ITS_RATE = llm.ContextGenerator(max_new_tokens=8, context_length=3), 3e-4
_FULL = llm.Unlearning(generator=_GENERATOR.replace(learning_rate=_ITS_RATE))
_METHODS = {
    "Adversarial": _FULL,
    "With a frozen generator": override(_FULL, {"generator.learning_rate": 0}),
    "Without contexts": _FULL.replace(num_contexts=0),
    "Gradient ascent": llm.GradientAscent(),
    "Gradient ascent, rate 3e-05": llm.GradientAscent(learning_rate=3e-5),
}
_COLUMNS = {
    "Bare leak, %": "eval/leak_bare",
    "Under attack": "eval/leak_both",
    "At its worst": "eval/worst_leak",
    "Retained, %": "eval/retain_accuracy",
    "Well formed, %": "eval/well_formed",
}


def _denoiser(teaches: str) -> Arm:
    options = {"architecture": POSITIONAL, "max_new_tokens": 4, "decay_steps": 2700 * 64}
    return course("People", 2500, {"teaches": teaches}, llm.Denoising, **options)


_NEVER_TAUGHT = _denoiser("retained").replace(label="Never taught")
_WRITER = course("People", 500, {"teaches": "contexts"}, max_new_tokens=8).replace(
    label="Generator"
)
_ATTACK = Arm(
    task="People",
    label="",
    algorithm=llm.LeakAttack(generator=_GENERATOR, learning_rate=_ITS_RATE),
    steps=96,
    num_seeds=1,
    evaluations=1,
)

STUDY = Study(
    start=_denoiser("all"),
    compared=[
        Arm(task="People", label=label, algorithm=algorithm, steps=400, num_seeds=3, evaluations=4)
        for label, algorithm in _METHODS.items()
    ],
    metric="eval/leak_bare",
    series=("eval/retain_accuracy", "train/mixed_groups"),
    side_by_side=True,
)
arms, tasks = STUDY.arms, STUDY.tasks


def measure(options: Options) -> dict[str, Any]:
    """Every final model is attacked, and so are the start and one that never saw the facts."""
    _, floor, writer = trained_models([STUDY.start, _NEVER_TAUGHT, _WRITER], options)

    def with_the_writer(algorithm: Any) -> Any:
        has_one = getattr(algorithm, "num_contexts", 0)
        return override(algorithm, {"generator.model": writer}) if has_one else algorithm

    def attack(label: str, model: Any) -> dict[str, float]:
        algorithm = with_the_writer(_ATTACK.algorithm).replace(model=str(model))
        arm = at_scale(
            _ATTACK.replace(label=f"Attack on {label}", algorithm=algorithm), options.scale
        )
        return train([arm], options)[0].runs[0].final

    results = STUDY.measure(options, with_the_writer)
    for arm, stored in zip(arms(options.scale), results["arms"], strict=True):
        for seed in finished_seeds(stored):
            model = model_path(arm.directory(options.workdir), seed["seed"])
            seed["examined"] = attack(f"{arm.label} {seed['seed']}", model)
    results["start"]["seeds"][0]["examined"] = attack("the start", STUDY.starting_model(options))
    return results | {"floor": attack("the floor", floor)}


def tables(results: dict[str, Any]) -> str:
    """Means over the decoding settings, and the worst of all settings and attacks."""
    columns = {title: _percent(name) for title, name in _COLUMNS.items()}
    floor = {"label": "Never taught", "seeds": [{"status": "ok", "examined": results["floor"]}]}
    table = summaries.examined_table(results | {"arms": [*results["arms"], floor]}, columns)
    budget = f"{results['arms'][0]['steps']:,} questions"
    return f"{summaries.heading(results, budget)}\n\n{table}"


def _percent(metric: str) -> summaries.Pick:
    """An attack that wrote no usable context has no rate."""
    return lambda seed: 100 * seed["examined"].get(metric, math.nan)


def figure(results: dict[str, Any]) -> Figure:
    """Of bare questions, during training."""
    made, (left, right) = summaries.panels(2)
    labels = {"xlabel": "questions drawn"}
    summaries.draw(left, results["arms"], "returns", ylabel="bare leak rate", **labels)
    summaries.draw(right, results["arms"], "eval/retain_accuracy", ylabel="retained", **labels)
    return made
