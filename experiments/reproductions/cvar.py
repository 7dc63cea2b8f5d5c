"""`jaxrl reproduce cvar`: both solvers on the crater grid, and the neural learner on thin ice."""

from typing import Any

import numpy as np

import jaxrl
from jaxrl import envs
from jaxrl.experiments import risk_presets
from jaxrl.experiments.arms import Arm, describe_arm
from jaxrl.experiments.reproductions import Options, train_chosen
from jaxrl.experiments.reproductions.cvar_presentation import (
    CRATER,
    CURVES,
    ICE,
    SHOWN_ALPHAS,
    figure,
    tables,
)
from jaxrl.nn.networks import MLP
from jaxrl.risk import CVaRPolicy, cvar, cvar_value_iteration

__all__ = ["arms", "figure", "measure", "tables", "tasks"]

_ALPHAS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.75, 0.9, 1.0)
_ICE_ALPHAS = (0.1, 1.0)
_GRID_SIZES = (101, 301, 1001, 3001, 10_001, 30_001)
_EPISODES = {CRATER: 10_000, ICE: 4096}
_BIN_WIDTHS = {CRATER: 0.5, ICE: 1.0}
_SEEDS, _GRID = 10, 5001
# About the paper's 75,000 episodes, which last 65 steps under uniform actions.
_PAPER_STEPS = 4_915_200
_SMOKE_EPISODES, _SMOKE_GRID = 20, 11


def tasks(scale: str) -> tuple[str, ...]:
    """The tasks of a scale."""
    return (CRATER, ICE)


def arms(scale: str) -> list[Arm]:
    """Every sweep of a scale. The neural learners differ only in their grids."""
    tabular, tabular_steps = risk_presets.tabular(CRATER, False)
    tabular = tabular.replace(grid_size=_GRID)
    neural, neural_steps = risk_presets.neural(ICE, scale == "paper")
    seeds, evaluations = _SEEDS, 20
    if scale == "paper":
        tabular_steps = _PAPER_STEPS
    if scale == "smoke":
        small = {"num_envs": 2, "unroll_length": 2, "eval_episodes": 2}
        tabular = tabular.replace(grid_size=_SMOKE_GRID, **small)
        neural = neural.replace(warmup_steps=0, batch_size=4, critic=MLP(hidden_sizes=()), **small)
        tabular_steps, neural_steps, seeds, evaluations = 8, 8, 2, 2
    listed = [
        (CRATER, "Q-learning", tabular, tabular_steps),
        (ICE, "CVaR DQN", neural, neural_steps),
        (ICE, "Risk-neutral DQN", neural.replace(grid_size=1), neural_steps),
    ]
    return [
        Arm(
            task=task,
            label=label,
            algorithm=algorithm,
            steps=steps,
            num_seeds=seeds,
            evaluations=evaluations if task == CRATER else evaluations // 2,
        )
        for task, label, algorithm, steps in listed[: 2 if scale == "smoke" else None]
    ]


def measure(options: Options) -> dict[str, Any]:
    """Trains the arms, solves the crater exactly, and plays every policy at several α."""
    results: dict[str, Any] = {"arms": []}
    for arm, result in train_chosen(arms(options.scale), options):
        env = envs.make(arm.task, physics=options.physics)
        episodes = _SMOKE_EPISODES if options.scale == "smoke" else _EPISODES[arm.task]
        alphas = _ALPHAS if arm.task == CRATER else _ICE_ALPHAS
        stored = describe_arm(arm, result)
        stored["episodes"] = episodes
        for run, seed in zip(result.runs, stored["seeds"], strict=True):
            if run.status == "ok":
                policy: Any = result.policy(run.run)
                seed["played"] = [
                    _play(policy.with_alpha(alpha), alpha, env, episodes, run.seed)
                    for alpha in alphas
                ]
                for name in CURVES[arm.task]:
                    seed[name] = result.curve(f"eval/{name}", run.run)[1].tolist()
        results["arms"].append(stored)
        if arm.task == CRATER:
            results["exact"] = _solve(env, arm, episodes, options.scale)
    return results


def _solve(mdp: Any, arm: Arm, episodes: int, scale: str) -> dict[str, Any]:
    """The policies of value iteration meet the episodes that each seed's learnt policy met."""
    solution = cvar_value_iteration(mdp, vars(arm.algorithm)["grid_size"])
    played = [
        [_play(solution.policy(alpha), alpha, mdp, episodes, seed) for alpha in _ALPHAS]
        for seed in range(arm.num_seeds)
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
        edges, counts = np.unique(np.floor(returns / width) * width, return_counts=True)
        bins = {f"{edge:g}": int(count) for edge, count in zip(edges, counts, strict=True)}
        summary |= {"bin_width": width, "counts_by_lower_edge": bins}
    return summary
