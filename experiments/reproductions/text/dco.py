"""`jaxrl reproduce dco`: two invented languages that know different shares of the same facts."""

from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

from jaxrl import envs, llm
from jaxrl.core.metrics import as_tallies, to_numbers
from jaxrl.experiments.arms import Arm
from jaxrl.experiments.benchmarks import markdown_table
from jaxrl.experiments.reproductions import Options
from jaxrl.experiments.reproductions.text import summaries
from jaxrl.experiments.reproductions.text.study import Study, course
from jaxrl.llm.methods.dco import consistency
from jaxrl.reporting.tables import format_number

_STEPS = 96_000
_SCHEDULE: dict[str, Any] = {"batch_size": 64, "learning_rate": 1e-3, "decay_steps": _STEPS}
_COLUMNS = {
    "RankC": "rankc",
    "Accuracy, first": "accuracy_first",
    "Accuracy, second": "accuracy_second",
}


def _arm(label: str, algorithm: Any, teaches: str = "questions") -> Arm:
    sizes: dict[str, Any] = {"steps": _STEPS, "num_seeds": 3, "evaluations": 6}
    return Arm(
        task="Facts", label=label, algorithm=algorithm, task_options={"teaches": teaches}, **sizes
    )


STUDY = Study(
    start=course("Facts", 3000, {"teaches": "known"}, decay_steps=3300 * 64),
    compared=[
        *(_arm(f"DCO, g={g:g}", llm.DCO(direction=g, **_SCHEDULE)) for g in (1, 0.1, 10)),
        _arm("SFT on the candidates", llm.SFT(**_SCHEDULE), "candidates"),
        _arm("DPO with labels", llm.DPO(**_SCHEDULE), "pairs"),
    ],
    metric="eval/rankc",
    series=("eval/trained_rankc", "loss"),
)
arms, tasks = STUDY.arms, STUDY.tasks


def measure(options: Options) -> dict[str, Any]:
    """With the product of experts that g=1 aims at."""
    task = envs.make("Facts")
    results = STUDY.measure(options, examine=lambda x: llm.measure_consistency(x, task))
    dco = llm.DCO(model=STUDY.starting_model(options))
    questions = dco.questions(dco.corpus(task))
    chosen = np.arange(questions.train_size)
    sums = consistency.candidate_scores(llm.load_model(str(dco.model)), questions, chosen)[0]
    product = jax.nn.log_softmax(sums + sums[:, ::-1])
    answers, languages = questions.answers[questions.forms[chosen]], tuple(questions.languages)
    target = consistency.measure(product, product, answers, languages)
    return results | {"product": to_numbers(as_tallies(target))}


def tables(results: dict[str, Any]) -> str:
    """The questions that training saw, and the rest."""
    trained, held_out = (
        {title: summaries.examined(f"eval/{prefix}{x}") for title, x in _COLUMNS.items()}
        for prefix in ("trained_", "")
    )
    trained["Candidates' probability"] = summaries.examined("eval/trained_candidate_mass")
    product = (format_number(100 * results["product"][x]) for x in _COLUMNS.values())
    target = markdown_table([["The product at g=1", *product, "-"]]).splitlines()[0]
    parts = [
        summaries.heading(results, f"{results['arms'][0]['steps']:,} examples"),
        summaries.examined_table(results, trained, "Trained questions, %") + f"\n{target}",
        summaries.examined_table(results, held_out, "Held-out questions, %"),
    ]
    return "\n\n".join(parts)


def figure(results: dict[str, Any]) -> Figure:
    """Of DCO's arms."""
    made, panels = summaries.panels(2)
    chosen = [arm for arm in results["arms"] if arm["algorithm"]["name"] == "dco"]
    for axes, series, kind in zip(
        panels, ("eval/trained_rankc", "returns"), ("trained", "held-out"), strict=True
    ):
        summaries.draw(axes, chosen, series, xlabel="questions drawn", ylabel=f"{kind} RankC")
    return made
