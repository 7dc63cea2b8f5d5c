"""`jaxrl.report`, and the figure of one result."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxrl.core import ConfigError, checked, files
from jaxrl.core.files import PathLike
from jaxrl.storage.result import SweepResult, read_result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from jaxrl.reporting.groups import Group
    from jaxrl.reporting.model_scores import ModelScores
    from jaxrl.reporting.page_videos import Clip

    Reported = SweepResult | ModelScores | PathLike

_logger = logging.getLogger("jaxrl")
_PAGES, _OTHERS = (".html", ".htm"), (".pdf", ".csv", ".tex", ".md")


def report(
    results: "Reported | Iterable[Reported]",
    out: PathLike = "report.html",
    *,
    bounds: Sequence[float] | Mapping[str, Sequence[float]] | None = None,
    labels: Mapping[Any, str] | None = None,
    order: Sequence[str] = (),
    best: bool = False,
    videos: Any = None,
    video_size: int = 320,
    video_seconds: float = 20.0,
) -> Path:
    """Writes a report on results or run directories; returns its path.

    Args:
      results: If they span several tasks, their methods are also compared across those.
        They may instead be scores of language models, from `llm.score_model` or in `.json` files.
        Each is then compared with the first on the same prompts, in a page or a table.
      out: `NAME.html` is one self-contained page, and `NAME.pdf` has a figure on each page.
        `NAME.csv` has each run's final scores, with `NAME_curves.csv` and, if there is such a
        comparison, `NAME_across_tasks.csv` beside it. `NAME.tex` and `NAME.md` are a table of
        methods against tasks, in LaTeX or Markdown.
      bounds: The lowest and the highest score, which normalise a task and give diverged seeds their
        score: one pair, or one for each task by name. By default, the range that a task states.
      labels: Your names for methods, such as `{"ppo": "PPO"}`. A key is a method's name in the
        report, its run directory, or words that only it fits, such as `"ppo gamma=0.9"`.
      order: The methods that come first, by label or as those keys. Labelled ones follow.
      best: Whether to report on the policies that `keep_best` kept, and not on the last ones.
      videos: Embeds in the page a video of each configuration's median seed. Give the task to play
        on, a list of the tasks, or a function `(result, run) -> task`.
      video_size: The side of their frames, in pixels.
      video_seconds: The longest that each may be. Together they may take 50 MB.
    """
    is_many = isinstance(results, Iterable) and not isinstance(results, str)
    sources: list[Any] = list(results) if is_many else [results]  # type: ignore[arg-type]
    if not sources:
        raise ConfigError("Name at least one run directory to report on.")
    path = Path(out).expanduser()
    if path.suffix.lower() not in (*_PAGES, *_OTHERS):
        raise ConfigError(f"out={str(out)!r} must end in .html, .pdf, .csv, .tex or .md.")
    has_videos = videos is not None and videos is not False
    if has_videos and path.suffix.lower() not in _PAGES:
        raise ConfigError(f"Only an .html report can hold videos, and out={str(out)!r} is none.")
    if any(map(_holds_scores, sources)):
        for name, is_given in {"bounds": bounds, "best": best, "videos": has_videos}.items():
            if is_given:
                raise ConfigError(f"{name} is for run directories, and these are models' scores.")
        files.write_atomically(path, _paired(sources, labels or {}, order, path.suffix.lower()))
        return path
    scales = _checked_bounds(bounds)
    loaded = [one if isinstance(one, SweepResult) else read_result(one) for one in sources]
    named, groups = _arranged([x.at_best() if best else x for x in loaded], scales, labels, order)
    clips = []
    if has_videos:
        from jaxrl.reporting.page_videos import clips_of

        files.check_writable(path)
        clips = clips_of(groups, videos, size=video_size, max_seconds=video_seconds)
    for target, content in _render(named, groups, clips, path).items():
        if content:
            files.write_atomically(target, content)
        else:
            with files.writing(target):
                target.unlink()
    return path


def plot(
    result: SweepResult, metric: str | None, labels: Mapping[Any, str] | None, order: Sequence[str]
) -> "Figure":
    """A metric's curves, or for `eval/reward` or `train/reward` a task's stacked reward terms."""
    from jaxrl.reporting import figures, reward_terms

    metric = metric or result.config["score_metric"]
    groups = _arranged([result], {}, labels, order)[1][: figures.MAX_CURVES]
    phase, _, name = metric.partition("/")
    if name == "reward" and (terms := reward_terms.RewardTerms.of(groups, [phase])):
        return terms.labelled_figure(terms.groups, (4.8, 3.2))
    result._check_logged(metric)
    return figures.labelled_curves(groups, metric, result.config["env"]["name"], (6.4, 3.6))


def _holds_scores(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        return path.suffix.lower() == ".json" and not path.is_dir()
    return hasattr(type(source), "pass_at")


def _paired(sources: list[Any], labels: Mapping[Any, str], order: Any, suffix: str) -> bytes:
    """The report on scores of language models. A file's model goes by the file's name."""
    from jaxrl.reporting import markup
    from jaxrl.reporting.model_scores import ModelScores, load_scores
    from jaxrl.reporting.pairing import PairedReport

    if not all(map(_holds_scores, sources)):
        raise ConfigError(
            "A report is on run directories, over seeds, or on files of scores, over prompts, and "
            "not on both. To make a run's file, use jaxrl eval WORKDIR --out=NAME.json."
        )
    if suffix in (".pdf", ".csv"):
        raise ConfigError("A report on models' scores must end in .html, .tex or .md.")
    stems = [Path(x).stem for x in sources if not isinstance(x, ModelScores)]
    models, renamed = dict[str, ModelScores](), dict[str, str]()
    for source in sources:
        if isinstance(source, ModelScores):
            name = str(source.model["name"])
            models[f"{name} {len(models) + 1}" if name in models else name] = source
            continue
        stem = Path(source).stem
        stem = stem if stems.count(stem) == 1 else str(Path(source).with_suffix(""))
        for scores in (own := load_scores(source)):
            if (name := f"{stem}, run {scores.model.get('run')}" if own[1:] else stem) in models:
                raise ConfigError(f"{source} is named twice.")
            models[name] = scores
        renamed[str(source)] = stem
    paired = PairedReport(models, {renamed.get(str(k), k): x for k, x in labels.items()}, order)
    for warning in paired.warnings():
        _logger.warning("%s", warning)
    write = {".tex": markup.as_latex, ".md": markup.as_markdown}.get(suffix)
    return (write(paired.table()) if write else paired.page()).encode(errors="replace")


def _checked_bounds(bounds: Any) -> dict[str, Any]:
    by_task = bounds if isinstance(bounds, Mapping) else {} if bounds is None else {"": bounds}
    scales = {task: checked("bounds", x, tuple[float, ...]) for task, x in by_task.items()}
    for pair in scales.values():
        if len(pair) != 2 or pair[0] == pair[1]:
            raise ConfigError(f"bounds={pair} must be two different scores: a low and a high one.")
    # The algorithm says which end is the better one.
    return {task: tuple(sorted(pair)) for task, pair in scales.items()}


def _arranged(
    results: list[SweepResult], bounds: dict[str, Any], labels: Any, order: Any
) -> tuple[dict[str, SweepResult], list["Group"]]:
    """The sweeps by name, and their experiments."""
    # Late, here and elsewhere, because SciPy and Matplotlib take seconds to import.
    from jaxrl.reporting import pooling
    from jaxrl.reporting.labels import as_the_user_wants

    groups = pooling.groups_of(sources := pooling.by_source(results), bounds)
    return sources, as_the_user_wants(groups, sources, {} if labels is None else labels, order)


def _render(
    sources: dict[str, SweepResult], groups: list["Group"], clips: list["Clip"], path: Path
) -> dict[Path, bytes | None]:
    """Each file's content, or None for what an earlier report left and this one lacks."""
    from jaxrl.reporting import comparison, markup, notes, page, pdf, pooling, spreadsheets
    from jaxrl.reporting.paper_table import paper_table

    compared = comparison.compare(groups)
    unscaled = sorted({task for one in compared for task in one.tasks_without_range})
    remarks = [*pooling.separations(groups), *notes.on_ranges(unscaled)]
    for remark in remarks:
        _logger.warning("%s", remark)
    if path.suffix.lower() == ".pdf":
        remarks += [*notes.on_counting(groups), *notes.stored_warnings(groups)]
        return {path: pdf.render_pdf(groups, compared, remarks)}
    if path.suffix.lower() in _PAGES:
        return {path: page.render_page(sources, groups, compared, clips).encode(errors="replace")}
    if write := {".tex": markup.as_latex, ".md": markup.as_markdown}.get(path.suffix.lower()):
        return {path: write(paper_table(groups, compared)).encode()}
    contents: dict[Path, bytes | None] = {}
    for suffix, rows in spreadsheets.sheets(groups, compared).items():
        target = path.with_stem(path.stem + suffix)
        if rows or suffix != "_across_tasks":
            contents[target] = spreadsheets.as_csv(rows)
        elif spreadsheets.holds_a_comparison(target):
            contents[target] = None
    return contents
