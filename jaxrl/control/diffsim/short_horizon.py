"""The loop of SHAC and RFO: climb the gradient of a short window's return through the simulator."""

import abc
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax

from jaxrl.control.diffsim import ensemble
from jaxrl.control.diffsim.window_returns import lambda_returns, window_objective
from jaxrl.core import Box, Environment, Metrics, Policy, Record, option, trees
from jaxrl.core.environment import check_continuous
from jaxrl.core.random_streams import fast_keys
from jaxrl.nn.networks import LayerNormMLP, Network, Params
from jaxrl.nn.normalizer import ObservationNormalizer
from jaxrl.nn.optimizer import Optimizer
from jaxrl.rl import collector
from jaxrl.rl.algorithm import blank_observation
from jaxrl.rl.collector import EnvSlot, Transition
from jaxrl.rl.critics import Critic
from jaxrl.rl.evaluation import play
from jaxrl.rl.on_policy import OnPolicyOptions, run_epochs
from jaxrl.rl.updates import UpdateReport

_SPREAD_SAMPLES = 32

Regularizers = dict[str, tuple[Any, Callable[[Any], jax.Array]]]
"""By name, a weight and a loss of the actor."""


class ShortHorizonState(Record):
    """Everything that a short-horizon method needs to continue."""

    starts_afresh: ClassVar[tuple[str, ...]] = ("recent",)

    actor: Any
    actor_optimizer_state: Any
    critics: Critic
    """Its weights have a leading axis, with one entry for each critic."""
    target_critics: Critic
    critic_optimizer_state: Any
    slots: EnvSlot
    recent: Any
    """What the method keeps of its last windows."""


class Window(Record):
    """A differentiated rollout, with the axes [time, slot]."""

    slots: EnvSlot
    rollout: Transition
    next_values: jax.Array
    metrics: Metrics


class ShortHorizon(OnPolicyOptions):
    """The shared options and loop. A method supplies an actor whose samples are reparameterised."""

    differentiates_problem: ClassVar[bool] = True
    # Adam forgets quickly, because the gradient of one window says little about the next.
    optimizer_settings: ClassVar[dict[str, Any]] = {"betas": (0.7, 0.95), "epsilon": 1e-5}

    num_envs: int = 64
    unroll_length: int = option(32, "The horizon H, beyond which no gradient flows.", minimum=1)
    num_epochs: int = option(16, "The critics' passes over each window.", minimum=1)
    batch_size: int = option(512, "The critics' minibatch; must divide the window.", minimum=1)
    learning_rate: float = option(2e-3, "The actor's step size at the start.", minimum=0)
    critic_learning_rate: float = option(2e-3, "The critics' step size at the start.", minimum=0)
    final_rate_fraction: float = 0.005
    gae_lambda: float = option(0.95, "The λ of the critics' TD(λ) targets.", minimum=0, maximum=1)
    max_grad_norm: float = option(
        1.0, "Limit for the actor, and for the critics together.", above=0
    )
    num_critics: int = option(1, "Critics, whose values are averaged.", minimum=1)
    polyak_rate: float = option(
        0.8, "How fast the target critics follow; 1 means none.", above=0, maximum=1
    )
    actor: Network = LayerNormMLP(hidden_sizes=(128, 64, 32), activation="elu")
    critic: Network = option(
        LayerNormMLP(hidden_sizes=(64, 64), activation="elu"), "Each critic's hidden layers."
    )

    @abc.abstractmethod
    def init_actor(
        self, key: jax.Array, normalizer: ObservationNormalizer, observation: Any, space: Box
    ) -> Any:
        """An untrained policy with `params` and a `normalizer`."""

    def init_recent(self, observation: Any, space: Box) -> Any:
        """The first value of the state's `recent`."""
        return ()

    def regularize(
        self, key: jax.Array, recent: Any, steps: Transition
    ) -> tuple[Any, Regularizers]:
        """The next `recent`, and the further terms of the actor's loss, given a window's steps."""
        return recent, {}

    def constrain(self, actor: Any) -> Any:
        """The actor after a step, brought back within its limits."""
        return actor

    def critic_optimizer(self) -> Optimizer:
        """The critics' weights are stacked, so a bias has two axes and is still no matrix."""
        return self.make_optimizer(self.critic_learning_rate).replace(is_stacked=True)

    def check(self, problem: Environment) -> None:
        super().check(problem)
        check_continuous(problem, type(self).__name__)
        problem.for_gradients()

    def init(self, key: jax.Array, problem: Any) -> ShortHorizonState:
        actor_key, critic_key, env_key = jax.random.split(key, 3)
        observation = blank_observation(problem)
        for_actor = self.normalizer(observation, self.actor_keys)
        for_critics = self.normalizer(observation, self.critic_keys)
        actor = self.init_actor(actor_key, for_actor, observation, problem.action_space)
        critics = ensemble.create(
            critic_key, self.critic, for_critics, observation, self.num_critics
        )
        return ShortHorizonState(
            actor=actor,
            actor_optimizer_state=self.make_optimizer().init(actor.params),
            critics=critics,
            target_critics=critics,
            critic_optimizer_state=self.critic_optimizer().init(critics.params),
            slots=self.init_slots(env_key, problem, actor),
            recent=self.init_recent(observation, problem.action_space),
        )

    def step(
        self, key: jax.Array, problem: Environment, state: ShortHorizonState, iteration: jax.Array
    ) -> tuple[ShortHorizonState, Metrics]:
        rollout_key, actor_key, critic_key = jax.random.split(key, 3)
        now = self.scheduled(iteration)
        (loss, window), gradients = jax.value_and_grad(window_loss, has_aux=True)(
            state.actor.params, self, rollout_key, problem.for_gradients(), state
        )
        steps = trees.merge_leading_axes(window.rollout)
        recent, regularizers = self.regularize(actor_key, state.recent, steps)
        state = state.replace(slots=window.slots, recent=recent)
        state, actor_report = update_actor(now, state, (loss, gradients), regularizers)
        targets = lambda_returns(
            **window.rollout.outcomes(),
            next_values=window.next_values,
            gamma=self.gamma,
            gae_lambda=self.gae_lambda,
        ).ravel()
        state = update_statistics(state, steps, targets)
        state, critic_report = update_critics(now, critic_key, state, steps, targets)
        return state, {**window.metrics, **(actor_report | critic_report).metrics()}

    def evaluate(self, key: jax.Array, problem: Any, state: ShortHorizonState) -> Metrics:
        play_key, spread_key = jax.random.split(key)
        keys = jax.random.split(play_key, self.eval_episodes)
        observations = state.slots.episode.observation
        sampled = play(keys, problem, state.actor, deterministic=False)
        return {
            **play(keys, problem, state.actor).metrics(),
            "eval/sampled_return": sampled.returns.mean(),
            "eval/action_spread": action_spread(spread_key, state.actor, observations),
        }

    def evaluation_cost(self, problem: Any) -> float:
        return 2 * super().evaluation_cost(problem)

    def policy(self, state: ShortHorizonState) -> Policy:
        return state.actor


def window_loss(
    params: Params, method: ShortHorizon, key: jax.Array, env: Environment, state: ShortHorizonState
) -> tuple[jax.Array, Window]:
    """Minus the return of one window, bootstrapped by the target critics."""
    actor, episodes = state.actor.replace(params=params), state.slots.episode
    # A value ignores any actions that the policy has planned, so each window plans afresh.
    fresh = jax.vmap(actor.initial_carry, axis_size=method.num_envs)()
    slots = state.slots.replace(episode=episodes.replace(carry=fresh))
    slots, rollout, metrics = collector.collect(key, env, actor, slots, method.unroll_length)
    next_values = ensemble.mean_values(state.target_critics, rollout.next_observation)
    objective = window_objective(**rollout.outcomes(), next_values=next_values, gamma=method.gamma)
    window = Window(slots=slots, rollout=rollout, next_values=next_values, metrics=metrics)
    return -objective, window


def update_actor(
    method: ShortHorizon,
    state: ShortHorizonState,
    return_term: tuple[jax.Array, Params],
    regularizers: Regularizers,
) -> tuple[ShortHorizonState, UpdateReport]:
    """One clipped step on the window's loss and gradient, plus those of the regularisers."""
    actor, total = state.actor, return_term[1]
    values = {"loss/return": return_term[0], "gradient_norm/return": optax.tree.norm(total)}
    for name, (weight, loss) in regularizers.items():
        values[f"loss/{name}"], gradients = jax.value_and_grad(loss)(actor)
        weighted = optax.tree.scale(weight, gradients.params)
        values[f"gradient_norm/{name}"] = optax.tree.norm(weighted)
        total = optax.tree.add(total, weighted)
    params, optimizer_state, skipped = method.make_optimizer().update(
        actor.params, total, state.actor_optimizer_state
    )
    actor = method.constrain(actor.replace(params=params))
    report = UpdateReport(values=values, skipped=skipped)
    return state.replace(actor=actor, actor_optimizer_state=optimizer_state), report


def update_statistics(
    state: ShortHorizonState, steps: Transition, targets: jax.Array
) -> ShortHorizonState:
    """Adds a window to the running statistics, which stood still while it was played."""
    actor, critics = state.actor, state.critics
    return state.replace(
        actor=actor.replace(normalizer=actor.normalizer.update(steps.observation, steps.valid)),
        critics=critics.observe(steps.observation, targets, steps.valid),
    )


def update_critics(
    method: ShortHorizon,
    key: jax.Array,
    state: ShortHorizonState,
    steps: Transition,
    targets: jax.Array,
) -> tuple[ShortHorizonState, UpdateReport]:
    """Regresses each critic on the targets, and moves the target critics after them."""
    critics, optimizer = state.critics, method.critic_optimizer()
    inputs = critics.normalizer(steps.observation)
    targets = critics.target_moments.normalize(targets)
    (critics, optimizer_state), reports = run_epochs(
        key,
        functools.partial(ensemble.regress, optimizer),
        (critics, state.critic_optimizer_state),
        (inputs, targets, steps.valid),
        method.num_epochs,
        method.batch_size,
    )
    # Their statistics follow too, or their values would move at once whatever the rate.
    followers = optax.incremental_update(critics, state.target_critics, method.polyak_rate)
    state = state.replace(critics=critics, target_critics=followers)
    report = reports.replace(skipped=reports.skipped.any())
    return state.replace(critic_optimizer_state=optimizer_state), report


def action_spread(key: jax.Array, actor: Any, observations: Any) -> jax.Array:
    """The deviation of sampled actions, scaled to [-1, 1], averaged over states and dimensions."""

    def sample(key: jax.Array, observation: Any) -> jax.Array:
        action = actor.act(key, actor.initial_carry(), observation, jnp.zeros(())).action
        return jnp.asarray(actor.action_space.to_unit(action))

    keys = fast_keys(key, (_SPREAD_SAMPLES, len(jax.tree.leaves(observations)[0])))
    actions = jax.vmap(jax.vmap(sample), (0, None))(keys, observations)
    return jnp.sqrt(actions.var(axis=0, ddof=1)).mean()
