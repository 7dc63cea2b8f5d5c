"""PAVE, CAPS and the critic diagnostics, on functions whose derivatives are known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.control.actor_critic.critic_geometry import geometry_metrics
from jaxrl.core.metrics import as_tallies, to_numbers
from tests.control.batches import random_batch
from tests.toys import Aim

KEY = jax.random.key(0)
W = np.array([[1.0, -2.0, 0.5], [0.3, 0.0, 1.5]], np.float32)
BATCH = random_batch(rows=20_000)
STEPS = BATCH.next_critic_inputs - BATCH.critic_inputs


def quadratic(curvature, coupling):
    return lambda s, a: -0.5 * a @ curvature @ a + a @ coupling @ s


@jax.jit
def penalty(pave, curvature, coupling):
    return pave.penalty(KEY, quadratic(curvature, coupling), BATCH)


def test_the_two_differences_measure_the_coupling():
    _, terms = penalty(jaxrl.PAVE(noise_std=0.1), np.eye(2), W)
    np.testing.assert_allclose(terms["consistency"], np.square(STEPS @ W.T).mean(), rtol=1e-5)
    np.testing.assert_allclose(terms["mixed_partial"], 0.1**2 * np.square(W).sum() / 2, rtol=0.03)
    _, terms = penalty(jaxrl.PAVE(), np.eye(2), 0 * W)
    assert terms["consistency"] == terms["mixed_partial"] == 0


@pytest.mark.parametrize(("diagonal", "loss"), [((0.2, 0.3), 0.5), ((1, 1), 0), ((-1, -1), 3)])
def test_the_curvature_term_is_a_hinge_on_the_trace(diagonal, loss):
    _, terms = penalty(jaxrl.PAVE(), np.diag(np.float64(diagonal)), W)
    np.testing.assert_allclose(terms["curvature"], loss, rtol=1e-5)


def test_the_hinge_comes_before_the_mean():
    # vᵀHv is 6 or -2, so the hinge is 0 or 3; that of the mean, 2, would be 0.
    _, terms = penalty(jaxrl.PAVE(), np.array([[1.0, 2.0], [2.0, 1.0]]), W)
    np.testing.assert_allclose(terms["curvature"], 1.5, rtol=0.03)


def test_gradients_pass_through_both_ends_of_each_difference():
    def gradients(first, second, third):
        pave = jaxrl.PAVE(
            mixed_partial_weight=first,
            consistency_weight=second,
            curvature_weight=third,
            noise_std=0.1,
        )
        return jax.grad(lambda *x: penalty(pave, *x)[0], (0, 1))(np.diag([0.2, 0.3]), W)

    np.testing.assert_allclose(gradients(7, 0, 0)[1], 7 * 0.1**2 * W, atol=0.005)
    np.testing.assert_allclose(gradients(0, 3, 0)[1], 3 * W @ STEPS.T @ STEPS / len(STEPS), 1e-3)
    np.testing.assert_allclose(np.diag(gradients(0, 0, 5)[0]), [-5, -5], rtol=1e-3)


def test_no_array_has_the_size_of_a_hessian():
    batch = random_batch(rows=3, action_size=101)

    def loss(weights):
        return jaxrl.PAVE().penalty(KEY, lambda s, a: jnp.tanh(a @ weights + s).sum(), batch)[0]

    program = str(jax.make_jaxpr(jax.grad(loss))(jnp.ones((101, 3))))
    assert "[3,101]" in program and "101,101" not in program


def test_caps_on_a_linear_policy():
    caps = jaxrl.CAPS(temporal_weight=3, spatial_weight=5, noise_std=0.2)
    (total, terms), gradient = jax.value_and_grad(
        lambda gain: caps.penalty(KEY, lambda s: gain @ s, BATCH), has_aux=True
    )(W)
    np.testing.assert_allclose(terms["spatial"], 0.2**2 * np.square(W).sum() / 4, rtol=0.03)
    np.testing.assert_allclose(terms["temporal"], np.square(STEPS @ W.T).mean() / 2, rtol=1e-5)
    np.testing.assert_allclose(total, 3 * terms["temporal"] + 5 * terms["spatial"], rtol=1e-6)
    expected = 3 * W @ STEPS.T @ STEPS / len(STEPS) / 2 + 5 * 0.2**2 * W / 2
    np.testing.assert_allclose(gradient, expected, atol=0.01)


class Leaky(jaxrl.Network):
    def init(self, key, inputs):
        return jax.random.normal(key, (1, 4))

    def apply(self, params, inputs):
        return jax.nn.leaky_relu(inputs["action"] @ params) * inputs["observation"]["state"][0]


@pytest.mark.parametrize("host", [jaxrl.SAC, jaxrl.TD3])
def test_a_piecewise_linear_critic_is_refused(host):
    for critic in (host().critic, jaxrl.MLP(hidden_sizes=()), Leaky()):
        with pytest.raises(jaxrl.ConfigError, match=r"piecewise linear.*critic\.activation=silu"):
            host(critic=critic, critic_regularizer=jaxrl.PAVE()).check(Aim())
    for activation in ("silu", "tanh", "gelu"):
        algorithm = host(critic=jaxrl.MLP(activation=activation), critic_regularizer=jaxrl.PAVE())
        algorithm.check(Aim())
        assert algorithm.label == f"{host.name}_pave"


def test_the_diagnostics_cover_the_played_steps_alone():
    def q(inputs, a):  # A saddle where the state's first entry is negative.
        s = inputs["state"]
        return -0.5 * (3 * a[0] ** 2 + jnp.sign(s[0]) * a[1] ** 2) + s[0] ** 2 * (a @ W[:, 0])

    states = np.zeros((2, 4, 1), np.float32)
    states[..., 0] = [[1, 2, -1, 1], [1, -1, 50, np.nan]]
    actions = np.zeros((2, 4, 2), np.float32)
    actions[0, 2:, 0] = actions[1, 2, 0] = 1e4  # Far past the peak, so the gradient turns round.
    metrics = jax.jit(geometry_metrics, static_argnums=0)(
        q, {"state": states}, actions, np.array([4, 2])
    )
    expected = {
        "eval/max_mixed_partial": 2 * 2 * np.linalg.norm(W[:, 0]),
        "eval/concave_share": 4 / 6,
        "eval/flip_rate": 1 / 4,
    }
    assert to_numbers(as_tallies(metrics)) == pytest.approx(expected, rel=1e-5)


def test_the_mixed_partial_is_measured_by_its_spectral_norm():
    episodes = np.ones((1, 2, 3), np.float32), np.ones((1, 2, 2), np.float32), np.array([2])
    metrics = geometry_metrics(quadratic(np.eye(2), W), *episodes)
    np.testing.assert_allclose(metrics["eval/max_mixed_partial"], np.linalg.norm(W, 2), rtol=1e-5)
