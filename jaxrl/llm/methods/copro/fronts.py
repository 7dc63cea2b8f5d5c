"""Pareto fronts and their hypervolumes. Larger objectives are better."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

MAX_OBJECTIVES = 5

_REFERENCE, _GRID_POINTS = -0.1, 4096


def is_undominated(objectives: Any, counts: Any) -> Any:
    """Which of the points that count no other one dominates. It takes NumPy's arrays or JAX's."""
    gaps = objectives[None] - objectives[:, None]
    is_beaten = (gaps >= 0).all(-1) & (gaps > 0).any(-1) & counts
    return counts & ~is_beaten.any(1)


def hypervolume(points: Any, reference: Any) -> float:
    """The exact volume between the reference and some points, [points, objectives]."""
    above = np.unique(np.asarray(points, float) - reference, axis=0)
    return _sliced_volume(above[(above > 0).all(1)])


def _sliced_volume(points: np.ndarray) -> float:
    if not len(points) or points.shape[1] == 1:
        return float(points.max(initial=0))
    front = points[is_undominated(points, np.ones(len(points), bool))]
    front = front[np.argsort(-front[:, -1])]
    depths = -np.diff(front[:, -1], append=0)
    return float(sum(x * _sliced_volume(front[: k + 1, :-1]) for k, x in enumerate(depths) if x))


def exclusive_shares(scaled: jax.Array, is_anchor: jax.Array) -> jax.Array:
    """Each anchor's share of what anchors alone dominate in [0, 1]. Duplicates split theirs."""
    is_twin = (scaled[:, None] == scaled).all(-1) & is_anchor
    volumes = _areas if scaled.shape[1] == 2 else _grid_volumes
    own = jnp.where(is_anchor, volumes(scaled, is_anchor, is_twin) / is_twin.sum(1).clip(1), 0)
    return own / jnp.where(own.sum() > 0, own.sum(), 1)


def _areas(scaled: jax.Array, is_anchor: jax.Array, is_twin: jax.Array) -> jax.Array:
    """On a front, the nearest lower value on each axis bounds a point's own rectangle."""
    is_lower = (scaled[None] < scaled[:, None]) & is_anchor[:, None]
    return (scaled - jnp.where(is_lower, scaled[None], _REFERENCE).max(1)).prod(1)


def _grid_volumes(scaled: jax.Array, is_anchor: jax.Array, is_twin: jax.Array) -> jax.Array:
    """The first cell ends at 0, so that a point that is the worst on an axis still covers it."""
    axes = scaled.shape[1]
    side = round(_GRID_POINTS ** (1 / axes))
    edges = np.append(_REFERENCE, np.linspace(0, 1, side))
    cells = np.indices((side,) * axes).reshape(axes, -1).T
    middles, volumes = (edges[cells] + edges[cells + 1]) / 2, np.diff(edges)[cells].prod(1)
    covers = (scaled[:, None] >= middles).all(-1) & is_anchor[:, None]
    return jnp.where(covers & (covers.sum(0) == is_twin.sum(1)[:, None]), volumes, 0).sum(1)
