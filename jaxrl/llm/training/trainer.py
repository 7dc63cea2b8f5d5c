"""The base class of all algorithms that train a language model."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import ConfigError
from jaxrl.core.family import EvalRequest, Scores
from jaxrl.core.record import find_type
from jaxrl.llm.cache import forget
from jaxrl.llm.models import sharding
from jaxrl.llm.models.architecture import is_tiny
from jaxrl.llm.models.decoder import Decoder
from jaxrl.llm.tasks.task import TextTask
from jaxrl.llm.training import evaluation, refusal, scoring, sizing, updates
from jaxrl.llm.training.base_model import BaseModel
from jaxrl.llm.training.components import PromptSampler
from jaxrl.llm.training.config import TrainerConfig
from jaxrl.llm.training.context import TrainingContext
from jaxrl.llm.training.dataset import Encoding, Targets, TokenizedDataset, tokenize
from jaxrl.llm.training.model_config import describe_passes
from jaxrl.llm.training.policy import LanguagePolicy
from jaxrl.llm.training.prompt_samplers import Epochs
from jaxrl.llm.training.updates import LanguageState


class LanguageTrainer(TrainerConfig):
    """A method says which rows an iteration learns from, and by which loss.

    It defines `objective`, `rows_of_a_prompt`, `step` and `evaluate`. The last two do their work
    through `self.context(problem)`.
    """

    targets: ClassVar[Targets] = None
    """The given completions that its dataset holds: `completion`, `pair` or None."""
    is_single_turn: ClassVar[bool] = False
    """Whether it refuses a task of several turns."""

    prompts: PromptSampler = Epochs()

    def context(self, task: TextTask) -> TrainingContext:
        """The base model and the dataset, with the means to learn from rows and to evaluate."""
        dataset = self.dataset(task)
        return TrainingContext(trainer=self, base=BaseModel(self, task, dataset), dataset=dataset)

    def dataset(self, task: TextTask) -> TokenizedDataset:
        """What it trains on."""
        return self.tokenized(task)

    def tokenized(self, task: TextTask, **changes: Any) -> TokenizedDataset:
        """A task in this model's tokens. `changes` are fields of `Encoding`."""
        base = BaseModel(self, task)
        encoding = Encoding(
            tokenizer=base.tokenizer,
            targets=self.targets,
            chat=self.chat,
            max_length=base.architecture.length_limit(self.max_length),
            max_new_tokens=self.max_new_tokens,
            reserved=self.eval_max_new_tokens or 0,
            skip_long=self.skip_long,
        )
        return tokenize(task, dataclasses.replace(encoding, **changes))

    def current_model(self, state: LanguageState) -> Decoder:
        """The model as trained so far."""
        return BaseModel(self).current(state)

    def needs_host(self, dataset: TokenizedDataset) -> bool:
        """Whether a step or an evaluation reads text."""
        return dataset.can_score and not dataset.is_exact

    def check_components(self, task: TextTask) -> None:
        """Raises `ConfigError` if one of them cannot serve this task. `check` calls it first."""

    def init_components(
        self, key: jax.Array, problem: TextTask, state: LanguageState
    ) -> LanguageState:
        """Adds to the first weights the state of whatever chooses and scores the examples."""
        return state.replace(schedule=self.prompts.init(key, self.dataset(problem)))

    def check(self, problem: Any) -> None:
        if not isinstance(problem, TextTask):
            raise ConfigError(f"{self.name} trains on text, such as envs.make('Arithmetic').")
        problem.refresh()
        forget(problem.guard)  # The files of its functions may have been edited since the last run.
        self.check_components(problem)
        if problem.environment and self.is_single_turn:
            raise ConfigError(f"{problem.name} has several turns, and {self.label} takes one.")
        if not (BaseModel(self, problem).architecture.causal or self.unmasking):
            raise ConfigError(
                f"{self.label} predicts the next token, so it needs causal=True. Diffusion models "
                "train with denoising, agrpo and diffu_grpo."
            )
        context = self.context(problem)
        context.dataset.held_out_sample(self.eval_examples)  # Refuses if keep_best leaves none.
        if context.eval_limit < context.dataset.longest_answer:
            raise ConfigError(
                f"An answer takes up to {context.dataset.longest_answer} tokens with its end, so a "
                f"limit of {context.eval_limit} new tokens is too low."
            )
        sharding.make_mesh(self.mesh)  # Refuses if the devices are too few.
        refusal.require_room(self, context.dataset)

    def describe_plan(self, problem: TextTask) -> str | None:
        context = self.context(problem)
        if is_tiny(architecture := context.base.architecture):
            return None
        plan = context.base.plan(context.dataset)
        size = (
            f"{plan.tokens:,} tokens" if sizing.is_packed(architecture) else f"{plan.rows:,} rows"
        )
        return describe_passes(plan, size)

    def is_compiled(self, problem: TextTask) -> bool:
        context = self.context(problem)
        is_small = sizing.fits_in_a_program(context.base.architecture, context.dataset)
        return is_small and self.mesh is None and not self.needs_host(context.dataset)

    def init(self, key: jax.Array, problem: TextTask) -> LanguageState:
        self.check_defaults()
        model_key, schedule_key = jax.random.split(key)
        params = BaseModel(self, problem).first_params(model_key)
        keeps_start = self.model is None and self.needs_reference
        state = LanguageState(
            weights=updates.Trainable.create(params, self.make_optimizer()),
            schedule=None,
            reference=jax.tree.map(jnp.copy, params) if keeps_start else None,
        )
        return self.init_components(schedule_key, problem, state)

    def shardings(self, state: LanguageState) -> Any:
        mesh = sharding.make_mesh(self.mesh)
        return mesh and sharding.of_weights(mesh, BaseModel(self).architecture, state)

    def policy(self, state: LanguageState) -> LanguagePolicy:
        return BaseModel(self).policy(state.weights.params)

    def samples(self, problem: Any, snapshots: Mapping[str, np.ndarray]) -> list[dict[str, Any]]:
        return evaluation.read_samples(self.dataset(problem), snapshots)

    @classmethod
    def score_saved(cls, policy: Any, problem: TextTask, request: EvalRequest) -> Scores:
        sampler = find_type(request.options["prompts"]["type"])
        if sampler and issubclass(sampler, PromptSampler):
            problem = sampler.prepare_for_scoring(problem)
        return scoring.score_saved(policy, problem, request)
