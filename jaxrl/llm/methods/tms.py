"""Trajectory-mixed supervision (Khan et al., 2026)."""

import itertools
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import ConfigError, Mean, Metrics, option, planned
from jaxrl.core.family import EvalRequest, Scores
from jaxrl.core.metrics import Tallies, add_tallies, as_tallies
from jaxrl.llm.cache import derived
from jaxrl.llm.tasks import overlap
from jaxrl.llm.tasks.task import TextTask
from jaxrl.llm.training import evaluation, sizing
from jaxrl.llm.training.components import Loss
from jaxrl.llm.training.context import TrainingContext
from jaxrl.llm.training.dataset import MAX_TOKENS, Targets, TokenizedDataset, in_batches
from jaxrl.llm.training.decoding import complete
from jaxrl.llm.training.eager import map_keys, when
from jaxrl.llm.training.losses import WeightedSum
from jaxrl.llm.training.planner import Draw
from jaxrl.llm.training.rows import Rows, token_mean
from jaxrl.llm.training.trainer import LanguageTrainer
from jaxrl.llm.training.updates import LanguageState

_OF_RETENTION = {
    "eval/reward": "eval/retained_reward",
    "eval/nonfinite_episodes": "eval/nonfinite_retained",
    "eval/skipped": "eval/skipped_retained",
}


class TrajectoryState(LanguageState):
    """Both stages start from `seed`, so they have the same first weights and order of examples."""

    seed: jax.Array
    harvest: jax.Array
    """[examples, checkpoints, length], padded with -1."""
    lowest_divergence: jax.Array


class TMS(LanguageTrainer):
    """SFT, and then SFT again from the start, on labels mixed with the first run's samples."""

    name: ClassVar[str] = "tms"
    score_metric: ClassVar[str] = "eval/label_divergence"
    minimizes_score: ClassVar[bool] = True
    targets: ClassVar[Targets] = "completion"
    needs_reference: ClassVar[bool] = True
    objective: ClassVar[Loss] = WeightedSum()

    teacher_steps: int = option(
        planned(32_000, steps=64_000),
        "Examples in the first stage. [half of the budget]",
        minimum=1,
    )
    num_checkpoints: int = option(
        10, "T, the checkpoints that each answer every prompt.", minimum=1
    )
    label_weight: float = option(
        0.25, "α, the chance that a target is the label.", minimum=0, maximum=1
    )
    authors: Literal["trajectory", "start", "end"] = option(
        "trajectory", "Who writes the completions."
    )
    harvest_length: int | None = option(
        None, "The most tokens that a checkpoint writes. [twice the longest label]", minimum=1
    )

    def validate(self) -> None:
        super().validate()
        if self._teacher_iterations < self.num_checkpoints:
            raise ConfigError(
                f"teacher_steps={self.teacher_steps} is {self._teacher_iterations} iterations, too "
                f"few for num_checkpoints={self.num_checkpoints}."
            )

    @property
    def _teacher_iterations(self) -> int:
        """S."""
        return -(-self.teacher_steps // self.batch_size)

    def budget_warning(self, iterations: int) -> str | None:
        if iterations > self._teacher_iterations:
            return None
        return "The budget ends within teacher_steps, so this is plain SFT until it is raised."

    def dataset(self, task: TextTask) -> TokenizedDataset:
        return self.tokenized(roles(task)[0])

    def rows_of_a_prompt(self, dataset: TokenizedDataset) -> tuple[int, int]:
        return 1, max(self._harvest_length(dataset), dataset.target_length)

    def draws(self, dataset: TokenizedDataset) -> tuple[Draw, ...]:
        return *super().draws(dataset), Draw(dataset.train_size, 1, self._harvest_length(dataset))

    def held_bytes(self, dataset: TokenizedDataset, trained: int) -> int:
        """The student's first state is made beside the teacher's last, with no gradient there."""
        return 2 * trained

    def is_compiled(self, problem: TextTask) -> bool:
        kept = self._retention(problem)
        return super().is_compiled(problem) and not (kept and self.needs_host(kept))

    def check(self, problem: Any) -> None:
        super().check(problem)
        dataset, length = self.dataset(problem), self._harvest_length(self.dataset(problem))
        dataset.require_one_completion(self.name)
        if dataset.prompt_length + length > dataset.max_length:
            raise ConfigError(
                f"With completions of harvest_length={length}, the longest prompt needs more than "
                f"{dataset.max_length:,} tokens."
            )
        if (size := dataset.train_size * self.num_checkpoints * length) > MAX_TOKENS:
            raise ConfigError(
                f"The harvest would have {size:,} tokens, and the limit is {MAX_TOKENS:,}. "
                "Lower harvest_length or num_checkpoints, or use fewer examples."
            )
        self._retention(problem)

    def init(self, key: jax.Array, problem: TextTask) -> TrajectoryState:
        dataset = self.dataset(problem)
        shape = dataset.train_size, self.num_checkpoints, self._harvest_length(dataset)
        return TrajectoryState(
            **vars(super().init(key, problem)),
            seed=jax.random.key_data(key),
            harvest=jnp.full(shape, -1, jnp.int32),
            lowest_divergence=jnp.float32(jnp.inf),
        )

    def step(
        self, key: jax.Array, problem: TextTask, state: Any, iteration: jax.Array
    ) -> tuple[Any, Metrics]:
        context, (harvest_key, mix_key) = self.context(problem), jax.random.split(key)
        dataset, turn = context.dataset, self._teacher_iterations
        is_student = iteration >= turn
        count = iteration - turn * is_student  # Within this stage.
        state = when(
            (iteration == self._writing_times).any(),
            lambda state: self._harvest(harvest_key, dataset, state, iteration),
            state,
        )
        state = when(iteration == turn, lambda state: self._restart(problem, state), state)
        state = when(self._is_checkpoint(count), lambda x: self._note_divergence(context, x), state)

        order_key = jax.random.fold_in(jax.random.wrap_key_data(state.seed), count)
        schedule, prompts = self.prompts.draw(order_key, state.schedule, dataset, self.batch_size)
        label_weight = jnp.where(is_student, self.label_weight, 1)
        labels, harvest = dataset.target_tokens(prompts.ids), state.harvest[prompts.ids]
        rows = Rows.given(prompts, mixed_targets(mix_key, labels, harvest, label_weight))
        # A constant, since dividing by this batch's tokens would change the mixture.
        weight = 1 / (self.batch_size * _mean_length(dataset))
        rows = rows.replace(advantages=rows.advantages + weight)
        state, metrics = context.learn(key, state, rows, count)
        return state.replace(schedule=schedule), metrics | {"is_student": jnp.float32(is_student)}

    def evaluate(self, key: jax.Array, problem: TextTask, state: Any) -> Metrics:
        context, kept = self.context(problem), self._retention(problem)
        dataset, divergence = context.dataset, self._label_divergence(context, state)
        labels = dataset.target_tokens(np.arange(dataset.train_size))
        return {
            **dataset.with_skipped({"eval/label_divergence": divergence}, self.eval_examples, {}),
            "eval/drift": jnp.maximum(divergence - state.lowest_divergence, 0),
            **_copied_labels(labels, state.harvest),
            **context.evaluate(key, context.base.current(state)),
            **(self._retained(key, context.replace(dataset=kept), state) if kept else {}),
        }

    @classmethod
    def score_saved(cls, policy: Any, problem: TextTask, request: EvalRequest) -> Scores:
        return super().score_saved(policy, roles(problem)[0], request)

    def _label_divergence(self, context: TrainingContext, state: Any) -> jax.Array:
        """PLD: the mean of -log π(label) over held-out examples."""

        def measure(rows: Rows) -> dict[str, Mean]:
            log_probs = context.log_probs(context.base.current(state), rows)
            return {"pld": token_mean(-log_probs.sum(1), rows.is_live)}

        found = evaluation.score_targets(measure, context.dataset, self.eval_examples)["eval/pld"]
        return jnp.asarray(found.total / found.weight)

    @property
    def _checkpoints(self) -> np.ndarray:
        """The iterations after which they are taken: ⌈tS / T⌉."""
        numbers = np.arange(1, self.num_checkpoints + 1)
        return (-(-numbers * self._teacher_iterations // self.num_checkpoints)).astype(np.int32)

    @property
    def _writing_times(self) -> np.ndarray:
        times = {"trajectory": self._checkpoints, "start": 0, "end": self._teacher_iterations}
        return np.broadcast_to(np.asarray(times[self.authors], np.int32), self.num_checkpoints)

    def _is_checkpoint(self, count: Any) -> Any:
        return ((count - self._checkpoints) % self._teacher_iterations == 0).any()

    def _harvest(
        self, key: jax.Array, dataset: TokenizedDataset, state: Any, iteration: Any
    ) -> Any:
        """One that reaches the limit gets no end token, which would teach stopping early."""
        model, length = self.current_model(state), self._harvest_length(dataset)
        times = 1 if self.authors == "trajectory" else self.num_checkpoints
        ids = np.arange(dataset.train_size, dtype=np.int32).repeat(times)
        batches = in_batches(ids, sizing.rows_at_once(model, dataset, length))

        def write(key: jax.Array, ids: jax.Array) -> jax.Array:
            return complete(key, model, dataset, dataset.prompts(ids), max_new_tokens=length).padded

        written = map_keys(write, jax.random.split(key, len(batches)), batches)
        written = written.reshape(-1, length)[: len(ids)].reshape(-1, times, length)
        is_due = (iteration == self._writing_times)[:, None]
        return state.replace(harvest=jnp.where(is_due, written, state.harvest))

    def _restart(self, problem: TextTask, state: Any) -> Any:
        fresh = self.init(jax.random.wrap_key_data(state.seed), problem)
        return fresh.replace(harvest=state.harvest)

    def _note_divergence(self, context: TrainingContext, state: Any) -> Any:
        divergence = self._label_divergence(context, state)
        return state.replace(lowest_divergence=jnp.fmin(state.lowest_divergence, divergence))

    def _retained(self, key: jax.Array, context: TrainingContext, state: Any) -> Metrics:
        """The task's score on the retention prompts, and KL(start ‖ now) by the start's samples."""
        dataset, total = context.dataset, Tallies()
        model, start = context.base.current(state), context.base.starting(state)
        assert start
        size = sizing.rows_at_once(start, dataset)
        for ids, counts in dataset.held_out_batches(self.eval_examples, size):
            rows = complete(key, start, dataset, dataset.prompts(ids))
            gaps = (rows.log_probs - context.log_probs(model, rows)).sum(1)
            total = add_tallies(total, as_tallies({"eval/retention_kl": token_mean(gaps, counts)}))
        scores = context.evaluate(key, model)
        return total | {new: scores[name] for name, new in _OF_RETENTION.items() if name in scores}

    def _retention(self, task: TextTask) -> TokenizedDataset | None:
        kept = roles(task)[1]
        return self.tokenized(kept, targets=None) if kept else None

    def _harvest_length(self, dataset: TokenizedDataset) -> int:
        return self.harvest_length or 2 * dataset.target_length


@jax.jit
def mixed_targets(key: jax.Array, labels: Any, harvest: jax.Array, label_weight: Any) -> jax.Array:
    """For each example its label, or else the whole completion of a random checkpoint."""
    (label_key, checkpoint_key), count = jax.random.split(key), len(labels)
    chosen = jax.random.randint(checkpoint_key, (count,), 0, harvest.shape[1])
    is_label = jax.random.uniform(label_key, (count, 1)) < label_weight
    labels, completions = _equally_wide(labels, harvest[jnp.arange(count), chosen])
    return jnp.where(is_label, labels, completions)


@jax.jit
def _copied_labels(labels: jax.Array, harvest: jax.Array) -> dict[str, Mean]:
    """If every completion is its label, TMS is SFT."""
    labels, harvest = _equally_wide(labels[:, None], harvest)
    is_copy, is_written = (labels == harvest).all(2).T, harvest[..., 0].T >= 0
    pairs = enumerate(zip(is_copy, is_written, strict=True), 1)
    return {f"eval/copied_labels_{number}": token_mean(*pair) for number, pair in pairs}


def _equally_wide(*arrays: Any) -> list[jax.Array]:
    width = max(x.shape[-1] for x in arrays)
    pads = ([(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])] for x in arrays)
    return [jnp.pad(x, pad, constant_values=-1) for x, pad in zip(arrays, pads, strict=True)]


@derived
def _mean_length(dataset: TokenizedDataset) -> float:
    return float((dataset.target_tokens(np.arange(dataset.train_size)) >= 0).sum(1).mean())


@derived
def roles(task: TextTask) -> tuple[TextTask, TextTask | None]:
    """What is learnt, and the examples marked `retention`, which are only ever scored."""
    kept, sides = task.marked("retention")
    if not kept:
        return task, None
    if not all(sides):
        raise ConfigError(
            "Too few examples are left to train and score without those of retention."
        )
    repeats = overlap.is_among(sides[0], kept, None) if task.drop_overlap else ()
    for example in itertools.compress(sides[0], repeats):
        raise ConfigError(
            f"In {example.origin}: another row with this prompt is marked for retention, and so "
            "must not be trained on. Mark both, or set drop_overlap to false."
        )
    return task.with_examples(*sides), task.with_examples(kept[:1], kept)
