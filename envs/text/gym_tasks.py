"""The question generators of reasoning-gym."""

from collections.abc import Mapping
from typing import Any

from jaxrl.core import ConfigError, option, unknown_name
from jaxrl.envs.text.factory import TextTaskFactory
from jaxrl.llm import TextTask
from jaxrl.llm.models.source import extra, parse_object
from jaxrl.llm.tasks import answers
from jaxrl.llm.tasks.task import MAX_EXAMPLES


class ReasoningGym(TextTaskFactory):
    """Questions from one of reasoning-gym's generators.

    Its own scorers are not used, since some of them evaluate a reply as code.
    """

    dataset: str = option("chain_sum", "The name of one of its generators.")
    dataset_options: str = option("{}", "That generator's, as a JSON object.")
    size: int = option(4096, "How many questions to draw.", minimum=2, maximum=MAX_EXAMPLES)
    data_seed: int = option(0, "Chooses among the questions.", minimum=0)

    def task(self) -> TextTask:
        factory = extra("reasoning_gym.factory", "reasoning-gym")
        if self.dataset not in factory.DATASETS:
            raise unknown_name("reasoning-gym dataset", self.dataset, factory.DATASETS)
        options = parse_object(self.dataset_options, "dataset_options")
        # Question i has the seed `seed + i`, so neighbouring seeds would share nearly all.
        options |= {"size": self.size, "seed": self.data_seed * MAX_EXAMPLES}
        try:
            entries = list(factory.create_dataset(self.dataset, **options))
        except (AssertionError, TypeError, ValueError) as error:
            raise ConfigError(f"{self.dataset} refuses these dataset_options: {error}") from error
        if any(entry["answer"] is None for entry in entries):
            raise ConfigError(f"{self.dataset} gives no answers to compare replies with.")
        rows = [{"prompt": entry["question"], "answer": str(entry["answer"])} for entry in entries]
        task = TextTask(rows, reward=ends_with_answer)
        task.exact, task.lenient_reward = self.exact, has_answer
        task.is_verifiable = task.has_one_answer = True
        return task


def ends_with_answer(reply: str, example: Mapping[str, Any]) -> float:
    """Whether the reply's final answer is the generator's."""
    return float(answers.is_right(reply, [example["answer"]], question=example.get("prompt", "")))


def has_answer(reply: str, example: Mapping[str, Any]) -> float:
    """Whether the answer is anywhere in the reply."""
    return float(answers.has_answer(reply, [example["answer"]]))
