"""The next-token loss of windows and its gradient, as many windows at a time as fit."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core import hardware
from jaxrl.llm.generation.token_distribution import Sampling
from jaxrl.llm.generation.token_scores import scores_of
from jaxrl.llm.models import sharding
from jaxrl.llm.models.architecture import Architecture, is_tiny
from jaxrl.llm.models.decoder import Decoder
from jaxrl.llm.pretraining.tokens import TokenStream, Windows
from jaxrl.llm.training import updates

# A larger pass leaves the processor's cache and asks the system for fresh pages, at half the speed.
_TOKENS_OF_A_TINY_MODEL_ON_A_CPU = 512


def worthwhile(rows: int, architecture: Architecture, length: int) -> int:
    """The most windows of a pass, where memory has room for `rows`."""
    if hardware.platform() == "cpu" and is_tiny(architecture):
        return min(rows, max(_TOKENS_OF_A_TINY_MODEL_ON_A_CPU // length, 1))
    return rows


def pass_size(count: int, most: int, shards: int) -> int:
    """That of the fewest equal passes over `count` windows, which `shards` must divide."""
    each, room = -(-count // shards), max(most // shards, 1)
    return shards * -(-each // -(-each // room))


def read(stream: TokenStream, starts: np.ndarray, length: int, size: int) -> list[Windows]:
    """Passes of `size` windows. Empty ones fill the last, so that one program serves all."""
    starts = np.pad(starts, (0, -len(starts) % size), constant_values=len(stream))
    return [stream.windows(part, length) for part in starts.reshape(-1, size)]


def gradient(
    params: Any, frozen: Decoder, passes: Iterable[Windows], tokens: int
) -> tuple[jax.Array, Any]:
    """The mean loss of the `tokens` targets in these passes, and its gradient."""
    total, sums = jax.tree.map(jnp.zeros_like, params), list[jax.Array]()
    for windows in passes:
        jax.block_until_ready(sums[-1:])  # A CPU would allocate for every pass that is queued.
        total, own = add_gradient(total, params, frozen, windows, np.float32(1 / tokens))
        sums.append(own)
    return jnp.stack(sums).sum(), total


@jax.jit
def summed_loss(model: Decoder, windows: Windows) -> jax.Array:
    """In nats. A target is predicted from the tokens of its own document within its window."""
    windows = sharding.split_rows(model.mesh, windows)
    hidden = model.hidden_of_documents(windows.inputs, windows.segment_ids)
    log_probs = scores_of(model, hidden, jnp.asarray(windows.targets), Sampling())[0]
    return jnp.asarray(sharding.replicated(model.mesh, -log_probs.sum(where=windows.mask)))


@functools.partial(jax.jit, donate_argnames="total")
def add_gradient(
    total: Any, params: Any, frozen: Decoder, windows: Windows, weight: Any
) -> tuple[Any, jax.Array]:
    """Adds that of `weight` times one pass's loss, and returns that product too."""
    loss, gradients = jax.value_and_grad(
        lambda params: weight * summed_loss(frozen.replace(params=params), windows)
    )(params)
    return updates.like_weights(frozen, jax.tree.map(jnp.add, total, gradients)), loss
