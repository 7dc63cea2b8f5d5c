"""The data of `jaxrl reproduce delta_rule`."""

import jax
import numpy as np
import pytest

from jaxrl.experiments.papers.delta_rule import mqar, regression, reproduction

pytestmark = pytest.mark.usefixtures("unoptimized_programs")


def quizzes(count, **changes):
    sizes = reproduction.MQAR_GRIDS["cpu"][0][0].replace(**changes)
    keys = jax.random.split(jax.random.key(0), count)
    return jax.device_get(jax.jit(jax.vmap(lambda x: mqar.draw_quiz(x, sizes)))(keys))


def test_each_key_comes_back_once_and_its_answer_is_its_value():
    drawn = quizzes(50, vocabulary=16, length=30, pairs=5)
    for tokens, places, answers in zip(drawn.tokens, drawn.places, drawn.answers, strict=True):
        pairs = dict(tokens[:10].reshape(5, 2))
        assert sorted(tokens[places]) == sorted(pairs) and len(set(pairs.values())) == 5
        assert [pairs[key] for key in tokens[places]] == list(answers)
    assert set(drawn.tokens[:, :10:2].ravel()) == set(range(1, 8))
    assert set(drawn.answers.ravel()) == set(range(8, 16))
    assert set(drawn.places.ravel()) == set(range(10, 30, 2))


def test_a_keys_place_follows_the_power_law():
    weights = np.arange(1, 5) ** -0.99
    shares = np.bincount(quizzes(4000, length=10, pairs=1).places.ravel())[2::2] / 4000
    np.testing.assert_allclose(shares, weights / weights.sum(), atol=0.025)


def test_a_regression_error_is_that_before_the_write():
    k, v = np.array([[[1, 0], [0.6, 0.8], [1, 0]]]), np.array([[[2.0], [1.0], [2.0]]])
    # S is (1, 0) after the first write, and (1.12, 0.16) after the second.
    errors = regression.squared_errors(k, v, 0.5, "dn")
    np.testing.assert_allclose(errors, [[4, 0.4**2, 0.88**2]], rtol=1e-4)
