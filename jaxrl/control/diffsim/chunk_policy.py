"""RFO's policy: a short flow from noise to the next few actions."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxrl.control.flows.paths import Field, sample_flow, timed_field
from jaxrl.core import Box, Decision, static
from jaxrl.rl.actors import NetworkPolicy


class ChunkPolicy(NetworkPolicy):
    """Draws `chunk_length` actions at once, and plays them in turn whatever it then observes.

    Without a key the noise is zero. Decisions carry the `chunk` before tanh as `extras`, and
    whether it was `decided` at this step.
    """

    starts_afresh: ClassVar[tuple[str, ...]] = ("sampling_steps",)

    action_space: Box
    sampling_steps: int = static()
    chunk_length: int = static()

    def velocity(self, observation: Any) -> Field:
        """The flow's field at one raw observation."""
        return timed_field(self.network, self.params, self.normalizer(observation))

    def initial_carry(self) -> Any:
        if self.chunk_length == 1:
            return ()
        return {"chunk": self._blank_chunk(), "played": jnp.zeros((), jnp.int32)}

    def act(self, key: jax.Array | None, carry: Any, observation: Any, reward: Any) -> Decision:
        noise = self._blank_chunk()
        if key is not None:
            noise = jax.random.normal(key, noise.shape, noise.dtype)
        chunk = sample_flow(self.velocity(observation), noise, steps=self.sampling_steps)[0]
        played = jnp.zeros((), jnp.int32)
        if self.chunk_length > 1:
            played = carry["played"]
            chunk = jnp.where(played == 0, chunk, carry["chunk"])
            carry = {"chunk": chunk, "played": (played + 1) % self.chunk_length}
        action = self.action_space.from_unit(jnp.tanh(chunk.reshape(self.chunk_length, -1)[played]))
        return Decision(action=action, carry=carry, extras={"chunk": chunk, "decided": played == 0})

    def _blank_chunk(self) -> jax.Array:
        size = self.chunk_length * self.action_space.size
        return jnp.zeros(size, self.params["output"]["bias"].dtype)
