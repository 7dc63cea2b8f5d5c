"""SAC on the latents of an encoder, which the critics and a representation plug-in train."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax

from jaxrl.control.actor_critic.double_q import as_losses, critic_loss
from jaxrl.control.actor_critic.sac import SAC, soft_next_values, update_actor_and_temperature
from jaxrl.control.pixels.distances import MAX_LATENT_SIZE
from jaxrl.control.pixels.encoder import Encoder, PixelPolicy, Projection, as_image, camera_of
from jaxrl.control.pixels.learner import PixelLearner
from jaxrl.control.pixels.representation import Latents, Representation
from jaxrl.core import Box, ConfigError, Environment, Metrics, option, trees
from jaxrl.core.environment import abstract_key, check_environment
from jaxrl.core.random_streams import fast_keys
from jaxrl.nn.convolutions import ConvNet
from jaxrl.nn.networks import Network
from jaxrl.rl.collector import Transition
from jaxrl.rl.evaluation import EpisodeResult
from jaxrl.rl.experience import Experience, Minibatch
from jaxrl.rl.frame_replay import FrameReplay, check_stacks, frame_stack
from jaxrl.rl.off_policy import OffPolicyState
from jaxrl.rl.replay import MAX_REPLAY_SIZE
from jaxrl.rl.temperature import Temperature
from jaxrl.rl.updates import Loss, UpdateReport, update_if

_FOR_STATES = ("critic_regularizer", "actor_regularizer", "actor_keys", "critic_keys")


class PixelSAC(SAC):
    """SAC from frames. DBC, SimSR and MICo plug in as its `representation`."""

    name: ClassVar[str] = "pixel_sac"
    wraps: ClassVar[str] = "representation"
    has_encoder: ClassVar[bool] = True

    batch_size: int = 128
    replay_size: int = option(
        100_000, "Frames that replay holds.", minimum=2, maximum=MAX_REPLAY_SIZE // 2
    )
    warmup_steps: int = 1000
    learning_rate: float = 1e-3
    initial_temperature: float = 0.1
    encoder: Network = option(ConvNet(), "The layers that the actor and the critics share.")
    latent_size: int = option(
        50, "p, the size of the latent φ(o).", minimum=2, maximum=MAX_LATENT_SIZE
    )
    encoder_polyak_rate: float = option(0.005, "How fast φ's target follows.", above=0, maximum=1)
    policy_delay: int = option(2, "Critic updates for each of the actor and targets.", minimum=1)
    representation: Representation | None = option(None, "DBC(), SimSR() or MICo().")

    @property
    def label(self) -> str:
        return self.representation.label if self.representation else self.name

    def validate(self) -> None:
        super().validate()
        for name in _FOR_STATES:
            if getattr(self, name) is not None:
                raise ConfigError(f"{name} is for SAC on states. Leave it unset for {self.label}.")

    def check(self, problem: Environment) -> None:
        observation = check_environment(problem)
        if getattr(observation, "dtype", None) != jnp.uint8 or observation.ndim not in (3, 4):
            raise ConfigError(
                f"{self.label} needs frames, as one uint8 array of shape [frames, height, width, "
                f"channels] or [height, width, channels], and {problem.name} gives others. Make a "
                "MuJoCo task with pixels=jaxrl.envs.Pixels()."
            )
        super().check(problem)
        check_stacks(problem, observation.shape)
        image = jax.ShapeDtypeStruct(observation.shape, jnp.uint8)
        jax.eval_shape(self._init_encoder, abstract_key(), image)

    def init(self, key: jax.Array, problem: Any) -> OffPolicyState:
        state: OffPolicyState = super().init(key, problem)
        return state.replace(learner=state.learner.replace(camera=camera_of(problem)))

    def _init_encoder(self, key: jax.Array, observation: Any) -> Encoder:
        """An untrained encoder."""
        unit_length = bool(self.representation and self.representation.unit_latents)
        projection = Projection(size=self.latent_size, unit_length=unit_length)
        image = as_image(self.normalizer(observation, None), observation)
        return Encoder.create(key, self.encoder, projection, image)

    def init_learner(self, key: jax.Array, observation: Any, action_space: Box) -> PixelLearner:
        encoder_key, actor_key, critic_key, plug_in_key = fast_keys(key, (4,))
        normalizer = self.normalizer(observation, None)
        encoder = self._init_encoder(encoder_key, observation)
        features = encoder.features(as_image(normalizer, observation)[None])
        heads = SAC(actor=encoder.projection.replace(head=self.actor), critic=self.critic)
        actor = heads.init_actor(actor_key, features[0], action_space)
        critics = heads.init_critics(critic_key, encoder.project(features)[0], action_space.size)
        plug_in = self.representation
        own = plug_in.init(plug_in_key, self.latent_size, action_space.size) if plug_in else {}
        joined = {"critics": critics.online.params, "encoder": encoder.params}
        apart = {"encoder": encoder.params, "representation": own}
        if not self.has_representation_step:
            joined, apart = joined | apart, {}
        optimizer = self.make_optimizer()
        return PixelLearner(
            actor=actor,
            actor_optimizer_state=optimizer.init(actor.params),
            critics=critics.replace(optimizer_state=optimizer.init(joined)),
            temperature=Temperature.create(self.initial_temperature, optimizer),
            normalizer=normalizer,
            encoder=encoder,
            target_encoder_params=encoder.params,
            copied_encoder_params=encoder.params if plug_in and plug_in.copy_period else {},
            representation_params=own,
            representation_optimizer_state=optimizer.init(apart) if apart else (),
            actor_skipped=jnp.array(False),
        )

    @property
    def has_representation_step(self) -> bool:
        """Whether there is a plug-in whose loss is not part of the critics' step."""
        return self.representation is not None and self.representation.critic_weight is None

    @property
    def update_period(self) -> int:
        return self.policy_delay

    def init_replay(self, problem: Environment, example: Experience) -> FrameReplay:
        return FrameReplay.create(example, self.replay_size, self.num_envs, frame_stack(problem))

    def store(self, replay: FrameReplay, rollout: Transition) -> FrameReplay:
        return replay.add(Experience.of(rollout), rollout.valid, rollout.ended)

    def update(  # type: ignore[override]
        self, key: jax.Array, learner: PixelLearner, batch: Minibatch, count: jax.Array
    ) -> tuple[PixelLearner, UpdateReport]:
        critic_key, plug_in_key, actor_key = jax.random.split(key, 3)
        learner, report = update_critics_and_encoder(self, critic_key, learner, batch)
        if self.has_representation_step:
            learner, plug_in_report = update_representation(self, plug_in_key, learner, batch)
            report |= plug_in_report
        learner, actor_report = update_if(
            self.ends_period(batch, count),
            lambda learner: update_actor_and_targets(self, actor_key, learner, batch),
            learner,
        )
        if self.representation and (period := self.representation.copy_period):
            encoders = learner.encoder.params, learner.copied_encoder_params
            copy = trees.select((count + 1) % period == 0, *encoders)
            learner = learner.replace(copied_encoder_params=copy)
        return learner, report | actor_report.replace(skipped=learner.actor_skipped)

    def recorded(self, transition: Transition) -> Transition:
        return transition.replace(observation=(), next_observation=())

    def diagnose(
        self, keys: jax.Array, problem: Any, learner: Any, episodes: EpisodeResult
    ) -> Metrics:
        return {}

    def policy(self, state: OffPolicyState) -> PixelPolicy:
        learner = state.learner
        return PixelPolicy(
            normalizer=learner.normalizer,
            encoder=learner.encoder,
            actor=learner.actor,
            camera=learner.camera,
        )


def update_critics_and_encoder(
    sac: PixelSAC, key: jax.Array, learner: PixelLearner, batch: Minibatch
) -> tuple[PixelLearner, UpdateReport]:
    """SAC's critic step, whose gradient reaches φ. A plug-in without a step of its own joins it."""
    next_key, plug_in_key = jax.random.split(key)
    next_images = batch.next_critic_inputs
    encoded = batch.replace(
        next_actor_inputs=learner.encoder.features(next_images),
        next_critic_inputs=learner.target_encoder(next_images),
    )
    next_values = soft_next_values(next_key, learner, encoded)
    own_weight = sac.representation.critic_weight if sac.representation else None

    def loss(moved: PixelLearner) -> Loss:
        latents = moved.encoder(batch.critic_inputs)
        seen = encoded.replace(critic_inputs=latents)
        total, parts = critic_loss(sac, key, seen, next_values, 1.0, moved.critics.online)
        if own_weight is not None:
            penalty, terms = representation_loss(sac, plug_in_key, learner, moved, latents, batch)
            total, parts = own_weight * total + penalty, parts | terms
        return total, parts

    names = ("critics", "encoder") + ("representation",) * (not sac.has_representation_step)
    state = learner.critics.optimizer_state
    learner, state, report = learner.descend_together(loss, names, sac.make_optimizer(), state)
    return learner.replace(critics=learner.critics.replace(optimizer_state=state)), report


def update_representation(
    sac: PixelSAC, key: jax.Array, learner: PixelLearner, batch: Minibatch
) -> tuple[PixelLearner, UpdateReport]:
    """The plug-in's step, on φ and on its own weights."""

    def loss(moved: PixelLearner) -> Loss:
        latents = moved.encoder(batch.critic_inputs)
        return representation_loss(sac, key, learner, moved, latents, batch)

    names, state = ("encoder", "representation"), learner.representation_optimizer_state
    learner, state, report = learner.descend_together(loss, names, sac.make_optimizer(), state)
    return learner.replace(representation_optimizer_state=state), report


def representation_loss(
    sac: PixelSAC,
    key: jax.Array,
    fixed: PixelLearner,
    moved: PixelLearner,
    latents: jax.Array,
    batch: Minibatch,
) -> Loss:
    """The plug-in's loss. The latents that it does not read are never computed."""
    assert sac.representation
    slow = fixed.encoder.replace(params=fixed.copied_encoder_params or fixed.target_encoder_params)
    views = Latents(
        now=latents,
        next=fixed.encoder(batch.next_critic_inputs),
        slow_now=slow(batch.critic_inputs),
        slow_next=slow(batch.next_critic_inputs),
        action=batch.action,
        reward=batch.reward,
    )
    total, terms = sac.representation.loss(key, moved.representation_params, views, sac.gamma)
    return total, as_losses(terms)


def update_actor_and_targets(
    sac: PixelSAC, key: jax.Array, learner: PixelLearner, batch: Minibatch
) -> tuple[PixelLearner, UpdateReport]:
    """SAC's actor and temperature steps, which leave φ alone. Then the targets move."""
    features = learner.encoder.features(batch.actor_inputs)
    seen = batch.replace(actor_inputs=features, critic_inputs=learner.encoder.project(features))
    learner, report = update_actor_and_temperature(sac, key, key, learner, seen)
    target_params = optax.incremental_update(
        learner.encoder.params, learner.target_encoder_params, sac.encoder_polyak_rate
    )
    learner = learner.replace(target_encoder_params=target_params, actor_skipped=report.skipped)
    return learner.track_critics(sac.polyak_rate), report
