"""Reparameterization flow policy optimisation (Zhong et al., 2026). Partly a reconstruction."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxrl.control.diffsim.chunk_policy import ChunkPolicy
from jaxrl.control.diffsim.short_horizon import Regularizers, ShortHorizon
from jaxrl.control.flows.paths import draw_noise_and_time, flow_matching_loss, init_timed
from jaxrl.core import Box, ConfigError, Record, option
from jaxrl.core.random_streams import fast_keys
from jaxrl.nn.networks import LayerNormMLP, Network
from jaxrl.nn.normalizer import ObservationNormalizer
from jaxrl.rl.collector import Transition
from jaxrl.rl.policy_gradient import masked_mean
from jaxrl.rl.replay import Replay

# Small first outputs make the first policy tanh of standard noise.
_OUTPUT_GAIN = 0.01
_LARGEST_UNIFORM_ACTION = 1 - 1e-6


class ChunkTargets(Record):
    """Raw observations, and the chunks before tanh that the flow should be able to produce."""

    observation: Any
    chunk: jax.Array
    decided: jax.Array
    """False for the steps inside a chunk, and for those that were not finite."""


class RFO(ShortHorizon):
    """A flow policy that follows the simulator's gradient, held by two flow-matching losses."""

    name: ClassVar[str] = "rfo"

    critic_learning_rate: float = 5e-4
    max_grad_norm: float = 0.5
    num_critics: int = 2
    polyak_rate: float = 1.0
    actor: Network = option(
        LayerNormMLP(hidden_sizes=(128, 64, 32), activation="silu"), "The velocity's hidden layers."
    )
    critic: Network = LayerNormMLP(hidden_sizes=(64, 64), activation="silu")
    sampling_steps: int = option(4, "Euler steps from noise to action.", minimum=1)
    past_weight: float = option(0.01, "Weight of L_past, in units of reward.", minimum=0)
    uniform_weight: float = option(0.003, "Weight of L_uni, in units of reward.", minimum=0)
    chunk_length: int = option(1, "Actions for each decision; must divide the horizon.", minimum=1)

    def validate(self) -> None:
        super().validate()
        if self.unroll_length % self.chunk_length:
            raise ConfigError(
                f"chunk_length={self.chunk_length} must divide unroll_length={self.unroll_length}."
            )

    def init_actor(
        self, key: jax.Array, normalizer: ObservationNormalizer, observation: Any, space: Box
    ) -> ChunkPolicy:
        size = self.chunk_length * space.size
        return ChunkPolicy(
            network=self.actor,
            params=init_timed(key, self.actor, normalizer(observation), size, _OUTPUT_GAIN),
            normalizer=normalizer,
            action_space=space,
            sampling_steps=self.sampling_steps,
            chunk_length=self.chunk_length,
        )

    def init_recent(self, observation: Any, space: Box) -> Replay:
        chunk = jnp.zeros(self.chunk_length * space.size, jnp.float32)
        example = ChunkTargets(observation=observation, chunk=chunk, decided=jnp.array(False))
        return Replay.create(example, 2 * self.steps_per_iteration)

    def regularize(
        self, key: jax.Array, recent: Replay, steps: Transition
    ) -> tuple[Replay, Regularizers]:
        past_key, target_key, uniform_key = fast_keys(key, (3,))
        current = ChunkTargets(observation=steps.observation, **steps.extras)
        # Every step takes a row, so that the buffer holds two windows whatever the chunks' length.
        recent = recent.add(current, jnp.ones_like(current.decided))
        uniform = current.replace(chunk=uniform_chunks(target_key, current.chunk.shape))
        return recent, {
            "past": (self.past_weight, lambda x: matching_loss(past_key, recent.rows, x)),
            "uniform": (self.uniform_weight, lambda x: matching_loss(uniform_key, uniform, x)),
        }


def uniform_chunks(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Chunks that tanh turns into uniform actions."""
    bound = _LARGEST_UNIFORM_ACTION
    return jnp.arctanh(jax.random.uniform(key, shape, jnp.float32, minval=-bound, maxval=bound))


def matching_loss(key: jax.Array, targets: ChunkTargets, actor: ChunkPolicy) -> jax.Array:
    """The mean flow-matching loss over decisions, with fresh noise. The targets are constants."""
    targets = jax.lax.stop_gradient(targets)

    def loss(observation: Any, chunk: jax.Array, noise: jax.Array, t: jax.Array) -> jax.Array:
        return flow_matching_loss(actor.velocity(observation), sample=chunk, noise=noise, t=t)

    draws = draw_noise_and_time(key, targets.chunk.shape)
    return masked_mean(jax.vmap(loss)(targets.observation, targets.chunk, *draws), targets.decided)
