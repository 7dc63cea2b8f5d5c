"""A task's scores of rows by name: the reward, the accuracy, and the terms of the reward."""

import jax

from jaxrl.core import Mean
from jaxrl.llm.tasks.examples import Example
from jaxrl.llm.tasks.task import TextTask
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.rows import Rows, mean_of_all

_NOTE = "task/"
_mean_of_all = jax.jit(mean_of_all, static_argnums=2)


def named_scores(dataset: TokenizedDataset, rows: Rows) -> dict[str, jax.Array]:
    """[rows] under each name in the task's `worst_scores`. A function is called once for a row."""
    task, names = dataset.task, list(dataset.task.worst_scores)
    if not task.terms:
        return dict.fromkeys(names, dataset.score(rows))

    def in_order(completion: str, example: Example) -> list[float]:
        scores = task.scores(completion, example)
        return [scores[name] for name in names]

    return dict(zip(names, dataset.score_texts(in_order, rows, len(names)).T, strict=True))


def with_scores(dataset: TokenizedDataset, rows: Rows) -> Rows:
    """The rows with their rewards, and with the other scores in their notes."""
    scores = named_scores(dataset, rows)
    rewards = scores.pop("reward")
    notes = {_NOTE + name: values for name, values in scores.items()}
    return rows.replace(rewards=rewards, notes=rows.notes | notes)


def noted_means(task: TextTask, rows: Rows) -> dict[str, Mean]:
    """What training logs of those notes, if the rows have them."""
    return {
        f"train/{name}": _mean_of_all(rows.notes[_NOTE + name], rows.was_played, worst)
        for name, worst in task.worst_scores.items()
        if _NOTE + name in rows.notes
    }


def noted_term(rows: Rows, name: str) -> jax.Array:
    """[rows]: one term of the reward, with its weight."""
    return rows.notes[f"{_NOTE}reward/{name}"]
