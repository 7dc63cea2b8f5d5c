import numpy as np
import pytest
from scipy import stats

from jaxrl.llm.pretraining.order import shuffled, training_starts


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000, 4097])
def test_a_shuffle_is_a_permutation_of_which_any_part_can_be_read(size):
    whole = shuffled([size, 5], np.arange(size), size)
    assert sorted(whole) == list(range(size))
    np.testing.assert_array_equal(shuffled([size, 5], np.arange(size)[::-3], size), whole[::-3])


def test_every_order_of_four_is_as_likely():
    orders = [shuffled([seed], np.arange(4), 4) for seed in range(480)]
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 24 and stats.chisquare(counts).pvalue > 0.01


def test_a_batch_is_spread_over_a_stream_of_a_quadrillion_tokens():
    starts = training_starts([1, 2], 10**9, 4000, 10**15, 2048)
    assert len(set(starts)) == 4000 and stats.kstest(starts / 1e15, "uniform").pvalue > 0.01
    assert abs(np.corrcoef(starts[:-1], starts[1:])[0, 1]) < 0.05


def test_an_epoch_reads_no_token_twice_and_the_epochs_together_read_all():
    rng = np.random.default_rng(0)
    for _ in range(10):
        length = int(rng.integers(1, 6))
        size = int(rng.integers(length, 60))
        count = size // length
        epochs = training_starts([7, 8], 0, 40 * count, size, length).reshape(40, count)
        tokens = (epochs[..., None] + np.arange(length)).reshape(40, -1)
        assert all(len(set(own)) == count * length for own in tokens)
        assert set(tokens.ravel()) == set(range(size))


def test_the_order_follows_the_seed_and_the_epoch_and_not_the_batches():
    whole = training_starts([3, 4], 0, 60, 100, 5)
    parts = [training_starts([3, 4], first, 6, 100, 5) for first in range(0, 60, 6)]
    np.testing.assert_array_equal(np.concatenate(parts), whole)
    others = whole[:20], whole[20:40], training_starts([3, 5], 0, 20, 100, 5)
    assert len(set(map(tuple, others))) == 3
