"""`jaxrl reproduce grpo`: a pretrained model learns a verifiable task from rewards alone."""

from typing import Any

from matplotlib.figure import Figure

import jaxrl
from jaxrl import llm
from jaxrl.experiments.arm_scores import seed_values
from jaxrl.experiments.arms import Arm, describe_arm
from jaxrl.experiments.benchmarks import markdown_table
from jaxrl.experiments.reproductions import Options, presentation, train_chosen
from jaxrl.reporting.figures import draw_curve, style_step_axis
from jaxrl.reporting.statistics import mean
from jaxrl.reporting.tables import format_estimate, format_number

_SERIES = {
    "eval/accuracy": "Rewarded",
    "eval/lenient_accuracy": "Has the answer anywhere",
    "eval/truncated": "Cut off",
}


def arms(scale: str) -> list[Arm]:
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
            eval_max_new_tokens=32,
        )
        task, options = "Sorting", {"levels": (2,), "max_number": 99}
        sizes = {"steps": 1_536, "num_seeds": 1, "evaluations": 4}
    else:
        grpo = llm.GRPO(
            model="Qwen/Qwen2.5-1.5B-Instruct",
            dtype="bfloat16",
            remat=True,
            learning_rate=1e-6,
            batch_size=16,
            group_size=64,
            max_new_tokens=1024,
            loss=llm.ClippedLoss(kl_weight=0.04),
        )
        task, options = "Countdown", {"levels": (3, 4), "train_size": 100_000}
        sizes = {"steps": 512_000, "num_seeds": 3, "evaluations": 10}
    return [Arm(task=task, label="GRPO", algorithm=grpo, task_options=options, **sizes)]


def tasks(scale: str) -> tuple[str, ...]:
    """One for each scale."""
    return tuple(arm.task for arm in arms(scale))


def measure(options: Options) -> dict[str, Any]:
    """Each seed's held-out scores as it trains, and the first seed's samples."""
    return {"arms": [_describe(*pair) for pair in train_chosen(arms(options.scale), options)]}


def tables(results: dict[str, Any]) -> str:
    """The scores before and after, and the same prompts' replies."""
    (arm,) = results["arms"]

    def scores(label: str, index: int) -> list[str]:
        cells = (mean(_percentages(arm, name, index)) for name in _SERIES)
        return [label, *map(format_estimate, cells)]

    header = ["Held-out replies, %", *_SERIES.values()]
    rows = [header, scores("Untrained", 0), scores(presentation.label_cell(arm), -1)]
    title = (
        f"**{arm['task']}**, {arm['steps']:,} completions, {len(arm['seeds'])} "
        f"seed{'s' * (len(arm['seeds']) > 1)}, {format_number(arm['seconds'] / 60)} minutes"
    )
    replies = [
        [_code(x) for x in (before["prompt"], before["completion"], after["completion"])]
        for before, after in zip(arm["first_samples"], arm["last_samples"], strict=False)
    ]
    samples = markdown_table([["Prompt", "Untrained", "Trained"], *replies])
    return "\n\n".join([title, markdown_table(rows), samples])


def figure(results: dict[str, Any]) -> Figure:
    """Both accuracies against the completions drawn in training."""
    (arm,) = results["arms"]
    made = Figure(figsize=(5.5, 3.2), layout="constrained")
    axes = made.subplots()
    for index, name in enumerate(list(_SERIES)[:2]):
        curve = presentation.mean_curve(arm, name)
        draw_curve(axes, index, curve, band_opacity=0.15, label=_SERIES[name])
    style_step_axis(axes)
    axes.set(title=arm["task"], xlabel="completions", ylabel="held-out accuracy", ylim=(0, 1.02))
    axes.legend(fontsize="small", frameon=False)
    return made


def _describe(arm: Arm, result: jaxrl.Result) -> dict[str, Any]:
    described = describe_arm(arm, result, "eval/reward")
    for run, seed in zip(result.runs, described["seeds"], strict=True):
        seed |= {name: result.curve(name, run.run)[1].tolist() for name in _SERIES}
    samples = [row for row in result.samples if row["run"] == 0]
    for name, index in {"first_samples": 0, "last_samples": -1}.items():
        described[name] = [row for row in samples if row["step"] == samples[index]["step"]]
    return described


def _percentages(arm: dict[str, Any], name: str, index: int) -> list[float]:
    """After training, a diverged seed has no right reply, and every one is cut off."""
    if index == 0:
        return [100 * seed[name][0] for seed in arm["seeds"] if seed[name]]
    return seed_values(arm, lambda seed: 100 * seed[name][index], 100 * (name == "eval/truncated"))


def _code(text: str) -> str:
    """Keeps a model's words from being read as Markdown."""
    printable = "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)
    return "`{}`".format(printable.replace("`", "'").replace("|", "\\|") or " ")
