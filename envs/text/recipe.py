"""What it takes to build a text task again."""

import abc

from jaxrl.config import Config, describe, option
from jaxrl.llm import TextTask


class TextRecipe(Config, abc.ABC):
    """The options of a text task."""

    exact: bool | None = option(
        None, "Whether a reply must be the answer token for token. [for a model that reads bytes]"
    )

    @abc.abstractmethod
    def task(self) -> TextTask:
        """The examples and their scoring."""

    def build(self) -> TextTask:
        """The task, with these options in its description."""
        task = self.task()
        task.name = type(self).__name__
        task.options = {name: x for name, x in describe(self).items() if name != "type"}
        return task
