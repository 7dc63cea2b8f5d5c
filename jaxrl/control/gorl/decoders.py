"""GoRL's decoders, which turn a latent into an action before tanh, and how they are fitted."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jaxrl.control.flows import paths
from jaxrl.control.gorl.diffusion import denoising_loss, sample_ddim
from jaxrl.core import ConfigError, Metrics, Record, option, static
from jaxrl.core.batching import any_in_batch
from jaxrl.core.random_streams import fast_keys
from jaxrl.nn import networks
from jaxrl.nn.distributions import Gaussian
from jaxrl.nn.networks import MLP, Network, Params
from jaxrl.nn.normalizer import ObservationNormalizer
from jaxrl.nn.optimizer_options import OptimizerOptions
from jaxrl.rl.replay import Replay
from jaxrl.rl.updates import Loss, UpdateReport

Kind = Literal["flow", "diffusion", "gaussian"]

_LOG_STD_RANGE = (-7.0, 2.0)


class ActionDecoder(OptimizerOptions):
    """The options of GoRL's decoder."""

    kind: Kind = option("flow", "One of flow, diffusion and gaussian.")
    network: Network = option(MLP(hidden_sizes=(64,) * 4, activation="silu"), "Hidden layers.")
    sampling_steps: int = option(10, "Euler steps of a flow, or levels of a diffusion.", minimum=1)
    learning_rate: float = option(3e-4, "The step size in a refit.", minimum=0)
    batch_size: int = option(512, "Pairs in a minibatch, drawn with replacement.", minimum=1)
    num_epochs: int = option(50, "How often a refit draws each pair, on average.", minimum=1)
    noise_draws: int = option(8, "Draws of noise and time for each pair of a batch.", minimum=1)
    warm_start: bool = option(True, "Start a refit from the last weights, not from new ones.")

    def validate(self) -> None:
        if self.kind == "diffusion" and self.sampling_steps < 2:
            raise ConfigError("A diffusion decoder needs sampling_steps of at least 2.")


class DecodedPair(Record):
    """A raw observation, the latent drawn there, and the action before tanh that it became."""

    observation: Any
    latent: jax.Array
    decoded: jax.Array


class FrozenDecoder(Record):
    """g(s, z), with the statistics of the data that it was fitted to. Until then, g(s, z) = z."""

    network: Network
    params: Params
    normalizer: ObservationNormalizer
    fitted: jax.Array
    kind: Kind = static()
    sampling_steps: int = static()

    def __call__(self, observation: Any, latent: jax.Array) -> jax.Array:
        """Decodes one latent at one raw observation."""

        def decode() -> jax.Array:
            return jnp.where(self.fitted, self.sample(self.normalizer(observation), latent), latent)

        # A network cannot stand in for the identity: under DDIM, a zero one scales its input.
        return jax.lax.cond(any_in_batch(self.fitted), decode, lambda: latent)

    def sample(self, inputs: Any, latent: jax.Array) -> jax.Array:
        """What the network makes of one latent at one normalised observation."""
        if self.kind == "gaussian":
            gaussian = self._gaussian(inputs)
            return gaussian.mean + jnp.exp(gaussian.log_std) * latent
        field = paths.timed_field(self.network, self.params, inputs)
        if self.kind == "diffusion":
            return sample_ddim(field, latent, steps=self.sampling_steps)
        return paths.sample_flow(field, latent, steps=self.sampling_steps)[0]

    def loss(self, inputs: Any, decoded: jax.Array, noise: jax.Array, t: jax.Array) -> jax.Array:
        """The loss of one pair, for one draw of noise and of a time in [0, 1)."""
        if self.kind == "gaussian":
            return -self._gaussian(inputs).log_prob(decoded) / len(decoded)
        field = paths.timed_field(self.network, self.params, inputs)
        if self.kind == "diffusion":
            steps = self.sampling_steps
            return denoising_loss(field, sample=decoded, noise=noise, t=t, steps=steps)
        return paths.flow_matching_loss(field, sample=decoded, noise=noise, t=t)

    def _gaussian(self, inputs: Any) -> Gaussian:
        mean, log_std = jnp.split(networks.apply_with_output(self.network, self.params, inputs), 2)
        return Gaussian(mean=mean, log_std=log_std.clip(*_LOG_STD_RANGE))


def init_decoder(
    options: ActionDecoder, key: jax.Array, normalizer: ObservationNormalizer, pair: DecodedPair
) -> FrozenDecoder:
    """A decoder for pairs like this one. Only its last layer is zero, so that it can learn."""
    inputs, size = normalizer(pair.observation), len(pair.latent)
    if options.kind == "gaussian":
        params = networks.init_with_output(options.network, key, inputs, 2 * size, gain=0.0)
    else:
        params = paths.init_timed(key, options.network, inputs, size, gain=0.0)
    return FrozenDecoder(
        network=options.network,
        params=params,
        normalizer=normalizer,
        fitted=jnp.array(False),
        kind=options.kind,
        sampling_steps=options.sampling_steps,
    )


def refit(
    options: ActionDecoder,
    key: jax.Array,
    decoder: FrozenDecoder,
    pairs: Replay,
    *,
    fixed_prior: bool,
) -> tuple[FrozenDecoder, Metrics]:
    """Fits a decoder to the pairs. With a `fixed_prior`, the loss's noise is drawn afresh."""
    init_key, update_key = jax.random.split(key)
    stored = jnp.arange(pairs.capacity) < pairs.size
    normalizer = decoder.normalizer.emptied().update(pairs.rows.observation, stored)
    if not options.warm_start:
        example = jax.tree.map(lambda x: x[0], pairs.rows)
        decoder = init_decoder(options, init_key, normalizer, example)
    decoder = decoder.replace(normalizer=normalizer, fitted=jnp.array(True))
    optimizer = options.make_optimizer()

    def update(learner: tuple[FrozenDecoder, Any], keys: jax.Array) -> tuple[Any, UpdateReport]:
        batch = pairs.sample(keys[0], options.batch_size)
        loss = functools.partial(_batch_loss, options, keys[1], batch, fixed_prior)
        fitted, optimizer_state, values, skipped = optimizer.descend(loss, *learner)
        return (fitted, optimizer_state), UpdateReport(values=values, skipped=skipped)

    updates = -(-options.num_epochs * pairs.capacity // options.batch_size)
    start = decoder, optimizer.init(decoder.params)
    (decoder, _), reports = jax.lax.scan(update, start, fast_keys(update_key, (updates, 2)))
    last_epoch = reports.values["loss/decoder"][-max(1, updates // options.num_epochs) :]
    return decoder, reports.replace(values={"loss/decoder": last_epoch}).metrics()


def _batch_loss(
    options: ActionDecoder,
    key: jax.Array,
    batch: DecodedPair,
    fixed_prior: bool,
    decoder: FrozenDecoder,
) -> Loss:
    draws = 1 if options.kind == "gaussian" else options.noise_draws
    noise, t = paths.draw_noise_and_time(key, (draws, *batch.latent.shape))
    if not fixed_prior:
        noise = jnp.broadcast_to(batch.latent, noise.shape)
    data = decoder.normalizer(batch.observation), batch.decoded
    loss = jax.vmap(jax.vmap(decoder.loss), (None, None, 0, 0))(*data, noise, t).mean()
    return loss, {"loss/decoder": loss}
