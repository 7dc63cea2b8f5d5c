"""One model's replies to some prompts with their scores, and the file that keeps them."""

import dataclasses
import functools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.core import ConfigError, StorageError, checked, files
from jaxrl.core.files import PathLike
from jaxrl.reporting.prompt_statistics import Interval, mean_over_prompts, pass_at
from jaxrl.reporting.tables import as_text, format_number

SUFFIX = ".json"
SHARE = (0.0, 1.0)
MAX_BYTES = 2_000_000_000
_KIND = "model scores"
_USUAL_KS = (1, 2, 4, 5, 8, 10, 16, 32, 64, 100, 128, 256, 512)
_COUNTS = ("eval/nonfinite_episodes", "eval/skipped", "eval/trained_on")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScoredPrompt:
    """One example, and what a model made of it.

    Attributes:
      id: A digest of the prompt and of all that its replies are judged by.
      group: Equal for the repeats of one prompt, and for the forms of one `question_id`.
      origin: Where it comes from, such as `line 3 of test.csv`.
      is_trained_on: None if the model's training examples are not known.
      replies: One for each sample, or none if the example was too long and so skipped.
      scores: By name, one for each sample. One that failed is the worst, or None if none is known.
    """

    id: str
    group: str
    origin: str
    prompt: Any
    answers: list[str]
    is_trained_on: bool | None
    replies: list[str]
    scores: dict[str, list[float | None]]


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class ModelScores:
    """What `llm.score_model` gives. Print it for a summary, or pass several to `jaxrl.report`.

    Attributes:
      model: Its `name`, and its checksum or its run.
      task: Its `name`, the number of its `examples`, and its options.
      reward: What judged the replies. Only scores with equal entries are paired.
      settings: How the replies were drawn.
      ranges: The lowest and the highest value of each score of a reply, or None if unknown.
      metrics: The means, by the names under which training logs them.
    """

    model: dict[str, Any]
    task: dict[str, Any]
    reward: dict[str, Any]
    settings: dict[str, Any]
    ranges: dict[str, list[float] | None]
    metrics: dict[str, float]
    prompts: list[ScoredPrompt]

    def estimates(self) -> dict[str, Interval]:
        """Each score's mean and pass@k, with 95% intervals over prompts."""
        groups = [prompt.group for prompt in self.prompts]
        return {
            name: mean_over_prompts(scores, groups, limits)
            for name, (scores, limits) in self.by_prompt.items()
        }

    def pass_at(self, k: int) -> Interval:
        """The chance that at least one of k replies is right, for any k up to `num_samples`."""
        samples = self.settings["num_samples"]
        k = checked("k", k, int, minimum=1, maximum=samples)
        if (right := self._right) is None:
            raise ConfigError("pass@k needs replies that are right or wrong, with scores 1 and 0.")
        return mean_over_prompts(pass_at(k, right, samples), [x.group for x in self.prompts], SHARE)

    @functools.cached_property
    def by_prompt(self) -> dict[str, tuple[np.ndarray, tuple[float, float] | None]]:
        """Each prompt's mean score and pass@k by name, with the range that these have."""
        found = {}
        for name, stated in self.ranges.items():
            # A term of the reward is given as `mean/NAME`, without its weight.
            if not name.startswith("reward/") and np.isfinite(table := self._table(name)).all():
                usual = SHARE if np.isin(table, SHARE).all() else None
                found[name] = table.mean(1), (stated[0], stated[1]) if stated else usual
        if "accuracy" in found and not any(name.startswith("reward/") for name in self.ranges):
            found.pop("reward", None)  # It is the accuracy.
        if (samples := self.settings["num_samples"]) > 1 and self._right is not None:
            for k in [*(k for k in _USUAL_KS if k < samples), samples]:
                found[f"pass@{k}"] = pass_at(k, self._right, samples), SHARE
        return found

    def numbers(self) -> dict[str, float]:
        """The metrics, and each `eval/pass@k`."""
        passes = {name: x[0] for name, x in self.by_prompt.items() if name.startswith("pass@")}
        return self.metrics | {f"eval/{name}": float(x.mean()) for name, x in passes.items()}

    def extent(self) -> str:
        """Such as `all 770 examples of test.csv`."""
        count, size, name = len(self.prompts), self.task["examples"], self.task["name"]
        return f"{'all' if count == size else f'{count:,} of the'} {size:,} {name}"

    def notes(self) -> Iterator[str]:
        """What these scores should not be read without."""
        count, metrics = len(self.prompts), self.metrics
        if (distinct := len({x.group for x in self.prompts})) < count:
            yield f"The examples ask {distinct:,} distinct questions, and repeats are one draw."
        if None in (trained := [x.is_trained_on for x in self.prompts]):
            yield "Whether the model trained on these prompts is not known."
        else:
            yield f"The run trained on {trained.count(True):,} of these {count:,} prompts."
        if cut := metrics.get("eval/truncated"):
            limit = self.settings["max_new_tokens"]
            yield f"{100 * cut:.3g}% of the replies were cut off at max_new_tokens={limit}."
        if skipped := metrics.get("eval/skipped"):
            yield f"{skipped:,.0f} examples were too long, and count at the worst score."
        if failed := metrics.get("eval/nonfinite_episodes"):
            yield f"{failed:,.0f} replies could not be scored, and count at the worst score."
        if unknown := [name for name in self.ranges if np.isnan(self._table(name)).any()]:
            yield f"There is no {', '.join(unknown)}, since no score_range says what the worst is."
        if self.ranges and self.settings["num_samples"] > 1 and self._right is None:
            yield "There is no pass@k, since some scores are neither 0 nor 1."

    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Writes the JSON file that `jaxrl report` and `jaxrl.load_scores` read."""
        return write_scores([self], path, overwrite=overwrite)

    def __repr__(self) -> str:
        estimates, settings = self.estimates(), self.settings
        means = {k.removeprefix("eval/"): x for k, x in self.metrics.items() if k not in _COUNTS}
        rows = [["Metric", "Mean (95% interval over prompts)" if estimates else "Mean"]]
        rows += [[name, str(x)] for name, x in estimates.items()]
        rows += [[k, format_number(x)] for k, x in means.items() if k not in self.ranges]
        heading = f"{self.model['name']} on {self.extent()}"
        if self.ranges:
            count, temperature = settings["num_samples"], settings["temperature"]
            drawn = f"{count} sample{'s' * (count > 1)} of each at temperature {temperature:g}"
            heading += f", with {drawn if temperature else 'greedy replies'}"
        return "\n".join([f"{heading}:", as_text(rows), *self.notes()])

    @functools.cached_property
    def _right(self) -> np.ndarray | None:
        """How many samples of each prompt are right, if each is either that or wrong."""
        for name in (x for x in ("success", "accuracy", "reward") if x in self.ranges):
            table = np.nan_to_num(self._table(name))
            if np.isin(table, SHARE).all() and (self.ranges[name] or SHARE)[1] == 1:
                return np.asarray(table.sum(1))
        return None

    def _table(self, name: str) -> np.ndarray:
        return np.array([prompt.scores[name] for prompt in self.prompts], float)


def checked_target(out: PathLike, *, overwrite: bool) -> Path:
    """Fails now, if writing scores there would fail after the long work."""
    if (path := Path(out).expanduser()).suffix.lower() != SUFFIX:
        raise ConfigError(f"Scores are written as JSON, so {path} must end in {SUFFIX}.")
    if path.is_file():
        if not overwrite:
            raise ConfigError(f"{path} exists. Name another file, or set overwrite to replace it.")
        try:
            _read_models(path)
        except StorageError as error:
            raise ConfigError(f"overwrite replaces only a file of scores. {error}") from error
    files.check_writable(path)
    return path


def write_scores(models: Sequence[ModelScores], out: PathLike, *, overwrite: bool) -> Path:
    """One file holds one model, or the policies of one sweep."""
    path, names = checked_target(out, overwrite=overwrite), dataclasses.fields(ModelScores)
    entries = [{field.name: getattr(model, field.name) for field in names} for model in models]
    for entry in entries:
        entry["metrics"] = {k: x for k, x in entry["metrics"].items() if np.isfinite(x)}
        entry["prompts"] = [vars(prompt) for prompt in entry["prompts"]]
    document = {"format_version": files.FORMAT_VERSION, "kind": _KIND, "models": entries}
    text = json.dumps(document, indent=1, ensure_ascii=False, default=str)
    files.write_atomically(path, f"{text}\n".encode(errors="backslashreplace"))
    return path


def load_scores(path: PathLike) -> list[ModelScores]:
    """Reads what `jaxrl eval --out` or `ModelScores.save` wrote: an entry for each model."""
    entries = _read_models(path := Path(path).expanduser())
    try:
        models = [
            ModelScores(**entry | {"prompts": [ScoredPrompt(**x) for x in entry["prompts"]]})
            for entry in entries
        ]
        for model in models:  # The summary reads nearly all of it.
            repr(model)
    except (TypeError, KeyError, ValueError, AttributeError, IndexError, ArithmeticError) as error:
        raise StorageError(f"{path} is damaged: {error!r:.200}.") from error
    return models


def _read_models(path: Path) -> Any:
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise StorageError(f"{path} is larger than {files.format_bytes(MAX_BYTES)}.")
    document = files.read_document(path)
    if document.get("kind") != _KIND or not document.get("models"):
        raise StorageError(f"{path} holds no scores, such as jaxrl eval --out writes.")
    return document["models"]
