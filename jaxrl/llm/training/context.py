"""What a trainer's `step` and `evaluate` work with."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxrl.core import Record, static
from jaxrl.llm.generation.token_distribution import Sampling
from jaxrl.llm.models.decoder import Decoder
from jaxrl.llm.training import evaluation, packing, updates
from jaxrl.llm.training.base_model import BaseModel
from jaxrl.llm.training.config import TrainerConfig
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.rows import Rows
from jaxrl.llm.training.token_trees import Size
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

    def micro_batch_size(self) -> int:
        """The most prompts in one pass. It refuses a model that the memory cannot train."""
        rows, length = self.trainer.rows_of_a_prompt(self.dataset)
        return self.base.prompts_at_once(self.dataset.prompt_length, rows, length)

    @property
    def eval_limit(self) -> int:
        """The most tokens of a completion in an evaluation."""
        return self.trainer.eval_max_new_tokens or self.dataset.max_new_tokens

    def log_probs(self, model: Decoder, rows: Rows, sampling: Sampling | None = None) -> jax.Array:
        """Of each token of these rows, a micro-batch at a time."""
        size = self.micro_batch_size()
        if sampling is None and packing.applies(model, self.dataset, rows):
            return jnp.asarray(packing.log_probs_of(model, rows, *self._packs(model)))
        return jnp.asarray(updates.log_probs_of(model, rows, sampling or Sampling(), size))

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
            micro_batch_size=self.micro_batch_size(),
            **passes,
        )
        frozen = self.base.frozen
        is_packed = (
            vars(type(options.loss)).get("is_packable")
            and not (sampling or passes)
            and packing.applies(self.base.current(state), self.dataset, rows)
        )
        rows = rows.trimmed() if self.base.architecture.causal and not is_packed else rows
        rows = self.with_reference(reference or self.base.starting(state), rows, sampling)
        if is_packed:
            weights, metrics = packing.learn(
                state.weights, frozen, rows, options, *self._packs(frozen)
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

    def _packs(self, model: Decoder) -> tuple[Size, int]:
        """Their size, and the most prompts in one."""
        count = self.trainer.batch_size
        return packing.size_for(model, self.dataset, count), self.trainer.micro_batch_size or count
