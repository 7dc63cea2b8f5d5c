"""Checks the rules' arguments, and puts them in the one form that the implementations take."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.core import ConfigError, checked
from jaxrl.kernels.delta.preconditioner import Squash
from jaxrl.kernels.delta.sequences import Preconditioning, Sequences

DEFAULT_CENTER = -0.2


def sequences(
    q: Any,
    k: Any,
    v: Any,
    beta: Any,
    g: Any,
    *,
    scale: Any,
    state: Any,
    segment_ids: Any,
    normalize: bool,
) -> Sequences:
    """The inputs that all six rules have."""
    q = _tokens("q", q, "B, T, H, K")
    k = _tokens("k", k, "B, T, H, K")
    v = _tokens("v", v, "B, T, HV, V")
    sizes = _sizes(q, v)
    _shaped("k", k, sizes, "B, T, H, K")
    _shaped("v", v, sizes, "B, T, HV, V")
    if sizes["HV"] % sizes["H"]:
        raise ConfigError(
            f"v has {sizes['HV']} heads, which must be a multiple of the {sizes['H']} of q and k."
        )
    half_precision = jnp.finfo(jnp.result_type(q, k, v)).bits <= 16
    dtype = jnp.result_type(q, k, v, jnp.float32)
    beta = _shaped("beta", beta, sizes, "B, T, HV").astype(dtype)
    if g is not None:
        g = _shaped("g", g, sizes, "B, T, HV", "B, T, HV, K").astype(dtype)
        g = g[..., None] if g.ndim == 3 else g
    if isinstance(state, tuple):
        raise ConfigError("initial_state is a pair, but only preconditioned rules have an A.")
    starts = segment_starts(segment_ids, sizes["B"], sizes["T"])
    scale = sizes["K"] ** -0.5 if scale is None else checked("scale", scale, float)
    return Sequences(
        q=q.astype(dtype),
        k=k.astype(dtype),
        v=v,
        beta=beta[..., None],
        g=g,
        starts=None if starts is None else starts[:, :, None, None],
        state=_or_zeros("initial_state", state, sizes, "B, HV, K, V").astype(dtype),
        scale=_shaped("scale", scale, sizes, "").astype(dtype),
        normalize=checked("use_qk_l2norm_in_kernel", normalize, bool),
        half_precision=half_precision,
    )


def preconditioning(
    inputs: Sequences, g: Any, gain: Any, center: Any, curvature: Any, *, x: float, eps: float
) -> Preconditioning:
    """The further inputs of the preconditioned rules."""
    sizes, dtype = _sizes(inputs.q, inputs.v), inputs.q.dtype
    for name, value in {"x": x, "eps": eps}.items():
        if isinstance(value, jax.core.Tracer):
            raise ConfigError(f"{name} is compiled into the kernels, so jit must hold it static.")
    center = jnp.full(sizes["H"], DEFAULT_CENTER, dtype) if center is None else center
    return Preconditioning(
        g=_shaped("g_atk", g, sizes, "B, T, H").astype(dtype)[..., None],
        gain=_shaped("beta_atk", gain, sizes, "B, T, H").astype(dtype)[..., None],
        squash=Squash(
            center=_shaped("log_atk_scale", center, sizes, "H").astype(dtype)[:, None],
            x=checked("x", x, float, minimum=1),
            eps=checked("eps", eps, float, above=0),
        ),
        curvature=_or_zeros("initial_state's A", curvature, sizes, "B, H, K").astype(dtype),
    )


def state_pair(initial_state: Any) -> tuple[Any, Any]:
    """S and A."""
    if initial_state is None:
        return None, None
    if not isinstance(initial_state, tuple | list) or len(initial_state) != 2:
        raise ConfigError(
            "initial_state must be the pair (S, A) that an earlier call returned. "
            "To start A from zero, pass (S, None)."
        )
    return initial_state[0], initial_state[1]


def segment_starts(segment_ids: Any, batch: int, length: int) -> jax.Array | None:
    """Where a token's id differs from that of the token before it."""
    if segment_ids is None:
        return None
    ids = _shaped("segment_ids", segment_ids, {"B": batch, "T": length}, "B, T")
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ConfigError(
            f"segment_ids must be integers, not {ids.dtype}. From flags that mark each "
            "episode's first step, take flags.cumsum(axis=1)."
        )
    return ids != jnp.concatenate([ids[:, :1], ids[:, :-1]], axis=1)[:, :length]


def _sizes(q: jax.Array, v: jax.Array) -> dict[str, int]:
    return dict(zip(("B", "T", "H", "K", "HV", "V"), q.shape + v.shape[2:], strict=True))


def _array(name: str, value: Any) -> jax.Array:
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{name} must be an array, not a {type(value).__name__}.") from error
    if jnp.iscomplexobj(array):
        raise ConfigError(f"{name} must be real, not {array.dtype}.")
    return array


def _tokens(name: str, value: Any, layout: str) -> jax.Array:
    array = _array(name, value)
    if array.ndim != 4 or 0 in array.shape[2:]:
        raise ConfigError(
            f"{name} must be [{layout}], with a head and a channel at least, "
            f"but is {list(array.shape)}."
        )
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise ConfigError(f"{name} must hold floats, not {array.dtype}.")
    return array


def _shape(sizes: dict[str, int], layout: str) -> list[int]:
    return [sizes[axis] for axis in layout.split(", ") if axis]


def _shaped(name: str, value: Any, sizes: dict[str, int], *layouts: str) -> jax.Array:
    array = _array(name, value)
    if all(list(array.shape) != _shape(sizes, layout) for layout in layouts):
        wanted = " or ".join(f"[{layout}] = {_shape(sizes, layout)}" for layout in layouts)
        raise ConfigError(f"{name} must be {wanted}, but is {list(array.shape)}.")
    return array


def _or_zeros(name: str, value: Any, sizes: dict[str, int], layout: str) -> jax.Array:
    return (
        jnp.zeros(_shape(sizes, layout)) if value is None else _shaped(name, value, sizes, layout)
    )
