"""Rounds of DPO on a model's own completions, as it judges them."""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxrl.core import ConfigError, Faults, Mean, Metrics, option, trees
from jaxrl.core.evidence import Evidence, NoSignal
from jaxrl.core.metrics import Tallies, add_tallies, as_tallies
from jaxrl.llm.generation.token_distribution import Sampling
from jaxrl.llm.methods.self_rewarding.judge import SelfJudge
from jaxrl.llm.methods.self_rewarding.pairs import Pairs, Scored
from jaxrl.llm.models.decoder import Decoder
from jaxrl.llm.tasks.task import TextTask
from jaxrl.llm.training import signal, sizing, updates
from jaxrl.llm.training.context import TrainingContext
from jaxrl.llm.training.dataset import TokenizedDataset, in_batches
from jaxrl.llm.training.decoding import complete
from jaxrl.llm.training.eager import map_keys, when
from jaxrl.llm.training.losses import PreferenceLoss
from jaxrl.llm.training.planner import Draw
from jaxrl.llm.training.rows import Rows, lowest, mean_of_all, token_mean
from jaxrl.llm.training.trainer import LanguageTrainer
from jaxrl.llm.training.updates import LanguageState

_PROMPTS_IN_A_DIAGNOSIS = 64


class RoundState(LanguageState):
    """During a look-ahead, `weights` are that model's."""

    round_start: Any
    """The weights that judge, that each run of DPO starts from, and that are its reference."""
    ids: jax.Array
    pairs: Pairs
    unscored: jax.Array
    """The share of the latest completions on which the judge failed."""


class SelfRewarding(LanguageTrainer):
    """Rejects the starting model's completions, and chooses those of a model a run ahead."""

    name: ClassVar[str] = "temporal_sr"
    score_metric: ClassVar[str] = "eval/reward"
    is_single_turn: ClassVar[bool] = True
    signal_metrics: ClassVar[tuple[str, ...]] = ("train/pairs",)

    learning_rate: float = option(1e-4, "The optimiser's step size.", minimum=0)
    round_prompts: int = option(512, "The prompts of a round.", minimum=1)
    num_samples: int = option(7, "Completions of each model for each prompt.", minimum=2)
    anchored: bool = option(True, "Whether the starting model's completions can be rejected.")
    looks_ahead: bool = option(
        True, "Whether a round begins with a run that only writes completions."
    )
    future_wins_ties: bool = option(True, "Whether the look-ahead model wins at equal scores.")
    keeps_ties: bool = option(False, "Whether to learn from pairs with equal scores.")
    beta: float = option(0.1, "DPO's β, the scale of the log-ratios.", above=0)
    sampling: Sampling = Sampling()
    judge: SelfJudge = SelfJudge()

    def validate(self) -> None:
        super().validate()
        if self.round_prompts % self.batch_size:
            raise ConfigError(
                f"batch_size={self.batch_size} must divide round_prompts={self.round_prompts}."
            )
        self.sampling.require_variety()

    @property
    def label(self) -> str:
        return self.name if self.anchored or self.looks_ahead else "self_rewarding"

    @property
    def objective(self) -> PreferenceLoss:
        return PreferenceLoss(beta=self.beta)

    @property
    def _run_iterations(self) -> int:
        """Those of one run of DPO."""
        return self.round_prompts // self.batch_size

    def budget_warning(self, iterations: int) -> str | None:
        whole = self._run_iterations * (1 + self.looks_ahead)
        if not iterations % whole:
            return None
        return f"The budget ends within a round, which takes {whole * self.batch_size:,} steps."

    def rows_of_a_prompt(self, dataset: TokenizedDataset) -> tuple[int, int]:
        return 2, dataset.max_new_tokens

    def draws(self, dataset: TokenizedDataset) -> tuple[Draw, ...]:
        own = Draw(self.round_prompts, self.num_samples, dataset.max_new_tokens)
        return *super().draws(dataset), own

    def held_bytes(self, dataset: TokenizedDataset, trained: int) -> int:
        """The round's start, and a new state beside the last one, with no gradient there."""
        return 3 * trained

    def needs_host(self, dataset: TokenizedDataset) -> bool:
        return super().needs_host(dataset) or self.judge.function != "task"

    def check(self, problem: Any) -> None:
        super().check(problem)
        self.judge.check(dataset := self.dataset(problem))
        if self.round_prompts > dataset.train_size:
            raise ConfigError(
                f"round_prompts={self.round_prompts} is more than the {dataset.train_size:,} "
                "training prompts."
            )

    def init(self, key: jax.Array, problem: TextTask) -> RoundState:
        state, count = super().init(key, problem), self.round_prompts

        def blank() -> Scored:
            tokens = jnp.full((count, self.dataset(problem).max_new_tokens), -1, jnp.int32)
            return Scored(tokens=tokens, scores=jnp.zeros(count, jnp.float32))

        return RoundState(
            **vars(state),
            round_start=jax.tree.map(jnp.copy, state.weights.params),
            ids=jnp.zeros(count, jnp.int32),
            pairs=Pairs(chosen=blank(), rejected=blank()),
            unscored=jnp.float32(0),
        )

    def step(
        self, key: jax.Array, problem: TextTask, state: Any, iteration: jax.Array
    ) -> tuple[Any, Metrics]:
        context, (run, count) = self.context(problem), divmod(iteration, self._run_iterations)
        is_second = run % (1 + self.looks_ahead) == 1
        state = when((count == 0) & ~is_second, functools.partial(self._begin, key, context), state)
        if self.looks_ahead:
            state = when(
                (count == 0) & is_second, functools.partial(self._return, key, context), state
            )
        ids, tokens, described = _minibatch(state, count, self.batch_size, self.keeps_ties)
        rows = Rows.given(context.dataset.prompts(ids), tokens)
        reference = context.base.with_params(state.round_start)
        state, metrics = context.learn(key, state, rows, count, reference=reference)
        return state, {**_if_any(metrics, rows.mask), **described}

    def evaluate(self, key: jax.Array, problem: TextTask, state: Any) -> Metrics:
        context = self.context(problem)
        dataset, model = context.dataset, context.base.current(state)
        own_score = None if dataset.can_score else functools.partial(self.judge, model, dataset)
        total: Tallies = {}
        bounds = self.judge.score_range(dataset)
        worst = lowest(bounds), lowest(dataset.task.score_range)
        count = min(self.eval_examples, _PROMPTS_IN_A_DIAGNOSIS)
        size = self._sampled_at_once(model, dataset)
        for index, (ids, counts) in enumerate(dataset.held_out_batches(count, size)):
            rows = self._sample(jax.random.fold_in(key, index), model, dataset, ids)
            truth = dataset.score(rows) if dataset.can_score else None
            scores = self.judge(model, dataset, rows)
            total = add_tallies(total, _diagnose(model, rows, scores, truth, counts, worst))
        at_worst = dict(zip(("eval/judged_score", "eval/sampled_reward"), worst, strict=True))
        diagnosis = dataset.with_skipped(total, count, at_worst, self.num_samples)
        return diagnosis | context.evaluate(key, model, own_score, bounds)

    def warnings(self, logged: Mapping[str, float]) -> dict[str, str]:
        if logged.get("train/pairs", 1) > 0:
            return {}
        return {"judge": "No prompt has a pair, so nothing is learnt: the judge scores all alike."}

    def no_signal(self, problem: TextTask, evidence: Evidence) -> NoSignal | None:
        prompts = evidence.iterations * self.batch_size // (1 + self.looks_ahead)
        needed = max(self.round_prompts, signal.groups_needed(self.num_samples))
        if evidence.whole.get("train/pairs", 1) > 0 or prompts < needed:
            return None
        return NoSignal(
            "No prompt has had a pair, because the judge scores all its completions alike. Use "
            "another judge.function, or raise max_new_tokens.",
            is_certain=True,
        )

    def _begin(self, key: jax.Array, context: TrainingContext, state: Any) -> Any:
        """A round's prompts and first pairs."""
        draw_key, current_key, past_key = jax.random.split(key, 3)
        schedule, prompts = self.prompts.draw(
            draw_key, state.schedule, context.dataset, self.round_prompts
        )
        state = state.replace(schedule=schedule, ids=prompts.ids, round_start=state.weights.params)
        current = self._judged(current_key, context.base.current(state), context, state)
        pairs = Pairs.of(current)
        if self.anchored:
            first: Any = context.base.starting(state)
            pairs = pairs.anchored(self._judged(past_key, first, context, state))
        return self._with_new_run(state, pairs, current)

    def _return(self, key: jax.Array, context: TrainingContext, state: Any) -> Any:
        """Keeps the look-ahead model's completions, and discards it."""
        future = self._judged(key, context.base.current(state), context, state)
        return self._with_new_run(state, state.pairs.guided(future, self.future_wins_ties), future)

    def _with_new_run(self, state: RoundState, pairs: Pairs, latest: Scored) -> RoundState:
        params = jax.tree.map(jnp.copy, state.round_start)
        weights = updates.Trainable.create(params, self.make_optimizer())
        return state.replace(weights=weights, pairs=pairs, unscored=jnp.isnan(latest.scores).mean())

    def _judged(
        self, key: jax.Array, author: Decoder, context: TrainingContext, state: Any
    ) -> Scored:
        dataset, judging = context.dataset, context.base.with_params(state.round_start)

        def write(key: jax.Array, ids: jax.Array) -> Scored:
            rows = self._sample(key, author, dataset, ids)
            scores = self.judge(judging, dataset, rows)
            is_sound = jnp.isfinite(scores) & jnp.isfinite(rows.log_probs).all(1)
            return Scored(tokens=rows.padded, scores=jnp.where(is_sound, scores, jnp.nan))

        batches = in_batches(state.ids, self._sampled_at_once(author, dataset))
        written = map_keys(write, jax.random.split(key, len(batches)), batches)
        return jax.tree.map(
            lambda x: x.reshape(-1, self.num_samples, *x.shape[2:])[: self.round_prompts], written
        )

    def _sample(self, key: jax.Array, model: Decoder, dataset: TokenizedDataset, ids: Any) -> Rows:
        prompts, count = dataset.prompts(ids), self.num_samples
        return complete(key, model, dataset, prompts, group_size=count, sampling=self.sampling)

    def _sampled_at_once(self, model: Decoder, dataset: TokenizedDataset) -> int:
        fitting = max(sizing.rows_at_once(model, dataset) // self.num_samples, 1)
        return min(fitting, _PROMPTS_IN_A_DIAGNOSIS)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _minibatch(
    state: RoundState, count: jax.Array, size: int, keeps_ties: bool
) -> tuple[jax.Array, jax.Array, Metrics]:
    """The usable pairs come first. Once they are used up, a run's iterations change nothing."""
    usable = state.pairs.usable(keeps_ties)
    chosen = jax.lax.dynamic_slice_in_dim(jnp.argsort(~usable, stable=True), count * size, size)
    tokens = jnp.stack([state.pairs.chosen.tokens, state.pairs.rejected.tokens], 1)[chosen]
    described: Metrics = {
        "train/pairs": usable.mean(),
        "train/score_gap": token_mean(state.pairs.gaps, jnp.isfinite(state.pairs.gaps)),
        "nonfinite/judged_batches": Faults(count=state.unscored > 0.5, attempts=1),
        "train/unscored": state.unscored,
    }
    tokens = jnp.where(usable[chosen, None, None], tokens, -1)
    return state.ids[chosen], trees.merge_leading_axes(tokens), described


@jax.jit
def _if_any(metrics: Metrics, mask: jax.Array) -> Metrics:
    """So that iterations without pairs do not lower the means."""
    return {
        name: jax.tree.map(lambda x: x * mask.any(), x) if isinstance(x, Mean) else x
        for name, x in metrics.items()
    }


@functools.partial(jax.jit, static_argnums=5)
def _diagnose(
    model: Decoder,
    rows: Rows,
    scores: jax.Array,
    truth: jax.Array | None,
    counts: jax.Array,
    worst: tuple[float | None, float | None],
) -> Tallies:
    """How alike a model's best and worst completions are, and how well it judges them.

    `worst` is the judge's lowest score, and the task's.
    """
    scores = jnp.where(counts[:, None], scores.reshape(len(counts), -1), jnp.nan)
    asked = jnp.broadcast_to(counts[:, None], scores.shape)
    pairs = Pairs.of(Scored(tokens=rows.padded.reshape(*scores.shape, -1), scores=scores))

    def direction(completion: Scored) -> jax.Array:
        mask = jnp.hstack([rows.prompts.mask, completion.tokens >= 0])
        hidden = model.hidden(jnp.hstack([rows.prompts.tokens, completion.tokens]), mask)[0]
        own = hidden[:, -completion.tokens.shape[1] :]
        pooled = own.sum(1, jnp.float32, where=completion.tokens[..., None] >= 0)
        return jnp.asarray(pooled / jnp.linalg.norm(pooled, axis=1, keepdims=True))

    cosines = (direction(pairs.chosen) * direction(pairs.rejected)).sum(1)
    metrics = {
        "eval/judged_score": mean_of_all(scores, asked, worst[0]),
        "eval/pair_cosine": token_mean(cosines, jnp.isfinite(pairs.gaps)),
    }
    if truth is not None:
        truth = jnp.where(counts[:, None], truth.reshape(scores.shape), jnp.nan)
        leads, true_leads = (x[:, :, None] - x[:, None] for x in (scores, truth))
        agrees = jnp.where(jnp.isfinite(leads), jnp.heaviside(leads, 0.5), 0)
        metrics["eval/judge_agreement"] = token_mean(agrees, true_leads > 0)
        metrics["eval/sampled_reward"] = mean_of_all(truth, asked, worst[1])
    failed = asked & ~jnp.isfinite(scores if truth is None else scores + truth)
    faults = Faults(count=failed.sum(), attempts=asked.sum())
    return as_tallies({**metrics, "eval/nonfinite_samples": faults})
