"""Supervised training of a masked diffusion model."""

from typing import ClassVar

import jax

from jaxrl.core.metrics import Metrics
from jaxrl.llm.generation.token_distribution import Sampling
from jaxrl.llm.tasks.task import TextTask
from jaxrl.llm.training import updates
from jaxrl.llm.training.dataset import Targets
from jaxrl.llm.training.diffusion import objective
from jaxrl.llm.training.diffusion.trainer import DiffusionTrainer
from jaxrl.llm.training.losses import WeightedSum
from jaxrl.llm.training.trainer import LanguageState


class Denoising(DiffusionTrainer):
    """Learns to restore a completion's masked tokens. It makes a checkpoint bidirectional."""

    name: ClassVar[str] = "denoising"
    score_metric: ClassVar[str] = "eval/loss"
    minimizes_score: ClassVar[bool] = True
    targets: ClassVar[Targets] = "completion"
    converts: ClassVar[bool] = True

    @property
    def objective(self) -> WeightedSum:
        return WeightedSum()

    def step(
        self, key: jax.Array, problem: TextTask, state: LanguageState, iteration: jax.Array
    ) -> tuple[LanguageState, Metrics]:
        corpus, (draw_key, mask_key, learn_key) = self.corpus(problem), jax.random.split(key, 3)
        schedule, prompts = self.prompts.draw(draw_key, state.schedule, corpus, self.batch_size)
        rows = objective.denoising_rows(mask_key, corpus, prompts.ids, self.mask_token)
        state, metrics, _ = self.learn(learn_key, state, corpus, rows, iteration, Sampling())
        return state.replace(schedule=schedule), updates.of_given_text(metrics)

    def evaluate(self, key: jax.Array, problem: TextTask, state: LanguageState) -> Metrics:
        corpus, model = self.corpus(problem), self.current_model(state)
        size = self.prompts_at_once(corpus.prompt_length, *self.rows_of_a_prompt(corpus))
        loss = objective.held_out_loss(model, corpus, self.eval_examples, size)
        return {**loss, **self.judge_replies(key, corpus, state)}
