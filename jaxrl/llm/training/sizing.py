"""How much of a model's work is done at once."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import ConfigError, hardware
from jaxrl.llm.models.architecture import Architecture, describe_weights
from jaxrl.llm.models.decoder import Decoder
from jaxrl.llm.training.dataset import TokenizedDataset

# A compiled program holds the examples and a checkpoint's weights as constants.
_MOST_WEIGHTS_IN_A_PROGRAM = 4_000_000
_MOST_TOKENS_IN_A_PROGRAM = 4_000_000
# A CPU's products are as fast as they get well before this.
_WORKING_BYTES_ON_A_CPU = 1_000_000_000
_ROWS_SAMPLED_ON_A_CPU = 64
_TOKENS_IN_A_PACK = {"cpu": 512}
_TOKENS_IN_AN_ACCELERATORS_PACK = 2048
_SMALLEST_PACK = 64


def fits_in_a_program(architecture: Architecture, dataset: TokenizedDataset) -> bool:
    """Whether the model and the examples are small enough to compile with the whole step."""
    return is_tiny(architecture) and dataset.size <= _MOST_TOKENS_IN_A_PROGRAM


def trained_at_once(model: Decoder, prompt_length: int, rows: int, length: int) -> int:
    """How many prompts, each with so many rows, fit in one gradient. It is an estimate."""
    needed = _gradient_bytes(model, prompt_length, rows, length)
    devices = model.mesh.size if model.mesh else 1
    if needed > (available := hardware.usable_memory() * devices):
        raise ConfigError(
            f"The gradient of one prompt, with {rows} completions of {length:,} tokens, takes "
            f"about {needed / 1e9:,.1f} GB, and there are {available / 1e9:,.1f}. Set remat, or "
            "lower max_length, max_new_tokens or group_size."
        )
    return max(working_bytes() // needed, 1) * devices


def packed_at_once(model: Decoder) -> int:
    """The most tokens of a usual pack. All attend to each other, so long packs waste work."""
    most = _TOKENS_IN_A_PACK.get(hardware.platform(), _TOKENS_IN_AN_ACCELERATORS_PACK)
    budget = hardware.usable_memory() // 4
    while most > _SMALLEST_PACK and _gradient_bytes(model, 0, 1, most) > budget:
        most //= 2
    return most


def scored_at_once(model: Decoder, longest: int) -> tuple[int, int]:
    """A `Plan`'s tokens and rows for passes without a gradient, on rows of up to that length."""
    tokens = max(1280 if hardware.platform() == "cpu" else 8192, 128 * math.ceil(longest / 128))
    shards = model.mesh.shape.get("data", 1) if model.mesh else 1
    return tokens, shards * max(working_bytes() // gradient_bytes(model, longest), 1)


def gradient_bytes(model: Decoder, length: int) -> int:
    """Of one row."""
    return _gradient_bytes(model, 0, 1, length)


def rows_at_once(model: Decoder, dataset: TokenizedDataset, limit: int | None = None) -> int:
    """How many completions, of up to `limit` tokens or the dataset's, to decode together."""
    a, prompt_length = model.architecture, dataset.prompt_length
    length = limit or dataset.max_new_tokens
    logits = a.vocab_size * (1 if a.causal else length)
    needed = 16 * (a.num_layers * a.key_heads * a.head_width * (prompt_length + length) + logits)
    fitting = max(working_bytes() // needed, 1)
    is_limited = hardware.platform() == "cpu" and not is_tiny(a)
    return min(fitting, _ROWS_SAMPLED_ON_A_CPU) if is_limited else fitting


def in_batches(ids: Any, most: int) -> Any:
    """[batches, size]. The first ids fill the last batch."""
    count = -(-len(ids) // most)
    return ids[np.arange(count * -(-len(ids) // count)) % len(ids)].reshape(count, -1)


@functools.lru_cache(maxsize=64)
def is_tiny(architecture: Architecture) -> bool:
    """Whether a CPU can train it from scratch."""
    weights = jax.tree.leaves(describe_weights(architecture))
    return sum(math.prod(x.shape) for x in weights) <= _MOST_WEIGHTS_IN_A_PROGRAM


def _gradient_bytes(model: Decoder, prompt_length: int, rows: int, length: int) -> int:
    a, size = model.architecture, jnp.dtype(model.dtype).itemsize
    scores = 2 * a.num_heads * (prompt_length + length) if a.mixer == "attention" else 0
    block = size * (10 * a.hidden_size + 4 * a.mlp_size) + 4 * scores
    blocks = block + a.num_layers * (size * a.hidden_size if model.remat else block)
    return (prompt_length + rows * length) * blocks + rows * length * 12 * a.vocab_size


def working_bytes() -> int:
    """What one pass may take, if it can be that small."""
    on_cpu = hardware.platform() == "cpu"
    return _WORKING_BYTES_ON_A_CPU if on_cpu else hardware.usable_memory() // 4
