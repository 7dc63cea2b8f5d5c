"""The network for images."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl.config import option
from jaxrl.errors import ConfigError
from jaxrl.networks import Network, Params


class ConvNet(Network):
    """Unpadded convolutions with ReLU, then flattened. Stacked frames become channels."""

    channels: tuple[int, ...] = option((32, 32, 32, 32), "Outputs of each layer.", minimum=1)
    kernel_sizes: tuple[int, ...] = option((3, 3, 3, 3), "The side of each kernel.", minimum=1)
    strides: tuple[int, ...] = option((2, 1, 1, 1), "The stride of each layer.", minimum=1)
    center_init: bool = option(True, "Start each kernel at zero, except for its centre.")

    def validate(self) -> None:
        if not len(self.channels) == len(self.kernel_sizes) == len(self.strides):
            raise ConfigError(
                f"channels={self.channels}, kernel_sizes={self.kernel_sizes} and "
                f"strides={self.strides} must each have one entry for each layer."
            )

    def init(self, key: jax.Array, inputs: Any) -> Params:
        *sides, depth = as_channels(inputs).shape
        layers, orthogonal = [], nn.initializers.orthogonal(math.sqrt(2))
        for index, (width, size, stride) in enumerate(self._layers()):
            if min(sides) < size:
                raise ConfigError(
                    f"Layer {index + 1} has a kernel of {size}, but only {sides[0]} x {sides[1]} "
                    "pixels reach it. Use larger frames, or smaller kernel_sizes or strides."
                )
            taps = 1 if self.center_init else size
            kernel = orthogonal(jax.random.fold_in(key, index), (taps, taps, depth, width), "f")
            if self.center_init:
                kernel = jnp.pad(kernel, [(size // 2, (size - 1) // 2)] * 2 + [(0, 0)] * 2)
            layers.append({"kernel": kernel, "bias": jnp.zeros(width, jnp.float32)})
            sides, depth = [(side - size) // stride + 1 for side in sides], width
        return layers

    def apply(self, params: Params, inputs: Any) -> jax.Array:
        x = as_channels(inputs)[None]
        for layer, stride in zip(params, self.strides, strict=True):
            x = nn.relu(_convolve(x, layer["kernel"], stride) + layer["bias"])
        return x.ravel()

    def _layers(self) -> Any:
        return zip(self.channels, self.kernel_sizes, self.strides, strict=True)


def as_channels(frames: Any) -> jax.Array:
    """[frame, height, width, channel] as one image. An image stays as it is."""
    if getattr(frames, "ndim", None) not in (3, 4):
        raise ConfigError(
            "A ConvNet takes one array of shape [height, width, channels] or [frames, height, "
            f"width, channels], not {jax.tree.map(jnp.shape, frames)}."
        )
    if frames.ndim == 3:
        return jnp.asarray(frames, jnp.float32)
    return jax.lax.collapse(jnp.moveaxis(frames, 0, 2), 2).astype(jnp.float32)


def _convolve(images: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        images, kernel, (stride, stride), "VALID", dimension_numbers=layout
    )
