"""The networks of `PixelSAC`, and the steps that several of them take together."""

from collections.abc import Callable
from typing import Any, Self

import jax

from jaxrl.control.actor_critic.sac import SACLearner
from jaxrl.control.pixels.encoder import Encoder, as_image
from jaxrl.core import static
from jaxrl.nn.networks import Params
from jaxrl.nn.normalizer import ObservationNormalizer
from jaxrl.nn.optimizer import Optimizer
from jaxrl.rl.updates import Loss, UpdateReport


class PixelLearner(SACLearner):
    """SAC's own parts take the trunk's features (the actor) and the latents (the critics)."""

    normalizer: ObservationNormalizer
    encoder: Encoder
    target_encoder_params: Params
    copied_encoder_params: Params
    """Empty, unless the representation has a `copy_period`."""
    representation_params: Params
    representation_optimizer_state: Any
    """The encoder is in this one and in the critics', so it has two independent states."""
    actor_skipped: jax.Array
    """Whether the actor's latest update was skipped, so that a lasting fault shows every time."""
    camera: str = static(default="{}")

    @property
    def target_encoder(self) -> Encoder:
        """φ̄."""
        return self.encoder.replace(params=self.target_encoder_params)

    def inputs(self, observations: Any) -> tuple[Any, Any]:
        images = jax.vmap(as_image, (None, 0))(self.normalizer, observations)
        return images, images

    def descend_together(
        self, loss: Callable[[Self], Loss], names: tuple[str, ...], optimizer: Optimizer, state: Any
    ) -> tuple[Self, Any, UpdateReport]:
        """One step of the named parts on a loss of the learner. Also returns the next `state`."""
        critics = self.critics
        weights = {
            "critics": critics.online.params,
            "encoder": self.encoder.params,
            "representation": self.representation_params,
        }

        def with_weights(changed: dict[str, Params]) -> Any:
            new = weights | changed
            return self.replace(
                critics=critics.replace(online=critics.online.replace(params=new["critics"])),
                encoder=self.encoder.replace(params=new["encoder"]),
                representation_params=new["representation"],
            )

        params = {name: weights[name] for name in names}
        gradients, values = jax.grad(lambda x: loss(with_weights(x)), has_aux=True)(params)
        params, state, skipped = optimizer.update(params, gradients, state)
        return with_weights(params), state, UpdateReport(values=values, skipped=skipped)
