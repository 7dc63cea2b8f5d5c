"""DBC, SimSR and MICo: each fits the distance between latents to a gap in rewards and futures."""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax

from jaxrl.control.pixels.distances import Distance
from jaxrl.control.pixels.representation import Latents, Representation
from jaxrl.core import ConfigError, option
from jaxrl.nn import networks
from jaxrl.nn.networks import MLP, LayerNormMLP, Network, Params
from jaxrl.rl.updates import Loss

_STD_RANGE = (1e-4, 10.0)
_MAX_COSINE = 1 - 1e-6

huber = optax.huber_loss
stop = jax.lax.stop_gradient


class Bisimulation(Representation):
    """What the three share."""

    distance: Distance | None = option(None, "PAMD(), in place of the method's own distance.")
    reward_scale: float = option(1.0, "Multiplies the rewards that the distance fits.", minimum=0)

    @property
    def label(self) -> str:
        return f"{self.name}_{self.distance.name}" if self.distance else self.name

    def _init_distance(self, key: jax.Array, latent_size: int) -> Params:
        """The weights of the distance, if it is a learned one."""
        return self.distance.init(key, latent_size) if self.distance else {}


class ModelBased(Bisimulation):
    """Takes the successors from a model of the latent dynamics, which trains the encoder too."""

    model_weight: float = option(1.0, "Weight of the dynamics and reward losses.", minimum=0)
    model_weight_decay: float = option(1e-7, "An L2 penalty on the models' weights.", minimum=0)

    def _model_penalty(self, errors: jax.Array, params: Params) -> jax.Array:
        """The models' part of the loss."""
        squares = sum(jnp.square(x).sum() for x in jax.tree.leaves(params))
        return self.model_weight * (errors + self.model_weight_decay / 2 * squares)


class DBC(ModelBased):
    """Deep bisimulation for control (Zhang et al., 2021)."""

    name: ClassVar[str] = "dbc"

    metric_weight: float = option(0.5, "Weight of the distance loss.", minimum=0)
    probabilistic: bool = option(False, "Predict a Gaussian for the next latent, not a point.")
    model: Network = option(
        LayerNormMLP(hidden_sizes=(512,), activation="relu"), "Hidden layers of both models."
    )

    def validate(self) -> None:
        if self.probabilistic and self.distance:
            raise ConfigError(
                "probabilistic=True compares Gaussians by a formula that presumes the Euclidean "
                "distance, so it takes no other. Use dbc, or set probabilistic=False."
            )

    def init(self, key: jax.Array, latent_size: int, action_size: int) -> Params:
        distance_key, dynamics_key, reward_key = jax.random.split(key, 3)
        latent, outputs = jnp.zeros(latent_size), latent_size * (1 + self.probabilistic)
        inputs = (latent, jnp.zeros(action_size))
        return {
            "distance": self._init_distance(distance_key, latent_size),
            "dynamics": networks.init_with_output(self.model, dynamics_key, inputs, outputs, 1.0),
            "reward": networks.init_with_output(self.model, reward_key, latent, 1, 1.0),
        }

    def loss(self, key: jax.Array, params: Params, batch: Latents, gamma: float) -> Loss:
        z, reward = batch.now, self.reward_scale * batch.reward
        mean, std = self.predict(params, z, batch.action)
        j = jax.random.permutation(key, len(z))
        reward_gap = huber(reward - reward[j])
        if self.distance:
            d = functools.partial(self.distance.apply, params["distance"])
            metric = jnp.square(d(z, z[j]) - stop(reward_gap + gamma * d(mean, mean[j]))).mean()
            metric += self.distance.penalty(params["distance"], z, z[j])
        else:
            gaps = mean - mean[j]
            future_gap = jnp.hypot(gaps, std - std[j]) if self.probabilistic else huber(gaps)
            target = reward_gap[:, None] + gamma * future_gap
            metric = jnp.square(huber(z - z[j]) - stop(target)).mean()
        dynamics = dynamics_loss(mean, std, batch.next)
        errors = jnp.square(_outputs(self.model, params["reward"], mean)[:, 0] - reward).mean()
        models = self._model_penalty(dynamics + errors, (params["dynamics"], params["reward"]))
        terms = {"metric": metric, "dynamics": dynamics, "reward": errors}
        return self.metric_weight * metric + models, terms

    def predict(self, params: Params, z: jax.Array, action: jax.Array) -> tuple[Any, Any]:
        """The mean and the deviation of the next latent."""
        outputs = _outputs(self.model, params["dynamics"], (z, action))
        if not self.probabilistic:
            return outputs, jnp.ones_like(outputs)
        (mean, raw_std), (low, high) = jnp.split(outputs, 2, axis=-1), _STD_RANGE
        return mean, low + (high - low) * jax.nn.sigmoid(raw_std)


class SimSR(ModelBased):
    """SimSR (Zang, Li and Wang, 2022). With a distance, the independently coupled agent."""

    name: ClassVar[str] = "simsr"
    unit_latents: ClassVar[bool] = True

    metric_weight: float = option(1.0, "Weight of the distance loss.", minimum=0)
    num_models: int = option(5, "Gaussian models of the dynamics.", minimum=1)
    model: Network = option(
        MLP(hidden_sizes=(512, 512), activation="relu"), "Hidden layers of each model."
    )

    def init(self, key: jax.Array, latent_size: int, action_size: int) -> Params:
        distance_key, dynamics_key = jax.random.split(key)
        inputs = (jnp.zeros(latent_size), jnp.zeros(action_size))
        members = jax.vmap(
            lambda key: networks.init_with_output(self.model, key, inputs, 2 * latent_size, 1.0)
        )(jax.random.split(dynamics_key, self.num_models))
        return {"distance": self._init_distance(distance_key, latent_size), "dynamics": members}

    def loss(self, key: jax.Array, params: Params, batch: Latents, gamma: float) -> Loss:
        sample_key, pair_key = jax.random.split(key)
        z, reward = batch.now, self.reward_scale * batch.reward
        n = self._sample_next(sample_key, params, batch.slow_now, batch.action)
        if self.distance:
            d = functools.partial(self.distance.apply, params["distance"])
            j = jax.random.permutation(pair_key, len(z))
            metric = coupled_loss(d, (z, z[j]), reward - reward[j], (n, n[j]), gamma)
            metric += self.distance.penalty(params["distance"], z, z[j])
        else:
            metric = coupled_loss(_cosine_gaps, (z, z), reward[:, None] - reward, (n, n), gamma)
        predictions = jax.vmap(self.predict, (0, None, None))(params["dynamics"], z, batch.action)
        dynamics = dynamics_loss(*predictions, batch.next)
        total = self.metric_weight * metric + self._model_penalty(dynamics, params["dynamics"])
        return total, {"metric": metric, "dynamics": dynamics}

    def predict(self, member: Params, z: jax.Array, action: jax.Array) -> tuple[Any, Any]:
        """One model's mean and deviation of the next latent."""
        mean, raw_std = jnp.split(_outputs(self.model, member, (z, action)), 2, axis=-1)
        low, high = map(math.log, _STD_RANGE)
        return mean, jnp.exp(low + (high - low) * (jnp.tanh(raw_std) + 1) / 2)

    def _sample_next(self, key: jax.Array, params: Params, z: Any, action: Any) -> jax.Array:
        """Next latents, all from one model that is drawn at random."""
        member_key, noise_key = jax.random.split(key)
        index = jax.random.randint(member_key, (), 0, self.num_models)
        mean, std = self.predict(jax.tree.map(lambda x: x[index], params["dynamics"]), z, action)
        return jnp.asarray(mean + std * jax.random.normal(noise_key, mean.shape, mean.dtype))


class MICo(Bisimulation):
    """Matching under independent couplings (Castro et al., 2021). It needs no model."""

    name: ClassVar[str] = "mico"

    metric_weight: float = option(
        1e-5, "Weight of its loss; the critics' gets the rest.", minimum=0, maximum=1
    )
    angle_weight: float = option(0.1, "Weight of the angle in MICo's distance.", minimum=0)
    target_period: int = option(8000, "Updates between copies of the encoder.", minimum=1)

    @property
    def critic_weight(self) -> float:
        return 1 - self.metric_weight

    @property
    def copy_period(self) -> int:
        return self.target_period

    def init(self, key: jax.Array, latent_size: int, action_size: int) -> Params:
        return {"distance": self._init_distance(key, latent_size)}

    def loss(self, key: jax.Array, params: Params, batch: Latents, gamma: float) -> Loss:
        j, reward = jax.random.permutation(key, len(batch.now)), self.reward_scale * batch.reward
        pairs, next_pairs = (batch.now, batch.slow_now[j]), (batch.slow_next, batch.slow_next[j])
        d: Callable[..., jax.Array] = self._diffuse_distance
        penalty = jnp.zeros(())
        if self.distance:
            d = functools.partial(self.distance.apply, params["distance"])
            penalty = self.distance.penalty(params["distance"], *pairs)
        metric = coupled_loss(d, pairs, reward - reward[j], next_pairs, gamma) + penalty
        return self.metric_weight * metric, {"metric": metric}

    def _diffuse_distance(self, x: jax.Array, y: jax.Array) -> jax.Array:
        """U(x, y) = (‖x‖² + ‖y‖²) / 2 + angle_weight · angle(x, y)."""
        x_square, y_square = jnp.square(x).sum(axis=-1), jnp.square(y).sum(axis=-1)
        cosine = (x * y).sum(axis=-1) * jax.lax.rsqrt(x_square * y_square + 1e-18)
        angle = jnp.arccos(cosine.clip(-_MAX_COSINE, _MAX_COSINE))
        return (x_square + y_square) / 2 + self.angle_weight * angle


def coupled_loss(
    d: Callable[..., jax.Array], pairs: Any, reward_gaps: jax.Array, next_pairs: Any, gamma: float
) -> jax.Array:
    """The mean of h(d(x, y) - sg[|r_x - r_y| + γ d(x', y')])."""
    return jnp.mean(huber(d(*pairs) - stop(abs(reward_gaps) + gamma * d(*next_pairs))))


def dynamics_loss(mean: jax.Array, std: jax.Array, next_latents: jax.Array) -> jax.Array:
    """A Gaussian's negative log-likelihood for each coordinate, without its constant."""
    return (jnp.square((mean - stop(next_latents)) / std) / 2 + jnp.log(std)).mean()


def _cosine_gaps(x: jax.Array, y: jax.Array) -> jax.Array:
    return 1 - x @ y.T


def _outputs(network: Network, params: Params, inputs: Any) -> jax.Array:
    return jax.vmap(functools.partial(networks.apply_with_output, network, params))(inputs)
