"""The processes of `jaxrl bench cvar`."""

import contextlib
import functools
import multiprocessing
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxrl
from jaxrl import envs
from jaxrl.core import hardware, trees
from jaxrl.experiments.benchmarks import numpy_q_learning
from jaxrl.experiments.benchmarks.rounds import Rounds, seconds_of
from jaxrl.experiments.benchmarks.workers import peak_memory, reply, serve
from jaxrl.risk import CVaRQ, cvar_value_iteration
from jaxrl.risk.mdp import TabularMDP
from jaxrl.risk.outcomes import reachable_states
from jaxrl.risk.value_iteration import solve_table


def time_grid(mdp: TabularMDP, settings: dict[str, Any]) -> None:
    """Both solvers on one grid. Memory is what the peak gains over solving a tiny grid."""
    size, rounds = settings["grid_size"], range(settings["rounds"])
    cvar_value_iteration(mdp, 3)
    before = _peak()
    solution = cvar_value_iteration(mdp, size)
    grown, sweeps, bounds = _peak() - before, solution.sweeps, solution.bounds(0.1)
    del solution
    solving = [seconds_of(lambda _: cvar_value_iteration(mdp, size)) for _ in rounds]
    algorithm = CVaRQ(grid_size=size, eval_episodes=1, eval_diagnostics=False)
    run = Rounds(algorithm, mdp)
    run.train(1)
    learning = [seconds_of(run.train, settings["iterations"]) for _ in rounds]
    steps = settings["iterations"] * algorithm.steps_per_iteration
    reply(
        solve_seconds=solving,
        sweeps=sweeps,
        bounds=bounds,
        solve_bytes=grown,
        transition_seconds=[seconds / steps for seconds in learning],
        learning_bytes=trees.size_in_bytes(run.program.shapes) + run.program.working_bytes(),
    )


def serve_sweeps(mdp: TabularMDP, settings: dict[str, Any]) -> None:
    """Each round learns every seed's table from nothing."""
    seeds, size, steps = range(settings["seeds"]), settings["grid_size"], settings["steps"]
    tables = {
        **vars(mdp.outcomes),
        **{name: getattr(mdp, name) for name in ("gamma", "start", "episode_length")},
    }
    learn = functools.partial(numpy_q_learning.learn, tables, size, steps)

    def with_jaxrl() -> list[Any]:
        algorithm = CVaRQ(grid_size=size, eval_episodes=1, eval_diagnostics=False)
        result = jaxrl.train(
            algorithm, mdp, steps=steps, seeds=seeds, eval_every=steps, progress=False
        )
        return [vars(result.policy(run))["q_values"] for run in seeds]

    with contextlib.ExitStack() as stack:
        sweep: Callable[[], list[Any]] = with_jaxrl
        if settings["role"] == "numpy":
            sweep = lambda: list(map(learn, seeds))  # noqa: E731
        elif settings["role"] == "numpy_pool":
            pool = multiprocessing.get_context("spawn").Pool(hardware.cpu_count())
            sweep = functools.partial(stack.enter_context(pool).map, learn, seeds)
        learnt, trained_at = sweep(), time.time()
        states = reachable_states(mdp.outcomes, mdp.start)
        exact = solve_table(mdp, size).q_values[states]
        errors = [float(abs(np.asarray(table)[states] - exact).mean()) for table in learnt]
        versions = {"numpy": np.__version__, "jax": jax.__version__}
        serve(sweep, score=errors, trained_at=trained_at, versions=versions)


def _peak() -> int:
    peaks = peak_memory()
    return peaks["device_bytes"] or peaks["host_bytes"] or 0


def main(settings: dict[str, Any]) -> None:
    """Plays the role that the settings name."""
    role = time_grid if settings["role"] == "grid" else serve_sweeps
    role(envs.make(settings["task"]), settings)
