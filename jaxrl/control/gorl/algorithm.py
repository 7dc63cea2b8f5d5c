"""Generative online reinforcement learning (Zhang, Wan et al., 2026)."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from jaxrl.control.actor_critic.sac import SAC
from jaxrl.control.gorl import decoders, latent_learners
from jaxrl.control.gorl.decoders import ActionDecoder, DecodedPair, FrozenDecoder
from jaxrl.control.gorl.latent_learners import LatentPolicy
from jaxrl.control.ppo.algorithm import PPO
from jaxrl.core import (
    Algorithm,
    ConfigError,
    Environment,
    Metrics,
    Record,
    host_waits,
    option,
    planned,
    trees,
)
from jaxrl.core.config import plans_of
from jaxrl.core.environment import check_continuous
from jaxrl.core.metrics import Tallies, add_tallies, as_tallies
from jaxrl.nn.normalizer import ObservationNormalizer
from jaxrl.rl import collector
from jaxrl.rl.algorithm import blank_observation, check_observed
from jaxrl.rl.collector import Transition
from jaxrl.rl.evaluation import episode_metrics
from jaxrl.rl.replay import Replay

# The learner gets the keys that it would get alone. None of its splits reaches this index.
_OWN_KEY = 2**31 - 1
_MAX_REFIT_STEPS = 2**29


class GoRLState(Record):
    """Everything that GoRL needs to continue."""

    learner: Any
    decoder: FrozenDecoder
    pairs: Replay
    """What has been collected for the coming refit."""


class GoRL(Algorithm):
    """PPO or SAC chooses the noise of a frozen decoder, which is refitted between stages.

    Each stage after the first collects `refit_steps` with the policy that it inherits, refits the
    decoder, resets the learner, and then learns.
    """

    name: ClassVar[str] = "gorl"
    wraps: ClassVar[str | None] = "learner"

    learner: PPO | SAC = option(PPO(), "The method that trains the encoder.")
    decoder: ActionDecoder = option(ActionDecoder(), "The generator of actions.")
    stage_starts: tuple[int, ...] = option(
        planned((1_000_000, 2_000_000, 2_500_000), steps=3e6),
        "The steps at which later stages begin.",
        minimum=1,
    )
    refit_steps: int = option(
        planned(32_768, steps=3e6, grows=False),
        "Steps that a stage collects for its refit.",
        minimum=1,
        maximum=_MAX_REFIT_STEPS,
    )
    latent_penalty: float = option(
        1e-3, "Weight of mean μ² + mean σ² in PPO's loss. SAC has none.", minimum=0
    )
    reset_encoder: bool = option(True, "After a refit, restart the learner at N(0, I).")
    fixed_prior: bool = option(True, "Refit with fresh noise, not with each action's own latent.")

    @property
    def label(self) -> str:
        return self.name if isinstance(self.learner, PPO) else f"{self.name}_{self.learner.name}"

    @property
    def policy_keys(self) -> tuple[str, ...] | None:
        return self.learner.policy_keys

    def for_fine_tuning(self) -> Self:
        """A new stage would discard the encoder and its critics, so it has only those asked for."""
        return self.replace(stage_starts=()) if "stage_starts" in plans_of(self) else self

    def check_start(self, problem: Any, policy: Any, options: Mapping[str, Any]) -> None:
        self.learner.check_start(problem, policy.encoder, options)

    @property
    def warmup_iterations(self) -> int:
        return self.learner.warmup_iterations

    def validate(self) -> None:
        for start, later in itertools.pairwise(self.first_iterations):
            if later < start + self._iterations_to_first_update:
                raise ConfigError(
                    f"stage_starts={self.stage_starts} must rise by more than refit_steps="
                    f"{self.refit_steps} and any warmup_steps, in whole iterations of "
                    f"{self.steps_per_iteration} steps. Otherwise a stage has no steps to learn in."
                )
        if self.decoder.kind == "gaussian" and not self.fixed_prior:
            raise ConfigError("fixed_prior=False needs a decoder of the kind flow or diffusion.")
        if self.learner.has_encoder:
            raise ConfigError(
                f"GoRL cannot wrap {self.learner.label}. "
                "It takes PPO or SAC on states, with no memory."
            )
        if self.learner.label != self.learner.name:
            raise ConfigError(
                f"GoRL cannot wrap {self.learner.label}: its regulariser would smooth the latents, "
                "not the actions."
            )

    def check(self, problem: Environment) -> None:
        check_observed(problem, self.learner.actor_keys, self.learner.critic_keys)
        check_continuous(problem, type(self).__name__)

    def budget_warning(self, iterations: int) -> str | None:
        refitted = [x for x in self.first_iterations if x + self.refit_iterations <= iterations]
        if not self.stage_starts:
            return self.learner.budget_warning(iterations)
        if not refitted:
            return (
                "The budget ends before the first refit, so the decoder stays the identity. "
                "Raise it, or lower stage_starts."
            )
        if iterations < refitted[-1] + self._iterations_to_first_update:
            return (
                "The budget ends just after a refit, with an encoder that has not yet been trained "
                "on its decoder. Raise it."
            )
        return None

    @property
    def steps_per_iteration(self) -> int:
        return self.learner.steps_per_iteration

    @property
    def first_iterations(self) -> list[int]:
        """The first iteration of each stage after stage 0."""
        return [-(-start // self.steps_per_iteration) for start in self.stage_starts]

    @property
    def refit_iterations(self) -> int:
        """The iterations at the start of such a stage that only collect."""
        return -(-self.refit_steps // self.steps_per_iteration)

    @property
    def _iterations_to_first_update(self) -> int:
        return self.refit_iterations + max(1, self.learner.warmup_iterations)

    def init(self, key: jax.Array, problem: Any) -> GoRLState:
        observation = blank_observation(problem)
        action = jnp.zeros(problem.action_space.size, jnp.float32)
        pair = DecodedPair(observation=observation, latent=action, decoded=action)
        keys = self.learner.hiding_privileged(problem).actor_keys
        normalizer = ObservationNormalizer.create(observation, keys, True)
        learner, decoder_key = self.learner.init(key, problem), jax.random.fold_in(key, _OWN_KEY)
        return GoRLState(
            learner=learner,
            decoder=decoders.init_decoder(self.decoder, decoder_key, normalizer, pair),
            pairs=Replay.create(pair, self.refit_iterations * self.steps_per_iteration),
        )

    def step(
        self, key: jax.Array, problem: Environment, state: GoRLState, iteration: jax.Array
    ) -> tuple[GoRLState, Metrics]:
        rollout_key, learner_key = jax.random.split(key)
        stage, age = position_in_schedule(self, iteration)
        policy = self.policy(state)
        slots, rollout, rollout_metrics = collector.collect(
            rollout_key, problem, policy, state.learner.slots, self.learner.unroll_length
        )

        def learn(learner: Any) -> tuple[Any, Metrics]:
            return latent_learners.learn(
                self.learner, learner_key, problem, learner, rollout, age, self.latent_penalty
            )

        def consolidate(state: GoRLState) -> tuple[GoRLState, Metrics]:
            return refit_and_reset(self, jax.random.fold_in(key, _OWN_KEY), problem, state)

        learner, learner_metrics = _run_if(age >= 0, learn, state.learner.replace(slots=slots))
        state = state.replace(learner=learner, pairs=keep_pairs(state.pairs, rollout, age < 0))
        state, refit_metrics = _run_if(age == -1, consolidate, state)
        return state, {
            **rollout_metrics,
            **add_tallies(learner_metrics, refit_metrics),
            "train/stage": stage,
        }

    def evaluate(self, key: jax.Array, problem: Environment, state: GoRLState) -> Metrics:
        return episode_metrics(key, problem, self.policy(state), self.learner.eval_episodes)

    def evaluation_cost(self, problem: Environment) -> float:
        return self.learner.evaluation_cost(problem)

    def policy(self, state: GoRLState) -> LatentPolicy:
        encoder: Any = self.learner.policy(state.learner)
        return LatentPolicy(encoder=encoder, decoder=state.decoder)


def position_in_schedule(gorl: GoRL, iteration: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The stage, and the iterations that its learner has had. That is negative while collecting."""
    starts = jnp.array(gorl.first_iterations, jnp.int32)
    stage = jnp.sum(iteration >= starts, dtype=jnp.int32)
    first_updates = jnp.concatenate([jnp.zeros(1, jnp.int32), starts + gorl.refit_iterations])
    return stage, iteration - first_updates[stage]


def keep_pairs(pairs: Replay, rollout: Transition, wanted: jax.Array) -> Replay:
    """Adds the valid steps of a rollout, if they are `wanted`."""
    steps = trees.merge_leading_axes(rollout)
    rows = DecodedPair(
        observation=steps.observation,
        latent=steps.extras["sample"],
        decoded=steps.extras["decoded"],
    )
    return pairs.add(rows, steps.valid & wanted)


def refit_and_reset(
    gorl: GoRL, key: jax.Array, env: Environment, state: GoRLState
) -> tuple[GoRLState, Metrics]:
    """Moves the policy's behaviour into the decoder, and starts the learner on top of that."""
    refit_key, reset_key = jax.random.split(key)
    decoder, metrics = decoders.refit(
        gorl.decoder, refit_key, state.decoder, state.pairs, fixed_prior=gorl.fixed_prior
    )
    learner = latent_learners.begin_stage(
        gorl.learner, reset_key, env, state.learner, reset=gorl.reset_encoder
    )
    return GoRLState(learner=learner, decoder=decoder, pairs=state.pairs.emptied()), metrics


def _run_if(
    is_due: jax.Array, update: Callable[[Any], tuple[Any, Metrics]], state: Any
) -> tuple[Any, Tallies]:
    """Runs `update(state)`, or else reports nothing."""

    @jax.jit  # So that finding the metrics' names does not trace it again.
    def tallied(state: Any) -> tuple[Any, Tallies]:
        state, metrics = update(state)
        return trees.strongly_typed(state), as_tallies(metrics)

    # A loop of one turn or none updates buffers in place, where `cond` would copy them.
    start = state, trees.zeros_like(tallied.eval_shape(state)[1])
    with host_waits.usual_turns(1):
        return jax.lax.fori_loop(
            jnp.int32(0), is_due.astype(jnp.int32), lambda _, carry: tallied(carry[0]), start
        )
