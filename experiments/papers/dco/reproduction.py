"""`jaxrl reproduce dco`: two invented languages that know different shares of the same facts."""

from typing import Any

import jax
import numpy as np

from jaxrl import envs, llm
from jaxrl.core.metrics import as_tallies, to_numbers
from jaxrl.experiments.comparison import summaries
from jaxrl.experiments.comparison.conditions import Condition, Options, compare
from jaxrl.experiments.comparison.study import Study, course
from jaxrl.experiments.comparison.tables import markdown_table
from jaxrl.llm.methods.dco import consistency
from jaxrl.reporting.tables import format_number

_STEPS = 96_000
_SCHEDULE: dict[str, Any] = {"batch_size": 64, "learning_rate": 1e-3, "decay_steps": _STEPS}
_COLUMNS = {
    "RankC": "rankc",
    "Accuracy, first": "accuracy_first",
    "Accuracy, second": "accuracy_second",
}
_HELD_OUT = {title: f"eval/{name}" for title, name in _COLUMNS.items()}
_TRAINED = {title: f"eval/trained_{name}" for title, name in _COLUMNS.items()}
_TRAINED["Candidates' probability"] = "eval/trained_candidate_mass"


def _condition(label: str, algorithm: Any, teaches: str = "questions") -> Condition:
    options = {"teaches": teaches}
    return compare("Facts", {label: algorithm}, _STEPS, 3, evaluations=6, task_options=options)[0]


STUDY = Study(
    start=course("Facts", 3000, {"teaches": "known"}, decay_steps=3300 * 64),
    compared=[
        *(_condition(f"DCO, g={g:g}", llm.DCO(direction=g, **_SCHEDULE)) for g in (1, 0.1, 10)),
        _condition("SFT on the candidates", llm.SFT(**_SCHEDULE), "candidates"),
        _condition("DPO with labels", llm.DPO(**_SCHEDULE), "pairs"),
    ],
    metric="eval/rankc",
    series=("eval/trained_rankc",),
)
conditions = STUDY.conditions
figure = summaries.curves(
    {"eval/trained_rankc": "trained RankC", "returns": "held-out RankC"},
    against=["questions drawn"],
    groups=[{"name": "dco"}],
)


def measure(options: Options) -> dict[str, Any]:
    """With the product of experts that g=1 aims at."""
    task = envs.make("Facts")

    def examine(policy: llm.LanguagePolicy) -> dict[str, float]:
        found = llm.measure_consistency(policy, task)
        return {name: found[name] for name in (*_TRAINED.values(), *_HELD_OUT.values())}

    results = STUDY.measure(options, examine=examine)
    dco = llm.DCO(model=STUDY.starting_model(options))
    questions = dco.questions(dco.dataset(task))
    chosen = np.arange(questions.train_size)
    sums = consistency.candidate_scores(llm.load_model(str(dco.model)), questions, chosen)[0]
    product = jax.nn.log_softmax(sums + sums[:, ::-1])
    answers, languages = questions.answers[questions.forms[chosen]], tuple(questions.languages)
    target = consistency.measure(product, product, answers, languages)
    return results | {"product": to_numbers(as_tallies(target))}


def tables(results: dict[str, Any]) -> str:
    """The questions that training saw, and the rest."""

    def table(names: dict[str, str], kind: str) -> str:
        columns = {title: summaries.examined(name) for title, name in names.items()}
        return summaries.examined_table(results, columns, f"{kind} questions, %")

    trained, held_out = table(_TRAINED, "Trained"), table(_HELD_OUT, "Held-out")
    product = (format_number(100 * results["product"][x]) for x in _COLUMNS.values())
    target = markdown_table([["The product at g=1", *product, "-"]]).splitlines()[0]
    return summaries.report(results, f"{trained}\n{target}", held_out, budget="{steps:,} examples")
