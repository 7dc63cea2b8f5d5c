"""DeltaNet, GDN and KDA, plain and preconditioned."""

from typing import Any

import jax
from jax.typing import ArrayLike

from jaxrl.kernels.delta import arguments, dispatch
from jaxrl.kernels.delta.dispatch import Implementation


def delta_rule(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    beta: ArrayLike,
    g: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    initial_state: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    use_qk_l2norm_in_kernel: bool = True,
    implementation: Implementation | None = None,
    chunk_size: int | None = None,
    interpret: Any = False,
) -> tuple[jax.Array, jax.Array]:
    """For each head and token: S ← diag(exp g) S;  S ← S + β k (v - Sᵀk)ᵀ;  o = Sᵀq.

    Args:
      q: Queries, [B, T, H, K].
      k: Keys, [B, T, H, K].
      v: Values, [B, T, HV, V]. Value head j uses key head j // (HV / H).
      beta: Step sizes, [B, T, HV], from 0 to 2.
      g: Log-decays, at most 0. None is DeltaNet, [B, T, HV] is GDN and [B, T, HV, K] is KDA.
      scale: Multiplies q. By default 1/√K.
      initial_state: S before the first token, [B, HV, K, V]. By default zero.
      segment_ids: Integers, [B, T]. The state is cleared wherever the id changes.
      use_qk_l2norm_in_kernel: Whether to scale q and k to length 1 first.
      implementation: `recurrent`, `xla`, `pallas_tpu`, `pallas_gpu` or `pallas_mosaic_gpu`. By
        default `xla`, and `recurrent` for a single token.
      chunk_size: 16, 32, 64 or 128 tokens. It changes the speed, and not the result.
      interpret: Runs a kernel in Pallas's interpreter: True, or the interpreter's parameters.

    Returns:
      The outputs, [B, T, HV, V] in v's dtype, and the final S in at least float32.
    """
    inputs = arguments.sequences(
        *(q, k, v, beta, g),
        scale=scale,
        state=initial_state,
        segment_ids=segment_ids,
        normalize=use_qk_l2norm_in_kernel,
    )
    o, state, _ = dispatch.run(inputs, implementation, chunk_size, interpret)
    return o, state


def preconditioned_delta_rule(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    beta: ArrayLike,
    g: ArrayLike | None = None,
    *,
    g_atk: ArrayLike,
    beta_atk: ArrayLike,
    log_atk_scale: ArrayLike | None = None,
    x: float = 1.5,
    eps: float = 1e-6,
    scale: ArrayLike | None = None,
    initial_state: tuple[ArrayLike | None, ArrayLike | None] | None = None,
    segment_ids: ArrayLike | None = None,
    use_qk_l2norm_in_kernel: bool = True,
    implementation: Implementation | None = None,
    chunk_size: int | None = None,
    interpret: Any = False,
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """`delta_rule`, which still reads with k but writes with m * k (Tumma, Loo and Rus, 2026).

        A ← exp(g_atk) A + beta_atk k²;   r = log(A + eps) - log_atk_scale;   m = x^(-r / (1 + |r|))

    Args:
      g_atk: Log-decays of A, [B, T, H], at most 0.
      beta_atk: Gains of A, [B, T, H], at least 0.
      log_atk_scale: The log of the A that leaves a key as it is, [H]. By default -0.2.
      x: The bound on m, at least 1. The rule is stable while `beta * x` is at most 2.
      eps: Keeps the logarithm finite.
      initial_state: The pair of S and A, [B, H, K]. None stands for zero.

    Returns:
      The outputs, and the final pair (S, A). The other arguments are those of `delta_rule`.
    """
    state, curvature = arguments.state_pair(initial_state)
    inputs = arguments.sequences(
        *(q, k, v, beta, g),
        scale=scale,
        state=state,
        segment_ids=segment_ids,
        normalize=use_qk_l2norm_in_kernel,
    )
    more = arguments.preconditioning(
        inputs, g_atk, beta_atk, log_atk_scale, curvature, x=x, eps=eps
    )
    inputs = inputs.replace(preconditioning=more)
    o, state, curvature = dispatch.run(inputs, implementation, chunk_size, interpret)
    assert curvature is not None
    return o, (state, curvature)
