"""Exhaustive answers for small MDPs, which share no code with the solvers."""

import functools
import itertools
from pathlib import Path

import jax
import numpy as np

from jaxrl.envs import TabularMDP
from tests.helpers import read_json

REFERENCES = read_json(Path(__file__).with_name("reference.json"))["mdps"]


def as_mdp(case):
    return TabularMDP(**{name: case[name] for name in ("transitions", "rewards", "gamma", "start")})


def tail_mean(distribution, alpha):
    """Of (return, probability) pairs, by Rockafellar and Uryasev's formula."""
    values, chances = np.array(distribution).T
    return (values - np.maximum(values[:, None] - values, 0) @ chances / alpha).max()


def _tables(case):
    transitions, rewards = np.array(case["transitions"]), np.array(case["rewards"])
    rewards = np.broadcast_to(rewards.reshape(*rewards.shape[:2], -1), transitions.shape)
    start = np.eye(len(rewards))[case["start"]] if np.isscalar(case["start"]) else case["start"]
    return transitions, rewards, start


def _is_terminal(transitions, state):
    return (transitions[state, :, state] == 1).all()


def best_cvars(case, alphas):
    """Tries every deterministic policy of the whole history."""
    transitions, rewards, start = _tables(case)

    def mixtures(chances, gains, discount):
        branches = [
            [[(gains[s] + discount * x, chances[s] * p) for x, p in one] for one in possible(s)]
            for s in np.flatnonzero(chances)
        ]
        return [list(itertools.chain(*chosen)) for chosen in itertools.product(*branches)]

    @functools.cache
    def possible(state):
        if _is_terminal(transitions, state):
            return [[(0.0, 1.0)]]
        pairs = zip(transitions[state], rewards[state], strict=True)
        return [one for chances, gains in pairs for one in mixtures(chances, gains, case["gamma"])]

    distributions = mixtures(start, np.zeros(len(start)), 1)
    return [max(tail_mean(one, alpha) for one in distributions) for alpha in alphas]


_act = jax.jit(lambda policy, *arguments: policy.act(None, *arguments))


def policy_cvar(policy, case, alpha):
    """Follows every path that a policy can take."""
    transitions, rewards, start = _tables(case)

    def paths(state, carry, reward):
        if _is_terminal(transitions, state):
            return [(0.0, 1.0)]
        decision = _act(policy, carry, np.int32(state), np.float32(reward))
        chances, gains = (table[state, int(decision.action)] for table in (transitions, rewards))
        return [
            (gains[s] + case["gamma"] * x, chances[s] * p)
            for s in np.flatnonzero(chances)
            for x, p in paths(s, decision.carry, gains[s])
        ]

    carry = policy.initial_carry()
    found = [(x, start[s] * p) for s in np.flatnonzero(start) for x, p in paths(s, carry, 0)]
    return tail_mean(found, alpha)


def neutral_q_values(case):
    transitions, rewards, _ = _tables(case)
    q_values = np.zeros(transitions.shape[:2])
    for _ in range(400):
        q_values = (transitions * (rewards + case["gamma"] * q_values.max(axis=1))).sum(axis=2)
    return q_values


def random_case(seed):
    """Six states, each leading to two later ones. The seed also picks the kind of rewards."""
    random, states = np.random.default_rng(seed), 6
    transitions = np.zeros((states, 2, states))
    transitions[-2:, :, -1] = 1
    for state, action in itertools.product(range(states - 2), range(2)):
        later = random.choice(np.arange(state + 1 + state % 2 * (state < 3), states), 2, False)
        transitions[state, action, later] = random.dirichlet([0.7, 0.7])
    low, high = [(-4, 4), (-4, 0), (0, 4)][seed % 3]
    rewards = random.uniform(low, high, (states, 2, states) if seed % 2 else (states, 2))
    rewards = rewards.round() if seed % 5 == 0 else rewards * 10.0 ** random.integers(-3, 4)
    rewards[-1] = 0
    start = 0 if seed % 4 < 2 else np.array([0, 0.3, 0.7, 0, 0, 0])
    gamma = random.choice([0.05, 0.5, 0.8, 0.95])
    return {"transitions": transitions, "rewards": rewards, "gamma": gamma, "start": start}
