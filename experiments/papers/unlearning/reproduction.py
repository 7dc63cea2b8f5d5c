"""`jaxrl reproduce unlearning`: four ways to forget, each attacked by a generator trained anew."""

import math
from typing import Any

from jaxrl import llm
from jaxrl.core import override
from jaxrl.experiments.comparison import scores, summaries
from jaxrl.experiments.comparison.conditions import Condition, Options, compare
from jaxrl.experiments.comparison.study import POSITIONAL, Study, at_scale, course, trained_models
from jaxrl.experiments.comparison.training import train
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


def _denoiser(teaches: str) -> Condition:
    options = {"architecture": POSITIONAL, "max_new_tokens": 4, "decay_steps": 2700 * 64}
    return course("People", 2500, {"teaches": teaches}, llm.Denoising, **options)


_NEVER_TAUGHT = _denoiser("retained").replace(label="Never taught")
_WRITER = course("People", 500, {"teaches": "contexts"}, max_new_tokens=8).replace(
    label="Generator"
)
_ATTACK = llm.LeakAttack(generator=_GENERATOR, learning_rate=_ITS_RATE)

STUDY = Study(
    start=_denoiser("all"),
    compared=compare("People", _METHODS, 400, 3, evaluations=4),
    metric="eval/leak_bare",
    series=("eval/retain_accuracy",),
    side_by_side=True,
)
conditions = STUDY.conditions
figure = summaries.curves(
    {"returns": "bare leak rate", "eval/retain_accuracy": "retained"}, against=["questions drawn"]
)


def measure(options: Options) -> dict[str, Any]:
    """Every final model is attacked, and so are the start and one that never saw the facts."""
    _, floor, writer = trained_models([STUDY.start, _NEVER_TAUGHT, _WRITER], options)

    def with_the_writer(algorithm: Any) -> Any:
        has_one = getattr(algorithm, "num_contexts", 0)
        return override(algorithm, {"generator.model": writer}) if has_one else algorithm

    def attack(label: str, model: Any) -> dict[str, float]:
        attacker = {f"Attack on {label}": with_the_writer(_ATTACK).replace(model=str(model))}
        (condition,) = compare("People", attacker, 96, 1, evaluations=1)
        final = train([at_scale(condition, options.scale)], options)[0][1].runs[0].final
        return {name: final[name] for name in _COLUMNS.values() if name in final}

    results = STUDY.measure(options, with_the_writer)
    for condition, stored in zip(conditions(options.scale), results["conditions"], strict=True):
        for seed in scores.finished_seeds(stored):
            model = model_path(condition.directory(options.workdir), seed["seed"])
            seed["examined"] = attack(f"{condition.label} {seed['seed']}", model)
    results["start"]["seeds"][0]["examined"] = attack("the start", STUDY.starting_model(options))
    return results | {"floor": attack("the floor", floor)}


def tables(results: dict[str, Any]) -> str:
    """Means over the decoding settings, and the worst of all settings and attacks."""
    columns = {title: _percent(name) for title, name in _COLUMNS.items()}
    floor = {"label": "Never taught", "seeds": [{"status": "ok", "examined": results["floor"]}]}
    shown = results | {"conditions": [*results["conditions"], floor]}
    table = summaries.examined_table(shown, columns)
    return summaries.report(results, table, budget="{steps:,} questions")


def _percent(metric: str) -> summaries.Pick:
    """An attack that wrote no usable context has no rate."""
    return lambda seed: 100 * seed["examined"].get(metric, math.nan)
