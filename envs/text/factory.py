"""What it takes to build a text task again."""

import abc
import hashlib
import itertools
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from jaxrl.core import Config, describe, option
from jaxrl.llm import TextTask
from jaxrl.llm.tasks.examples import Example
from jaxrl.llm.tasks.packs import MAX_PACK_SIZE, PackedTask, deal
from jaxrl.llm.tasks.task import MAX_EXAMPLES

_ONE_IN_SO_MANY_IS_HELD_OUT = 5


class TextTaskFactory(Config, abc.ABC):
    """The options of a text task."""

    is_random: ClassVar[bool] = True
    """Whether its examples come in a random order."""

    exact: bool | None = option(
        None, "Whether a reply must be the answer token for token. [for a model that reads bytes]"
    )

    packs: tuple[int, ...] = option(
        (), "Asks so many questions in each prompt.", minimum=1, maximum=MAX_PACK_SIZE
    )

    @abc.abstractmethod
    def task(self) -> TextTask:
        """The examples and their scoring."""

    def build(self) -> TextTask:
        """The task, with these options in its description."""
        task = self.task()
        if self.packs:
            task = PackedTask(task, deal(task.train, self.packs), deal(task.held_out, self.packs))
        task.name, task.is_shuffled = type(self).__name__, task.is_shuffled or self.is_random
        task.options = {name: x for name, x in describe(self).items() if name != "type"}
        return task


class Generated(TextTaskFactory):
    """A task that draws its own questions."""

    train_size: int = option(4096, "The most training prompts.", minimum=1, maximum=MAX_EXAMPLES)
    held_out_size: int = option(500, "The most held-out ones.", minimum=1, maximum=MAX_EXAMPLES)
    data_seed: int = option(0, "Chooses among the questions.", minimum=0)

    def _sides(self, examples: Callable[[bool], Iterable[Example]]) -> list[list[Example]]:
        """The first of `examples(held_out)`, to train on and then to hold out."""
        sizes = {False: self.train_size, True: self.held_out_size}
        return [list(itertools.islice(examples(side), size)) for side, size in sizes.items()]


def make_example(
    prompt: str, terse: str, completion: str, pair: Any = None, **fields: Any
) -> Example:
    """One of a generated task. The fields are for its reward."""
    return Example(
        prompt=prompt,
        terse_prompt=terse,
        origin=f"the prompt {terse}",
        fields={"prompt": prompt, **fields},
        completion=completion,
        pair=pair,
    )


def is_held_out(question: str) -> bool:
    """It depends on the question alone, so no choice of options leaks one."""
    digest = hashlib.blake2b(question.encode(), digest_size=4).digest()
    return int.from_bytes(digest) % _ONE_IN_SO_MANY_IS_HELD_OUT == 0
