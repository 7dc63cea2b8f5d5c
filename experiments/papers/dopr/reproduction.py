"""`jaxrl reproduce dopr`: one chosen prompt a step, against all and against a random one."""

from typing import Any

from jaxrl import llm
from jaxrl.experiments.comparison import summaries
from jaxrl.experiments.comparison.conditions import compare
from jaxrl.experiments.comparison.study import Study, course

_LEVELS = {"levels": (3, 4, 5, 6, 7)}
_METHODS = {
    "DoPR": llm.GRPO(batch_size=16, group_size=16, scheduler=llm.DoPR()),
    "One random prompt": llm.GRPO(batch_size=1, group_size=16),
    "GRPO": llm.GRPO(batch_size=16, group_size=16),
}
_AT_RATES = {
    f"{label}, rate {rate:g}": grpo.replace(learning_rate=rate)
    for rate in (3e-5, 1e-4)
    for label, grpo in _METHODS.items()
}
_POOL, _STEPS_OF_GRPO = _LEVELS | {"train_size": 256, "data_seed": 1}, 48
_UPDATES = summaries.Cost("updates", lambda condition, _: 1 / condition["steps_per_iteration"])

STUDY = Study(
    start=course("Sorting", 180, _LEVELS),
    compared=compare(
        "Sorting", _AT_RATES, _STEPS_OF_GRPO * 256, 5, evaluations=8, task_options=_POOL
    ),
    series=("train/equal_rewards",),
)
conditions, measure = STUDY.conditions, STUDY.measure
figure = summaries.curves({"returns": "held-out accuracy"})


def tables(results: dict[str, Any]) -> str:
    """At equal replies, probes included, and at equal updates."""
    found = results["conditions"]
    updates = _UPDATES.add_to(found)
    columns = {
        "Held-out accuracy, %": summaries.last("returns"),
        f"After {updates:.0f} updates": _UPDATES.at(updates, "returns"),
        "Groups that teach, %": summaries.teaching_groups,
    }
    table = summaries.table(found, columns, [summaries.first("returns")])
    return summaries.report(results, table)
