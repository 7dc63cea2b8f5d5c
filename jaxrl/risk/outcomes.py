"""Reads a user's tables into one sparse form, and names what is wrong with them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl.core import ConfigError, Record, checked

# Enough for rows that were normalised in float32.
_SUM_TOLERANCE = 1e-5


class TabularOutcomes(Record):
    """What may follow each action. All have the axes [state, action, outcome].

    Outcomes of probability 0 pad the last axis. Two outcomes may reach one state with different
    rewards, as on a slippery cliff.
    """

    probabilities: Any
    next_states: Any
    rewards: Any
    terminated: Any


def from_arrays(transitions: Any, rewards: Any) -> TabularOutcomes:
    """An episode ends on entering a state that no action leaves, and in which none pays."""
    transitions, rewards = _numbers("transitions", transitions), _numbers("rewards", rewards)
    shape = transitions.shape
    if len(shape) != 3 or shape[0] != shape[2] or not transitions.size:
        is_swapped = len(shape) == 3 and shape[1] == shape[2] != shape[0]
        raise ConfigError(
            f"transitions must have the axes [state, action, next state], but its shape is {shape}."
            + " If the action comes first, swap the first two axes." * is_swapped
        )
    if rewards.shape not in (shape[:2], shape):
        raise ConfigError(
            f"rewards must have the shape {shape[:2]}, by state and action, or {shape}, also by "
            f"next state, but its shape is {rewards.shape}."
        )
    transitions = _distributions("transitions", transitions)
    rewards = np.broadcast_to(rewards.reshape(*shape[:2], -1), shape)
    possible = transitions > 0
    stays_idle = np.eye(len(transitions), dtype=bool)[:, None] & (rewards == 0)
    is_terminal = (stays_idle | ~possible).all(axis=(1, 2))
    next_states = np.broadcast_to(np.arange(len(transitions)), shape)
    return _compacted(transitions, next_states, rewards, np.broadcast_to(is_terminal, shape))


def from_lists(table: Any) -> TabularOutcomes:
    """From Gymnasium's `P[state][action] = [(probability, next_state, reward, terminated)]`."""
    try:
        lists = [[table[s][a] for a in range(len(table[s]))] for s in range(len(table))]
        longest = max(len(outcomes) for row in lists for outcomes in row)
        padded = [[[*x, *[(0, 0, 0, 0)] * (longest - len(x))] for x in row] for row in lists]
        probabilities, next_states, rewards, terminated = np.moveaxis(np.array(padded, float), 3, 0)
    except (LookupError, TypeError, ValueError) as error:
        raise ConfigError(
            "P[state][action] must list (probability, next_state, reward, terminated) for the same "
            f"actions in every state, all counted from 0: {error}"
        ) from error
    if not np.isin(next_states, np.arange(len(lists))).all():
        raise ConfigError(f"P leads to states other than 0 to {len(lists) - 1}.")
    probabilities = _distributions("P", _numbers("P", probabilities))
    return _compacted(probabilities, next_states, _numbers("P's rewards", rewards), terminated != 0)


def start_distribution(start: Any, num_states: int) -> np.ndarray:
    """From a state or a distribution."""
    if not isinstance(start, list | tuple | Mapping) and np.ndim(start) == 0:
        state = checked("start", start, int, minimum=0, maximum=num_states - 1)
        return np.asarray(np.arange(num_states) == state, float)
    start = _numbers("start", start)
    if start.shape != (num_states,):
        raise ConfigError(
            f"start must be a state, or a probability for each of the {num_states} states, but its "
            f"shape is {start.shape}."
        )
    return _distributions("start", start)


def reachable_states(outcomes: TabularOutcomes, start: np.ndarray) -> np.ndarray:
    """Whether an episode can ever act in each state."""
    goes_on = (outcomes.probabilities > 0) & ~outcomes.terminated
    reached, newest = start > 0, np.flatnonzero(start)
    while newest.size:
        successors = np.unique(outcomes.next_states[newest][goes_on[newest]])
        newest = successors[~reached[successors]]
        reached[newest] = True
    return reached


def _numbers(name: str, values: Any) -> np.ndarray:
    try:
        array = np.asarray(values)
        if array.dtype.kind in "cSU":
            raise TypeError(f"it holds {array.dtype}")
        array = array.astype(float)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{name} must be a rectangular array of real numbers: {error}") from error
    _refuse_where(~np.isfinite(array), name, array, "is {:g}, but must be finite")
    return array


def _distributions(name: str, rows: np.ndarray) -> np.ndarray:
    _refuse_where(rows < 0, name, rows, "is {:g}, but a probability cannot be negative")
    sums = rows.sum(axis=-1)
    complaint = "sums to {:.9g}, not 1"
    if rows.ndim == 3 and not sums.all():
        complaint += ". A terminal state must lead to itself with a reward of 0"
    _refuse_where(abs(sums - 1) > _SUM_TOLERANCE, name, sums, complaint)
    return np.asarray(rows / sums[..., None])


def _refuse_where(is_bad: np.ndarray, name: str, values: np.ndarray, complaint: str) -> None:
    if is_bad.any():
        index = tuple(np.argwhere(is_bad)[0].tolist())
        place = f"{name}{list(index)}" if index else name
        raise ConfigError(f"{place} {complaint.format(values[index])}.")


def _compacted(
    probabilities: np.ndarray, next_states: np.ndarray, rewards: np.ndarray, terminated: np.ndarray
) -> TabularOutcomes:
    """Puts the possible outcomes first. Padding repeats the first, so it adds no new reward."""
    counts = np.count_nonzero(probabilities, axis=2)[..., None]
    order = np.argsort(probabilities == 0, axis=2, kind="stable")[..., : counts.max()]
    is_real = np.arange(order.shape[2]) < counts
    order = np.where(is_real, order, order[..., :1])

    def pick(table: np.ndarray) -> np.ndarray:
        return np.take_along_axis(table, order, axis=2)

    return TabularOutcomes(
        probabilities=pick(probabilities) * is_real,
        next_states=pick(next_states).astype(np.int32),
        rewards=pick(rewards),
        terminated=pick(terminated),
    )
