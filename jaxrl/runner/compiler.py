"""XLA options for the runner's programs. They apply to nothing else in the process."""

import functools
from typing import Any

import jax

_CPU_OPTIONS: dict[str, Any] = {
    # A step is hundreds of small kernels, which these passes make slower to compile but no faster.
    "xla_llvm_disable_expensive_passes": True,
    # Eigen multiplies the small matrices of a control policy faster than YNNPACK does.
    "xla_cpu_experimental_ynn_fusion_type": "",
}
_CPU_OPTIONS_FOR_ONE_CALL = {**_CPU_OPTIONS, "xla_backend_optimization_level": 1}


def compiler_options(*, runs_once: bool) -> dict[str, Any]:
    """The options for the default device."""
    if jax.default_backend() != "cpu" or not _are_accepted():
        return {}
    return _CPU_OPTIONS_FOR_ONE_CALL if runs_once else _CPU_OPTIONS


@functools.cache
def _are_accepted() -> bool:
    """They only affect speed, so a later XLA that drops one must not stop training."""
    try:
        jax.jit(lambda: None).lower().compile(_CPU_OPTIONS_FOR_ONE_CALL)
    except jax.errors.JaxRuntimeError:
        return False
    return True
