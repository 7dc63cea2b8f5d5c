"""A text task from a user's own file and reward function."""

from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

from jaxrl.core import ConfigError, option, user_code
from jaxrl.data.tables import field_name, read_rows
from jaxrl.envs.text.factory import TextTaskFactory
from jaxrl.llm import TextEnvironment, TextTask
from jaxrl.llm.tasks.examples import Example, read_example
from jaxrl.llm.tasks.guard import find_function


class Data(TextTaskFactory):
    """Prompts, completions or pairs in JSON Lines, JSON, CSV or Parquet."""

    is_random: ClassVar[bool] = False

    path: str | None = option(None, "The file, as --data gives it.")
    held_out_path: str | None = option(None, "A file to evaluate on. [a tenth of the prompts]")
    reward_function: str | None = option(None, "FILE.py:name or module:name, as --reward gives it.")
    environment: str | None = option(None, "FILE.py:name of a TextEnvironment, for several turns.")
    prompt_column: str = option("prompt", "The field that holds the prompt.")
    answer_column: str = option("answer", "The field that holds the right answer.")
    completion_column: str = option("completion", "The field that SFT learns. [else the answer]")
    level_column: str = option("level", "The field that holds the difficulty, for a curriculum.")
    drop_overlap: bool = option(
        True, "Whether to leave out training rows whose prompts are held out.", earlier=False
    )

    def build(self) -> TextTask:
        task = super().build()
        assert task.options
        # Where nothing overlaps, both values give one task, which so has one description.
        task.options["drop_overlap"] = bool(getattr(task, "source", task).dropped)
        return task

    def task(self) -> TextTask:
        if not self.path:
            raise ConfigError("The task Data needs a file: --data=FILE, or path in Python.")
        reward = self.reward_function
        return TextTask(
            self._examples(self.path),
            self._examples(self.held_out_path) if self.held_out_path else None,
            reward=find_function(reward, "reply", "example") if reward else None,
            environment=_load_environment(self.environment) if self.environment else None,
            exact=self.exact,
            drop_overlap=self.drop_overlap,
        )

    def _examples(self, name: str) -> Iterator[Example]:
        path, place = Path(name).expanduser(), None
        roles = ("prompt", "answer", "completion", "level")
        columns = {role: field_name(getattr(self, f"{role}_column")) for role in roles}
        for place, row in read_rows(path, columns["prompt"]):
            if isinstance(row, dict):
                row = row | {role: row.get(x) for role, x in columns.items() if x != role}
            yield read_example(row, f"{place} of {name}")
        if not place:
            raise ConfigError(f"{name} has no examples.")


def _load_environment(address: str) -> TextEnvironment:
    """From an instance, a class or a function."""
    found = user_code.load(address, "environment")
    try:
        environment: TextEnvironment = found() if callable(found) else found
    except TypeError as error:
        raise ConfigError(f"Could not call {address} without arguments: {error}.") from error
    return environment
