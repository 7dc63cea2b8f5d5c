"""What the tests of callbacks, best policies and dashboards train."""

from typing import ClassVar

import jax

import jaxrl
from jaxrl.core.metrics import Snapshot
from tests.toys import Nothing, Walk

PROBLEM = Nothing()


class Noisy(Walk):
    """Its score is standard normal noise, whatever the policy."""

    name: ClassVar[str] = "noisy"

    def evaluate(self, key, problem, state):
        return {
            "eval/return": jax.random.normal(key),
            "eval/steps": state["steps"],
            "eval/position": Snapshot(array=state["position"]),
        }


class NoisyOnHost(Noisy):
    """Like a language trainer, it uses up the arrays that its policies share."""

    minimizes_score: ClassVar[bool] = True

    def is_compiled(self, problem):
        return False

    def step(self, key, problem, state, iteration):
        stepped = super().step(key, problem, state, iteration)
        if not isinstance(state["position"], jax.core.Tracer):
            jax.block_until_ready(stepped)
            state["position"].delete()
        return stepped


def train(workdir, iterations, **changes):
    options = {"algorithm": Noisy(), "seeds": [0, 1], "eval_every": 2, "runs_at_once": 2} | changes
    return jaxrl.train(problem=PROBLEM, iterations=iterations, workdir=workdir, **options)


def rows_of(result, run):
    return [row for row in result.metrics if row["run"] == run]
