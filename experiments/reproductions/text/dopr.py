"""`jaxrl reproduce dopr`: one chosen prompt a step, against all and against a random one."""

from typing import Any

from matplotlib.figure import Figure

from jaxrl import llm
from jaxrl.experiments.arms import Arm
from jaxrl.experiments.reproductions.text import summaries
from jaxrl.experiments.reproductions.text.study import Study, course

_LEVELS = {"levels": (3, 4, 5, 6, 7)}
_METHODS = {
    "DoPR": llm.GRPO(batch_size=16, group_size=16, scheduler=llm.DoPR()),
    "One random prompt": llm.GRPO(batch_size=1, group_size=16),
    "GRPO": llm.GRPO(batch_size=16, group_size=16),
}
_RATES, _STEPS_OF_GRPO = (3e-5, 1e-4), 48

STUDY = Study(
    start=course("Sorting", 180, _LEVELS),
    compared=[
        Arm(
            task="Sorting",
            label=f"{label}, rate {rate:g}",
            algorithm=grpo.replace(learning_rate=rate),
            task_options=_LEVELS | {"train_size": 256, "data_seed": 1},
            steps=_STEPS_OF_GRPO * 256,
            num_seeds=5,
            evaluations=8,
        )
        for rate in _RATES
        for label, grpo in _METHODS.items()
    ],
    series=("train/equal_rewards",),
)
arms, tasks, measure = STUDY.arms, STUDY.tasks, STUDY.measure


def tables(results: dict[str, Any]) -> str:
    """At equal replies, probes included, and at equal updates."""
    found = results["arms"]
    updates = summaries.add_cost(found, "updates", lambda arm, _: 1 / arm["steps_per_iteration"])
    columns = {
        "Held-out accuracy, %": summaries.last("returns"),
        f"After {updates:.0f} updates": summaries.at("returns", "updates", updates),
        "Groups that teach, %": lambda seed: 100 - summaries.average("train/equal_rewards")(seed),
    }
    table = summaries.table(found, columns, [summaries.first("returns")])
    return f"{summaries.heading(results)}\n\n{table}"


def figure(results: dict[str, Any]) -> Figure:
    """Accuracy against all replies drawn."""
    made, (axes,) = summaries.panels(1)
    summaries.draw(axes, results["arms"], "returns", ylabel="held-out accuracy")
    return made
