"""Exact solvers for games without common noise, whose policy is a table by time and state."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxrl.core import ConfigError, Faults, Metrics, option, trees
from jaxrl.mean_field.flow import Flow, exact_flow
from jaxrl.mean_field.game import MeanFieldGame
from jaxrl.mean_field.learner import GameAlgorithm
from jaxrl.mean_field.noise import has_one_path, only_path
from jaxrl.mean_field.policies import PopulationTable
from jaxrl.mean_field.validation import check_interface
from jaxrl.mean_field.values import best_response_values, policy_values

# Action values this many roundings apart count as equal, so that symmetry does not hang on luck.
_TIE_ROUNDINGS = 4


class TabularSolver(GameAlgorithm):
    """Starts from the uniform policy, and draws no random numbers."""

    def check(self, problem: MeanFieldGame) -> None:
        check_interface(problem)
        if not has_one_path(problem):
            raise ConfigError(
                f"{self.name} keeps a table by time and state, which cannot react to the common "
                f"noise of {problem.name}. Train with rspg, or give the game one noise path: "
                "common_noise=false, and for BeachBar a fixed bar too."
            )
        super().check(problem)


class FictitiousPlay(TabularSolver):
    """Mixes the best response to the population into it (Perrin et al., 2020)."""

    name: ClassVar[str] = "fictitious_play"

    learning_rate: float = option(
        1.0, "Update k gives the response the weight rate / (k + 2)^power.", minimum=0, maximum=1
    )
    decay_power: float = option(1.0, "1 averages all responses, and 0 keeps the weight.", minimum=0)

    def steps_on(self, problem: MeanFieldGame) -> int:
        return 2 * int(problem.horizon)

    def init(self, key: jax.Array, problem: MeanFieldGame) -> dict[str, jax.Array]:
        return {"probabilities": jax.nn.softmax(_zero_table(problem))}

    def step(
        self, key: jax.Array, problem: MeanFieldGame, state: Any, iteration: jax.Array
    ) -> tuple[dict[str, jax.Array], Metrics]:
        flow = _flow(problem, state["probabilities"])
        action_values = best_response_values(problem, flow).action_values
        response = _flow(problem, greedy(action_values))
        weight = self.learning_rate / (iteration + 2.0) ** self.decay_power
        old, new = (1 - weight) * _shares(flow), weight * _shares(response)
        mixed = flow.tables + new / (old + new) * (response.tables - flow.tables)
        probabilities = jnp.where(old + new > 0, mixed, 1 / problem.num_actions)
        return _unless_spoilt(action_values, {"probabilities": probabilities}, state)

    def policy(self, state: Any) -> PopulationTable:
        return PopulationTable(probabilities=state["probabilities"])


class OnlineMirrorDescent(TabularSolver):
    """The softmax of the sum of all action values so far (Pérolat et al., 2022)."""

    name: ClassVar[str] = "omd"

    learning_rate: float = option(0.1, "Multiplies the action values that are added.", minimum=0)

    def steps_on(self, problem: MeanFieldGame) -> int:
        return int(problem.horizon)

    def init(self, key: jax.Array, problem: MeanFieldGame) -> dict[str, jax.Array]:
        return {"logits": _zero_table(problem)}

    def step(
        self, key: jax.Array, problem: MeanFieldGame, state: Any, iteration: jax.Array
    ) -> tuple[dict[str, jax.Array], Metrics]:
        flow = _flow(problem, self.policy(state).probabilities)
        action_values = policy_values(problem, flow).action_values
        logits = state["logits"] + self.learning_rate * action_values
        # Otherwise the sums outgrow the digits that tell actions apart.
        logits -= logits.max(-1, keepdims=True)
        return _unless_spoilt(logits, {"logits": logits}, state)

    def policy(self, state: Any) -> PopulationTable:
        return PopulationTable(probabilities=jax.nn.softmax(state["logits"]))

    def with_policy(self, state: Any, policy: PopulationTable) -> dict[str, jax.Array]:
        shares = policy.probabilities / policy.probabilities.max(-1, keepdims=True)
        return {"logits": jnp.log(jnp.maximum(shares, jnp.finfo(shares.dtype).tiny))}


def greedy(action_values: jax.Array) -> jax.Array:
    """The policy that shares its probability equally among the best actions."""
    best = action_values.max(-1, keepdims=True)
    tied = action_values >= best - _TIE_ROUNDINGS * jnp.finfo(best.dtype).eps * abs(best)
    return tied / tied.sum(-1, keepdims=True, dtype=best.dtype)


def _zero_table(game: MeanFieldGame) -> jax.Array:
    return jnp.zeros((game.horizon, game.num_states, game.num_actions), float)


def _flow(game: MeanFieldGame, probabilities: jax.Array) -> Flow:
    return exact_flow(PopulationTable(probabilities=probabilities), game, only_path(game))


def _shares(flow: Flow) -> jax.Array:
    return flow.aggregates.distribution[:-1, :, None]


def _unless_spoilt(evidence: jax.Array, new: Any, old: Any) -> tuple[Any, Metrics]:
    finite = jnp.isfinite(evidence).all()
    return trees.select(finite, new, old), {"nonfinite/updates": Faults(count=~finite, attempts=1)}
