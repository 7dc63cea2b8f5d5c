"""CVaR Q-learning as one would write it in NumPy: a loop over steps, vectorised over budgets."""

import bisect
from typing import Any

import numpy as np


def learn(tables: dict[str, Any], grid_size: int, steps: int, seed: int) -> np.ndarray:
    """One seed, with uniform actions and the paper's step sizes. `tables` is a `TabularMDP`'s."""
    gamma, half = tables["gamma"], grid_size // 2
    spacing = abs(tables["rewards"]).max() / (1 - gamma) / half
    budgets = np.arange(-half, half + 1) * spacing
    by_reward = {}
    for reward in np.unique(tables["rewards"]).tolist():
        moved = np.trunc((reward + budgets) / (gamma * spacing) * (1 + 1e-12)).clip(-half, half)
        paid = np.maximum(-budgets, 0) - np.maximum(-reward - budgets, 0)
        by_reward[reward] = paid.astype(np.float32), moved.astype(np.intp) + half

    thresholds = tables["probabilities"].cumsum(axis=2)[..., :-1].tolist()
    rewards, next_states, ends = (
        tables[name].tolist() for name in ("rewards", "next_states", "terminated")
    )
    num_states, num_actions, _ = tables["rewards"].shape
    q_values = np.zeros((num_states, num_actions, len(budgets)), np.float32)
    visits = [[0] * num_actions for _ in range(num_states)]
    random = np.random.default_rng(seed)
    actions, draws = random.integers(num_actions, size=steps), random.random(steps)
    starts = iter(random.choice(num_states, steps + 1, p=tables["start"]).tolist())
    state, age = next(starts), 0
    for action, draw in zip(actions.tolist(), draws.tolist(), strict=True):
        outcome = bisect.bisect(thresholds[state][action], draw)
        following, ended = next_states[state][action][outcome], ends[state][action][outcome]
        paid, moved = by_reward[rewards[state][action][outcome]]
        targets = paid if ended else paid + gamma * q_values[following].max(axis=0).take(moved)
        row = q_values[state, action]
        row += max(1e-4, 1 / (1 + 0.01 * visits[state][action])) * (targets - row)
        visits[state][action] += 1
        state, age = following, age + 1
        if ended or age == tables["episode_length"]:
            state, age = next(starts), 0
    return q_values
