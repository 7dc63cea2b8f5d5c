"""What a trainer's `step` and `evaluate` work with."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

from jaxrl.core import Record, static
from jaxrl.llm.generation.token_distribution import Sampling
from jaxrl.llm.models.decoder import Decoder
from jaxrl.llm.training import evaluation, packing, updates
from jaxrl.llm.training.base_model import BaseModel
from jaxrl.llm.training.config import TrainerConfig
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.rows import Rows
from jaxrl.llm.training.updates import LanguageState

State = TypeVar("State", bound=LanguageState)


class TrainingContext(Record):
    """A trainer bound to its base model and to a dataset.

    Those two own all that is slow to make: the checkpoint's weights, the tables of tokens, and
    whatever a method derives from them. A context itself costs nothing, so each call makes its own.
    """

    trainer: TrainerConfig
    base: BaseModel = static()
    dataset: TokenizedDataset = static()

    @property
    def room(self) -> packing.Room:
        """What one pass may hold, by the plan and the trainer's `micro_batch_size`."""
        plan = self.base.plan(self.dataset)
        return packing.Room(plan.tokens, plan.rows, self.trainer.micro_batch_size)

    @property
    def eval_limit(self) -> int:
        """The most tokens of a completion in an evaluation."""
        return self.trainer.eval_max_new_tokens or self.dataset.max_new_tokens

    def log_probs(self, model: Decoder, rows: Rows, sampling: Sampling | None = None) -> jax.Array:
        """Of each token of these rows, a micro-batch at a time."""
        return packing.log_probs(model, self.dataset, rows, self.room, sampling)

    def with_reference(
        self, reference: Decoder | None, rows: Rows, sampling: Sampling | None = None
    ) -> Rows:
        """Adds a model's log-probabilities, if the loss needs them."""
        if not (self.trainer.objective.needs_reference and reference):
            return rows
        return rows.replace(reference_log_probs=self.log_probs(reference, rows, sampling))

    def learn(
        self,
        key: jax.Array,
        state: State,
        rows: Rows,
        iteration: jax.Array,
        *,
        sampling: Sampling | None = None,
        reference: Decoder | None = None,
        **passes: Any,
    ) -> tuple[State, dict[str, Any]]:
        """Gradient steps on these rows. Outside `jit`, it uses the state's weights up.

        Args:
          sampling: That which drew the rows. Leave it out for text that is given.
          reference: The model that the loss compares with. By default it is the starting model.
          **passes: `num_epochs`, `num_minibatches` and `shuffles`.
        """
        options = updates.UpdateOptions(
            loss=self.trainer.objective,
            sampling=sampling or Sampling(),
            optimizer=self.trainer.optimizer_at(iteration),
            length_limit=rows.tokens.shape[1],
            rows_at_once=self.room.rows_of(rows),
            **passes,
        )
        frozen, is_packed = self.base.frozen, packing.applies(self.base.current(state), rows)
        rows = rows.trimmed() if self.base.architecture.causal and not is_packed else rows
        if options.loss.needs_reference:
            rows = self.with_reference(reference or self.base.starting(state), rows, sampling)
        if is_packed:
            weights, metrics = packing.learn(
                key, state.weights, frozen, self.dataset, rows, options, self.room
            )
        else:
            weights, metrics = updates.learn(key, state.weights, frozen, rows, options)
        kept = {x: metrics[x] for x in metrics if sampling or x not in updates.OF_SAMPLES}
        return state.replace(weights=weights), kept

    def evaluate(
        self,
        key: jax.Array,
        model: Decoder,
        score: Callable[[Rows], jax.Array] | None = None,
        score_range: tuple[float, float] | None = None,
    ) -> dict[str, Any]:
        """The task's scores, or `score(rows)`, of greedy completions of held-out prompts."""
        if not (score or self.dataset.can_score):
            return {}
        return evaluation.score_completions(
            key,
            model,
            self.dataset,
            count=self.trainer.eval_examples,
            max_new_tokens=self.eval_limit,
            score=score,
            score_range=score_range,
            unmasking=self.trainer.unmasking,
        )
