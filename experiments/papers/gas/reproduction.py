"""`jaxrl reproduce gas`: synchronous and asynchronous training on one virtual clock."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl import envs, llm
from jaxrl.experiments.comparison import cells, summaries
from jaxrl.experiments.comparison.conditions import Condition, Options, compare
from jaxrl.experiments.comparison.study import Study, course
from jaxrl.experiments.comparison.tables import markdown_table
from jaxrl.llm.training import updates

_TASK: dict[str, Any] = {"levels": (3, 4, 5, 6, 7)}
_LAGS, _PROMPTS_IN_A_GRADIENT = (0, 2, 8), 128
_BANDIT = {"prompts": llm.Curriculum()}
_TIME = summaries.Cost.by_iteration("virtual time", "time")


def _condition(label: str, budgets: llm.Budgets, **parts: Any) -> Condition:
    grpo = llm.GRPO(scheduler=llm.Asynchronous(budgets=budgets, workers=4), batch_size=4, **parts)
    steps = 320 * grpo.steps_per_iteration
    return compare("Sorting", {label: grpo}, steps, 3, evaluations=16, task_options=_TASK)[0]


STUDY = Study(
    start=course("Sorting", 180, _TASK),
    compared=[
        _condition("GAS", llm.Budgets(), **_BANDIT),
        _condition("Synchronous", llm.Budgets(base=0)),
        _condition("Synchronous, with the bandit", llm.Budgets(base=0), **_BANDIT),
        _condition(
            "One budget for all, with the bandit", llm.Budgets(base=3, decay=0, slack=1), **_BANDIT
        ),
    ],
    series=("time", "staleness", "level"),
)
conditions = STUDY.conditions
figure = summaries.curves({"returns": "held-out accuracy"}, against=[_TIME, "replies drawn"])


def measure(options: Options) -> dict[str, Any]:
    """The conditions, and how well stale gradients agree with fresh ones."""
    results, condition = STUDY.measure(options), conditions(options.scale)[0]
    task = envs.make("Sorting", **condition.task_options)
    grpo = llm.GRPO(model=STUDY.starting_model(options), batch_size=4)
    seeds = [gradient_cosines(jax.random.key(x), grpo, task) for x in range(condition.num_seeds)]
    return results | {"cosines": np.round(seeds, 4).tolist()}


def gradient_cosines(key: jax.Array, grpo: llm.GRPO, task: llm.TextTask) -> np.ndarray:
    """[levels, lags]. Every gradient is at the newest weights, on the same prompts."""
    dataset, state, lagging = grpo.dataset(task), grpo.init(key, task), list[Any]()
    step = jax.jit(lambda key, state: grpo.step(key, task, state, jnp.int32(0))[0])
    for iteration in range(max(_LAGS) + 1):
        lagging.insert(0, state := step(jax.random.fold_in(key, iteration), state))
    options = updates.UpdateOptions(
        loss=grpo.loss,
        sampling=grpo.sampling,
        length_limit=dataset.max_new_tokens,
        rows_at_once=_PROMPTS_IN_A_GRADIENT * grpo.group_size,
    )

    @jax.jit
    def direction(key: jax.Array, sampler: Any, learner: Any, ids: jax.Array) -> jax.Array:
        rows = grpo.step_context(task, sampler, 0).play(key, dataset.prompts(ids), grpo.group_size)
        rows, model = rows.replace(advantages=grpo.advantage(rows)), grpo.current_model(learner)
        leaves = jax.tree.leaves(updates.gradient(model.params, model, rows, options)[0])
        flat = jnp.hstack([x.ravel() for x in leaves])
        return jnp.asarray(flat / (jnp.linalg.norm(flat) + 1e-12))

    cosines = []
    for level in np.unique(dataset.levels):
        ids = np.resize(np.flatnonzero(dataset.levels == level), _PROMPTS_IN_A_GRADIENT)
        keys = jax.random.split(jax.random.fold_in(key, 1000 + level), 1 + len(_LAGS))
        pairs = zip(keys, (0, *_LAGS), strict=True)
        fresh, *others = (direction(one, lagging[lag], state, ids) for one, lag in pairs)
        cosines.append([float(fresh @ other) for other in others])
    return np.array(cosines)


def tables(results: dict[str, Any]) -> str:
    """At equal replies and at equal virtual time, and the cosines."""
    found, time = results["conditions"], _TIME.add_to(results["conditions"])
    columns = {
        "Held-out accuracy, %": summaries.last("returns"),
        f"At time {time:,.0f}": _TIME.at(time, "returns"),
        "Time of an update": summaries.average("time", 1),
        "Staleness": summaries.average("staleness", 1),
        "Numbers to sort": lambda seed: _TASK["levels"][0] + summaries.average("level", 1)(seed),
    }
    by_level = np.moveaxis(results["cosines"], 0, -1)
    cosines = [["Cosine with a fresh gradient", *(f"{lag} updates old" for lag in _LAGS)]]
    for count, by_lag in zip(_TASK["levels"], by_level, strict=True):
        cosines.append([f"{count} numbers", *map(cells.estimate, by_lag)])
    table = summaries.table(found, columns, [summaries.first("returns")])
    return summaries.report(results, table, markdown_table(cosines))
