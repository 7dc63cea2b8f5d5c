"""Policy gradients for diffusion models: AGRPO (Zhan, 2026) and diffu-GRPO (Zhao et al., 2025)."""

import abc
import functools
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp

from jaxrl.core import ConfigError, Mean, Metrics, Record, option, static, trees
from jaxrl.llm.generation.token_distribution import Sampling
from jaxrl.llm.generation.unmasking import MaskedSequence
from jaxrl.llm.training.components import Advantage, Loss, StepContext
from jaxrl.llm.training.denoising import view
from jaxrl.llm.training.diffusion import DiffusionTrainer
from jaxrl.llm.training.grpo import GRPO, GroupAdvantage, Synchronous
from jaxrl.llm.training.losses import ClippedLoss, divergence, surrogate
from jaxrl.llm.training.rollouts import Infilling
from jaxrl.llm.training.rows import Rows, token_mean
from jaxrl.llm.training.updates import LanguageState, Terms, Totals

_LEAST_ENTROPY = 1e-8


class StepEstimator(Record):
    """Turns each completion into `count` views, each of the state before one of its steps."""

    count: int = static()
    by_entropy: bool = static()
    stratified: bool = static()
    per_step: int = static()
    end_tokens: tuple[int, ...] = static()
    mask_token: int = static()

    def __call__(self, key: jax.Array, sequence: MaskedSequence, rows: Rows) -> Rows:
        """`sequence` has a row for each completion."""
        chances, live_steps = self.proposal(rows)
        shape = len(chances), self.count
        uniforms = stratified(key, shape) if self.stratified else jax.random.uniform(key, shape)
        steps, weights = draw_steps(uniforms, chances, live_steps)
        return self.views_at(sequence, rows, steps, weights)

    def proposal(self, rows: Rows) -> tuple[jax.Array, jax.Array]:
        """Each step's chance, and the number of steps up to the last that wrote any text."""
        revealed_at, steps = rows.notes["step"], jnp.arange(rows.tokens.shape[1] // self.per_step)
        is_text = ~jnp.isin(rows.tokens, jnp.array(self.end_tokens, jnp.int32))
        live_steps = jnp.where(is_text, revealed_at + 1, 0).max(1)
        chances = jnp.ones((len(is_text), len(steps)))
        if self.by_entropy:
            entropies = jnp.where(rows.is_live[:, None], rows.entropies, 0)
            by_step = jax.vmap(lambda x, at: jax.ops.segment_sum(x, at, len(steps)))
            chances = _LEAST_ENTROPY + by_step(jnp.maximum(entropies, 0), revealed_at)
        chances = jnp.where(steps < jnp.maximum(live_steps, 1)[:, None], chances, 0)
        return chances / chances.sum(1, keepdims=True), live_steps

    def views_at(
        self, sequence: MaskedSequence, rows: Rows, steps: jax.Array, weights: jax.Array
    ) -> Rows:
        """Of these steps, [rows, any number]."""
        count = steps.shape[1]
        rows, sequence = jax.tree.map(lambda x: x.repeat(count, 0), rows), sequence.repeat(count)
        revealed_at, step = rows.notes["step"], steps.reshape(-1, 1)
        columns = (revealed_at != step).argsort(1, stable=True)[:, : self.per_step]

        def revealed(x: jax.Array) -> jax.Array:
            return x[jnp.arange(len(x))[:, None], columns]

        before = sequence.filled(jnp.where(revealed_at < step, rows.tokens, self.mask_token))
        before = before.replace(places=revealed(before.places))
        advantages = jnp.broadcast_to(rows.advantages.reshape(len(step), -1), rows.tokens.shape)
        made = view(rows.ids, before, revealed(rows.tokens), revealed(advantages))
        support = {"support": revealed(rows.notes["support"])} if "support" in rows.notes else {}
        return made.replace(
            mask=made.mask & rows.is_live[:, None],
            log_probs=revealed(rows.log_probs),
            notes=made.notes | support | {"weight": weights.ravel()},
        )


def stratified(key: jax.Array, shape: tuple[int, int]) -> jax.Array:
    """N uniform numbers in a random order, one from each interval of width 1 / N."""
    (order_key, offset_key), size = jax.random.split(key), shape[0] * shape[1]
    offsets = jax.random.uniform(offset_key, (size,))
    return ((jax.random.permutation(order_key, size) + offsets) / size).reshape(shape)


def draw_steps(
    uniforms: jax.Array, chances: jax.Array, live_steps: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """By the inverse CDF, with the weights that make the mean unbiased. No text weighs 0."""
    steps = (chances.cumsum(1)[:, None] <= uniforms[..., None]).sum(2)
    # Rounding can leave the total below a uniform number. That gap belongs to no unlikely step.
    steps = jnp.where(steps < live_steps[:, None], steps, chances.argmax(1)[:, None])
    weights = 1 / (live_steps[:, None] * jnp.take_along_axis(chances, steps, axis=1))
    return steps, jnp.where(live_steps[:, None] > 0, weights, 0)


class _DiffusionGRPO(DiffusionTrainer, GRPO):
    """GRPO, with each epoch on a new view of the completions."""

    scores_as_sampled: ClassVar[bool] = True
    """Whether the loss scores the sampler's tempered distribution."""

    batch_size: int = option(8, "The prompts of an iteration.", minimum=1)
    learning_rate: float = option(1e-4, "The optimiser's step size.", minimum=0)
    rollout: Infilling = Infilling()
    advantage: Advantage = GroupAdvantage(standardize=False)

    def validate(self) -> None:
        super().validate()
        if not isinstance(self.scheduler, Synchronous):
            raise ConfigError(f"{self.name} takes no other scheduler: they need a causal model.")

    @property
    def label(self) -> str:
        return "+".join(dict.fromkeys([self.name, *super().label.split("+")]))

    @abc.abstractmethod
    def views(self, key: jax.Array, context: StepContext, rows: Rows) -> Rows:
        """Those of every epoch in turn, with the log-probabilities of the current weights."""

    def update(
        self, key: jax.Array, context: StepContext, state: LanguageState, rows: Rows
    ) -> tuple[LanguageState, Metrics]:
        return context.learn(
            key,
            state,
            self.views(key, context, rows),
            context.iteration,
            sampling=self.sampling if self.scores_as_sampled else Sampling(),
            num_minibatches=self.num_epochs * self.num_minibatches,
            shuffles=False,
        )


class StepLoss(Loss):
    """AGRPO's: the clipped surrogate, summed over a step's tokens and weighted by its draw."""

    sums_over: ClassVar[Terms] = "rows"

    clip: float = option(0.2, "The ratio is clipped at 1 ± this.", minimum=0, maximum=1)
    kl_weight: float | None = option(None, "Weight of the KL to the starting model.", minimum=0)

    @property
    def needs_reference(self) -> bool:
        return self.kl_weight is not None

    def __call__(
        self, log_probs: jax.Array, entropies: jax.Array, rows: Rows, totals: Totals
    ) -> tuple[jax.Array, dict[str, Mean]]:
        losses, ratio, metrics = surrogate(log_probs, rows, self.clip, self.clip)
        if self.kl_weight is not None:
            estimates = ratio * divergence(log_probs, rows)
            losses += self.kl_weight * estimates
            metrics["kl"] = token_mean(estimates, rows.mask)
        weighted = jnp.where(rows.mask, rows.notes["weight"][:, None] * losses, 0)
        return weighted.sum() / totals.rows, metrics


class AGRPO(_DiffusionGRPO):
    """Treats each denoising step as an action, and learns from a few steps of each completion."""

    name: ClassVar[str] = "agrpo"

    loss: StepLoss = StepLoss()
    num_timesteps: int = option(4, "k, the denoising steps drawn from each completion.", minimum=1)
    proposal: Literal["entropy", "uniform"] = option(
        "entropy", "Draw steps by their entropy, or uniformly."
    )
    stratified: bool = option(True, "Whether a batch's draws are spread evenly.")

    def validate(self) -> None:
        super().validate()
        is_cut = not isinstance(self.sampling.top_p, jax.core.Tracer) and self.sampling.top_p < 1
        if is_cut and self.sampling.top_k is None:
            raise ConfigError("sampling.top_p needs a sampling.top_k: the kept tokens are stored.")

    def views(self, key: jax.Array, context: StepContext, rows: Rows) -> Rows:
        dataset, sequence = context.dataset, context.dataset.masked(rows.prompts)
        estimator = StepEstimator(
            count=self.num_timesteps,
            by_entropy=self.proposal == "entropy",
            stratified=self.stratified,
            per_step=self.rollout.plan(dataset.max_new_tokens).per_step,
            end_tokens=dataset.tokenizer.end_tokens,
            mask_token=self.mask_token,
        )
        return _each_epoch(estimator, key, sequence, rows, self.num_epochs)


class DiffuGRPO(_DiffusionGRPO):
    """Scores every token in one pass, with the whole completion masked and a part of the prompt."""

    name: ClassVar[str] = "diffu_grpo"
    scores_as_sampled: ClassVar[bool] = False

    rollout: Infilling = Infilling(order="confidence")
    loss: Loss = ClippedLoss(clip_low=0.5, clip_high=0.5, kl_weight=0.04, averaging="token")
    num_epochs: int = option(8, "The passes, each with its own mask of the prompt.", minimum=1)
    prompt_mask_rate: float = option(
        0.15, "The chance of masking a prompt token.", minimum=0, maximum=1
    )

    def views(self, key: jax.Array, context: StepContext, rows: Rows) -> Rows:
        masking = jax.tree_util.Partial(one_pass, self.prompt_mask_rate, self.mask_token)
        sequence = context.dataset.masked(rows.prompts)
        views: Rows = _each_epoch(masking, key, sequence, rows, self.num_epochs)
        return views.replace(log_probs=context.log_probs(context.model, views))


def one_pass(
    rate: Any, mask_token: Any, key: jax.Array, sequence: MaskedSequence, rows: Rows
) -> Rows:
    """diffu-GRPO's view."""
    hides = jax.random.uniform(key, sequence.tokens.shape) < rate
    tokens = jnp.where(hides, mask_token, sequence.tokens)
    sequence = sequence.replace(tokens=tokens).filled(mask_token)
    advantages = rows.advantages.reshape(len(rows.mask), -1)
    return view(rows.ids, sequence, rows.tokens, advantages).replace(mask=rows.mask)


@functools.partial(jax.jit, static_argnums=4)
def _each_epoch(
    make: Any, key: jax.Array, sequence: MaskedSequence, rows: Rows, epochs: int
) -> Any:
    sequence, keys = sequence.repeat(rows.per_prompt), jax.random.split(key, epochs)
    return trees.merge_leading_axes(jax.vmap(lambda key: make(key, sequence, rows))(keys))
