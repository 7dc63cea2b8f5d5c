"""From frames to latents, and the policy that acts on them."""

import json
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl.core import ConfigError, Decision, Policy, Record, option, static
from jaxrl.nn.convolutions import as_channels
from jaxrl.nn.networks import MLP, Network, Params
from jaxrl.nn.normalizer import ObservationNormalizer
from jaxrl.rl.actors import Actor

# Scoring on another background, or on none, is a common test of what an encoder has learnt.
_SCENERY = ("background_discs", "blank")


class Projection(Network):
    """A linear map to a normalised latent, and then the layers of `head`."""

    size: int = option(50, "Of the latent.", minimum=1)
    unit_length: bool = option(False, "Divide by the length, instead of applying LayerNorm.")
    head: Network = option(MLP(hidden_sizes=()), "What follows.")

    def init(self, key: jax.Array, inputs: Any) -> Params:
        kernel_key, head_key = jax.random.split(key)
        zeros = jnp.zeros(self.size, jnp.float32)
        kernel = nn.initializers.lecun_uniform()(kernel_key, (inputs.size, self.size), jnp.float32)
        affine = {} if self.unit_length else {"scale": zeros + 1, "offset": zeros}
        return {"kernel": kernel, "bias": zeros, **affine, "head": self.head.init(head_key, zeros)}

    def apply(self, params: Params, inputs: Any) -> jax.Array:
        x = inputs @ params["kernel"] + params["bias"]
        if self.unit_length:
            x *= jax.lax.rsqrt(jnp.square(x).sum() + 1e-12)
        else:
            x -= x.mean()
            x = x * jax.lax.rsqrt(jnp.square(x).mean() + 1e-5) * params["scale"] + params["offset"]
        return self.head.apply(params["head"], x)


class Encoder(Record):
    """φ: a trunk, whose features the actor shares, and a projection of them."""

    trunk: Network
    projection: Projection
    params: dict[str, Params]

    @classmethod
    def create(cls, key: jax.Array, trunk: Network, projection: Projection, image: Any) -> Self:
        """An untrained encoder for images like this one."""
        trunk_key, projection_key = jax.random.split(key)
        params = {"trunk": trunk.init(trunk_key, image)}
        params["projection"] = projection.init(projection_key, trunk.apply(params["trunk"], image))
        return cls(trunk=trunk, projection=projection, params=params)

    def features(self, images: jax.Array) -> jax.Array:
        """The trunk's outputs, for a batch."""
        return jax.vmap(self.trunk.apply, (None, 0))(self.params["trunk"], images)

    def project(self, features: jax.Array) -> jax.Array:
        """The latents of a batch of features."""
        return jax.vmap(self.projection.apply, (None, 0))(self.params["projection"], features)

    def __call__(self, images: jax.Array) -> jax.Array:
        """The latents of a batch."""
        return self.project(self.features(images))


class PixelPolicy(Policy):
    """Takes frames as bytes. Its actor sees the trunk's features."""

    starts_afresh: ClassVar[tuple[str, ...]] = ("camera",)

    normalizer: ObservationNormalizer
    encoder: Encoder
    actor: Actor
    camera: str = static()
    """What `camera_of` said of the task that it trained on."""

    @property
    def params(self) -> Params:
        """All its weights."""
        return {"encoder": self.encoder.params, "actor": self.actor.params}

    @property
    def action_space(self) -> Any:
        """The actions that it was trained for."""
        return self.actor.action_space

    def act(self, key: jax.Array | None, carry: Any, observation: Any, reward: Any) -> Decision:
        features = self.encoder.features(as_image(self.normalizer, observation)[None])[0]
        return self.actor.act(key, carry, features, reward)

    def batch_shape(self, observation: Any) -> tuple[int, ...]:
        return self.normalizer.batch_shape(observation)

    def example_observation(self) -> Any:
        return self.normalizer.example(jnp.uint8)

    def for_any_camera(self) -> Self:
        """The same policy, to be scored on purpose on frames unlike those that it trained on."""
        return self.replace(camera="{}")

    def _for_changed_task(self) -> Self:
        return self.for_any_camera()

    def _check_task(self, env: Any) -> None:
        known, given = json.loads(self.camera), json.loads(camera_of(env))
        changed = [x for x in known if x not in _SCENERY and given.get(x, known[x]) != known[x]]
        if changed:
            then, now = (", ".join(f"{x}={one[x]!r}" for x in changed) for one in (known, given))
            raise ConfigError(
                f"The policy was trained with Pixels({then}), and {env.name} has {now}. Render it "
                "as in training, or score policy.for_any_camera() to test the difference."
            )

    def encode(self, observation: Any) -> jax.Array:
        """φ(o), the latent that the critics and the distance saw, of an observation or a batch."""
        observation = jnp.asarray(observation)
        batch = self.batch_shape(observation)
        rows = observation.reshape(-1, *observation.shape[len(batch) :])
        images = jax.vmap(as_image, (None, 0))(self.normalizer, rows)
        return self.encoder(images).reshape(*batch, -1)


def camera_of(env: Any) -> str:
    """How a task is rendered, as JSON. It is empty for a task that makes its own frames."""
    return json.dumps(env.describe().get("pixels", {}))


def as_image(normalizer: ObservationNormalizer, frames: Any) -> jax.Array:
    """One observation as the trunk takes it: standardised, or else scaled to [0, 1]."""
    if not jnp.issubdtype(dtype := jnp.result_type(frames), jnp.integer):
        raise ConfigError(f"Frames must be whole numbers from 0 to 255, not {dtype}.")
    return as_channels(normalizer(frames)) / (1 if normalizer.enabled else 255)
