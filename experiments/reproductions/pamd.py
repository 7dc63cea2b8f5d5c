"""`jaxrl reproduce pamd`: the diagnostic, its probes, and returns with and without PAMD."""

import statistics
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxrl.control import DBC, MLPDistance, PixelSAC
from jaxrl.core import files
from jaxrl.core.config import describe, override
from jaxrl.core.errors import StorageError
from jaxrl.envs import Pixels
from jaxrl.experiments import pixel_presets
from jaxrl.experiments.arm_scores import final_values
from jaxrl.experiments.arms import Arm, describe_arm
from jaxrl.experiments.benchmarks import markdown_table
from jaxrl.experiments.pixel_presets import ALGORITHMS
from jaxrl.experiments.reproductions import Options, pamd_diagnostic, presentation, train_chosen
from jaxrl.experiments.reproductions.pamd_diagnostic import Diagnostic
from jaxrl.nn.convolutions import ConvNet
from jaxrl.reporting.figures import line_style, tidy
from jaxrl.reporting.statistics import mean
from jaxrl.reporting.tables import format_estimate, format_number

_SMALL_TASK = "CartpoleSwingup"
_PAPER_HOSTS = {
    "CartpoleSwingup": ("dbc",),
    "FingerSpin": ("dbc",),
    "CheetahRun": ("dbc", "simsr"),
    "HopperHop": ("dbc", "simsr"),
    "AcrobotSwingup": ("simsr",),
    "WalkerRun": ("simsr",),
}
_PAPER_ABLATION_TASK = "CheetahRun"
_LABELS = {
    "dbc": "DBC-Det",
    "dbc_pamd": "DBC-Det + PAMD",
    "simsr": "SimSR",
    "simsr_pamd": "SimSR + PAMD",
    "mico": "MICo",
}
_FIXED = {"distance.structure": "fixed"}
_ABLATIONS: dict[str, dict[str, Any]] = {
    "fixed norm": _FIXED,
    "shared diagonal": {"distance.structure": "shared_diagonal"},
    "diagonal": {"distance.structure": "diagonal"},
    "PAMD without trace": {"distance.normalize_trace": False},
    "free MLP": {"representation": DBC(distance=MLPDistance())},
}
_TWO_LAYERS = ConvNet(channels=(16, 32), kernel_sizes=(4, 2), strides=(4, 2), center_init=False)
_DISTRACTED = Pixels(action_repeat=2, background_discs=1)
_CPU_DIAGNOSTIC = Diagnostic(
    pixels=_DISTRACTED.replace(size=32, grayscale=True),
    # The targets settle in about 200 / (1 - γ) updates.
    gamma=0.9,
    encoder=_TWO_LAYERS,
    latent_size=16,
    transitions=5000,
    batch_size=64,
    updates=4000,
    num_seeds=3,
)
DIAGNOSTICS = {
    "smoke": _CPU_DIAGNOSTIC.replace(
        pixels=_DISTRACTED.replace(size=8), transitions=100, updates=20, num_seeds=2
    ),
    "cpu": _CPU_DIAGNOSTIC,
    "paper": Diagnostic(
        pixels=_DISTRACTED,
        gamma=0.99,
        encoder=ConvNet(),
        latent_size=50,
        transitions=20_000,
        batch_size=128,
        updates=40_000,
        num_seeds=5,
    ),
}


def tasks(scale: str) -> tuple[str, ...]:
    """The tasks of a scale."""
    return tuple(_PAPER_HOSTS) if scale == "paper" else (_SMALL_TASK,)


def arms(scale: str) -> list[Arm]:
    """Every sweep of a scale."""
    if scale == "paper":
        return [
            arm for task, hosts in _PAPER_HOSTS.items() for x in hosts for arm in _paper(task, x)
        ]
    pixels = pixel_presets.camera(_SMALL_TASK, False)
    ours, steps = pixel_presets.for_task("dbc_pamd", _SMALL_TASK, False)
    variants = {
        _LABELS[name]: pixel_presets.for_task(name, _SMALL_TASK, False)[0]
        for name in ("simsr_pamd", "simsr", "dbc_pamd", "dbc")
    }
    variants["DBC-Det + fixed norm"] = override(ours, _FIXED)
    if scale == "smoke":
        tiny = {"warmup_steps": 16, "replay_size": 64, "batch_size": 8, "eval_episodes": 1}
        return [
            _arm(_SMALL_TASK, label, variants[label].replace(**tiny), 64, 2, pixels.replace(size=8))
            for label in ("DBC-Det + PAMD", "DBC-Det")
        ]
    blank = _arm(
        _SMALL_TASK, "DBC-Det + PAMD, blank frames", ours, steps, 3, pixels.replace(blank=True)
    )
    return [*(_arm(_SMALL_TASK, *pair, steps, 3, pixels) for pair in variants.items()), blank]


def measure(options: Options) -> dict[str, Any]:
    """Trains the arms, and runs the diagnostic unless the workdir has it."""
    described = [describe_arm(*pair) for pair in train_chosen(arms(options.scale), options)]
    path, sizes = options.workdir / "diagnostic.json", DIAGNOSTICS[options.scale]
    if not path.exists():
        files.write_document(path, {"diagnostic": pamd_diagnostic.measure(sizes, options.physics)})
    diagnostic = files.read_document(path, "diagnostic")["diagnostic"]
    if diagnostic["sizes"] != describe(sizes):
        raise StorageError(f"{path} is of other sizes than this scale's. Move it away.")
    return {"diagnostic": diagnostic, "arms": described}


def tables(results: dict[str, Any]) -> str:
    """The diagnostic, and then the returns on each task."""
    diagnostic = results["diagnostic"]
    rows = [
        [
            "Distance",
            "Encoder",
            "Residual",
            "Unexplained",
            "Mean distance",
            "Angle R²",
            "Distractor R²",
        ]
    ]
    for row in diagnostic["rows"]:
        finals = [
            (
                seed["residual"][-1],
                _unexplained(seed)[-1],
                seed["distance"][-1],
                seed["angle_r2"],
                seed["distractor_r2"],
            )
            for seed in row["seeds"]
        ]
        cells = [format_estimate(mean(values)) for values in zip(*finals, strict=True)]
        rows.append([row["distance"], _encoder_label(row), *cells])
    sizes = diagnostic["sizes"]
    parts = [
        f"**Diagnostic**, {sizes['updates']:,} updates, {sizes['num_seeds']} seeds",
        markdown_table(rows),
    ]
    for group in presentation.by_task(results["arms"]).values():
        rows = [["Arm", "Untrained", "Return", "Median", "Seeds", "Minutes a seed"]]
        for arm in group:
            scores = final_values(arm, "eval/return")
            rows.append(
                [
                    presentation.label_cell(arm),
                    presentation.untrained_cell(arm),
                    presentation.metric_cell(arm, "eval/return"),
                    format_number(statistics.median(scores)) if scores else "-",
                    ", ".join(f"{score:.0f}" for score in scores),
                    f"{arm['seconds'] / 60 / len(arm['seeds']):.1f}",
                ]
            )
        parts += [presentation.heading(group), markdown_table(rows)]
    return "\n\n".join(parts)


def figure(results: dict[str, Any]) -> Figure:
    """The residuals and the probes, and then each task's learning curves."""
    groups = presentation.by_task(results["arms"])
    count = -(-(2 + len(groups)) // 3)
    drawing = Figure(figsize=(13, 3.8 * count), layout="constrained")
    residuals, probes, *others = drawing.subplots(count, 3).ravel()
    _draw_diagnostic(residuals, probes, results["diagnostic"])
    for axes, (task, group) in zip(others, groups.items(), strict=False):
        presentation.draw_returns(axes, group)
        axes.set_title(task)
    for axes in others[len(groups) :]:
        axes.remove()
    return drawing


def _draw_diagnostic(residuals: Axes, probes: Axes, diagnostic: dict[str, Any]) -> None:
    names = list(dict.fromkeys(row["distance"] for row in diagnostic["rows"]))
    for row in diagnostic["rows"]:
        color, seeds = line_style(names.index(row["distance"]))[0], row["seeds"]
        label = f"{row['distance']}, {_encoder_label(row)}"
        curve = [
            statistics.fmean(x) for x in zip(*(_unexplained(one) for one in seeds), strict=True)
        ]
        line = "-" if row["is_trained"] else "--"
        residuals.plot(diagnostic["updates"], curve, line, color=color, label=label)
        points = ([one[f"{name}_r2"] for one in seeds] for name in ("distractor", "angle"))
        probes.plot(*points, "o" if row["is_trained"] else "x", color=color, label=label)
    residuals.set(title="Residual over the target's variance", xlabel="updates", ylim=(0, 2))
    probes.set(title="Linear probes", xlabel="R² of the distractor", ylabel="R² of the angle")
    for axes in (residuals, probes):
        axes.legend(fontsize="small", frameon=False)
        tidy(axes)


def _unexplained(seed: dict[str, Any]) -> list[float]:
    """The residual is in units that each distance sets itself. This share has none."""
    return [a / b for a, b in zip(seed["residual"], seed["variance"], strict=True)]


def _encoder_label(row: dict[str, Any]) -> str:
    return "trained" if row["is_trained"] else "frozen"


def _paper(task: str, host: str) -> list[Arm]:
    variants = {_LABELS[name]: ALGORITHMS[name] for name in (f"{host}_pamd", host)}
    if host == "simsr":
        variants["MICo"] = ALGORITHMS["mico"]
    else:
        variants["DBC"] = override(ALGORITHMS["dbc"], {"probabilistic": True})
    if (task, host) == (_PAPER_ABLATION_TASK, "dbc"):
        for label, changes in _ABLATIONS.items():
            variants[f"DBC-Det + {label}"] = override(ALGORITHMS["dbc_pamd"], changes)
    steps = 1_000_000 if (task, host) == ("HopperHop", "simsr") else pixel_presets.paper_steps(task)
    pixels = pixel_presets.camera(task, True)
    return [
        _arm(task, label, algorithm.replace(replay_size=1_000_000), steps, 5, pixels)
        for label, algorithm in variants.items()
    ]


def _arm(task: str, label: str, algorithm: PixelSAC, steps: int, seeds: int, pixels: Pixels) -> Arm:
    return Arm(
        task=task,
        label=label,
        algorithm=algorithm,
        steps=steps,
        num_seeds=seeds,
        task_options={"pixels": pixels},
    )
