"""MFPO's networks of (observation, x, t, h), and the policies made of them."""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxrl.control.flows.paths import Field, sample_flow
from jaxrl.control.mfpo.categorical_values import expected_value
from jaxrl.core import Box, Decision, Policy, Record, static
from jaxrl.core.random_streams import fast_key, normal
from jaxrl.nn import networks
from jaxrl.nn.networks import MLP, Network, Params
from jaxrl.rl.actors import NetworkPolicy
from jaxrl.rl.critics import ActionValues

# Low frequencies let the networks reach t = 1 and long jumps, which training seldom draws.
_FREQUENCY_STD = 0.2


def init_field(
    key: jax.Array, network: Network, inputs: Any, *, x_size: int, outputs: int, time_features: int
) -> Params:
    """Weights for `apply_field`."""

    def init_embedder(key: jax.Array) -> Params:
        frequency_key, layers_key = jax.random.split(key)
        waves = jnp.zeros(2 * time_features, jnp.float32)
        layers = networks.init_with_output(
            _embedder(time_features), layers_key, waves, time_features, gain=1.0
        )
        frequencies = jax.random.normal(frequency_key, (time_features,), jnp.float32)
        return {**layers, "frequencies": _FREQUENCY_STD * frequencies}

    time_key, body_key = jax.random.split(key)
    example = _join(inputs, jnp.zeros(x_size, jnp.float32), jnp.zeros(time_features, jnp.float32))
    params = networks.init_with_output(network, body_key, example, outputs, gain=1.0)
    return {**params, "embedders": networks.init_several(init_embedder, time_key, 2)}


def apply_field(
    network: Network, params: Params, inputs: Any, x: jax.Array, t: jax.Array, h: jax.Array
) -> jax.Array:
    """The outputs for one example. Under `vmap`, times that are not batched are embedded once."""

    def embed(params: Params, time: jax.Array) -> jax.Array:
        angles = 2 * jnp.pi * params["frequencies"] * time
        waves = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)])
        return networks.apply_with_output(_embedder(len(angles)), params, waves)

    time = embed(params["embedders"][0], t) + embed(params["embedders"][1], h)
    return networks.apply_with_output(network, params, _join(inputs, x, time))


def _embedder(size: int) -> MLP:
    return MLP(hidden_sizes=(size,), activation="gelu")


def _join(inputs: Any, x: jax.Array, time: jax.Array) -> dict[str, Any]:
    return {"observation": inputs, "time": time, "x": x}


class DivergenceNetwork(Record):
    """δ: the divergence of the actor's velocity, averaged along a piece of its path."""

    network: Network
    params: Params

    def field(self, inputs: Any) -> Field:
        """δ for one normalised observation."""
        return lambda x, t, h: apply_field(self.network, self.params, inputs, x, t, h)[0]


class FlowActor(NetworkPolicy):
    """Carries Gaussian noise to an action in a few jumps, and clips it to the bounds."""

    starts_afresh: ClassVar[tuple[str, ...]] = ("sampling_steps",)

    action_space: Box
    sampling_steps: int = static()
    average_velocity: bool = static()
    """False if the networks know only h = 0, so that jumps are Euler steps."""

    def velocity(self, inputs: Any) -> Field:
        """u for one normalised observation."""
        return functools.partial(apply_field, self.network, self.params, inputs)

    def sample(
        self, inputs: Any, noise: jax.Array, divergence: DivergenceNetwork | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """An action in [-1, 1], and the estimate of its log-density before clipping."""

        def as_trained(field: Field) -> Field:
            return field if self.average_velocity else lambda x, t, h: field(x, t, 0 * h)

        x, log_density = sample_flow(
            as_trained(self.velocity(inputs)),
            noise,
            steps=self.sampling_steps,
            divergence=None if divergence is None else as_trained(divergence.field(inputs)),
        )
        return x.clip(-1, 1), log_density

    def candidates(self, key: jax.Array | None, observation: Any, count: int) -> jax.Array:
        """`count` actions in [-1, 1]. Without a key, the observation's own bits seed them."""
        if key is None:
            key = _key_of(self.normalizer.replace(enabled=False)(observation))
        noise = normal(key, (count, self.action_space.size), jnp.float32)
        return jax.vmap(functools.partial(self.sample, self.normalizer(observation)))(noise)[0]

    def act(self, key: jax.Array | None, carry: Any, observation: Any, reward: Any) -> Decision:
        return Decision(action=self.action_space.from_unit(self.candidates(key, observation, 1)[0]))


class CategoricalValues(Record):
    """Q from two critics that give logits over `atoms`."""

    starts_afresh: ClassVar[tuple[str, ...]] = ("take_lower",)

    critics: ActionValues
    atoms: jax.Array
    take_lower: bool = static()
    """Whether Q is the lower of the two means, or their average."""

    def __call__(self, inputs: Any, action: jax.Array) -> jax.Array:
        """Q for one normalised observation and one action in [-1, 1]."""
        first, second = (
            expected_value(self.critics.outputs_of(index, inputs, action), self.atoms)
            for index in range(2)
        )
        return jnp.minimum(first, second) if self.take_lower else (first + second) / 2


class BestOfPolicy(Policy):
    """With a key, one plain sample. Without, the candidate that the critics value most."""

    starts_afresh: ClassVar[tuple[str, ...]] = ("num_candidates",)

    actor: FlowActor
    values: CategoricalValues
    num_candidates: int = static()

    @property
    def action_space(self) -> Box:
        """The bounds of its actions."""
        return self.actor.action_space

    @property
    def params(self) -> Params:
        """The actor's weights."""
        return self.actor.params

    def act(self, key: jax.Array | None, carry: Any, observation: Any, reward: Any) -> Decision:
        if key is not None:
            return self.actor.act(key, carry, observation, reward)
        actions = self.actor.candidates(None, observation, self.num_candidates)
        inputs = self.values.critics.normalizer(observation)
        best = jnp.argmax(jax.vmap(functools.partial(self.values, inputs))(actions))
        return Decision(action=self.action_space.from_unit(actions[best]))

    def batch_shape(self, observation: Any) -> tuple[int, ...]:
        return self.actor.batch_shape(observation)

    def example_observation(self) -> Any:
        return self.actor.example_observation()

    def observed(self, observation: Any) -> Any:
        return self.actor.observed(observation)


def _key_of(parts: Any) -> jax.Array:
    """A key that is the same for equal observations, and unrelated for others."""
    values = jnp.concatenate([jnp.ravel(x) for x in jax.tree.leaves(parts)])
    # -0 is 0, and so is a subnormal number, which only some hardware tells from it.
    is_zero = jnp.abs(values) < jnp.finfo(jnp.float32).tiny
    bits = jnp.where(is_zero, 0, jax.lax.bitcast_convert_type(values, jnp.uint32))
    # Odd multipliers lose no bits, and the shift keeps changes of two signs from cancelling.
    odd = (2 * jnp.arange(len(bits), dtype=jnp.uint32) + 1) * jnp.uint32(0x9E3779B1)
    words = jnp.stack([(x * odd).sum(dtype=jnp.uint32) for x in (bits, bits >> 16)])
    return fast_key(words)
