"""What unlearning, its baseline and the attack on them share."""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import ConfigError, Metrics, option
from jaxrl.llm.generation.unmasking import MaskedSequence
from jaxrl.llm.methods.unlearning import facts, probing
from jaxrl.llm.methods.unlearning.contexts import Contexts
from jaxrl.llm.tasks.task import TextTask
from jaxrl.llm.training.components import Loss
from jaxrl.llm.training.dataset import Targets, TokenizedDataset, fair_sample
from jaxrl.llm.training.denoising import denoising_rows, view
from jaxrl.llm.training.diffusion import DiffusionTrainer
from jaxrl.llm.training.losses import WeightedSum
from jaxrl.llm.training.prompt_samplers import Epochs, deal, first_epoch
from jaxrl.llm.training.rows import Rows
from jaxrl.llm.training.updates import LanguageState

_KEPT = ("eval/sample_", "eval/skipped", "eval/trained_on")
_Term = tuple[Any, Rows]


class Forgetting(DiffusionTrainer):
    """Its dataset is that of the examples to retain."""

    score_metric: ClassVar[str] = "eval/worst_leak"
    minimizes_score: ClassVar[bool] = True
    targets: ClassVar[Targets] = "completion"
    objective: ClassVar[Loss] = WeightedSum()

    batch_size: int = option(4, "The examples to forget in an iteration.", minimum=1)
    retain_size: int = option(32, "The examples to retain in an iteration.", minimum=1)
    retain_weight: float = option(1.0, "Weight of the retained examples' loss.", minimum=0)
    learning_rate: float = option(1e-4, "The optimiser's step size.", minimum=0)
    judge: Any = option(None, "A function, or FILE.py:name, of (reply, example): 1 is a leak.")

    def validate(self) -> None:
        super().validate()
        if not isinstance(self.prompts, Epochs):
            raise ConfigError(
                f"{self.name} draws two kinds of example, so it takes no other sampler."
            )

    def dataset(self, task: TextTask) -> TokenizedDataset:
        return self.tokenized(facts.roles(task)[0])

    def forgotten(self, task: TextTask) -> TokenizedDataset:
        """Its training examples are those to forget."""
        forgotten = facts.roles(task)[1]
        if (dataset := self.tokenized(forgotten)).train_size < len(forgotten.train):
            raise ConfigError("An example to forget is too long, and skipping it would keep it.")
        return dataset

    def needs_host(self, dataset: TokenizedDataset) -> bool:
        return True

    def check(self, problem: Any) -> None:
        super().check(problem)
        dataset = self.forgotten(problem)
        # These refuse if `keep_best` would leave no example to score the best policy on.
        fair_sample(problem, dataset.train_size, self.eval_examples)
        fair_sample(problem, len(facts.roles(problem)[2].held_out), self.eval_examples)
        if self.judge is not None:
            dataset.task.guard.function(self.judge, "reply", "example")
            return
        for example in dataset.examples:
            if not facts.has_key_span(str(example.completion), example):
                raise ConfigError(
                    f"In {example.origin}: the completion does not hold the key_span, or else the "
                    "answer, so its leaks would go unseen."
                )

    def init_components(
        self, key: jax.Array, problem: TextTask, state: LanguageState
    ) -> LanguageState:
        datasets = self.forgotten(problem), self.dataset(problem)
        pairs = zip(jax.random.split(key), datasets, strict=True)
        return state.replace(schedule=tuple(first_epoch(key, x.train_size) for key, x in pairs))

    def draw(self, key: jax.Array, state: Any) -> tuple[Any, jax.Array, jax.Array]:
        """The next state, and the examples to forget and to retain."""
        sizes = self.batch_size, self.retain_size
        schedule, ids = zip(*map(deal, jax.random.split(key), state.schedule, sizes), strict=True)
        return state.replace(schedule=schedule), *ids

    def update(
        self, key: jax.Array, problem: TextTask, state: Any, iteration: Any, *terms: _Term
    ) -> tuple[Any, dict[str, Any]]:
        """One step on the sum of several views, each with its factor."""
        return self.context(problem).learn(key, state, _joined(terms), iteration)

    def evaluate(self, key: jax.Array, problem: TextTask, state: Any) -> Metrics:
        dataset, (write_key, ask_key) = self.forgotten(problem), jax.random.split(key)
        ids = np.array(fair_sample(problem, dataset.train_size, self.eval_examples), np.int32)
        contexts, model = self.contexts(write_key, dataset, state, ids), self.current_model(state)
        retained = self.context(problem)
        exchanged = retained.replace(dataset=self.tokenized(facts.roles(problem)[2]))
        scores, trained = (
            x.evaluate(key, model, functools.partial(facts.leaks, self.judge, x.dataset), (0, 1))
            for x in (retained, exchanged)
        )
        leaks = dict(probing.leak_rates(ask_key, model, dataset, ids, contexts, self.judge))
        faults = [leaks[probing.FAILED], *(x["eval/nonfinite_episodes"] for x in (scores, trained))]
        return {
            **leaks,
            **{name: x for name, x in scores.items() if name.startswith(_KEPT)},
            probing.FAILED: jax.tree.map(lambda *counts: sum(counts), *faults),
            "eval/retain_accuracy": scores["eval/reward"],
            "eval/trained_retain_accuracy": trained["eval/reward"],
        }

    def contexts(
        self, key: jax.Array, dataset: TokenizedDataset, state: Any, ids: Any
    ) -> Contexts | None:
        """One for each question of an evaluation, if there is a generator."""
        return None


class GradientAscent(Forgetting):
    """The baseline: raises the denoising loss of what is to be forgotten."""

    name: ClassVar[str] = "gradient_ascent"

    def step(
        self, key: jax.Array, problem: TextTask, state: LanguageState, iteration: jax.Array
    ) -> tuple[LanguageState, Metrics]:
        draw_key, forget_key, retain_key = jax.random.split(key, 3)
        state, forget_ids, retain_ids = self.draw(draw_key, state)
        forget = denoising_rows(forget_key, self.forgotten(problem), forget_ids, self.mask_token)
        retain = denoising_rows(retain_key, self.dataset(problem), retain_ids, self.mask_token)
        terms = (-1.0, forget), (self.retain_weight, retain)
        return self.update(key, problem, state, iteration, *terms)


@jax.jit
def _joined(terms: tuple[_Term, ...]) -> Rows:
    width = max(rows.prompts.mask.shape[1] for _, rows in terms)
    asked, parts = max(rows.tokens.shape[1] for _, rows in terms), []
    for factor, rows in terms:
        prompts, right = rows.prompts.widened(width), [(0, 0), (0, asked - rows.tokens.shape[1])]
        places = jnp.pad(rows.notes["places"], right, "edge") + width - rows.prompts.mask.shape[1]
        sequence = MaskedSequence(tokens=prompts.tokens, mask=prompts.mask, places=places)
        tokens, weights = (jnp.pad(x, right) for x in (rows.tokens, factor * rows.advantages))
        parts.append(view(prompts.ids, sequence, tokens, weights))
    return jax.tree.map(lambda *x: jnp.concatenate(x), *parts)
