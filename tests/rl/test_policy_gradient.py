import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.control import clipped_surrogate_loss, generalized_advantages


def test_a_truncated_step_bootstraps_and_a_terminated_one_does_not():
    advantages = generalized_advantages(
        rewards=jnp.ones(4),
        values=jnp.array([1.0, 2, 3, 4]),
        next_values=jnp.array([2.0, 10, 4, 20]),
        truncated=jnp.array([0, 1, 0, 0], bool),
        terminated=jnp.array([0, 0, 0, 1], bool),
        gamma=0.9,
        gae_lambda=0.5,
    )
    np.testing.assert_allclose(advantages, [1.8 + 0.45 * 8, 8, 1.6 - 0.45 * 3, -3], rtol=1e-6)


@pytest.mark.parametrize("seed", range(10))
def test_advantages_are_the_lambda_weighted_mean_of_n_step_returns(seed):
    rng = np.random.default_rng(seed)
    rewards, values, next_values = rng.normal(size=(3, 12))
    terminated, truncated, invalid = rng.random((3, 12)) < 0.12
    gamma, lam = rng.random(2)
    continues = ~(terminated | truncated | invalid) & np.append(~invalid[1:], False)
    next_values = np.where(continues, np.roll(values, -1), next_values)

    def advantage(first):
        last = first + np.argmin(continues[first:])
        discounted = np.cumsum(rewards[first : last + 1] * gamma ** np.arange(last + 1 - first))
        n = np.arange(1, len(discounted) + 1)
        returns = discounted + gamma**n * (next_values * ~terminated)[first : last + 1]
        weights = lam ** (n - 1) * np.where(n < n[-1], 1 - lam, 1)
        return weights @ returns - values[first]

    actual = generalized_advantages(
        rewards=np.where(invalid, np.nan, rewards),
        values=values,
        next_values=next_values,
        terminated=terminated,
        truncated=truncated,
        valid=~invalid,
        gamma=gamma,
        gae_lambda=lam,
    )
    expected = [0 if invalid[t] else advantage(t) for t in range(12)]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("epsilon", [0.1, 0.3, 1.0, 5.0])
def test_the_surrogate_and_its_gradient_equal_the_papers_formula(epsilon):
    log_ratios, advantages = np.random.default_rng(0).normal(size=(2, 200))

    def ours(x):
        return clipped_surrogate_loss(log_ratios=x, advantages=advantages, clip_epsilon=epsilon)

    def paper(x):
        ratio = jnp.exp(x)
        return -jnp.minimum(ratio * advantages, ratio.clip(1 - epsilon, 1 + epsilon) * advantages)

    for transform in (lambda f: f, lambda f: jax.grad(lambda x: f(x).sum())):
        np.testing.assert_allclose(transform(ours)(log_ratios), transform(paper)(log_ratios), 1e-5)


def test_a_huge_ratio_on_the_clipped_side_has_zero_gradient():
    def loss(x):
        return clipped_surrogate_loss(log_ratios=x, advantages=jnp.array(1.0), clip_epsilon=0.2)

    assert jax.grad(loss)(200.0) == 0
