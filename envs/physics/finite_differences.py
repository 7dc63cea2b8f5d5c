"""Reverse-mode derivatives of the C engine, which has none of its own. NumPy only."""

from collections.abc import Callable

import numpy as np

Simulate = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""`(rows, active) -> outputs` in float64, with NaN for a row that is inactive or fails."""

# About the root of float64's precision. A longer step more often straddles a change of contacts.
_RELATIVE_STEP = 1e-8
_SIMULATIONS_AT_ONCE = 8192
# Accelerations this close count as the same. The solver's default tolerance ignores about 1e-3.
_STEADY = 1e-2


def pull_back(
    simulate: Simulate,
    rows: np.ndarray,
    cotangents: np.ndarray,
    *,
    columns: np.ndarray,
    centers: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Jᵀ cotangent for each row, by forward differences, and the row's outputs.

    Args:
      simulate: The function to differentiate.
      rows: The inputs, one simulation in each row.
      cotangents: The derivative of a loss by each simulation's outputs. Zeros skip it.
      columns: The inputs to differentiate by.
      centers: Each input steps towards its centre, so a control at its bound is not clamped.
    """
    copies = 1 + len(columns)
    gradients, bases = np.empty((len(rows), len(columns))), np.empty(cotangents.shape)
    at_once = max(1, _SIMULATIONS_AT_ONCE // copies)
    for first in range(0, len(rows), at_once):
        piece = slice(first, first + at_once)
        inputs, weights = rows[piece].astype(float), cotangents[piece].astype(float)
        varied = inputs[:, columns]
        steps = _RELATIVE_STEP * np.copysign(np.maximum(abs(varied), 1), centers[columns] - varied)
        batch = np.repeat(inputs[:, None], copies, axis=1)
        batch[:, np.arange(1, copies), columns] += steps
        matters = np.count_nonzero(weights, axis=1) > 0
        active = matters & np.isfinite(inputs).all(axis=1)
        outputs = simulate(batch.reshape(-1, rows.shape[1]), np.repeat(active, copies))
        outputs = outputs.reshape(len(inputs), copies, -1)
        changes = np.einsum("nco,no->nc", outputs[:, 1:] - outputs[:, :1], weights)
        gradients[piece] = np.where(matters[:, None], changes / steps, 0.0)
        bases[piece] = outputs[:, 0]
    return gradients, bases


def pull_back_through_solver(
    warm: Simulate,
    cold: Simulate,
    rows: np.ndarray,
    cotangents: np.ndarray,
    *,
    accelerations: tuple[np.ndarray, np.ndarray],
    **options: np.ndarray,
) -> np.ndarray:
    """`pull_back` of a step, whose warm start is at `accelerations` in its inputs and outputs.

    At rest the solver accepts its warm start untouched, and so ignores a small change of any
    input. There the differences are of `cold` starts, provided that they find the same solution.
    """
    gradients, outputs = pull_back(warm, rows, cotangents, **options)
    before, after = accelerations
    steady = abs(outputs[:, after] - rows[:, before]).max(axis=1) < _STEADY
    if steady.any():
        afresh, others = pull_back(cold, rows, np.where(steady[:, None], cotangents, 0), **options)
        same = abs(others[:, after] - outputs[:, after]).max(axis=1) < _STEADY
        gradients[same] = afresh[same]
    return gradients
