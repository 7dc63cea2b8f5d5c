"""Control flow for GPUs, where the host waits for the device to learn which way a branch goes.

It waits at a `cond`, and at every turn of a loop whose length XLA does not know. Until it has the
answer it launches nothing more. A CPU or a TPU branches by itself.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from jaxrl.core import hardware

# Longer blocks wait less often, and waste more steps after the last one that is needed.
_MOST_STEPS_IN_A_BLOCK = 8
_CALLBACKS = ("pure_callback", "io_callback")
_OF_UNKNOWN_COST = ("scan", "while", "ffi_call", "pallas_call", *_CALLBACKS)


def branches_wait() -> bool:
    """Whether the program is being traced for a device on which they do."""
    return hardware.platform() == "gpu"


def block_length(steps: int) -> int:
    """The steps to take between two decisions, so that the last block wastes few."""
    return math.ceil(steps / math.ceil(steps / _MOST_STEPS_IN_A_BLOCK))


def usual_turns(turns: int) -> Any:
    """A scope for one loop of unknown length, which tells `.ci/check-gpu-compile` what to count."""
    return jax.named_scope(f"usual_turns_{turns}")


def count_operations(function: Callable[..., Any], *arguments: Any) -> float:
    """How many its result needs. With a loop or a foreign call among them, infinity."""
    jaxpr = jax.make_jaxpr(function)(*arguments).jaxpr
    return _count(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])


def calls_python(function: Callable[..., Any], *arguments: Any) -> bool:
    """Whether it has a callback, for which the device waits in any case."""
    return _has_callback(jax.make_jaxpr(function)(*arguments).jaxpr)


def _has_callback(jaxpr: Any) -> bool:
    return any(
        x.primitive.name in _CALLBACKS or any(map(_has_callback, jaxprs_in_params(x.params)))
        for x in jaxpr.eqns
    )


def _count(jaxpr: Any) -> float:
    return sum(
        math.inf
        if equation.primitive.name in _OF_UNKNOWN_COST
        else sum(map(_count, jaxprs_in_params(equation.params))) or 1
        for equation in jaxpr.eqns
    )
