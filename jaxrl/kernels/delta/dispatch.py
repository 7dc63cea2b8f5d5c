"""Picks an implementation, and refuses what it cannot do."""

import functools
import logging
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jaxrl.core import ConfigError, checked, hardware
from jaxrl.kernels.delta import blocks, chunkwise, cpu, recurrent
from jaxrl.kernels.delta.backend import Backend
from jaxrl.kernels.delta.mosaic import limits
from jaxrl.kernels.delta.sequences import Outcome, Sequences
from jaxrl.kernels.delta.xla import Xla

Implementation = Literal["recurrent", "xla", "pallas_tpu", "pallas_gpu", "pallas_mosaic_gpu"]

_logger = logging.getLogger("jaxrl")
_CHUNK_SIZES = (16, 32, 64, 128)
# A kernel holds one head's whole state and its cotangent in on-chip memory.
_LARGEST_KERNEL_KEY = 256
_LARGEST_KERNEL_STATE = 128 * 256
_TF32_BITS = 10


def run(
    inputs: Sequences, implementation: Implementation | None, chunk_size: int | None, interpret: Any
) -> Outcome:
    """Checks the options, and runs the rule."""
    implementation = checked("implementation", implementation, Implementation | None)
    if checked("chunk_size", chunk_size, int | None) not in (None, *_CHUNK_SIZES):
        raise ConfigError(f"chunk_size={chunk_size} must be one of {_CHUNK_SIZES}.")
    is_kernel = implementation in ("pallas_tpu", "pallas_gpu", "pallas_mosaic_gpu")
    if interpret and not is_kernel:
        raise ConfigError(
            "interpret needs implementation='pallas_tpu', 'pallas_gpu' or 'pallas_mosaic_gpu'."
        )
    length = inputs.q.shape[1]
    if inputs.q.size == 0:
        given = inputs.preconditioning
        return inputs.v, inputs.state, given.curvature if given else None
    if implementation == "recurrent" or (implementation is None and length == 1):
        return _recurrent(inputs)
    if not is_kernel and hardware.platform() == "cpu":
        return cpu.run(inputs, chunk_size and int(chunk_size))
    size = int(chunk_size or _default_chunk_size(inputs))
    if not is_kernel:
        bits = _TF32_BITS if hardware.platform() == "gpu" else Xla.operand_bits
        return _chunkwise(
            inputs, Xla(half_precision=inputs.half_precision, operand_bits=bits), size
        )
    if inputs.q.dtype != jnp.float32:
        raise ConfigError(f"{implementation} does not take {inputs.q.dtype}. Use 'xla'.")
    if implementation == "pallas_mosaic_gpu":
        return _on_mosaic(inputs, chunk_size, interpret)
    if (key_size := inputs.q.shape[3]) > _LARGEST_KERNEL_KEY:
        raise ConfigError(
            f"The kernels take K up to {_LARGEST_KERNEL_KEY}, not {key_size}. Use 'xla'."
        )
    if implementation == "pallas_gpu":
        return _on_triton(inputs, chunk_size, interpret)
    # Imported here: the other implementations must outlive any change to Pallas.
    from jaxrl.kernels.delta.tpu import Tpu

    return _in_strips(inputs, Tpu(half_precision=inputs.half_precision, interpret=interpret), size)


def kernels_here() -> list[str]:
    """The implementations that would really run kernels on the default device."""
    if hardware.platform() == "tpu":
        return ["pallas_tpu"]
    card = hardware.card()
    if card is None or card.capability < blocks.OLDEST:
        return []
    has_mosaic = card.capability == limits.HOPPER and jax.__version_info__ >= limits.OLDEST_JAX
    return ["pallas_gpu", *[limits.NAME] * has_mosaic]


_recurrent = jax.jit(recurrent.run)
_chunkwise = jax.jit(chunkwise.run, static_argnums=(1, 2))


def _default_chunk_size(inputs: Sequences) -> int:
    return min(one for one in _CHUNK_SIZES if one >= min(64, inputs.q.shape[1]))


def _on_triton(inputs: Sequences, chunk_size: int | None, interpret: Any) -> Outcome:
    """In the sizes that fit the card. An interpreter takes an H100's."""
    card = (None if interpret else hardware.card()) or hardware.H100
    sizes = blocks.for_card(
        card,
        half_precision=inputs.half_precision,
        per_channel=inputs.decays_by_channel,
        key_width=blocks.padded(inputs.q.shape[3]),
    )
    if sizes is None:
        _say_once(
            f"No block size of implementation='pallas_gpu' fits the {card.name}, since it needs "
            "compute capability 8.0 or later. 'xla' runs instead."
        )
        return run(inputs, "xla", chunk_size, interpret)
    from jaxrl.kernels.delta.gpu import Gpu

    backend = Gpu(half_precision=inputs.half_precision, interpret=interpret, blocks=sizes)
    largest = sizes.largest_chunk()
    if chunk_size and chunk_size > largest:
        _say_once(
            f"chunk_size={chunk_size} does not fit the kernels of implementation='pallas_gpu' for "
            f"these inputs. They take chunks of {largest} instead, with the same result."
        )
    size = min(int(chunk_size or _default_chunk_size(inputs)), largest)
    outcome: Outcome = _chunkwise(inputs, backend, size)
    return outcome


def _on_mosaic(inputs: Sequences, chunk_size: int | None, interpret: Any) -> Outcome:
    limits.check(inputs.q.shape[3], inputs.v.shape[3], chunk_size, interpreted=bool(interpret))
    from jaxrl.kernels.delta.mosaic.backend import Mosaic

    backend = Mosaic(half_precision=inputs.half_precision, interpret=interpret)
    outcome: Outcome = _chunkwise(inputs, backend, limits.CHUNK_SIZE)
    return outcome


@functools.cache
def _say_once(message: str) -> None:
    _logger.warning(message)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _in_strips(inputs: Sequences, backend: Backend, chunk_size: int) -> Outcome:
    """A state's columns do not interact, so one that is too wide is run a strip at a time."""
    key_size, value_size = inputs.state.shape[2:]
    width = min(_LARGEST_KERNEL_STATE // backend.padded(key_size), _LARGEST_KERNEL_KEY)
    strips = [
        inputs.replace(v=inputs.v[..., at : at + width], state=inputs.state[..., at : at + width])
        for at in range(0, value_size, width)
    ]
    o, states, curvatures = zip(*(_chunkwise(x, backend, chunk_size) for x in strips), strict=True)
    return jnp.concatenate(o, -1), jnp.concatenate(states, -1), curvatures[0]
