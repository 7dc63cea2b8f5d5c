"""Learning from given replies: SFT, and DPO (Rafailov et al., 2023)."""

import abc
from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxrl.core.config import option
from jaxrl.core.metrics import Mean, Metrics
from jaxrl.llm.generation.token_distribution import Sampling
from jaxrl.llm.tasks.task import TextTask
from jaxrl.llm.training import evaluation, updates
from jaxrl.llm.training.dataset import Targets, TokenizedDataset
from jaxrl.llm.training.losses import (
    AVERAGING,
    Averaging,
    LikelihoodLoss,
    PreferenceLoss,
    Totals,
    token_mean,
)
from jaxrl.llm.training.rows import Rows
from jaxrl.llm.training.trainer import LanguageState, LanguageTrainer


class _Supervised(LanguageTrainer):
    @abc.abstractmethod
    def measure(self, log_probs: jax.Array, rows: Rows) -> dict[str, Mean]:
        """What to report of held-out rows."""

    def step(
        self, key: jax.Array, problem: TextTask, state: LanguageState, iteration: jax.Array
    ) -> tuple[LanguageState, Metrics]:
        corpus, (draw_key, learn_key) = self.corpus(problem), jax.random.split(key)
        schedule, prompts = self.prompts.draw(draw_key, state.schedule, corpus, self.batch_size)
        rows = corpus.targets(prompts.ids)
        state, metrics, _ = self.learn(learn_key, state, corpus, rows, iteration, Sampling())
        return state.replace(schedule=schedule), updates.of_given_text(metrics)

    def evaluate(self, key: jax.Array, problem: TextTask, state: LanguageState) -> Metrics:
        corpus, model = self.corpus(problem), self.current_model(state)

        def measure(rows: Rows) -> dict[str, Mean]:
            log_probs = self.log_probs(model, corpus, rows, Sampling())
            return self.measure(log_probs, self.with_reference(state, corpus, rows, Sampling()))

        worst = {"eval/preference_accuracy": 0.0}
        scores = evaluation.judge_targets(measure, corpus, self.eval_examples, worst=worst)
        return {**scores, **self.judge_replies(key, corpus, state)}


class SFT(_Supervised):
    """Supervised fine-tuning: raises the likelihood of each completion and its end token."""

    name: ClassVar[str] = "sft"
    score_metric: ClassVar[str] = "eval/loss"
    minimizes_score: ClassVar[bool] = True
    targets: ClassVar[Targets] = "completion"

    averaging: Averaging = option("token", AVERAGING)

    @property
    def objective(self) -> LikelihoodLoss:
        return LikelihoodLoss(averaging=self.averaging)

    def rows_of_a_prompt(self, corpus: TokenizedDataset) -> tuple[int, int]:
        return 1, corpus.target_length

    def measure(self, log_probs: jax.Array, rows: Rows) -> dict[str, Mean]:
        return {"loss": token_mean(-log_probs, rows.mask)}


class DPO(_Supervised):
    """Direct preference optimisation, with the starting model as the reference."""

    name: ClassVar[str] = "dpo"
    score_metric: ClassVar[str] = "eval/preference_accuracy"
    targets: ClassVar[Targets] = "pair"

    beta: float = option(0.1, "Scales the log-ratios. Higher stays nearer the start.", above=0)

    @property
    def objective(self) -> PreferenceLoss:
        return PreferenceLoss(beta=self.beta)

    def rows_of_a_prompt(self, corpus: TokenizedDataset) -> tuple[int, int]:
        return 2, corpus.target_length

    def measure(self, log_probs: jax.Array, rows: Rows) -> dict[str, Mean]:
        totals = Totals.of(rows.mask, rows.tokens.shape[1])
        loss, metrics = self.objective(log_probs, jnp.zeros_like(log_probs), rows, totals)
        return {**metrics, "loss": Mean(total=loss * totals.rows, weight=totals.rows)}
