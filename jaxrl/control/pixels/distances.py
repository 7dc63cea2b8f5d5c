"""Learned distances between latents: PAMD (Roh, Bae and Choi, 2026), and its controls."""

import abc
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxrl.core import Config, ConfigError, checked, option
from jaxrl.nn import networks
from jaxrl.nn.networks import MLP, Params

EPSILON = 1e-12
MAX_LATENT_SIZE = 1024
# The raw output that becomes a diagonal entry of 1.
_UNIT_OUTPUT = 1.5


class Distance(Config, abc.ABC):
    """A distance with weights. It takes latents `x` and `y` with any batch axes."""

    name: ClassVar[str]

    @abc.abstractmethod
    def init(self, key: jax.Array, latent_size: int) -> Params:
        """Draws weights."""

    @abc.abstractmethod
    def apply(self, params: Params, x: jax.Array, y: jax.Array) -> jax.Array:
        """d(x, y), for each pair."""

    def penalty(self, params: Params, x: jax.Array, y: jax.Array) -> jax.Array:
        """What to add to a loss that trains this distance on these pairs."""
        return jnp.zeros(())


class PAMD(Distance):
    """d(x, y)² = (x - y)ᵀ G(x, y) (x - y) + ε, with G from a network and of trace 1."""

    name: ClassVar[str] = "pamd"

    hidden_sizes: tuple[int, ...] = option((128, 128), "The network's ReLU layers.", minimum=1)
    anisotropy_weight: float = option(1e-3, "Weight of the bonus for G far from I/p.", minimum=0)
    ridge: float = option(0.0, "Added to G's diagonal, before the trace divides it.", minimum=0)
    structure: Literal["full", "diagonal", "shared_diagonal", "fixed"] = option(
        "full", "Of G: full, diagonal, shared_diagonal (for all pairs) or fixed (I/p)."
    )
    normalize_trace: bool = option(True, "Divide G by its trace.")

    def init(self, key: jax.Array, latent_size: int) -> Params:
        size = checked("latent_size", latent_size, int, minimum=1, maximum=MAX_LATENT_SIZE)
        if self.structure == "fixed":
            return {}
        if self.structure == "shared_diagonal":
            return {"diagonal": jnp.full(size, _UNIT_OUTPUT, jnp.float32)}
        outputs = size * (size + 1) // 2 if self.structure == "full" else size
        return _init_on_pairs(key, self.hidden_sizes, size, outputs)

    def apply(self, params: Params, x: jax.Array, y: jax.Array) -> jax.Array:
        # With G = F Fᵀ + λI, neither the form nor the trace needs G itself.
        x, y = _as_pairs(x, y)
        factors, gap = self._factors(params, x, y), x - y
        if self.structure == "full":
            mapped = (gap[..., None] * factors).sum(axis=-2)
        else:
            mapped = gap * factors
        form = jnp.square(mapped).sum(axis=(0, -1)) + self.ridge * jnp.square(gap).sum(axis=-1)
        return jnp.sqrt(form / self._divisor(factors) + EPSILON)

    def matrix(self, params: Params, x: jax.Array, y: jax.Array) -> jax.Array:
        """G(x, y), with the axes [..., p, p]."""
        x, y = _as_pairs(x, y)
        factors, identity = self._factors(params, x, y), np.eye(x.shape[-1], dtype=np.float32)
        if self.structure == "full":
            products = factors @ factors.mT
        else:
            products = jnp.square(factors)[..., None] * identity
        unscaled = products[0] + products[1] + self.ridge * identity
        return unscaled / jnp.expand_dims(self._divisor(factors), (-2, -1))

    def anisotropy(self, params: Params, x: jax.Array, y: jax.Array) -> jax.Array:
        """The mean of (G - I/p)² over all pairs and entries."""
        matrix = self.matrix(params, x, y)
        return jnp.square(matrix - jnp.eye(matrix.shape[-1]) / matrix.shape[-1]).mean()

    def penalty(self, params: Params, x: jax.Array, y: jax.Array) -> jax.Array:
        # Without a bounded trace the bonus would have no bound either.
        if not self.normalize_trace:
            return jnp.zeros(())
        return -self.anisotropy_weight * self.anisotropy(params, x, y)

    def _factors(self, params: Params, x: jax.Array, y: jax.Array) -> jax.Array:
        """L(x, y) and L(y, x), on a new first axis. Unless they are full, only their diagonals."""
        if self.structure in ("fixed", "shared_diagonal"):
            outputs = params.get("diagonal", _UNIT_OUTPUT)
            return jnp.broadcast_to(_positive(outputs), (2, *x.shape))
        outputs = _apply_to_pairs(self.hidden_sizes, params, jnp.stack([x, y]), jnp.stack([y, x]))
        return (
            lower_triangle(outputs, x.shape[-1]) if self.structure == "full" else _positive(outputs)
        )

    def _divisor(self, factors: jax.Array) -> Any:
        if not self.normalize_trace:
            return jnp.ones((1,) * (factors.ndim - 2 - (self.structure == "full")))
        axes = (0, -2, -1) if self.structure == "full" else (0, -1)
        return jnp.square(factors).sum(axis=axes) + factors.shape[-1] * self.ridge + EPSILON


class MLPDistance(Distance):
    """The paper's control: any function of the pair, with about as many weights as PAMD."""

    name: ClassVar[str] = "mlp"

    hidden_sizes: tuple[int, ...] = option((392, 392), "The network's ReLU layers.", minimum=1)

    def init(self, key: jax.Array, latent_size: int) -> Params:
        size = checked("latent_size", latent_size, int, minimum=1, maximum=MAX_LATENT_SIZE)
        return _init_on_pairs(key, self.hidden_sizes, size, 1)

    def apply(self, params: Params, x: jax.Array, y: jax.Array) -> jax.Array:
        return _apply_to_pairs(self.hidden_sizes, params, *_as_pairs(x, y))[..., 0]


def lower_triangle(outputs: jax.Array, size: int) -> jax.Array:
    """Fills L row by row, and makes its diagonal positive."""
    rows, columns = np.tril_indices(size)
    outputs = jnp.where(rows == columns, _positive(outputs), outputs)
    flat = jnp.zeros((*outputs.shape[:-1], size * size), outputs.dtype)
    flat = flat.at[..., rows * size + columns].set(
        outputs, indices_are_sorted=True, unique_indices=True
    )
    return flat.reshape(*outputs.shape[:-1], size, size)


def _positive(outputs: Any) -> jax.Array:
    return jnp.asarray(optax.huber_loss(jnp.maximum(outputs, 0.0)) + EPSILON)


def _as_pairs(x: Any, y: Any) -> list[jax.Array]:
    x, y = jnp.asarray(x, float), jnp.asarray(y, float)
    if not x.ndim or x.shape[-1:] != y.shape[-1:]:
        raise ConfigError(f"Latents of shapes {x.shape} and {y.shape} must have equal last axes.")
    return jnp.broadcast_arrays(x, y)


def _init_on_pairs(
    key: jax.Array, sizes: tuple[int, ...], latent_size: int, outputs: int
) -> Params:
    network = MLP(hidden_sizes=sizes, activation="relu")
    return networks.init_with_output(network, key, jnp.zeros(2 * latent_size), outputs, gain=1.0)


def _apply_to_pairs(sizes: tuple[int, ...], params: Params, x: jax.Array, y: jax.Array) -> Any:
    first_layer = params["body"]["Dense_0"] if sizes else params["output"]
    if (size := len(first_layer["kernel"]) // 2) != x.shape[-1]:
        raise ConfigError(f"These weights are for latents of size {size}, not {x.shape[-1]}.")
    network, pairs = MLP(hidden_sizes=sizes, activation="relu"), jnp.concatenate([x, y], axis=-1)
    outputs = jax.vmap(lambda pair: networks.apply_with_output(network, params, pair))(
        pairs.reshape(-1, 2 * size)
    )
    return outputs.reshape(*x.shape[:-1], outputs.shape[-1])
