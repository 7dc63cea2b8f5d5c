"""What `jaxrl.train` returns: a sweep's runs, with the reports that a notebook wants."""

from typing import Any

from jaxrl.core import ConfigError
from jaxrl.core.files import PathLike
from jaxrl.storage.result import SweepResult, read_result


class Result(SweepResult):
    """The outcome of a sweep, in memory or read back from its directory."""

    def plot(self, metric: str | None = None) -> Any:
        """A Matplotlib figure of the score or another metric, with 95% intervals over seeds."""
        from jaxrl.reporting import figures, groups  # Late, because they take seconds to import.

        self._check_logged(metric := metric or self.config["score_metric"])
        title = self.config["env"]["name"]
        return figures.labelled_curves(groups.group_runs(self), metric, title, (6.4, 3.6))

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
