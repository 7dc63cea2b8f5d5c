"""Several objectives and constraints for each completion."""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import ConfigError, Faults, Metrics, option
from jaxrl.core.metrics import Tallies, add_tallies, as_tallies
from jaxrl.llm.methods.copro.fronts import MAX_OBJECTIVES, hypervolume
from jaxrl.llm.tasks.rewards import as_outcome
from jaxrl.llm.training import task_scores
from jaxrl.llm.training.components import GRPOConfig, StepContext
from jaxrl.llm.training.dataset import TokenizedDataset
from jaxrl.llm.training.eager import floats, on_host
from jaxrl.llm.training.grpo import TaskReward
from jaxrl.llm.training.rows import Rows, mean_of_all, token_mean, with_rewards


class VectorReward(TaskReward):
    """The task's function gives `(objectives, violations)`. A row has those, and minus these.

    Of a task with named rewards, each term that has a weight is an objective.
    """

    score_metric: ClassVar[str] = "eval/hypervolume"
    reads_text: ClassVar[bool] = True

    num_objectives: int = option(
        2, "Objectives, each to be maximised.", minimum=1, maximum=MAX_OBJECTIVES
    )
    num_constraints: int = option(
        1, "Constraints, which hold at a violation of 0 or less.", minimum=0
    )
    reference: tuple[float, ...] | None = option(None, "Hypervolumes start at this point. [zeros]")
    eval_samples: int = option(256, "The completions that make a prompt's front.", minimum=1)
    eval_prompts: int = option(4, "The held-out prompts that get a front.", minimum=1)

    def validate(self) -> None:
        if self.reference is not None and len(self.reference) != self.num_objectives:
            raise ConfigError(f"reference needs num_objectives={self.num_objectives} numbers.")

    def check_within(self, grpo: GRPOConfig) -> None:
        grpo.require_single_turn("An environment gives one reward, not a vector")

    def check(self, dataset: TokenizedDataset, grpo: GRPOConfig) -> None:
        if dataset.task.reward is None or dataset.task.is_verifiable:
            raise ConfigError(
                f"{dataset.task.name} has one objective. Use Knapsack, or a reward function that "
                "returns two lists, (objectives, violations), or several named rewards."
            )
        names = _objectives(dataset)
        if names and (self.num_objectives, self.num_constraints) != (len(names), 0):
            raise ConfigError(
                f"The rewards {', '.join(names)} are the objectives, so set "
                f"reward.num_objectives={len(names)} and reward.num_constraints=0. For "
                "constraints, use one function that returns (objectives, violations)."
            )

    def __call__(self, key: jax.Array, dataset: TokenizedDataset, rows: Rows) -> jax.Array:
        assert dataset.task.reward
        size = self.num_objectives + self.num_constraints
        return dataset.ask("reward function", dataset.task.reward, self._as_vector, rows, size)

    def assess(self, key: jax.Array, context: StepContext, rows: Rows) -> Rows:
        if names := _objectives(context.dataset):
            rows = task_scores.with_scores(context.dataset, rows)
            rewards = jnp.stack([task_scores.noted_term(rows, name) for name in names], 1)
        else:
            rewards = self(key, context.dataset, rows)
        violations = -rewards[:, self.num_objectives :]
        return rows.replace(rewards=rewards, notes=rows.notes | {"violations": violations})

    def describe(self, rows: Rows) -> Metrics:
        objectives = rows.rewards.T[: self.num_objectives]
        metrics = {"train/feasible": token_mean(_is_feasible(rows) & rows.is_live, rows.was_played)}
        for number, values in enumerate(objectives, 1):
            metrics[f"train/objective_{number}"] = mean_of_all(values, rows.was_played, None)
        return metrics

    def evaluate(self, key: jax.Array, context: StepContext) -> Metrics:
        """The hypervolume of each prompt's feasible samples, in the objectives' own units."""
        total, shape = Tallies(), (-1, self.eval_samples)
        volumes = functools.partial(_volumes, self.reference or 0.0)
        for rows in context.held_out(key, self.eval_prompts, self.eval_samples):
            asked = rows.is_live
            rows = self.assess(key, context, rows)
            rows = with_rewards(rows, rows.rewards)
            points = rows.rewards[:, : self.num_objectives].reshape(*shape, self.num_objectives)
            is_feasible = _is_feasible(rows) & rows.is_live
            areas = on_host(volumes, floats(len(points)), points, is_feasible.reshape(shape))
            scores: Metrics = {
                "eval/hypervolume": token_mean(areas, asked.reshape(shape).any(1)),
                "eval/feasible": token_mean(is_feasible, asked),
                "eval/nonfinite_samples": Faults(
                    count=(asked & rows.has_failed).sum(), attempts=asked.sum()
                ),
            }
            total = add_tallies(total, as_tallies(scores))
        dataset, count = context.dataset, self.eval_prompts
        found = dataset.with_skipped(total, count, {"eval/hypervolume": 0.0})
        found = dataset.with_skipped(found, count, {"eval/feasible": 0.0}, self.eval_samples)
        return {name: found[name] for name in total}

    def warnings(self, logged: Mapping[str, float]) -> dict[str, str]:
        if logged.get("eval/hypervolume") or not logged.get("eval/feasible"):
            return {}
        return {
            "reward.reference": "No feasible completion is above reward.reference in every "
            "objective, so the hypervolume is 0."
        }

    def _as_vector(self, value: Any) -> list[float]:
        objectives, violations = as_outcome(value)
        if (len(objectives), len(violations)) != (self.num_objectives, self.num_constraints):
            raise ValueError(
                f"num_objectives={self.num_objectives} and num_constraints={self.num_constraints}"
            )
        return [*objectives, *(-x for x in violations)]


def _objectives(dataset: TokenizedDataset) -> list[str]:
    return [term.name for term in dataset.task.terms if term.weight]


def _is_feasible(rows: Rows) -> jax.Array:
    return jnp.asarray((rows.notes["violations"] <= 0).all(1))


def _volumes(reference: Any, points: np.ndarray, counts: np.ndarray) -> np.ndarray:
    pairs = zip(points, counts, strict=True)
    return np.array([hypervolume(x[kept], reference) for x, kept in pairs], np.float32)
