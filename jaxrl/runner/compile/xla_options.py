"""XLA options for the runner's programs. They apply to nothing else in the process."""

import functools
from typing import Any

import jax

from jaxrl.core import hardware

_CPU_OPTIONS: dict[str, Any] = {
    # A step is hundreds of small kernels, which these passes make slower to compile but no faster.
    "xla_llvm_disable_expensive_passes": True,
    # Eigen multiplies the small matrices of a control policy faster than YNNPACK does.
    "xla_cpu_experimental_ynn_fusion_type": "",
    # This pass drops `optimization_barrier` before kernels are fused, where we need it.
    "xla_disable_hlo_passes": "cse_barrier_expander",
}
# The older code generator is quicker, and its kernels slower.
_FOR_ONE_CALL: dict[str, Any] = {
    "xla_cpu_use_fusion_emitters": False,
    "xla_backend_optimization_level": 1,
}
# This pass can take many minutes to choose tiles for a network's normalisation layers.
_GPU_OPTIONS_WITH_NORMALIZATION = {"xla_disable_hlo_passes": "triton-softmax-rewriter"}


def compiler_options(lowered: Any = None, *, runs_once: bool) -> dict[str, Any]:
    """The options for a program on the platform."""
    if hardware.platform() == "gpu" and lowered and "rsqrt" in lowered.as_text():
        return _GPU_OPTIONS_WITH_NORMALIZATION
    if hardware.platform() != "cpu":
        return {}
    return accepted(_FOR_ONE_CALL | _CPU_OPTIONS if runs_once else _CPU_OPTIONS)


def compiled(lowered: Any, options: dict[str, Any]) -> Any:
    """XLA makes one kernel of a very small loop, and cannot if that keeps a barrier."""
    try:
        return lowered.compile(options)
    except jax.errors.JaxRuntimeError as error:
        if "opt-barrier" not in str(error):
            raise
        passes = f"{options['xla_disable_hlo_passes']},small-while-loop-hoisting"
        return lowered.compile(options | {"xla_disable_hlo_passes": passes})


def accepted(options: dict[str, Any]) -> dict[str, Any]:
    """Those that this XLA knows. They only affect speed, so a lost one must not stop training."""
    if _compiles_with(*options.items()):
        return options
    return dict(option for option in options.items() if _compiles_with(option))


@functools.cache
def _compiles_with(*options: tuple[str, Any]) -> bool:
    try:
        jax.jit(jax.lax.optimization_barrier).lower(0.0).compile(dict(options))
    except jax.errors.JaxRuntimeError:
        return False
    return True
