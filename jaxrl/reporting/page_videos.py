"""A video of each configuration for the HTML report, and the seed that it shows."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jaxrl.core import ConfigError, checked, files
from jaxrl.core.errors import NoPictureError
from jaxrl.core.problem import Problem, task_options, with_options
from jaxrl.reporting import video
from jaxrl.reporting.figures import MAX_CURVES
from jaxrl.reporting.groups import Group, by_task
from jaxrl.reporting.seeds import Seed
from jaxrl.reporting.tables import format_number
from jaxrl.storage.progress import Run
from jaxrl.storage.result import SweepResult
from jaxrl.storage.task_changes import task_changes

MAX_BYTES = 50_000_000
TaskOf = Callable[[SweepResult, Run], Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Clip:
    """A configuration's video and what it shows, or why it has none."""

    group: Group
    caption: str
    content: bytes | None = None


def clips_of(groups: Sequence[Group], tasks: Any, *, size: int, max_seconds: float) -> list[Clip]:
    """For the configurations that a page draws. Every task and policy is found before any plays."""
    size = checked("video_size", size, int, minimum=16, maximum=video.MAX_SIZE)
    max_seconds = checked("video_seconds", max_seconds, float, above=0, maximum=video.MAX_SECONDS)
    task_of = _as_function(tasks)
    clips, planned = [], []
    for group in (group for own in by_task(groups).values() for group in own[:MAX_CURVES]):
        if not group.family.episode:
            clips.append(_without_picture(group))
        elif not (found := median_seed(group)):
            clips.append(Clip(group=group, caption="No seed has ended with a policy and a score."))
        else:
            result, run = found[0].result, found[0].run
            planned.append((group, *found, task_of(result, run), result.policy(run.run)))
    for done, (group, seed, caption, task, policy) in enumerate(planned, start=1):
        try:
            played = video.play(policy, task, None, size=size, max_seconds=max_seconds)
        except NoPictureError:
            clips.append(_without_picture(group))
            continue
        total = format_number(played.total_reward)
        caption += f" The video has {played.steps:,} steps, with a return of {total}."
        if changes := task_changes(seed.result.config, task, task_options(seed.run.overrides)):
            caption += f" The task is not what it trained on: {'; '.join(changes)}."
        clips.append(Clip(group=group, caption=caption, content=played.content))
        if sum(len(clip.content or b"") for clip in clips) > MAX_BYTES:
            raise ConfigError(
                f"The first {done} of {len(planned)} videos take more than the "
                f"{files.format_bytes(MAX_BYTES)} that a page may hold. Lower video_seconds or "
                "video_size, or report on fewer configurations."
            )
    if not any(clip.content for clip in clips):
        reasons = " ".join(dict.fromkeys(clip.caption for clip in clips))
        raise ConfigError(f"There is nothing to make a video of. {reasons}")
    return clips


def _without_picture(group: Group) -> Clip:
    return Clip(group=group, caption=f"{group.settings.task_name} has no picture.")


def median_seed(group: Group) -> tuple[Seed, str] | None:
    """The seed with the median score, or the worse of two, and words that say so.

    Diverged seeds rank last. If the median is one of them, the worst that has a policy stands in.
    """
    ranked = sorted(group.having("ok"), key=lambda x: x.score if group.minimizes else -x.score)
    if not ranked:
        return None
    middle = (count := len(group.scores)) // 2
    seed = ranked[rank := min(middle, len(ranked) - 1)]
    which = "the median" if rank == middle else "the worst that did not fail"
    standing = f"{which}, ranked {rank + 1} of {count}" if count > 1 else "the only one that ended"
    return seed, f"Seed {seed.run.seed}: {standing}, with a score of {format_number(seed.score)}."


def _as_function(tasks: Any) -> TaskOf:
    if callable(tasks) and not isinstance(tasks, Problem | type):
        return tasks
    listed = list(tasks) if isinstance(tasks, Iterable) else [tasks]
    if not all(isinstance(task, Problem) and not isinstance(task, type) for task in listed):
        raise ConfigError(
            f"videos={tasks!r:.60} must be the task to play on, such as "
            "jaxrl.envs.make('CheetahRun'), or a list of the tasks."
        )

    def task_of(result: SweepResult, run: Run) -> Any:
        name, swept = result.config["env"]["name"], task_options(run.overrides)
        if not (named := [task for task in listed if task.describe()["name"] == name]):
            raise ConfigError(f"videos lacks the task {name!r}. Add it to the list.")
        made = [with_options(task, _as_tuples(swept)) if swept else task for task in named]
        return min(made, key=lambda task: len(task_changes(result.config, task, swept)))

    return task_of


def _as_tuples(value: Any) -> Any:
    """As a sweep was given them, before JSON."""
    if isinstance(value, dict):
        return {name: _as_tuples(x) for name, x in value.items()}
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
