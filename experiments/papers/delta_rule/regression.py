"""Online regression: how well a state predicts each value from its key, before it is written."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.kernels import delta_rule, preconditioned_delta_rule

KEY_SIZE, VALUE_SIZE, LENGTH = 32, 8, 256
_LOG_DECAY_OF_A = float(np.log(0.98))
_SPREADS = {"uneven": 1 / np.arange(1, KEY_SIZE + 1), "isotropic": np.ones(KEY_SIZE)}
# The other step sizes of the plain rule show whether preconditioning is merely a larger step.
_RULES = (("dn", 1.0), ("pdn", 1.0), ("dn", 0.5), ("dn", 1.25), ("dn", 1.5))
_TOKENS_IN_A_POINT = 16


def measure(num_seeds: int) -> list[dict[str, Any]]:
    """Each seed's squared error along the sequence, for each kind of keys and each rule."""
    measured = []
    for keys, spread in _SPREADS.items():
        k, v = map(np.stack, zip(*(_draw(seed, spread) for seed in range(num_seeds)), strict=True))
        for rule, beta in _RULES:
            errors = np.asarray(squared_errors(k, v, beta, rule), float)
            points = errors.reshape(num_seeds, -1, _TOKENS_IN_A_POINT).mean(-1)
            measured.append({"keys": keys, "rule": rule, "beta": beta, "errors": points.tolist()})
    return measured


def late_errors(measured: dict[str, Any]) -> list[float]:
    """Each seed's mean over the second half of its sequence."""
    return [float(np.mean(curve[len(curve) // 2 :])) for curve in measured["errors"]]


def _draw(seed: int, spread: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    k = spread * rng.normal(size=(LENGTH, KEY_SIZE))
    k /= np.linalg.norm(k, axis=1, keepdims=True)
    return k, k @ rng.normal(size=(KEY_SIZE, VALUE_SIZE))


@jax.jit(static_argnames="rule")
def squared_errors(k: Any, v: Any, beta: Any, rule: str) -> jax.Array:
    """[seed, time], from keys and values of [seed, time, channel]."""
    ones = jnp.ones((*k.shape[:2], 1))
    # Each token asks for the next one's key, so its output predicts the next value.
    inputs = jnp.roll(k, -1, axis=1)[:, :, None], k[:, :, None], v[:, :, None], beta * ones
    if rule == "dn":
        o = delta_rule(*inputs, scale=1.0)[0]
    else:
        decay = _LOG_DECAY_OF_A * ones
        o = preconditioned_delta_rule(*inputs, g_atk=decay, beta_atk=ones, scale=1.0)[0]
    predicted = jnp.pad(o[:, :-1, 0], ((0, 0), (1, 0), (0, 0)))
    return jnp.square(predicted - v).mean(-1)
