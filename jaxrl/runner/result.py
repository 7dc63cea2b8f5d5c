"""What `jaxrl.train` returns: a sweep's runs, with the reports that a notebook wants."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxrl.core import ConfigError
from jaxrl.core.files import PathLike
from jaxrl.reporting import reports
from jaxrl.storage.result import SweepResult, read_result


class Result(SweepResult):
    """The outcome of a sweep, in memory or read back from its directory."""

    def plot(
        self,
        metric: str | None = None,
        *,
        labels: Mapping[Any, str] | None = None,
        order: Sequence[str] = (),
    ) -> Any:
        """A Matplotlib figure of the score or another metric, with 95% intervals over seeds.

        `eval/reward` or `train/reward` stacks the terms of a task's reward. `labels` and `order`
        are those of `jaxrl.report`.
        """
        return reports.plot(self, metric, labels, order)

    def to_frame(self, *, final: bool = False) -> Any:
        """A pandas data frame with a row for each run and logging point, or only for each run."""
        from jaxrl.reporting import spreadsheets

        try:
            import pandas
        except ModuleNotFoundError as error:
            raise ConfigError("A data frame needs pandas: pip install pandas") from error
        return pandas.DataFrame(
            (spreadsheets.final_rows if final else spreadsheets.metric_rows)(self)
        )


def load_result(workdir: PathLike) -> Result:
    """Reads a run directory, which may be unfinished or in use."""
    return Result(**vars(read_result(workdir)))
