"""`jaxrl reproduce pamd`: the diagnostic, its probes, and returns with and without PAMD."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxrl.control import DBC, MLPDistance
from jaxrl.core import StorageError, config, files, override
from jaxrl.envs import Pixels
from jaxrl.experiments.comparison import cells, panels, scores
from jaxrl.experiments.comparison.conditions import Condition, Options, compare
from jaxrl.experiments.comparison.results import Described, describe
from jaxrl.experiments.comparison.tables import Row, table_of, task_tables
from jaxrl.experiments.comparison.training import train
from jaxrl.experiments.papers.pamd import diagnostic, presets
from jaxrl.experiments.papers.pamd.diagnostic import Diagnostic
from jaxrl.experiments.presets import default_algorithm, preset
from jaxrl.experiments.presets.accelerator import replaying
from jaxrl.nn.convolutions import ConvNet
from jaxrl.reporting.figures import line_style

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


def conditions(scale: str) -> list[Condition]:
    """Every sweep of a scale."""
    if scale == "paper":
        pairs = [(task, host) for task, hosts in _PAPER_HOSTS.items() for host in hosts]
        return [condition for pair in pairs for condition in _as_in_the_paper(*pair)]
    variants = {
        _LABELS[name]: preset(name, _SMALL_TASK, hardware="cpu").algorithm
        for name in ("simsr_pamd", "simsr", "dbc_pamd", "dbc")
    }
    ours = preset("dbc_pamd", _SMALL_TASK, hardware="cpu")
    pixels = presets.camera(_SMALL_TASK, on_cpu=True)
    if scale == "smoke":
        tiny = {"warmup_steps": 16, "replay_size": 64, "batch_size": 8, "eval_episodes": 1}
        variants = {x: variants[x].replace(**tiny) for x in ("DBC-Det + PAMD", "DBC-Det")}
        return compare(
            _SMALL_TASK, variants, 64, 2, task_options={"pixels": pixels.replace(size=8)}
        )
    variants["DBC-Det + fixed norm"] = override(ours.algorithm, _FIXED)
    blind, blank = {"DBC-Det + PAMD, blank frames": ours.algorithm}, pixels.replace(blank=True)
    return [
        *compare(_SMALL_TASK, variants, ours.steps, 3, task_options={"pixels": pixels}),
        *compare(_SMALL_TASK, blind, ours.steps, 3, task_options={"pixels": blank}),
    ]


def measure(options: Options) -> dict[str, Any]:
    """Trains the conditions, and runs the diagnostic unless the workdir has it."""
    described = [describe(*pair) for pair in train(conditions(options.scale), options)]
    path, sizes = options.workdir / "diagnostic.json", DIAGNOSTICS[options.scale]
    if not path.exists():
        files.write_document(path, {"diagnostic": diagnostic.measure(sizes, options.physics)})
    stored = files.read_document(path, "diagnostic")["diagnostic"]
    if stored["sizes"] != config.describe(sizes):
        raise StorageError(f"{path} is of other sizes than this scale's. Move it away.")
    return {"diagnostic": stored, "conditions": described}


def tables(results: dict[str, Any]) -> str:
    """The diagnostic, and then the returns on each task."""
    stored = results["diagnostic"]
    title = "**Diagnostic**, {updates:,} updates, {num_seeds} seeds".format(**stored["sizes"])
    fits = table_of(map(_diagnostic_row, stored["rows"]))
    return "\n\n".join([title, fits, task_tables(results["conditions"], _row)])


def figure(results: dict[str, Any]) -> Figure:
    """The residuals and the probes, and then each task's learning curves."""
    groups = scores.by_task(results["conditions"])
    made, (residuals, probes, *others) = panels.grid(2 + len(groups), 3, (13 / 3, 3.8))
    _draw_diagnostic(residuals, probes, results["diagnostic"])
    for axes, (task, group) in zip(others, groups.items(), strict=True):
        panels.draw_means(axes, group, title=task)
    return made


def _diagnostic_row(row: dict[str, Any]) -> Row:
    seeds = row["seeds"]
    return {
        "Distance": row["distance"],
        "Encoder": _encoder_label(row),
        "Residual": cells.estimate([seed["residual"][-1] for seed in seeds]),
        "Unexplained": cells.estimate([_unexplained(seed)[-1] for seed in seeds]),
        "Mean distance": cells.estimate([seed["distance"][-1] for seed in seeds]),
        "Angle R²": cells.estimate([seed["angle_r2"] for seed in seeds]),
        "Distractor R²": cells.estimate([seed["distractor_r2"] for seed in seeds]),
    }


def _row(condition: Described) -> Row:
    returns = scores.final_values(condition)
    return {
        "Condition": cells.label(condition),
        "Untrained": cells.untrained(condition),
        "Return": cells.final(condition),
        "Median": cells.median(condition),
        "Seeds": ", ".join(f"{x:.0f}" for x in returns),
        "Minutes a seed": f"{condition['seconds'] / 60 / len(returns):.1f}",
    }


def _draw_diagnostic(residuals: Axes, probes: Axes, stored: dict[str, Any]) -> None:
    names = list(dict.fromkeys(row["distance"] for row in stored["rows"]))
    for row in stored["rows"]:
        color, seeds = line_style(names.index(row["distance"]))[0], row["seeds"]
        label = f"{row['distance']}, {_encoder_label(row)}"
        curve = np.mean([_unexplained(seed) for seed in seeds], axis=0)
        line = "-" if row["is_trained"] else "--"
        residuals.plot(stored["updates"], curve, line, color=color, label=label)
        points = ([one[f"{name}_r2"] for one in seeds] for name in ("distractor", "angle"))
        probes.plot(*points, "o" if row["is_trained"] else "x", color=color, label=label)
    residuals.set(title="Residual over the target's variance", xlabel="updates", ylim=(0, 2))
    probes.set(title="Linear probes", xlabel="R² of the distractor", ylabel="R² of the angle")
    panels.finish(residuals)
    panels.finish(probes)


def _unexplained(seed: dict[str, Any]) -> list[float]:
    """The residual is in units that each distance sets itself. This share has none."""
    return [a / b for a, b in zip(seed["residual"], seed["variance"], strict=True)]


def _encoder_label(row: dict[str, Any]) -> str:
    return "trained" if row["is_trained"] else "frozen"


def _as_in_the_paper(task: str, host: str) -> list[Condition]:
    variants = {_LABELS[name]: default_algorithm(name) for name in (f"{host}_pamd", host)}
    if host == "simsr":
        variants["MICo"] = default_algorithm("mico")
    else:
        variants["DBC"] = override(variants["DBC-Det"], {"probabilistic": True})
    if (task, host) == (_PAPER_ABLATION_TASK, "dbc"):
        for label, changes in _ABLATIONS.items():
            variants[f"DBC-Det + {label}"] = override(variants["DBC-Det + PAMD"], changes)
    steps = 1_000_000 if (task, host) == ("HopperHop", "simsr") else presets.paper_steps(task)
    sizes = {"replay_size": 1_000_000, **replaying(num_envs=1, updates_a_step=1)}
    variants = {label: one.replace(**sizes) for label, one in variants.items()}
    pixels = presets.camera(task, on_cpu=False)
    return compare(task, variants, steps, 5, task_options={"pixels": pixels})
