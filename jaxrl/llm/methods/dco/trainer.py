"""Moves each language's margins to those of a product of experts."""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxrl.core import ConfigError, Mean, Metrics, option
from jaxrl.core.family import EvalRequest, Scores
from jaxrl.llm.methods.dco import consistency
from jaxrl.llm.methods.dco.consistency import Ranking
from jaxrl.llm.methods.dco.questions import Questions, cached_questions
from jaxrl.llm.models.decoder import is_concrete
from jaxrl.llm.tasks.task import TextTask
from jaxrl.llm.training import scoring
from jaxrl.llm.training.components import Loss
from jaxrl.llm.training.dataset import TokenizedDataset, look_up
from jaxrl.llm.training.prompt_samplers import Epochs, deal, first_epoch
from jaxrl.llm.training.rows import Rows
from jaxrl.llm.training.trainer import LanguageTrainer
from jaxrl.llm.training.updates import LanguageState, Terms, Totals


class MarginLoss(Loss):
    """|Δ - target| for each prompt's two rows, where Δ is the first's log-probability's lead."""

    sums_over: ClassVar[Terms] = "prompts"

    def __call__(
        self, log_probs: jax.Array, entropies: jax.Array, rows: Rows, totals: Totals
    ) -> tuple[jax.Array, dict[str, Mean]]:
        errors = jnp.abs(margins(log_probs) - rows.notes["target"][::2])
        return jnp.where(rows.is_live[::2], rows.advantages[::2] * errors, 0).sum(), {}


class DCO(LanguageTrainer):
    """Makes a model rank a question's candidates alike in every language. It reads no label."""

    name: ClassVar[str] = "dco"
    score_metric: ClassVar[str] = "eval/rankc"
    needs_reference: ClassVar[bool] = True
    objective: ClassVar[Loss] = MarginLoss()

    learning_rate: float = option(1e-4, "The optimiser's step size.", minimum=0)
    direction: float = option(1.0, "g, how far the earlier language follows the later.", above=0)
    languages: tuple[str, ...] = option(
        (), "The languages to train, in order. [all, alphabetically]"
    )
    all_languages: bool = option(False, "Whether a step takes every form, and not two.")
    separator: str | None = option(None, "Between a prompt and a candidate. [a space if needed]")
    ranking: Ranking = option("sum", "Over a candidate's tokens, or the mean with its prompt's.")

    def validate(self) -> None:
        super().validate()
        if not isinstance(self.prompts, Epochs):
            raise ConfigError("DCO draws whole questions, so it takes no other prompt sampler.")
        if self.all_languages and is_concrete(self.direction) and self.direction != 1:
            raise ConfigError("With all_languages they count alike, so leave direction at 1.")

    def dataset(self, task: TextTask) -> TokenizedDataset:
        return self.tokenized(consistency.as_choices(task), max_new_tokens=1)

    def questions(self, dataset: TokenizedDataset) -> Questions:
        """What it trains on."""
        return cached_questions(dataset, self.languages, self.separator)

    def check(self, problem: Any) -> None:
        super().check(problem)
        # This refuses if `keep_best` would leave no question to score the best policy on.
        consistency.first_questions(self.questions(self.dataset(problem)), self.eval_examples)

    def needs_host(self, dataset: TokenizedDataset) -> bool:
        return False

    def rows_of_a_prompt(self, dataset: TokenizedDataset) -> tuple[int, int]:
        return 2, self.questions(dataset).length

    def init_components(
        self, key: jax.Array, problem: TextTask, state: LanguageState
    ) -> LanguageState:
        questions = self.questions(self.dataset(problem))
        return state.replace(schedule=first_epoch(key, questions.train_size))

    def step(
        self, key: jax.Array, problem: TextTask, state: LanguageState, iteration: jax.Array
    ) -> tuple[LanguageState, Metrics]:
        context, (order_key, pair_key) = self.context(problem), jax.random.split(key)
        questions, start = self.questions(context.dataset), context.base.starting(state)
        assert start
        schedule, chosen = deal(order_key, state.schedule, self.batch_size)
        forms, counts = look_up(questions.forms, chosen), look_up(questions.counts, chosen)
        rows = questions.rows(*draw_pairs(pair_key, forms, counts, self.all_languages))
        rows = with_targets(rows, context.log_probs(start, rows), self.direction, self.batch_size)
        state, metrics = context.learn(key, state, rows, iteration)
        return state.replace(schedule=schedule), metrics

    def evaluate(self, key: jax.Array, problem: TextTask, state: LanguageState) -> Metrics:
        questions, model = self.questions(self.dataset(problem)), self.current_model(state)
        return consistency.evaluate(model, questions, self.eval_examples, self.ranking)

    @classmethod
    def score_saved(cls, policy: Any, problem: TextTask, request: EvalRequest) -> Scores:
        own = {name: request.options[name] for name in ("languages", "separator", "ranking")}
        measure = functools.partial(consistency.measure_consistency, **own)
        return scoring.score_saved(policy, problem, request, measure)


def margins(log_probs: jax.Array) -> jax.Array:
    """Of rows in pairs, whose masked tokens are 0."""
    return jnp.asarray(log_probs[::2].sum(1) - log_probs[1::2].sum(1))


@functools.partial(jax.jit, static_argnums=3)
def draw_pairs(key: jax.Array, forms: Any, counts: Any, takes_all: bool) -> tuple[Any, Any]:
    """Each question's forms in order, two at random or all, with the same two candidates."""
    language_key, first_key, second_key = jax.random.split(key, 3)
    if not takes_all:
        ranks = jnp.where(forms >= 0, jax.random.uniform(language_key, forms.shape), 2).argsort(1)
        forms = jnp.take_along_axis(forms, ranks[:, :2].sort(1), axis=1)
    first = jax.random.randint(first_key, counts.shape, 0, counts)
    second = (first + jax.random.randint(second_key, counts.shape, 1, counts)) % counts
    return forms.ravel(), jnp.stack([first, second], 1).repeat(forms.shape[1], axis=0)


@functools.partial(jax.jit, static_argnums=3)
def with_targets(rows: Rows, reference: jax.Array, direction: Any, questions: int) -> Rows:
    """A form's own margin under the starting model, plus the other forms' times their weight."""
    own = margins(reference).reshape(questions, -1)
    weights = jnp.where(jnp.arange(own.shape[1]) == 0, direction, 1 / direction)
    targets = own + weights * (own.sum(1, keepdims=True) - own)
    shares = jnp.full_like(rows.advantages, 1 / questions)
    return rows.replace(advantages=shares, notes={"target": targets.ravel().repeat(2)})
