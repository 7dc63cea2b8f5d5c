"""Policy gradients for diffusion models: AGRPO (Zhan, 2026) and diffu-GRPO (Zhao et al., 2025)."""

import abc
import functools
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp

from jaxrl.core import trees
from jaxrl.core.config import option
from jaxrl.core.errors import ConfigError
from jaxrl.core.metrics import Mean, Metrics
from jaxrl.llm.generation.masked_sequence import MaskedSequence
from jaxrl.llm.generation.token_distribution import Sampling
from jaxrl.llm.methods.agrpo import timesteps
from jaxrl.llm.training.advantages import GroupAdvantage
from jaxrl.llm.training.components import Advantage, Loss, StepContext
from jaxrl.llm.training.denoising import view
from jaxrl.llm.training.diffusion import DiffusionTrainer
from jaxrl.llm.training.grpo import GRPO
from jaxrl.llm.training.losses import ClippedLoss, divergence, surrogate
from jaxrl.llm.training.means import token_mean
from jaxrl.llm.training.rollouts import Infilling
from jaxrl.llm.training.rows import Rows
from jaxrl.llm.training.schedulers import Synchronous
from jaxrl.llm.training.updates import LanguageState, Totals


class _DiffusionGRPO(DiffusionTrainer, GRPO):
    """GRPO, with each epoch on a new view of the completions."""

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
            sampling=self._scored(self.sampling),
            num_minibatches=self.num_epochs * self.num_minibatches,
            shuffles=False,
        )

    def _scored(self, sampling: Sampling) -> Sampling:
        return sampling


class StepLoss(Loss):
    """AGRPO's: the clipped surrogate, summed over a step's tokens and weighted by its draw."""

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
        estimator = timesteps.StepEstimator(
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

    def _scored(self, sampling: Sampling) -> Sampling:
        return Sampling()


def one_pass(
    rate: Any, mask_token: Any, key: jax.Array, sequence: MaskedSequence, rows: Rows
) -> Rows:
    """diffu-GRPO's view."""
    hides = jax.random.uniform(key, sequence.tokens.shape) < rate
    sequence = sequence.replace(tokens=jnp.where(hides, mask_token, sequence.tokens)).filled(
        mask_token
    )
    advantages = rows.advantages.reshape(len(rows.mask), -1)
    return view(rows.ids, sequence, rows.tokens, advantages).replace(mask=rows.mask)


@functools.partial(jax.jit, static_argnums=4)
def _each_epoch(
    make: Any, key: jax.Array, sequence: MaskedSequence, rows: Rows, epochs: int
) -> Any:
    sequence, keys = sequence.repeat(rows.per_prompt), jax.random.split(key, epochs)
    return trees.merge_leading_axes(jax.vmap(lambda key: make(key, sequence, rows))(keys))
