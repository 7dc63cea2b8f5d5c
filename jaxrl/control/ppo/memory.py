"""What a recurrent policy remembers with: a GRU, or a delta rule."""

import abc
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl.core import Config, option
from jaxrl.kernels.delta.dispatch import Implementation
from jaxrl.kernels.delta.layers import DeltaCache, DeltaLayer, Rule
from jaxrl.nn import gru
from jaxrl.nn.networks import Params


class Memory(Config, abc.ABC):
    """Turns a sequence of vectors into features, each of which depends on those so far."""

    @abc.abstractmethod
    def init(self, key: jax.Array, inputs: jax.Array) -> Params:
        """Draws weights, for vectors like `inputs`."""

    @abc.abstractmethod
    def initial_carry(self) -> Any:
        """What it holds at an episode's start."""

    @abc.abstractmethod
    def step(self, params: Params, carry: Any, inputs: jax.Array) -> tuple[Any, jax.Array]:
        """The next carry and the features, for one vector."""

    @abc.abstractmethod
    def unroll(self, params: Params, carry: Any, inputs: jax.Array, ended: jax.Array) -> jax.Array:
        """The features of [sequence, time] vectors. It forgets after a step that `ended`."""


class GRU(Memory):
    """A gated recurrent unit (Cho et al., 2014)."""

    size: int = option(64, "The number of units.", minimum=1)
    longest_timescale: int = option(
        100, "The units start by keeping their values for 2 to this many steps.", minimum=2
    )

    def init(self, key: jax.Array, inputs: jax.Array) -> Params:
        input_key, recurrent_key = jax.random.split(key)
        shape, zeros = (self.size, self.size), jnp.zeros(self.size, jnp.float32)
        squares = jax.vmap(lambda key: nn.initializers.orthogonal()(key, shape, jnp.float32))(
            jax.random.split(recurrent_key, 3)
        )
        # A gate of sigmoid(log(n - 1)) forgets a share 1/n at each step.
        keep = jnp.log(jnp.linspace(1, self.longest_timescale - 1, self.size, dtype=jnp.float32))
        draw = nn.initializers.lecun_normal()
        return {
            "kernel": draw(input_key, (len(inputs), 3 * self.size), jnp.float32),
            "bias": jnp.concatenate([zeros, keep, zeros]),
            "recurrent_kernel": jnp.hstack(list(squares)),
            "candidate_bias": zeros,
        }

    def initial_carry(self) -> jax.Array:
        return jnp.zeros(self.size, jnp.float32)

    def step(self, params: Params, carry: Any, inputs: jax.Array) -> tuple[Any, jax.Array]:
        carry = gru.step(params, carry, inputs)
        return carry, carry

    def unroll(self, params: Params, carry: Any, inputs: jax.Array, ended: jax.Array) -> jax.Array:
        return gru.unroll(params, inputs.swapaxes(0, 1), carry, ended.T).swapaxes(0, 1)


class DeltaMemory(Memory):
    """A `jaxrl.kernels.DeltaLayer`. It acts token by token, and learns chunk by chunk."""

    starts_afresh: ClassVar[tuple[str, ...]] = ("implementation",)

    rule: Rule = option("pdn", "One of dn, gdn, kda, pdn, pgdn and pkda.")
    num_heads: int = option(2, "The number of states.", minimum=1)
    key_size: int = option(16, "The rows of a state.", minimum=1)
    value_size: int = option(16, "The columns of a state.", minimum=1)
    conv_size: int = option(4, "The steps that the convolution sees.", minimum=1)
    implementation: Implementation = option("xla", "How the rule is computed in updates.")

    def _layer(self, implementation: Implementation) -> DeltaLayer:
        return DeltaLayer(
            num_heads=self.num_heads,
            key_size=self.key_size,
            value_size=self.value_size,
            rule=self.rule,
            conv_size=self.conv_size,
            implementation=implementation,
            kernel_init=nn.initializers.lecun_normal(),
        )

    def init(self, key: jax.Array, inputs: jax.Array) -> Params:
        return self._layer("recurrent").init(key, inputs[None, None])["params"]

    def initial_carry(self) -> DeltaCache:
        return jax.tree.map(lambda x: x[0], self._layer("recurrent").empty_cache(1))

    def step(self, params: Params, carry: Any, inputs: jax.Array) -> tuple[Any, jax.Array]:
        cache = jax.tree.map(lambda x: x[None], carry)
        result: Any = self._layer("recurrent").apply({"params": params}, inputs[None, None], cache)
        return jax.tree.map(lambda x: x[0], result[1]), result[0][0, 0]

    def unroll(self, params: Params, carry: Any, inputs: jax.Array, ended: jax.Array) -> jax.Array:
        layer, episodes = self._layer(self.implementation), ended.cumsum(1) - ended
        return jnp.asarray(layer.apply({"params": params}, inputs, carry, segment_ids=episodes)[0])
