"""The network for images."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl.core import ConfigError, hardware, option
from jaxrl.nn.networks import Network, Params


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
        x = as_channels(inputs)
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
            f"width, channels], not {jax.tree.map(jnp.shape, frames)}. For SAC, use PixelSAC."
        )
    if frames.ndim == 3:
        return jnp.asarray(frames, jnp.float32)
    return jax.lax.collapse(jnp.moveaxis(frames, 0, 2), 2).astype(jnp.float32)


def _convolve(image: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    if hardware.platform() == "cpu":
        # There XLA takes up to 20 times as long over a convolution's gradient inside a loop.
        return _patches(image, len(kernel), stride) @ jax.lax.collapse(kernel, 0, 3)
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        image[None], kernel, (stride, stride), "VALID", dimension_numbers=layout
    )[0]


def _patches(image: jax.Array, size: int, stride: int) -> jax.Array:
    """What the kernel covers at each place, flattened."""
    rows, columns = ((side - size) // stride + 1 for side in image.shape[:2])
    if size == stride:
        tiles = image[: rows * size, : columns * size].reshape(rows, size, columns, -1)
        return tiles.swapaxes(1, 2).reshape(rows, columns, -1)
    taps = [
        jax.lax.slice(
            image,
            (top, left, 0),
            (top + (rows - 1) * stride + 1, left + (columns - 1) * stride + 1, image.shape[2]),
            (stride, stride, 1),
        )
        for top in range(size)
        for left in range(size)
    ]
    return jnp.concatenate(taps, axis=-1)
