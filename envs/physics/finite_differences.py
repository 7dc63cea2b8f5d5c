"""Reverse-mode derivatives of a simulator that has none of its own. NumPy only."""

from collections.abc import Callable

import numpy as np

# About the root of float64's precision. A longer step more often straddles a change of contacts.
_RELATIVE_STEP = 1e-8
_SIMULATIONS_AT_ONCE = 8192


def pull_back(
    simulate: Callable[[np.ndarray, np.ndarray], np.ndarray],
    rows: np.ndarray,
    cotangents: np.ndarray,
    *,
    columns: np.ndarray,
    centers: np.ndarray,
) -> np.ndarray:
    """Jᵀ cotangent for each row, by forward differences in float64.

    Args:
      simulate: `(rows, active) -> outputs`, with NaN for a row that is inactive or fails.
      rows: The inputs, one simulation in each row.
      cotangents: The derivative of a loss by each simulation's outputs.
      columns: The inputs to differentiate by.
      centers: Each input steps towards its centre, so a control at its bound is not clamped.
    """
    copies = 1 + len(columns)
    result = np.empty((len(rows), len(columns)))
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
        result[piece] = np.where(matters[:, None], changes / steps, 0.0)
    return result
