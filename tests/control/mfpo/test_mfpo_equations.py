"""MFPO's equations, on a Gaussian whose flow is known."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxrl
from jaxrl.control import (
    blended_velocity,
    gaussian_proposal,
    mean_flow_residual,
    policy_log_weights,
    project_distribution,
    sample_flow,
)
from jaxrl.control.flows.paths import estimate_divergence
from jaxrl.control.mfpo.categorical_values import expected_value, soft_target
from tests.control.batches import shaken

KEY = jax.random.key(0)
MEAN, STD = 0.3, 0.2


def variance(t):
    return (1 - t) ** 2 * STD**2 + t**2


def velocity(x, t):
    return -MEAN + (t - (1 - t) * STD**2) * (x - (1 - t) * MEAN) / variance(t)


def average_velocity(x, t, h):
    end = (1 - t + h) * MEAN + jnp.sqrt(variance(t - h) / variance(t)) * (x - (1 - t) * MEAN)
    return (x - end) / h


def average_divergence(x, t, h):
    return len(x) * jnp.log(variance(t) / variance(t - h)) / (2 * h)


def scaled_values(actions):
    return -jnp.square(actions - MEAN).sum(axis=1) / (2 * STD**2)


def test_each_proposal_estimates_the_exact_velocity():
    x, t = jnp.array([0.4]), 0.5
    np.testing.assert_allclose(velocity(x, t), 0.1615, atol=1e-4)
    own = 0.5 * jax.random.normal(KEY, (400_000, 1))
    own_weights = policy_log_weights(
        x=x,
        t=t,
        actions=own,
        scaled_values=scaled_values(own),
        log_probs=stats.norm(0, 0.5).logpdf(np.asarray(own[:, 0])),
    )
    drawn = gaussian_proposal(KEY, x=x, t=t, count=400_000)
    for actions, log_weights in [(own, own_weights), (drawn, scaled_values(drawn))]:
        estimate, _ = blended_velocity(x=x, t=t, actions=[actions], log_weights=[log_weights])
        np.testing.assert_allclose(estimate, 0.1615, atol=0.005)


def test_the_blend_weighs_by_effective_sample_size_and_ignores_a_constant():
    actions = [jnp.array([[1.0], [-1.0]]), jnp.full((32, 1), 0.25)]
    blend = functools.partial(blended_velocity, x=jnp.array([0.1]), t=0.4, actions=actions)
    for constant in (0, 500):
        estimate, sizes = blend(
            log_weights=[jnp.log(jnp.array([3, 1])) + constant, jnp.full(32, 7.0 + constant)]
        )
        assert sizes[1] == 32
        np.testing.assert_allclose(sizes[0], 1.6, rtol=1e-4)
        np.testing.assert_allclose(
            estimate, (0.1 - (1.6 * 0.5 + 32 * 0.25) / 33.6) / 0.4, rtol=1e-4
        )


draw = jax.jit(functools.partial(gaussian_proposal, count=5000))


@pytest.mark.parametrize("t", [0.001, 0.1, 0.5, 0.9, 0.999])
def test_the_gaussian_proposal_is_scipys_truncated_normal_far_into_the_tails(t):
    x = np.float32([(1 - t) * a + t * noise for a, noise in [(0.2, 0.5), (1, 6), (-1, -6)]])
    actions = np.asarray(draw(KEY, x=x, t=t))
    for column, center in zip(actions.T, x / (1 - t), strict=True):
        scale = t / (1 - t)
        exact = stats.truncnorm((-1 - center) / scale, (1 - center) / scale, center, scale)
        assert stats.kstest(column, exact.cdf).pvalue > 0.001


def test_the_gaussian_proposal_stays_by_the_nearest_face_however_far_out_x_is():
    x = np.float32([2.1, 2.2, 2.3, 40, -2.2, -1e6])
    actions = np.asarray(draw(KEY, x=x, t=0.1)) * np.sign(x)
    assert actions.min() > 0.85 and actions.max() <= 1


@pytest.mark.parametrize(("t", "h"), [(1.0, 0.5), (0.5, 0.5), (0.7, 0.1), (0.2, 0.15)])
def test_the_exact_averages_leave_no_residual(t, h):
    x = jnp.array([0.4, -1.0, 2.0])
    v, trace = estimate_divergence(lambda x: velocity(x, t), x, np.sqrt(3) * jnp.eye(3))
    residual = functools.partial(mean_flow_residual, x=x, t=t, h=h, velocity=v)
    np.testing.assert_allclose(residual(average_velocity, instantaneous=v), 0, atol=2e-5)
    np.testing.assert_allclose(residual(average_divergence, instantaneous=trace), 0, atol=1e-4)
    frozen_h = residual(lambda x, t, _: average_velocity(x, t, h), instantaneous=v)
    assert np.abs(frozen_h).max() > 0.01


def test_no_gradient_flows_into_the_residuals_target():
    def residual(scale):
        at = {"x": jnp.ones(()), "t": 0.5, "h": 0.25, "velocity": jnp.ones(())}
        return mean_flow_residual(lambda x, t, h: scale * (x + t), **at, instantaneous=scale)

    assert jax.grad(residual)(2.0) == 1.5


def test_gaussian_probes_estimate_the_trace():
    jacobian = np.float32([[1, 5], [-2, 2]])
    probes = jax.random.normal(KEY, (100_000, 2))
    np.testing.assert_allclose(
        estimate_divergence(lambda x: jacobian @ x, jnp.ones(2), probes)[1], 3, 0.02
    )


@pytest.mark.parametrize("steps", [1, 2, 5])
def test_the_sampler_gives_the_exact_sample_and_density_in_any_number_of_steps(steps):
    noise = jnp.array([0.5, -2.0, 1.0])
    x, log_density = sample_flow(
        average_velocity, noise, steps=steps, divergence=average_divergence
    )
    np.testing.assert_allclose(x, MEAN + STD * noise, atol=1e-5)
    np.testing.assert_allclose(
        log_density, stats.norm(MEAN, STD).logpdf(np.asarray(x)).sum(), atol=1e-4
    )


def test_the_projection_is_linear_interpolation_and_keeps_the_mass_on_atoms():
    rng, atoms = np.random.default_rng(0), np.linspace(-4, 6, 11)
    project = jax.jit(project_distribution)
    for values in (atoms, atoms + 1, atoms - 100, *rng.uniform(-6, 8, (10, 11))):
        mass = rng.dirichlet(np.ones(11))
        expected = [mass @ np.interp(values, atoms, hat) for hat in np.eye(11)]
        got = project(probabilities=mass, values=values, atoms=atoms)
        np.testing.assert_allclose(got, expected, atol=1e-6)
        np.testing.assert_allclose(got.sum(), 1, rtol=1e-6)


@pytest.mark.parametrize(("take_lower", "combine"), [(True, np.min), (False, np.mean)])
def test_the_critics_target_has_the_mean_of_the_soft_bellman_target(take_lower, combine):
    rng, atoms = np.random.default_rng(1), np.linspace(-10, 10, 21)
    target = jax.jit(functools.partial(soft_target, atoms=jnp.array(atoms), take_lower=take_lower))
    for discount in (0.0, 0.8, 0.8, 0.8, 0.8):
        logits = 2 * rng.normal(size=(2, 21))
        means = special.softmax(logits, axis=1) @ atoms
        np.testing.assert_allclose(expected_value(logits + 200, atoms), means, atol=1e-3)
        mass, outside = target(
            next_logits=logits, reward=1.0, discount=discount, entropy_bonus=-0.7
        )
        np.testing.assert_allclose(mass @ atoms, 1 + discount * (combine(means) - 0.7), atol=1e-5)
        np.testing.assert_allclose([mass.sum(), *outside], [1, 0, 0], atol=1e-6)
    _, outside = target(next_logits=0 * logits, reward=2.5, discount=1.0, entropy_bonus=0.0)
    np.testing.assert_allclose(outside, [0, 3 / 21], atol=1e-6)


def test_the_layer_norm_network_is_flaxs_layers():
    network, inputs = jaxrl.LayerNormMLP(hidden_sizes=(96, 5)), {"a": jnp.ones(2), "b": jnp.eye(2)}
    params, x = shaken(network.init(KEY, inputs), 0), np.float32([1, 1, 1, 0, 0, 1])
    for layer in params:
        norm = {"params": {"scale": layer["scale"], "bias": layer["offset"]}}
        x = nn.gelu(nn.LayerNorm().apply(norm, x @ layer["kernel"] + layer["bias"]))
    np.testing.assert_allclose(network.apply(params, inputs), x, atol=1e-5)
