"""PPO and SAC as GoRL's learners: they take the latent for their action."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.control.actor_critic.sac import SAC
from jaxrl.control.gorl.decoders import FrozenDecoder
from jaxrl.control.ppo.algorithm import PPO
from jaxrl.core import Box, Decision, Environment, Metrics, Policy, trees
from jaxrl.nn.distributions import Gaussian
from jaxrl.nn.networks import Params
from jaxrl.rl.actors import Actor
from jaxrl.rl.collector import Transition


class LatentPolicy(Policy):
    """tanh(g(s, z)), with z drawn from the encoder, or its mean without a key.

    Decisions carry the encoder's `extras`, and the `decoded` action before tanh.
    """

    encoder: Actor
    decoder: FrozenDecoder

    @property
    def action_space(self) -> Box:
        """The bounds of its actions."""
        assert isinstance(self.encoder.action_space, Box)
        return self.encoder.action_space

    @property
    def params(self) -> Params:
        """The weights of both parts."""
        return {"encoder": self.encoder.params, "decoder": self.decoder.params}

    def act(self, key: jax.Array | None, carry: Any, observation: Any, reward: Any) -> Decision:
        extras = self.encoder.act(key, carry, observation, reward).extras
        decoded = self.decoder(observation, extras["sample"])
        action = self.action_space.from_unit(jnp.tanh(decoded))
        return Decision(action=action, extras={**extras, "decoded": decoded})

    def batch_shape(self, observation: Any) -> tuple[int, ...]:
        return self.encoder.batch_shape(observation)

    def example_observation(self) -> Any:
        return self.encoder.example_observation()

    def observed(self, observation: Any) -> Any:
        return self.encoder.observed(observation)


def learn(
    learner: PPO | SAC,
    key: jax.Array,
    env: Environment,
    state: Any,
    rollout: Transition,
    iteration: jax.Array,
    latent_penalty: Any,
) -> tuple[Any, Metrics]:
    """The learner's own update, on a rollout of a `LatentPolicy`. It never sees the decoder."""
    if isinstance(learner, PPO):
        penalty = functools.partial(_second_moment, latent_penalty)
        return learner.scheduled(iteration).learn(key, state, rollout, penalty)
    # SAC's critics take its samples squashed, which loses nothing of the latent.
    rollout = rollout.replace(extras=jnp.tanh(rollout.extras["sample"]))
    return learner.run_updates(key, learner.remember(env, state, rollout, iteration), iteration)


def begin_stage(
    learner: PPO | SAC, key: jax.Array, env: Environment, state: Any, *, reset: bool
) -> Any:
    """The learner's state for a new decoder. With `reset`, all but its episodes starts again."""
    if isinstance(learner, PPO):
        if not reset:
            return state
        fresh = learner.init(key, env)
        return fresh.replace(actor=_standard_normal(fresh.actor), slots=state.slots)
    if reset:
        untrained = learner.init(key, env).learner
        state = state.replace(learner=untrained.replace(actor=_standard_normal(untrained.actor)))
    # A stored latent means another action now.
    return state.replace(replay=state.replay.emptied())


def _second_moment(weight: Any, latents: Gaussian) -> jax.Array:
    return jnp.asarray(weight * (latents.mean**2 + jnp.exp(2 * latents.log_std)).mean(axis=-1))


def _standard_normal(actor: Actor) -> Actor:
    blank = {name: trees.zeros_like(actor.params[name]) for name in ("output", "log_std")}
    return actor.replace(params=actor.params | blank)
