"""PPO for a policy with a memory, by backpropagation through each environment's rollout."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from jaxrl.control.ppo import trainer
from jaxrl.control.ppo.memory import GRU, DeltaMemory, Memory
from jaxrl.control.ppo.trainer import PPO, PPOState, Samples
from jaxrl.core import host_waits, trees
from jaxrl.core.batching import any_in_batch
from jaxrl.core.config import option
from jaxrl.core.environment import Environment
from jaxrl.core.errors import ConfigError
from jaxrl.core.metrics import Metrics
from jaxrl.core.policy import Decision
from jaxrl.core.record import Record
from jaxrl.nn.networks import MLP, Network
from jaxrl.nn.normalizer import ObservationNormalizer
from jaxrl.rl import collector
from jaxrl.rl.collector import Transition
from jaxrl.rl.shuffling import permutations
from jaxrl.rl.stochastic_actor import Actor, Critic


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
        encoded = jax.vmap(jax.vmap(lambda x: self.encoder.apply(self.params["encoder"], x)))(
            inputs
        )
        recalled = self.memory.unroll(self.params["memory"], carry, encoded, ended)
        return jnp.concatenate([encoded, recalled], axis=-1)

    def act(self, key: jax.Array | None, carry: Any, observation: Any, reward: Any) -> Decision:
        self.batch_shape(observation)  # Users call this one directly.
        carry, features = self.observe(carry, observation)
        return self.decide(key, features).replace(carry=carry)


class Replays(Record):
    """A rollout ready for the loss, one row for each environment."""

    first_carry: Any
    ended: jax.Array
    samples: Samples

    def take(self, rows: jax.Array) -> Self:
        """A minibatch."""
        return jax.tree.map(lambda x: x[rows], self)


class RecurrentPPO(PPO):
    """PPO for partially observed tasks. Actor and critic share the encoder and the memory."""

    name: ClassVar[str] = "recurrent_ppo"
    wraps: ClassVar[str | None] = "memory"

    num_envs: int = option(64, "Parallel environments in each run.", minimum=1)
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

    def init(self, key: jax.Array, problem: Environment) -> PPOState:
        actor_key, critic_key, env_key = jax.random.split(key, 3)
        observation = trees.zeros_like(jax.eval_shape(problem.reset, key)[1])
        actor = _untrained_actor(self, actor_key, problem, observation)
        features = actor.observe(actor.initial_carry(), observation)[1]
        own = ObservationNormalizer.create(
            observation, self.critic_keys, self.normalize_observations
        )
        inputs = features, own(observation)
        critic = Critic.on_inputs(critic_key, self.critic, own, inputs)
        slots = collector.init_slots(
            env_key, problem, actor, self.num_envs, stagger=self.stagger_resets
        )
        optimizer_state = self.make_optimizer().init((actor.params, critic.params))
        return PPOState(actor=actor, critic=critic, optimizer_state=optimizer_state, slots=slots)

    def step(
        self, key: jax.Array, problem: Environment, state: PPOState, iteration: jax.Array
    ) -> tuple[PPOState, Metrics]:
        rollout_key, shuffle_key = jax.random.split(key)
        first_carry = state.slots.episode.carry
        slots, rollout, rollout_metrics = collector.collect(
            rollout_key, problem, state.actor, state.slots, self.unroll_length
        )
        values, next_values = evaluate_states(state.actor, state.critic, first_carry, rollout)
        advantages, targets = trainer.advantages_from(self, rollout, values, next_values)
        state, samples = trainer.prepare_samples(
            state.replace(slots=slots), rollout, advantages, targets
        )
        replays = by_environment(first_carry, rollout, samples)
        orders = permutations(shuffle_key, self.num_epochs, self.num_envs)
        state, update_metrics = trainer.descend(
            self,
            state,
            lambda actor, critic, rows: loss(self, actor, critic, replays.take(rows)),
            orders.reshape(-1, self.batch_size // self.unroll_length),
            self.scheduled(iteration).make_optimizer(),
        )
        return state, {**rollout_metrics, **update_metrics}


def evaluate_states(
    actor: Any, critic: Critic, first_carry: Any, rollout: Transition
) -> tuple[jax.Array, jax.Array]:
    """The values of a [time, slot] rollout's observations, and of their true successors."""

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
                any_in_batch(is_cut), lambda: look(carry, step.next_observation)[1], lambda: value
            )
        return trees.select(step.ended, actor.initial_carry(), carry), (value, last_value)

    is_cut = rollout.ended.at[-1].set(True)
    values, last_values = jax.lax.scan(jax.vmap(visit), first_carry, (rollout, is_cut))[1]
    return values, jnp.where(is_cut, last_values, jnp.roll(values, -1, axis=0))


def by_environment(first_carry: Any, rollout: Transition, samples: Samples) -> Replays:
    """Regroups the rows of `samples`, which run through the slots at each time."""
    shape = rollout.valid.shape
    samples = jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]).swapaxes(0, 1), samples)
    return Replays(first_carry=first_carry, ended=rollout.ended.T, samples=samples)


def loss(
    options: RecurrentPPO, actor: Any, critic: Critic, batch: Replays
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """PPO's loss, on features that the present weights make from the rollout's first carry."""
    features = actor.unroll(batch.first_carry, batch.samples.actor_inputs, batch.ended)
    critic_inputs = features, batch.samples.critic_inputs
    samples = batch.samples.replace(actor_inputs=features, critic_inputs=critic_inputs)
    return trainer.loss(options, actor, critic, trees.merge_leading_axes(samples))


def _untrained_actor(
    options: RecurrentPPO, key: jax.Array, problem: Environment, observation: Any
) -> RecurrentActor:
    encoder_key, memory_key, head_key = jax.random.split(key, 3)
    normalizer = ObservationNormalizer.create(
        observation, options.actor_keys, options.normalize_observations
    )
    encoder = options.encoder.init(encoder_key, normalizer(observation))
    encoded = options.encoder.apply(encoder, normalizer(observation))
    memory = options.memory.init(memory_key, encoded)
    recalled = options.memory.step(memory, options.memory.initial_carry(), encoded)[1]
    features = jnp.concatenate([encoded, recalled])
    head = Actor.create(
        head_key,
        options.actor,
        ObservationNormalizer.create(features, None, False),
        features,
        problem.action_space,
        initial_std=options.initial_std,
        state_dependent_std=options.state_dependent_std,
    )
    params = {**head.params, "encoder": encoder, "memory": memory}
    fields: dict[str, Any] = vars(head) | {"params": params, "normalizer": normalizer}
    return RecurrentActor(**fields, encoder=options.encoder, memory=options.memory)
