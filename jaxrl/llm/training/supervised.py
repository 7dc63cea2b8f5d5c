"""Learning from given completions: SFT, and DPO (Rafailov et al., 2023)."""

import abc
from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxrl.core import Mean, Metrics, option
from jaxrl.llm.tasks.task import TextTask
from jaxrl.llm.training import evaluation, signal
from jaxrl.llm.training.dataset import Targets, TokenizedDataset
from jaxrl.llm.training.losses import AVERAGING, LikelihoodLoss, PreferenceLoss
from jaxrl.llm.training.rows import Rows, token_mean
from jaxrl.llm.training.trainer import LanguageTrainer
from jaxrl.llm.training.updates import Averaging, LanguageState, Totals


class _Supervised(LanguageTrainer):
    @abc.abstractmethod
    def measure(self, log_probs: jax.Array, rows: Rows) -> dict[str, Mean]:
        """What to report of held-out rows."""

    def rows_of_a_prompt(self, dataset: TokenizedDataset) -> tuple[int, int]:
        return 2 if self.targets == "pair" else 1, dataset.target_length

    def step(
        self, key: jax.Array, problem: TextTask, state: LanguageState, iteration: jax.Array
    ) -> tuple[LanguageState, Metrics]:
        context, (draw_key, learn_key) = self.context(problem), jax.random.split(key)
        dataset = context.dataset
        schedule, prompts = self.prompts.draw(draw_key, state.schedule, dataset, self.batch_size)
        state, metrics = context.learn(learn_key, state, dataset.targets(prompts.ids), iteration)
        return state.replace(schedule=schedule), metrics

    def evaluate(self, key: jax.Array, problem: TextTask, state: LanguageState) -> Metrics:
        context = self.context(problem)
        model = context.base.current(state)
        start = context.base.starting(state) if self.objective.needs_reference else None

        def measure(rows: Rows) -> dict[str, Mean]:
            return self.measure(context.log_probs(model, rows), context.with_reference(start, rows))

        worst = {"eval/preference_accuracy": 0.0}
        scores = evaluation.score_targets(measure, context.dataset, self.eval_examples, worst=worst)
        return scores | context.evaluate(key, model)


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

    def measure(self, log_probs: jax.Array, rows: Rows) -> dict[str, Mean]:
        return {"loss": token_mean(-log_probs, rows.mask)}


class DPO(_Supervised):
    """Direct preference optimisation, with the starting model as the reference."""

    name: ClassVar[str] = "dpo"
    score_metric: ClassVar[str] = "eval/preference_accuracy"
    targets: ClassVar[Targets] = "pair"

    beta: float = option(
        0.1, "β, the scale of the log-ratios. Higher stays nearer the start.", above=0
    )

    @property
    def objective(self) -> PreferenceLoss:
        return PreferenceLoss(beta=self.beta)

    def check_components(self, task: TextTask) -> None:
        signal.check_pairs(self.dataset(task))

    def measure(self, log_probs: jax.Array, rows: Rows) -> dict[str, Mean]:
        totals = Totals.of(rows.mask, rows.tokens.shape[1])
        loss, metrics = self.objective(log_probs, jnp.zeros_like(log_probs), rows, totals)
        return {**metrics, "loss": Mean(total=loss * totals.rows, weight=totals.rows)}
