"""PPO for a policy with a memory, by backpropagation through each environment's rollout."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxrl.control.ppo.algorithm import PPO, DistributionPenalty
from jaxrl.control.ppo.memory import GRU, DeltaMemory, Memory
from jaxrl.control.ppo.samples import PPOState, Samples
from jaxrl.core import Box, ConfigError, Decision, Discrete, Record, host_waits, option, trees
from jaxrl.core.batching import any_in_batch
from jaxrl.nn.networks import MLP, Network
from jaxrl.nn.normalizer import ObservationNormalizer
from jaxrl.rl.actors import Actor
from jaxrl.rl.collector import Transition
from jaxrl.rl.critics import Critic
from jaxrl.rl.updates import Loss


class RecurrentActor(Actor):
    """An `Actor` whose network sees features: the encoded observation, and what is recalled."""

    encoder: Network
    memory: Memory

    def initial_carry(self) -> Any:
        return self.memory.initial_carry()

    def observe(self, carry: Any, observation: Any) -> tuple[Any, jax.Array]:
        """The next carry and the features, for one raw observation."""
        encoded = self.encoder.apply(self.params["encoder"], self.normalizer(observation))
        carry, recalled = self.memory.step(self.params["memory"], carry, encoded)
        return carry, jnp.concatenate([encoded, recalled])

    def unroll(self, carry: Any, inputs: Any, ended: jax.Array) -> jax.Array:
        """The features of [sequence, time] normalised observations."""
        encode = jax.vmap(jax.vmap(lambda x: self.encoder.apply(self.params["encoder"], x)))
        encoded = encode(inputs)
        recalled = self.memory.unroll(self.params["memory"], carry, encoded, ended)
        return jnp.concatenate([encoded, recalled], axis=-1)

    def act(self, key: jax.Array | None, carry: Any, observation: Any, reward: Any) -> Decision:
        self.batch_shape(observation)  # Users call this one directly.
        carry, features = self.observe(carry, observation)
        return self.decide(key, features).replace(carry=carry)


class RolloutRows(Record):
    """A rollout ready for the loss, one row for each environment."""

    first_carry: Any
    ended: jax.Array
    samples: Samples


class RecurrentPPO(PPO):
    """PPO for partially observed tasks. Actor and critic share the encoder and the memory."""

    name: ClassVar[str] = "recurrent_ppo"
    wraps: ClassVar[str | None] = "memory"
    has_encoder: ClassVar[bool] = True

    num_envs: int = 64
    unroll_length: int = option(64, "Steps of a rollout, and so a gradient's reach.", minimum=1)
    batch_size: int = option(512, "Transitions in a minibatch, as whole rollouts.", minimum=1)
    encoder: Network = option(MLP(hidden_sizes=(64,)), "The layers before the memory.")
    memory: Memory = option(GRU(), "A GRU or a DeltaMemory.")
    actor: Network = option(MLP(hidden_sizes=(64,)), "The policy's layers after the memory.")
    critic: Network = option(MLP(hidden_sizes=(64,)), "The critic's layers after the memory.")

    @property
    def label(self) -> str:
        return {GRU: "ppo_gru", DeltaMemory: "ppo_delta"}.get(type(self.memory), self.name)

    def validate(self) -> None:
        rows, remainder = divmod(self.batch_size, self.unroll_length)
        if remainder or self.num_envs % rows:
            fitting = [n for n in range(1, min(self.num_envs, 4096) + 1) if self.num_envs % n == 0]
            nearest = self.unroll_length * min(fitting, key=lambda n: abs(n - rows))
            raise ConfigError(
                f"batch_size={self.batch_size} must be unroll_length={self.unroll_length} times a "
                f"divisor of num_envs={self.num_envs}. Try batch_size={nearest}."
            )
        super().validate()

    def init_networks(
        self, actor_key: jax.Array, critic_key: jax.Array, observation: Any, space: Box | Discrete
    ) -> tuple[RecurrentActor, Critic]:
        encoder_key, memory_key, head_key = jax.random.split(actor_key, 3)
        normalizer = self.normalizer(observation, self.actor_keys)
        encoder = self.encoder.init(encoder_key, normalizer(observation))
        encoded = self.encoder.apply(encoder, normalizer(observation))
        memory = self.memory.init(memory_key, encoded)
        recalled = self.memory.step(memory, self.memory.initial_carry(), encoded)[1]
        features = jnp.concatenate([encoded, recalled])
        as_they_are = ObservationNormalizer.create(features, None, False)
        head = self.init_actor(head_key, as_they_are, features, space)
        params = {**head.params, "encoder": encoder, "memory": memory}
        fields: dict[str, Any] = vars(head) | {"params": params, "normalizer": normalizer}
        actor = RecurrentActor(**fields, encoder=self.encoder, memory=self.memory)
        own = self.normalizer(observation, self.critic_keys)
        return actor, Critic.create(critic_key, self.critic, own, (features, own(observation)))

    def evaluate_states(self, state: Any, rollout: Transition) -> tuple[jax.Array, jax.Array]:
        actor, critic, first_carry = state.actor, state.critic, state.slots.episode.carry

        def look(carry: Any, observation: Any) -> tuple[Any, jax.Array]:
            carry, features = actor.observe(carry, observation)
            value = critic.standardized_value((features, critic.normalizer(observation)))
            return carry, critic.target_moments.denormalize(value)

        def visit(carry: Any, inputs: tuple[Transition, jax.Array]) -> tuple[Any, Any]:
            step, is_cut = inputs
            carry, value = look(carry, step.observation)
            # Where the rollout goes on to the successor, its value is found there.
            if host_waits.branches_wait():  # Among a GPU's many slots, most steps cut one.
                last_value = look(carry, step.next_observation)[1]
            else:
                last_value = jax.lax.cond(
                    any_in_batch(is_cut),
                    lambda: look(carry, step.next_observation)[1],
                    lambda: value,
                )
            return trees.select(step.ended, actor.initial_carry(), carry), (value, last_value)

        is_cut = rollout.ended.at[-1].set(True)
        values, last_values = jax.lax.scan(jax.vmap(visit), first_carry, (rollout, is_cut))[1]
        return values, jnp.where(is_cut, last_values, jnp.roll(values, -1, axis=0))

    def as_rows(self, state: PPOState, rollout: Transition, samples: Samples) -> tuple[Any, int]:
        """One row for each environment. Those of `samples` run through the slots at each time."""
        shape, first_carry = rollout.valid.shape, state.slots.episode.carry
        samples = jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]).swapaxes(0, 1), samples)
        sequences = RolloutRows(first_carry=first_carry, ended=rollout.ended.T, samples=samples)
        return sequences, self.batch_size // self.unroll_length

    def loss(
        self,
        actor: Any,
        critic: Critic,
        batch: RolloutRows,
        penalty: DistributionPenalty | None = None,
    ) -> Loss:
        """PPO's loss, on features that the present weights make from the rollout's first carry."""
        features = actor.unroll(batch.first_carry, batch.samples.actor_inputs, batch.ended)
        critic_inputs = features, batch.samples.critic_inputs
        samples = batch.samples.replace(actor_inputs=features, critic_inputs=critic_inputs)
        return super().loss(actor, critic, trees.merge_leading_axes(samples), penalty)
