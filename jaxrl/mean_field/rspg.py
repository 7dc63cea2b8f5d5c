"""Structural policy gradients, with and without memory (Wibault et al., 2026)."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxrl.core import Metrics, Record, option, trees
from jaxrl.core.batching import map_in_pieces
from jaxrl.mean_field import networks
from jaxrl.mean_field.flow import exact_flow
from jaxrl.mean_field.game import MeanFieldGame
from jaxrl.mean_field.learner import HEAD_DOC, MEMORY_DOC, Head, NetworkLearner
from jaxrl.mean_field.noise import Paths
from jaxrl.mean_field.policies import PopulationNetwork
from jaxrl.mean_field.values import logit_gradient, policy_values
from jaxrl.nn.networks import Params
from jaxrl.rl.updates import UpdateReport

# Activations of about 64 MB: enough to fill an accelerator, whatever the size of the game.
_EXAMPLES_ON_ACCELERATOR = 2**17


class SPGState(Record):
    """Everything that SPG and RSPG need to continue."""

    policy: PopulationNetwork
    optimizer_state: Any


class SPG(NetworkLearner):
    """Samples only the common noise, and sums exactly over states, actions and all other noise."""

    name: ClassVar[str] = "spg"

    head: Head = option("auto", HEAD_DOC)

    def steps_on(self, problem: MeanFieldGame) -> int:
        return self.count_training_paths(problem) * int(problem.horizon)

    def init(self, key: jax.Array, problem: MeanFieldGame) -> SPGState:
        policy = self.new_policy(key, problem, self.head)
        return SPGState(policy=policy, optimizer_state=self.make_optimizer().init(policy.params))

    def step(
        self, key: jax.Array, problem: MeanFieldGame, state: SPGState, iteration: jax.Array
    ) -> tuple[SPGState, Metrics]:
        paths = self.training_paths(key, problem)
        mean_return, gradients = structural_gradient(state.policy, problem, paths)
        optimizer = self.scheduled(iteration).make_optimizer()
        params, optimizer_state, skipped = optimizer.update(
            state.policy.params, jax.tree.map(jnp.negative, gradients), state.optimizer_state
        )
        metrics = UpdateReport(values={"train/return": mean_return}, skipped=skipped).metrics()
        policy = state.policy.replace(params=params)
        return SPGState(policy=policy, optimizer_state=optimizer_state), metrics


class RSPG(SPG):
    """SPG whose policy remembers the public observations."""

    name: ClassVar[str] = "rspg"

    memory_size: int = option(128, MEMORY_DOC, minimum=1)


def structural_gradient(
    policy: PopulationNetwork, game: MeanFieldGame, paths: Paths
) -> tuple[jax.Array, Params]:
    """A lone agent's return against the policy's own population, and its gradient."""

    def play(noise: Any, weight: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        flow = exact_flow(policy, game, noise)
        values = policy_values(game, flow)
        by_logits = logit_gradient(game, flow, values.action_values)
        return weight * values.expected_return, flow.observations[:-1], weight * by_logits

    returns, observations, by_logits = map_in_pieces(
        play, paths.noise, paths.weights, examples_per_row=game.num_states
    )
    return returns.sum(), _pull_back(policy, observations, by_logits)


def _pull_back(policy: PopulationNetwork, observations: jax.Array, by_logits: jax.Array) -> Params:
    """From a gradient by the [path, time, state, action] logits to one by the weights.

    The hidden layers run again a few tables at a time, so no episode's activations are kept.
    """

    def surrogate(params: Params) -> jax.Array:
        state_terms = networks.state_terms(params, policy.state_features)

        def of_table(public_term: jax.Array, by_logits: jax.Array, biases: Any) -> jax.Array:
            layers = [x | {"bias": bias} for x, bias in zip(params["layers"], biases, strict=True)]
            logits = policy.replace(params={"layers": layers}).logits(state_terms + public_term)
            return (logits * by_logits).sum()

        rows = trees.merge_leading_axes((networks.public_terms(params, observations), by_logits))
        # With a copy for each table, a CPU sums the biases' gradient four times as fast.
        biases = [jnp.tile(layer["bias"], (len(rows[0]), 1)) for layer in params["layers"]]
        parts: jax.Array = map_in_pieces(
            jax.checkpoint(of_table, prevent_cse=False),
            *rows,
            biases,
            examples_per_row=policy.num_states,
            examples_on_accelerator=_EXAMPLES_ON_ACCELERATOR,
        )
        return parts.sum()

    return jax.grad(surrogate)(policy.params)
