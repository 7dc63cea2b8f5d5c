import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxrl.rl.replay import Replay

add = jax.jit(Replay.add)


def as_rows(numbers):
    return {
        "number": jnp.asarray(numbers),
        "pixels": (jnp.asarray(numbers)[:, None] % 256).astype("uint8"),
    }


def empty(capacity):
    return Replay.create(jax.tree.map(lambda x: x[0], as_rows([0])), capacity)


@pytest.mark.parametrize("capacity", [5, 7, 64])
def test_it_holds_the_newest_valid_rows_as_a_deque_would(capacity):
    rng = np.random.default_rng(capacity)
    replay, expected = empty(capacity), collections.deque(maxlen=capacity)
    for numbers in np.arange(1, 201).reshape(-1, 5):
        valid = rng.random(5) < rng.choice([0, 0.5, 1])
        replay = add(replay, as_rows(numbers), valid)
        expected.extend(numbers[valid])
        held = jax.device_get(replay)
        assert sorted(held.rows["number"][: held.size]) == list(expected)
    assert held.rows["pixels"].dtype == np.uint8
    np.testing.assert_array_equal(held.rows["pixels"][:, 0], held.rows["number"])


@pytest.mark.parametrize("added", [10, 30])
def test_samples_are_whole_rows_drawn_uniformly_from_those_in_use(added):
    replay = empty(20)
    for numbers in np.arange(1, added + 1).reshape(-1, 5):
        replay = add(replay, as_rows(numbers), np.ones(5, bool))
    drawn = jax.device_get(replay.sample(jax.random.key(0), 20_000))
    numbers, counts = np.unique(drawn["number"], return_counts=True)
    assert list(numbers) == list(range(1, added + 1))[-20:]
    assert stats.chisquare(counts).pvalue > 0.001
    np.testing.assert_array_equal(drawn["pixels"][:, 0], drawn["number"])
