"""`jaxrl bench gsm8k`: the rewards that GRPO gets on the training file, beside math-verify's."""

import re
import sys
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl import envs, llm
from jaxrl.core import JaxrlError
from jaxrl.experiments.benchmarks import Options, public_data
from jaxrl.experiments.comparison.tables import table_of
from jaxrl.llm.generation.text import texts_of
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.grpo import TaskReward

TASKS = ALLOWED_TASKS = ("GSM8K",)
_SEED, _ITERATIONS = 0, 3
_QUOTED = 200
_NOTES = re.compile(r"<<.*?>>|####.*")
"""A solution's notes for a calculator, and its final answer."""


class _RecordedReward(TaskReward):
    """The default reward, which also keeps each reply with its answer and what it earned."""

    seen: ClassVar[list[tuple[str, str, float]]] = []

    def __call__(self, key: jax.Array, dataset: TokenizedDataset, rows: llm.Rows) -> jax.Array:
        rewards = super().__call__(key, dataset, rows)
        answers = [str(dataset.examples[x].answer) for x in np.asarray(rows.ids)]
        replies = texts_of(dataset.tokenizer, rows.tokens, rows.mask)
        self.seen.extend(zip(replies, answers, rewards.tolist(), strict=True))
        return rewards


def measure(options: Options) -> dict[str, Any]:
    """Steps GRPO by hand, since the runner's evaluations would take most of the time."""
    try:
        import math_verify
    except ImportError as error:
        raise JaxrlError("This benchmark needs its oracle: pip install math-verify") from error
    (name,) = options.tasks
    train, test = (public_data.path_of(options, name, x) for x in ("train", "test"))
    task, other = (envs.make("Data", path=x, **public_data.COLUMNS[name]) for x in (train, test))
    sizes = {"batch_size": 1, "group_size": 2, "max_new_tokens": 8} if options.quick else {}
    grpo = llm.GRPO(model=public_data.MODEL, reward=_RecordedReward()).replace(**sizes)
    key = jax.random.key(_SEED)
    state = grpo.init(key, task)
    _RecordedReward.seen.clear()
    for iteration in range(1 if options.quick else _ITERATIONS):
        state = grpo.step(jax.random.fold_in(key, iteration), task, state, jnp.int32(iteration))[0]
        print(f"{len(_RecordedReward.seen)} replies", file=sys.stderr, flush=True)

    def compare(cases: list[tuple[str, str, float]]) -> dict[str, Any]:
        ours, theirs, differing = "", "", []
        for reply, answer, reward in cases:
            gold = math_verify.parse(answer.rpartition("####")[2].strip())
            is_right = math_verify.verify(gold, math_verify.parse(reply))
            ours, theirs = ours + str(int(reward)), theirs + str(int(is_right))
            if is_right != reward:
                differing.append({"answer": str(gold[0]), "end_of_reply": reply[-_QUOTED:]})
        return {"jaxrl": ours, "math_verify": theirs, "differing": differing}

    # The model is seldom right, so paying nothing would agree nearly always. These are harder.
    read = [(x, math_verify.parse(x)) for x, _, _ in _RecordedReward.seen]
    numbers = [(reply, str(x[0])) for reply, x in read if x and getattr(x[0], "is_Integer", False)]
    solved = [(_NOTES.sub("", str(x.answer)), x) for x in (*other.train, *other.held_out)]
    solutions = compare([(text, str(x.answer), other.score(text, x)) for text, x in solved])
    return {
        "files": public_data.describe_files(train, test),
        "seed": _SEED,
        "sampled": compare(_RecordedReward.seen),
        "own_numbers": compare([(x, y, float(llm.is_right(x, [y]))) for x, y in numbers]),
        "solutions": {x: solutions[x] for x in ("jaxrl", "math_verify")},
    }


def tables(results: dict[str, Any]) -> str:
    """A row for each kind of reply."""
    labels = {
        "sampled": "Sampled by GRPO",
        "own_numbers": "The same, with the integer that math-verify reads as the answer",
        "solutions": "The test file's solutions, without their `####` line",
    }
    rows = []
    for name, label in labels.items():
        ours, theirs = results[name]["jaxrl"], results[name]["math_verify"]
        equal = sum(map(str.__eq__, ours, theirs))
        counts = {"Paid by jaxrl": ours.count("1"), "Paid by math-verify": theirs.count("1")}
        row = {"Replies": label, "Number": len(ours), **counts}
        rows.append({x: str(y) for x, y in row.items()})
        rows[-1]["Agreement"] = f"{equal / max(len(ours), 1):.1%}"
    return table_of(rows)
