"""`jaxrl reproduce cvar`: both solvers on the crater grid, and the neural learner on thin ice."""

import functools
from typing import Any

import numpy as np

import jaxrl
from jaxrl import envs
from jaxrl.experiments.comparison.conditions import Condition, Options, compare
from jaxrl.experiments.comparison.results import describe
from jaxrl.experiments.comparison.training import train
from jaxrl.experiments.papers.cvar import presentation
from jaxrl.experiments.papers.cvar.presentation import CRATER, CURVES, ICE, SHOWN_ALPHAS
from jaxrl.experiments.presets import preset
from jaxrl.nn.networks import MLP
from jaxrl.risk import CVaRPolicy, cvar, cvar_value_iteration

tables, figure = presentation.tables, presentation.figure

_ALPHAS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.75, 0.9, 1.0)
_ICE_ALPHAS = (0.1, 1.0)
_GRID_SIZES = (101, 301, 1001, 3001, 10_001, 30_001)
_EPISODES = {CRATER: 10_000, ICE: 4096}
_BIN_WIDTHS = {CRATER: 0.5, ICE: 1.0}
_SEEDS, _GRID = 10, 5001
# About the paper's 75,000 episodes, which last 65 steps under uniform actions.
_PAPER_STEPS = 4_915_200
_SMOKE_EPISODES, _SMOKE_GRID = 20, 11


def conditions(scale: str) -> list[Condition]:
    """Every sweep of a scale. The neural learners differ only in their grids."""
    table = preset("cvar_q", CRATER, hardware="cpu")
    network = preset("cvar_dqn", ICE, hardware="accelerator" if scale == "paper" else "cpu")
    tabular, neural = table.algorithm.replace(grid_size=_GRID), network.algorithm
    if scale == "smoke":
        small = {"num_envs": 2, "unroll_length": 2, "eval_episodes": 2}
        tabular = tabular.replace(grid_size=_SMOKE_GRID, **small)
        neural = neural.replace(warmup_steps=0, batch_size=4, critic=MLP(hidden_sizes=()), **small)
        return [
            *compare(CRATER, {"Q-learning": tabular}, 8, 2, evaluations=2),
            *compare(ICE, {"CVaR DQN": neural}, 8, 2, evaluations=1),
        ]
    steps = _PAPER_STEPS if scale == "paper" else table.steps
    learners = {"CVaR DQN": neural, "Risk-neutral DQN": neural.replace(grid_size=1)}
    return [
        *compare(CRATER, {"Q-learning": tabular}, steps, _SEEDS, evaluations=20),
        *compare(ICE, learners, network.steps, _SEEDS),
    ]


def measure(options: Options) -> dict[str, Any]:
    """Trains the conditions, solves the crater exactly, and plays every policy at several α."""
    results: dict[str, Any] = {"conditions": []}
    for condition, result in train(conditions(options.scale), options):
        env = envs.make(condition.task, physics=options.physics)
        episodes = _SMOKE_EPISODES if options.scale == "smoke" else _EPISODES[condition.task]
        play = functools.partial(_play_at_each_alpha, env, episodes)
        stored = describe(condition, result, series=CURVES[condition.task], examine=play)
        results["conditions"].append(stored | {"episodes": episodes})
        if condition.task == CRATER:
            results["exact"] = _solve(env, condition, episodes, options.scale)
    return results


def _play_at_each_alpha(env: Any, episodes: int, policy: CVaRPolicy, seed: int) -> dict[str, Any]:
    alphas = _ALPHAS if env.name == CRATER else _ICE_ALPHAS
    return {"played": [_play(policy.with_alpha(x), x, env, episodes, seed) for x in alphas]}


def _solve(mdp: Any, condition: Condition, episodes: int, scale: str) -> dict[str, Any]:
    """The policies of value iteration meet the episodes that each seed's learnt policy met."""
    solution = cvar_value_iteration(mdp, vars(condition.algorithm)["grid_size"])
    played = [
        [_play(solution.policy(alpha), alpha, mdp, episodes, seed) for alpha in _ALPHAS]
        for seed in range(condition.num_seeds)
    ]
    brackets = []
    for size in (_SMOKE_GRID,) if scale == "smoke" else _GRID_SIZES:
        solved = cvar_value_iteration(mdp, size)
        brackets.append({"grid_size": size, "bounds": [solved.bounds(x) for x in SHOWN_ALPHAS]})
    return {
        "alphas": _ALPHAS,
        "bounds": [solution.bounds(alpha) for alpha in _ALPHAS],
        "seeds": [{"played": one} for one in played],
        "brackets": brackets,
    }


def _play(policy: CVaRPolicy, alpha: float, env: Any, episodes: int, seed: int) -> dict[str, Any]:
    """The risk-neutral policy is scored at every α, and others at their own."""
    returns = np.asarray(
        jaxrl.evaluate(policy, env, episodes=episodes, seed=seed).discounted_returns
    )
    scored = _ALPHAS if alpha == 1 else (alpha,)
    summary = {
        "alpha": alpha,
        "mean": float(returns.mean(dtype=float)),
        "cvars": {f"{share:g}": float(cvar(returns, share)) for share in scored},
    }
    if env.name == ICE or alpha in SHOWN_ALPHAS:
        width = _BIN_WIDTHS[env.name]
        bins = np.floor(returns / width).astype(int)
        counts = np.bincount(bins - bins.min()).tolist()
        summary |= {"bin_width": width, "first_bin": int(bins.min()), "counts": counts}
    return summary
