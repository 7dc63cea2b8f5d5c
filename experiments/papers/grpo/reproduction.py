"""`jaxrl reproduce grpo`: a pretrained model learns a verifiable task from rewards alone."""

from typing import Any

from matplotlib.figure import Figure

import jaxrl
from jaxrl import llm
from jaxrl.experiments.comparison import cells, panels, scores
from jaxrl.experiments.comparison.conditions import Condition, Options
from jaxrl.experiments.comparison.results import describe
from jaxrl.experiments.comparison.tables import markdown_table
from jaxrl.experiments.comparison.training import train
from jaxrl.reporting.figures import style_step_axis
from jaxrl.reporting.tables import format_number

_SERIES = {
    "eval/accuracy": "Rewarded",
    "eval/lenient_accuracy": "Has the answer anywhere",
    "eval/truncated": "Cut off",
}


def conditions(scale: str) -> list[Condition]:
    """Evaluation allows longer replies than training, so that a wordy model loses nothing."""
    options: dict[str, Any]
    if scale == "smoke":
        grpo = llm.GRPO(batch_size=2, group_size=2, max_new_tokens=4)
        task, options = "Sorting", {"held_out_size": 4, "exact": False}
        sizes = {"steps": 8, "num_seeds": 2, "evaluations": 2}
    elif scale == "cpu":
        grpo = llm.GRPO(
            model="HuggingFaceTB/SmolLM2-135M-Instruct",
            lora_rank=16,
            learning_rate=5e-4,
            decay_steps=1_536,
            batch_size=4,
            max_new_tokens=12,
            eval_examples=500,
            eval_max_new_tokens=32,
        )
        task, options = "Sorting", {"levels": (2,), "max_number": 99}
        sizes = {"steps": 1_536, "num_seeds": 1, "evaluations": 4}
    else:
        grpo = llm.GRPO(
            model="Qwen/Qwen2.5-1.5B-Instruct",
            lora_rank=None,
            dtype="bfloat16",
            learning_rate=1e-6,
            batch_size=16,
            group_size=64,
            max_new_tokens=1024,
            eval_examples=500,
            loss=llm.ClippedLoss(kl_weight=0.04),
        )
        task, options = "Countdown", {"levels": (3, 4), "train_size": 100_000}
        sizes = {"steps": 512_000, "num_seeds": 3, "evaluations": 10}
    return [Condition(task=task, label="GRPO", algorithm=grpo, task_options=options, **sizes)]


def measure(options: Options) -> dict[str, Any]:
    """Each seed's held-out scores as it trains, and the first seed's samples."""
    return {"conditions": [_describe(*x) for x in train(conditions(options.scale), options)]}


def tables(results: dict[str, Any]) -> str:
    """The scores before and after, and the same prompts' replies."""
    (condition,) = results["conditions"]

    def row(label: str, index: int) -> list[str]:
        return [label, *(cells.estimate(_percentages(condition, name, index)) for name in _SERIES)]

    header = ["Held-out replies, %", *_SERIES.values()]
    rows = [header, row("Untrained", 0), row(cells.label(condition), -1)]
    seeds, minutes = len(condition["seeds"]), format_number(condition["seconds"] / 60)
    title = "**{task}**, {steps:,} completions".format(**condition)
    title += f", {seeds} seed{'s' * (seeds > 1)}, {minutes} minutes"
    pairs = zip(condition["first_samples"], condition["last_samples"], strict=False)
    replies = [
        [_code(x) for x in (before["prompt"], before["completion"], after["completion"])]
        for before, after in pairs
    ]
    samples = markdown_table([["Prompt", "Untrained", "Trained"], *replies])
    return "\n\n".join([title, markdown_table(rows), samples])


def figure(results: dict[str, Any]) -> Figure:
    """Both accuracies against the completions drawn in training."""
    (condition,) = results["conditions"]
    made, (axes,) = panels.grid(1, 1, (5.5, 3.2))
    style_step_axis(axes)
    curves = {_SERIES[name]: scores.mean_curve(condition, name) for name in list(_SERIES)[:2]}
    panels.draw_curves(axes, curves, xlabel="completions", ylabel="held-out accuracy")
    axes.set(title=condition["task"], ylim=(0, 1.02))
    return made


def _describe(condition: Condition, result: jaxrl.Result) -> dict[str, Any]:
    described = describe(condition, result, "eval/reward", series=_SERIES)
    samples = [row for row in result.samples if row["run"] == 0]
    for name, index in {"first_samples": 0, "last_samples": -1}.items():
        shown = (row for row in samples if row["step"] == samples[index]["step"])
        described[name] = [{x: row[x] for x in ("prompt", "completion")} for row in shown]
    return described


def _percentages(condition: dict[str, Any], name: str, index: int) -> list[float]:
    """After training, a diverged seed has no right reply, and every one is cut off."""
    if index == 0:
        return [100 * seed[name][0] for seed in condition["seeds"] if name in seed]
    return scores.seed_values(
        condition, lambda seed: 100 * seed[name][index], 100 * (name == "eval/truncated")
    )


def _code(text: str) -> str:
    """Keeps a model's words from being read as Markdown."""
    printable = "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)
    return "`{}`".format(printable.replace("`", "'").replace("|", "\\|") or " ")
