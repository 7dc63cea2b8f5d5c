"""Results with chosen scores, and what reports make of them."""

import csv
import dataclasses

import jaxrl
from jaxrl.reporting import comparison, pooling


def result(
    task,
    method,
    scores,
    *,
    first_seed=0,
    overrides=None,
    minimized=False,
    steps=9,
    score_range=None,
    **options,
):
    """Untrained runs score 0. A score of None is a diverged run, and `...` an unfinished one."""
    runs, rows = [], []
    for run, score in enumerate(scores):
        status = {None: "diverged", ...: "unfinished"}.get(score, "ok")
        final = {"eval/return": score} if status == "ok" else {}
        labels, taken = {"run": run, "seed": first_seed + run}, 0 if score is ... else steps
        runs.append(
            jaxrl.Run(**labels, overrides=overrides or {}, status=status, steps=taken, final=final)
        )
        rows.append(labels | {"step": 0, "eval/return": 0.0})
        rows += [labels | {"step": steps} | final] if taken else []
    config = {"algorithm": {"name": method, **options}, "env": {"name": task}, "steps": steps}
    config |= {"score_metric": "eval/return", "minimizes_score": minimized}
    config |= {"score_range": score_range, "score_options": [], "built_in_task": False}
    return jaxrl.Result(runs=runs, config=config, metrics=rows, timing={}, workdir=None)


def sweep_of(task, method, configurations, **options):
    """Two seeds of each configuration. They score 1, 2, 3 and so on."""
    whole = result(task, method, range(1, 2 * len(configurations) + 1), **options)
    runs = [
        dataclasses.replace(x, seed=x.run % 2, overrides=configurations[x.run // 2])
        for x in whole.runs
    ]
    return dataclasses.replace(whole, runs=runs, config=whole.config | {"sweep": configurations})


def stopped(one, run, *, step):
    """As if a callback had ended a run there, with the score that it has."""
    one.runs[run] = dataclasses.replace(one.runs[run], status="stopped", steps=step)
    for row in one.metrics:
        row["step"] = min(row["step"], step) if row["run"] == run else row["step"]
    return one


def grouped(results, **bounds):
    return pooling.groups_of(pooling.by_source(results), bounds)


def compared(results, **bounds):
    return comparison.compare(grouped(results, **bounds))


def report_rows(results, folder, **options):
    """The rows of each spreadsheet, by the suffix of its name."""
    jaxrl.report(results, folder / "scores.csv", **options)
    paths = {x: folder / f"scores{x}.csv" for x in ("", "_curves", "_across_tasks")}
    return {
        suffix: list(csv.DictReader(path.read_text("utf-8-sig").splitlines(keepends=True)))
        for suffix, path in paths.items()
        if path.exists()
    }
