"""How much of a model's work is done at once. `planner` decides it for a gradient."""

import math

import jax

from jaxrl.core import hardware
from jaxrl.llm.models import sharding
from jaxrl.llm.models.architecture import Architecture, is_tiny
from jaxrl.llm.models.decoder import Decoder
from jaxrl.llm.training import memory
from jaxrl.llm.training.dataset import TokenizedDataset

PACK_STEP = 128
"""The most tokens of a pack are a multiple of it."""

# A compiled program holds the examples as constants.
_MOST_TOKENS_IN_A_PROGRAM = 4_000_000
# Products are as fast as they get by these sizes.
_TOKENS_IN_A_PASS = {"cpu": 1280}
_TOKENS_IN_AN_ACCELERATORS_PASS = 8192
_TOKENS_IN_A_TINY_MODELS_PASS = 1 << 22
_ROWS_SAMPLED_ON_A_CPU = 64
# A CPU's memory is also that of the machine's other programs.
_WORKING_BYTES_ON_A_CPU = 1_000_000_000


def fits_in_a_program(architecture: Architecture, dataset: TokenizedDataset) -> bool:
    """Whether the model and the examples are small enough to compile with the whole step."""
    return is_tiny(architecture) and dataset.size <= _MOST_TOKENS_IN_A_PROGRAM


def is_packed(architecture: Architecture) -> bool:
    """Whether it trains on packs. A tiny model gains nothing by them."""
    return architecture.causal and not is_tiny(architecture)


def most_tokens(architecture: Architecture) -> int:
    """Of a pass on one device, unless a row is longer."""
    if is_tiny(architecture):
        return _TOKENS_IN_A_TINY_MODELS_PASS
    return _TOKENS_IN_A_PASS.get(hardware.platform(), _TOKENS_IN_AN_ACCELERATORS_PASS)


def device_bytes(mesh: tuple[int, ...] | None) -> int:
    """What may be planned for each device of a mesh. Those of a CPU share one memory."""
    if mesh is None or hardware.platform() != "cpu":
        return hardware.usable_memory()
    return hardware.usable_memory() // min(math.prod(mesh), jax.local_device_count())


def working_bytes() -> int:
    """What a pass may take if nothing is known of what else its device holds."""
    share = hardware.usable_memory() // 4
    return min(share, _WORKING_BYTES_ON_A_CPU) if hardware.platform() == "cpu" else share


def scored_at_once(model: Decoder, longest: int) -> tuple[int, int]:
    """A `Plan`'s tokens and rows for passes without a gradient, on rows of up to that length."""
    rows = max(most_tokens(model.architecture) // longest, 1)
    while rows > 1 and memory.pass_bytes(model, rows, longest, False) > working_bytes():
        rows //= 2
    tokens = PACK_STEP * math.ceil(rows * longest / PACK_STEP)
    return tokens, rows * sharding.data_size(model.mesh)


def rows_at_once(model: Decoder, dataset: TokenizedDataset, limit: int | None = None) -> int:
    """How many completions, of up to `limit` tokens or the dataset's, to decode together."""
    length = limit or dataset.max_new_tokens
    return decoded_at_once(model.architecture, dataset.prompt_length, length)


def decoded_at_once(a: Architecture, prompt_length: int, length: int) -> int:
    """The same from the lengths alone."""
    keys, state = a.key_heads * (prompt_length + length), a.num_heads * a.head_width
    cache = a.head_width * sum(keys if mixer == "attention" else state for mixer in a.mixers)
    needed = 16 * (cache + a.vocab_size)
    fitting = max(working_bytes() // needed, 1)
    is_limited = hardware.platform() == "cpu" and not is_tiny(a)
    return min(fitting, _ROWS_SAMPLED_ON_A_CPU) if is_limited else fitting
