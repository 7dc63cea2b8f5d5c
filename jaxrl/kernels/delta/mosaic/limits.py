"""What the Mosaic GPU kernels refuse. It imports nothing of Pallas, so any JAX can ask."""

import jax

from jaxrl.core import ConfigError, hardware

NAME = "pallas_mosaic_gpu"
# wgmma multiplies 64 rows at a time.
CHUNK_SIZE = 64
# A strip of the state takes two of the four blocks that fit in shared memory.
_LARGEST_KEY = 128
# The sums over the value channels are unrolled.
_LARGEST_VALUE = 256
OLDEST_JAX = 0, 12, 1
HOPPER = 9, 0


def check(key_size: int, value_size: int, chunk_size: int | None, *, interpreted: bool) -> None:
    """Raises a `ConfigError` that names the cause."""
    card = None if interpreted else hardware.card()
    if key_size > _LARGEST_KEY:
        cause = f"takes K up to {_LARGEST_KEY}, not {key_size}"
    elif value_size > _LARGEST_VALUE:
        cause = f"takes V up to {_LARGEST_VALUE}, not {value_size}"
    elif chunk_size not in (None, CHUNK_SIZE):
        cause = f"takes chunk_size={CHUNK_SIZE}, not {chunk_size}"
    elif card and card.capability != HOPPER:
        cause = f"needs a Hopper GPU, such as an H100, and not the {card.name}"
    elif jax.__version_info__ < OLDEST_JAX:
        cause = f"needs jax {'.'.join(map(str, OLDEST_JAX))} or later, not {jax.__version__}"
    else:
        return
    raise ConfigError(f"implementation={NAME!r} {cause}. Use 'pallas_gpu' or 'xla'.")
