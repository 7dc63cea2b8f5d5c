"""A text task from a user's own file and reward function."""

from collections.abc import Iterator
from typing import ClassVar

from jaxrl.core import ConfigError, checked, option, user_code
from jaxrl.envs.text.factory import TextTaskFactory
from jaxrl.llm import TextEnvironment, TextTask
from jaxrl.llm.tasks.columns import OPTIONAL_ROLES, Columns
from jaxrl.llm.tasks.examples import Example, naming, read_example
from jaxrl.llm.tasks.rewards import AnswerMatch
from jaxrl.storage import migrations


class Data(Columns, TextTaskFactory):
    """Prompts, completions or pairs in JSON Lines, JSON, CSV or Parquet."""

    is_random: ClassVar[bool] = False

    path: str | None = option(None, "The file, as --data gives it.")
    held_out_path: str | None = option(None, "A file to evaluate on. [a tenth of the prompts]")
    reward_function: str | tuple[str, ...] | None = option(
        None, "FILE.py:name, module:name or answer, as --reward gives it. Several are added up."
    )
    reward_weights: tuple[float, ...] | None = option(
        None, "A weight for each reward, in their order. [1 for each]"
    )
    answer_match: AnswerMatch = option(
        "final", "Whether a reply's final answer must be right, or its whole text.", earlier="whole"
    )
    environment: str | None = option(None, "FILE.py:name of a TextEnvironment, for several turns.")
    drop_overlap: bool = option(
        True, "Whether to leave out training rows whose prompts are held out.", earlier=False
    )
    legacy_rows: bool = option(
        False, "Reads rows as version 0.1.0 did, for a run of that version.", earlier=True
    )

    def validate(self) -> None:
        super().validate()
        if not isinstance(self.reward_function, str | None):
            names = checked("reward_function", self.reward_function, tuple[str, ...])
            object.__setattr__(self, "reward_function", names[0] if len(names) == 1 else names)

    def build(self) -> TextTask:
        task = super().build()
        assert task.options
        # Where nothing overlaps, both values give one task, which so has one description.
        task.options["drop_overlap"] = bool(getattr(task, "source", task).dropped)
        for role in OPTIONAL_ROLES:  # So does naming a column that would be found anyway.
            if task.options[f"{role}_column"] == role:
                task.options[f"{role}_column"] = None
        return task

    def task(self) -> TextTask:
        if not self.path:
            raise ConfigError("The task Data needs a file: --data=FILE, or path in Python.")
        return TextTask(
            self._examples(self.path),
            self._examples(self.held_out_path, "level") if self.held_out_path else None,
            reward=self.reward_function or None,
            reward_weights=self.reward_weights,
            answer_match=self.answer_match,
            environment=_load_environment(self.environment) if self.environment else None,
            exact=self.exact,
            drop_overlap=self.drop_overlap,
        )

    def _examples(self, name: str, optional: str = "") -> Iterator[Example]:
        for origin, row in self.by_role(self.rows(name, optional)).items():
            if self.legacy_rows:
                with naming(origin):
                    yield Example(origin=origin, **migrations.legacy_row(row))
            else:
                yield read_example(row, origin)


def _load_environment(address: str) -> TextEnvironment:
    """From an instance, a class or a function."""
    found = user_code.load(address, "environment")
    try:
        environment: TextEnvironment = found() if callable(found) else found
    except TypeError as error:
        raise ConfigError(f"Could not call {address} without arguments: {error}.") from error
    return environment
