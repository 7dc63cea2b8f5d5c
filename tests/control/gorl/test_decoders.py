import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.control import sample_flow
from jaxrl.control.flows.paths import flow_matching_loss
from jaxrl.control.gorl.decoders import DecodedPair, init_decoder, refit
from jaxrl.control.gorl.diffusion import denoising_loss, sample_ddim, signal_shares
from jaxrl.nn.normalizer import ObservationNormalizer
from jaxrl.rl.replay import Replay

KEY, ZERO = jax.random.key(0), jnp.zeros(1)
OPTIONS = jaxrl.ActionDecoder(
    network=jaxrl.MLP(hidden_sizes=(32, 32), activation="silu"),
    learning_rate=2e-3,
    batch_size=256,
    noise_draws=2,
    num_epochs=100,
)
LATENTS = jax.random.normal(jax.random.key(1), (8000, 1))


def untrained(options):
    pair = DecodedPair(observation=ZERO, latent=ZERO, decoded=ZERO)
    return init_decoder(options, KEY, ObservationNormalizer.create(ZERO, None, True), pair)


def refitted(options, decoded, observations=None, decoder=None):
    observations = 0 * decoded if observations is None else observations
    rows = DecodedPair(observation=observations, latent=decoded, decoded=decoded)
    pairs = Replay.create(jax.tree.map(lambda x: x[0], rows), len(decoded) + 100)
    pairs = pairs.add(rows, jnp.ones(len(decoded), bool))
    fit = jax.jit(refit, static_argnames="fixed_prior")
    return fit(options, KEY, decoder or untrained(options), pairs, fixed_prior=True)[0]


def decode(decoder, observation=0.0):
    return np.asarray(jax.vmap(decoder, (None, 0))(ZERO + observation, LATENTS))[:, 0]


@pytest.mark.parametrize(("kind", "gain"), [("flow", 1), ("gaussian", 1), ("diffusion", 6.4427)])
def test_an_unfitted_decoder_is_the_identity_whatever_its_zero_network_does(kind, gain):
    decoder = untrained(OPTIONS.replace(kind=kind))
    np.testing.assert_array_equal(decode(decoder), LATENTS[:, 0])
    actual = decode(decoder.replace(fitted=jnp.array(True)))
    np.testing.assert_allclose(actual, gain * LATENTS[:, 0], rtol=0 if gain == 1 else 2e-5)


def exact_velocity(mean, std):
    def velocity(x, t, h):
        slope = (t - (1 - t) * std**2) / ((1 - t) ** 2 * std**2 + t**2)
        return -mean + slope * (x - (1 - t) * mean)

    return velocity


def test_ten_euler_steps_of_the_exact_field_are_affine_and_a_little_narrow():
    latents = jnp.array([-1.5, 0.0, 2.0])
    actual = sample_flow(exact_velocity(2, 0.5), latents, steps=10)[0]
    np.testing.assert_allclose(actual, 2 + 0.43078 * latents, atol=2e-5)


def test_the_exact_fields_of_one_point_have_no_loss_and_lead_to_it():
    def predictor(x, t, h):
        share = jnp.cos(jnp.pi / 2 * (t + 0.008) / 1.008) ** 2 / np.cos(np.pi / 252) ** 2
        return (x - jnp.sqrt(share) * 2) / jnp.sqrt(1 - share)

    data = {"sample": jnp.full(3, 2.0), "noise": jnp.array([-1.0, 0.3, 2.0])}
    for t in jnp.array([0.11, 0.58, 0.99]):
        assert flow_matching_loss(exact_velocity(2, 0), **data, t=t) < 1e-9
        assert denoising_loss(predictor, **data, t=t, steps=10) < 1e-8
    np.testing.assert_allclose(sample_ddim(predictor, data["noise"], steps=10), 2, atol=1e-4)


def test_ddim_with_the_exact_predictor_keeps_a_gaussians_shape():
    shares = jnp.asarray(signal_shares(1000))

    def predictor(x, t, h):
        share = shares[jnp.round(1000 * t).astype(int)]
        return jnp.sqrt(1 - share) * (x - jnp.sqrt(share) * 2) / (share * 0.25 + 1 - share)

    latents = jnp.array([-1.5, 0.0, 2.0])
    np.testing.assert_allclose(
        sample_ddim(predictor, latents, steps=1000), 2 + latents / 2, atol=5e-3
    )


@pytest.mark.slow(optimized=False)
@pytest.mark.parametrize(
    ("kind", "low", "high"), [("flow", 0, 0.1), ("diffusion", 0, 0.1), ("gaussian", 0.23, 0.29)]
)
def test_only_the_generative_decoders_keep_two_modes_apart(kind, low, high):
    rng = np.random.default_rng(0)
    data = rng.choice([-1.5, 1.5], (4000, 1)) + 0.1 * rng.normal(size=(4000, 1))
    samples = decode(refitted(OPTIONS.replace(kind=kind), jnp.asarray(data)))
    assert 0.4 < np.mean(samples > 0) < 0.6 and low <= np.mean(abs(samples) < 0.5) < high


@pytest.mark.slow(optimized=False)
def test_a_refit_measures_its_own_inputs_and_may_start_from_new_weights():
    options = OPTIONS.replace(kind="gaussian")
    signs = jnp.sign(LATENTS)
    first = refitted(options, signs + 0.1 * LATENTS[::-1], observations=100 + 0.01 * signs)
    moments = first.normalizer.moments[""]
    np.testing.assert_allclose([moments.mean[0], moments.std[0]], [100, 0.01], atol=1e-3)
    np.testing.assert_allclose(decode(first, 99.99).mean(), -1, atol=0.03)
    np.testing.assert_allclose(decode(first, 100.01).std(), 0.1, atol=0.02)

    frozen = options.replace(learning_rate=0, num_epochs=1)
    kept, new = (
        refitted(frozen.replace(warm_start=warm), signs, 7 + signs, first) for warm in (True, False)
    )
    np.testing.assert_allclose(decode(kept, 6).mean(), -1, atol=0.05)
    np.testing.assert_array_equal(decode(new, 6), LATENTS[:, 0])
