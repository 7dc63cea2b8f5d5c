"""`jaxrl reproduce v0`: predictions for unseen policies and prompts, and what allocating gains."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxrl import envs, llm
from jaxrl.experiments.comparison import cells, summaries
from jaxrl.experiments.comparison.conditions import Options, compare
from jaxrl.experiments.comparison.study import Study, at_scale, course
from jaxrl.experiments.comparison.tables import markdown_table
from jaxrl.experiments.comparison.training import train
from jaxrl.llm.methods.v0.value_model import encode_texts

# Of sums, sorting and reversal. The policies that V0 is tested on have mixes of their own.
_FITTED, _UNSEEN = ((8, 1, 1), (1, 8, 1), (1, 1, 8)), ((6, 6, 1), (1, 6, 6), (6, 1, 6))
_TASK: dict[str, Any] = {"levels": (1, 2, 3)}
_PROMPTS, _NEIGHBOURS = 512, 16
_GRPO = llm.GRPO(batch_size=16)
_METHODS = {
    "V0": _GRPO.replace(scheduler=llm.Allocation()),
    "Moving average": _GRPO.replace(scheduler=llm.Allocation(predictor="average")),
    "Uniform": _GRPO,
}
_STEPS, _POOL = 128 * _GRPO.steps_per_iteration, _TASK | {"train_size": _PROMPTS}

Record = dict[str, float]
Predictor = Callable[[list[str], Record], Any]

STUDY = Study(
    start=course("Medley", 300, _TASK),
    compared=compare("Medley", _METHODS, _STEPS, 3, evaluations=8, task_options=_POOL),
    series=("train/equal_rewards",),
)
conditions = STUDY.conditions
figure = summaries.curves({"returns": "held-out accuracy"})


def measure(options: Options) -> dict[str, Any]:
    """Fits V0 once for each seed. The first fit allocates."""
    encoder, is_smoke = STUDY.starting_model(options), options.scale == "smoke"
    task = envs.make("Medley", **_TASK, train_size=_PROMPTS, held_out_size=_PROMPTS)
    fitted = [llm.track_record(x, task) for x in _policies(_FITTED, options)]
    unseen = [llm.track_record(x, task, held_out=True) for x in _policies(_UNSEEN, options)]
    if is_smoke:  # Its policies solve nothing, so let the length of a prompt decide.
        fitted, unseen = ([{x: len(x) % 2.0 for x in one[0]}] for one in (fitted, unseen))
    fit = functools.partial(llm.ValueModel.fit, encoder, fitted, learning_rate=2e-3)
    models = [
        fit(seed=seed, updates=2 if is_smoke else 300) for seed in range(2 if is_smoke else 3)
    ]
    models[0].save(path := options.workdir / "value_model.npz")

    def with_the_fit(grpo: Any) -> Any:
        is_v0 = grpo.scheduler == llm.Allocation()
        return grpo.replace(scheduler=llm.Allocation(value_model=str(path))) if is_v0 else grpo

    predictions = [_scores(seed, model, fitted, unseen) for seed, model in enumerate(models)]
    return STUDY.measure(options, with_the_fit) | {"predictions": predictions}


def area_under_curve(predicted: Any, outcomes: Any) -> float:
    """The chance that a solved prompt is ranked above an unsolved one."""
    predicted, is_solved = np.asarray(predicted), np.asarray(outcomes) >= 0.5
    return float(np.heaviside(predicted[is_solved, None] - predicted[~is_solved], 0.5).mean())


def tables(results: dict[str, Any]) -> str:
    """The predictors, and then GRPO."""
    predictors = [["Unseen policies and prompts", "AUC within a context", "Brier score"]]
    for name in results["predictions"][0]:
        by_score = np.transpose([seed[name] for seed in results["predictions"]])
        predictors.append([name, *map(cells.estimate, by_score)])
    columns = {
        "Held-out accuracy, %": summaries.last("returns"),
        "Groups that teach, %": summaries.teaching_groups,
    }
    start = [summaries.first("returns")]
    table = summaries.table(results["conditions"], columns, start, "Allocation")
    return f"{markdown_table(predictors)}\n\n{summaries.report(results, table)}"


def _policies(mixes: Sequence[tuple[int, ...]], options: Options) -> list[Any]:
    """Two seeds of each."""
    courses = [
        course("Medley", 200, _TASK | {"shares": mix}).replace(label=f"Mix {mix}", num_seeds=2)
        for mix in mixes[: 1 if options.scale == "smoke" else None]
    ]
    trained = train(
        [at_scale(condition, options.scale) for condition in courses], options, side_by_side=False
    )
    return [result.policy(run) for _, result in trained for run in range(2)]


def _scores(
    seed: int, model: llm.ValueModel, fitted: list[Record], unseen: list[Record]
) -> dict[str, list[float]]:
    """Half of each unseen policy's prompts are its context, and the others are predicted."""

    def nearest(prompts: list[str], context: Record) -> Any:
        encoded = encode_texts(model.encoder, model.chat, [*prompts, *context])
        pooled = np.mean(encoded.states, 1, where=np.asarray(encoded.mask)[..., None])
        ours, theirs = np.split(np.asarray(pooled), [len(prompts)])
        closest = np.linalg.norm(ours[:, None] - theirs, axis=-1).argsort(1)[:, :_NEIGHBOURS]
        return np.array([*context.values()])[closest].mean(1)

    usual = {prompt: float(np.mean([one[prompt] for one in fitted])) for prompt in fitted[0]}
    predictors: dict[str, Predictor] = {
        "V0": model.predict,
        "Nearest neighbours": nearest,
        "Without the context": lambda prompts, _: model.predict(prompts, usual),
        "The context's mean": lambda prompts, x: np.full(len(prompts), np.mean([*x.values()])),
    }
    found, rng = {name: [] for name in predictors}, np.random.default_rng(seed)  # type: ignore[var-annotated]
    for record in unseen:
        shown, asked = (x.tolist() for x in np.array_split(rng.permutation([*record]), 2))
        outcomes = np.array([record[prompt] for prompt in asked])
        for name, predict in predictors.items() if 0 < (outcomes >= 0.5).mean() < 1 else ():
            chances = predict(asked, {prompt: record[prompt] for prompt in shown})
            found[name].append(
                [area_under_curve(chances, outcomes), np.mean((chances - outcomes) ** 2)]
            )
    return {name: np.mean(pairs, 0).round(5).tolist() for name, pairs in found.items()}
