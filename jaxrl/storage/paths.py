"""Where each file of a run directory is."""

from pathlib import Path

from jaxrl.core import StorageError

CONFIG_FILE, SUMMARY_FILE = "config.json", "summary.json"
METRICS_FILE, SAMPLES_FILE = "metrics.jsonl", "samples.jsonl"
WANDB_FILE = "wandb.json"
# Each is laid out as the run directory itself is.
DIVERGED_FOLDER, BEST_FOLDER = "diverged", "best"
ADAPTER_FOLDER = "adapter"  # Inside that of a model, so that the two are replaced together.
OUR_NAMES = (
    *(METRICS_FILE, SAMPLES_FILE, SUMMARY_FILE, WANDB_FILE),
    *("checkpoints", "policies", "models/run_*", "snapshots/run_*", "tensorboard"),
    "init_from",
    *(f"{folder}/*/run_*" for folder in (DIVERGED_FOLDER, BEST_FOLDER)),
)


def policy_path(workdir: Path, run: int) -> Path:
    """Where a run's policy is exported."""
    return workdir / "policies" / f"run_{run}.npz"


def model_path(workdir: Path, run: int) -> Path:
    """Where a finished language model is exported as a checkpoint."""
    return workdir / "models" / f"run_{run}"


def snapshots_path(workdir: Path, run: int) -> Path:
    """Where the arrays of a run's last evaluation are kept."""
    return workdir / "snapshots" / f"run_{run}.npz"


def check_output(path: Path) -> None:
    """Refuses to put anything else in the place of a file that a run directory depends on."""
    for folder in path.resolve().parents if path.exists() else ():
        if (folder / CONFIG_FILE).exists() and (folder / METRICS_FILE).exists():
            ours = (x for name in (CONFIG_FILE, *OUR_NAMES) for x in folder.glob(name))
            if any(map(path.resolve().is_relative_to, ours)):
                raise StorageError(f"{path} belongs to the run in {folder}. Name another file.")
