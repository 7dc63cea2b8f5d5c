"""Which windows of a stream are read when. Nothing here is as large as the stream."""

from collections.abc import Sequence

import numpy as np

_ROUNDS = 48


def training_starts(
    seed: Sequence[int], first: int, count: int, size: int, length: int
) -> np.ndarray:
    """Those of `count` windows, after `first` earlier ones, in a stream of `size` tokens.

    An epoch cuts the stream into whole windows, from an offset that leaves the remainder at its two
    ends, and reads each once in an order of its own.
    """
    windows, remainder = divmod(size, length)
    epochs, places = np.divmod(first + np.arange(count), windows)
    starts = np.empty(count, np.int64)
    for epoch in np.unique(epochs):
        own, is_in = [*seed, int(epoch)], epochs == epoch
        offset = int(_words([*own, 1], 1)[0]) % (remainder + 1)
        starts[is_in] = offset + length * shuffled(own, places[is_in], windows)
    return starts


def shuffled(seed: Sequence[int], places: np.ndarray, size: int) -> np.ndarray:
    """Some entries of a random permutation of `range(size)`, by the swap-or-not shuffle.

    Each round pairs x with pivot - x, and a hash of the pair decides whether the two swap.
    """
    x, words = places.astype(np.int64), _words(seed, 2 * _ROUNDS).reshape(_ROUNDS, 2)
    for pivot, salt in words:
        partner = (int(pivot) % size - x) % size
        mixed = (np.maximum(x, partner).astype(np.uint64) + salt) * np.uint64(0xBF58476D1CE4E5B9)
        mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0x94D049BB133111EB)
        x = np.where(mixed >> np.uint64(63), partner, x)
    return x


def _words(seed: Sequence[int], count: int) -> np.ndarray:
    return np.random.SeedSequence(list(seed)).generate_state(count, np.uint64)
