"""PAMD's residual diagnostic: can a distance fit the bisimulation target without its encoder?"""

import dataclasses
import functools
import math
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxrl import envs
from jaxrl.control import PAMD, MLPDistance
from jaxrl.control.pixels.distances import Distance
from jaxrl.control.pixels.encoder import Encoder, Projection
from jaxrl.core import Config, Record, describe
from jaxrl.core.random_streams import fast_keys
from jaxrl.envs.pixels.environment import PixelEnv
from jaxrl.nn.convolutions import ConvNet, as_channels
from jaxrl.runner.compile.xla_options import compiled, compiler_options

_LEARNING_RATE, _POLYAK_RATE = 1e-3, 0.005
_EPISODE_LENGTH = 10
_POINTS = 20


class Diagnostic(Config):
    """Its sizes."""

    pixels: envs.Pixels
    gamma: float
    encoder: ConvNet
    latent_size: int
    transitions: int
    batch_size: int
    updates: int
    num_seeds: int


class _Films(Record):
    """Episodes of random actions, with the axes [episode, time]."""

    frames: jax.Array
    reward: jax.Array
    """Of the step that led to the frames."""
    angle: jax.Array
    """Its sine and cosine."""
    distractor: jax.Array


def measure(sizes: Diagnostic, physics: str) -> dict[str, Any]:
    """Every distance with a frozen and with a trained encoder, on one buffer."""
    buffer, held_out = _buffers(sizes, _pendulum(sizes.pixels, physics))
    rows = []
    for label, distance in distances(sizes.latent_size).items():
        print(f"Diagnostic: {label}", file=sys.stderr)
        fit = jax.jit(functools.partial(_fit, sizes, distance))
        run = compiled(fit.lower(buffer, 0, 0.0), compiler_options(runs_once=False))
        # With nothing to train, the fixed norm needs no frozen row.
        for is_trained in (False, True)[label == "Fixed norm" :]:
            fits = (run(buffer, seed, float(is_trained)) for seed in range(sizes.num_seeds))
            seeds = [
                {name: np.asarray(x).tolist() for name, x in curves.items()}
                | _probes(encoder, buffer, held_out)
                for encoder, curves in fits
            ]
            rows.append({"distance": label, "is_trained": is_trained, "seeds": seeds})
    steps = [sizes.updates // _POINTS * (point + 1) for point in range(_POINTS)]
    return {"sizes": describe(sizes), "updates": steps, "rows": rows}


def distances(latent_size: int) -> dict[str, Distance]:
    """PAMD, a free network with as nearly as many weights as two equal layers allow, and I/p."""
    shapes = jax.eval_shape(lambda: PAMD().init(jax.random.key(0), latent_size))
    weights, linear = sum(x.size for x in jax.tree.leaves(shapes)), 2 * latent_size + 3
    width = round((math.sqrt(linear**2 + 4 * (weights - 1)) - linear) / 2)
    free = MLPDistance(hidden_sizes=(width, width))
    return {"PAMD": PAMD(), "Free MLP": free, "Fixed norm": PAMD(structure="fixed")}


def probe_score(latents: Any, targets: Any, new_latents: Any, new_targets: Any) -> float:
    """The R² on new data of a least-squares map from latents to targets, with an intercept."""
    known, new = (
        np.pad(np.float64(x), [(0, 0), (0, 1)], constant_values=1) for x in (latents, new_latents)
    )
    weights = np.linalg.lstsq(known, np.float64(targets), rcond=1e-6)[0]
    return float(1 - np.square(new @ weights - new_targets).mean() / np.var(new_targets, 0).mean())


def _pendulum(pixels: envs.Pixels, physics: str) -> Any:
    """The task's own reward is nearly always 0, which would leave no distances to fit."""

    def start(key: jax.Array, model: Any) -> dict[str, jax.Array]:
        angle, speed = jax.random.uniform(key, (2, 1), minval=-1)
        return {"qpos": jnp.pi * angle, "qvel": 4 * speed}

    original: Any = envs.make("PendulumSwingup", physics=physics)
    task = dataclasses.replace(
        original.task,
        name="PendulumHeight",
        start=start,
        reward=lambda before, action, after: (1 + jnp.cos(after.qpos[0])) / 2,
    )
    return envs.make(task, physics=physics, pixels=pixels)


def _buffers(sizes: Diagnostic, env: PixelEnv) -> tuple[_Films, _Films]:
    """The episodes to fit, and a fifth as many to hold out."""
    count = sizes.transitions // _EPISODE_LENGTH
    films = _film(env, count + count // 5)
    return jax.tree.map(lambda x: x[:count], films), jax.tree.map(lambda x: x[count:], films)


def _film(env: PixelEnv, episodes: int) -> _Films:
    def step(state: Any, key: jax.Array) -> tuple[Any, _Films]:
        state, outcome = env.step(key, state, jax.random.uniform(key, (1,), minval=-1))
        angle = state.simulation.fields["qpos"][0]
        return state, _Films(
            frames=outcome.observation,
            reward=outcome.reward,
            angle=jnp.array([jnp.sin(angle), jnp.cos(angle)]),
            distractor=state.discs.positions[0],
        )

    def episode(key: jax.Array) -> _Films:
        keys = jax.random.split(key, _EPISODE_LENGTH + 2)
        return jax.lax.scan(step, env.reset(keys[0])[0], keys[1:])[1]

    films: _Films = jax.jit(jax.vmap(episode))(jax.random.split(jax.random.key(0), episodes))
    return films


def _images(frames: jax.Array) -> jax.Array:
    return jax.vmap(as_channels)(frames) / 255


def _fit(
    sizes: Diagnostic, distance: Distance, buffer: _Films, seed: Any, encoder_share: Any
) -> tuple[Encoder, dict[str, jax.Array]]:
    """Minimises (d(z, y) - sg[h(r - s) + γ d̄(z', y')])². A share of 0 freezes the encoder."""
    encoder_key, distance_key, batch_key = fast_keys(jax.random.key(seed), (3,))
    image = _images(buffer.frames[0])[0]
    encoder = Encoder.create(encoder_key, sizes.encoder, Projection(size=sizes.latent_size), image)
    params = {"encoder": encoder.params, "distance": distance.init(distance_key, sizes.latent_size)}
    rates = {"encoder": encoder_share * _LEARNING_RATE, "distance": _LEARNING_RATE}
    adam = optax.flatten(optax.scale_by_adam())

    def loss(params: Any, slow: Any, rows: jax.Array) -> tuple[jax.Array, Any]:
        episode, time = jnp.divmod(rows, _EPISODE_LENGTH)
        encode = encoder.replace(params=params["encoder"])
        z, after = (encode(_images(buffer.frames[episode, time + lag])) for lag in (0, 1))
        reward = buffer.reward[episode, time + 1]
        # The rows are drawn independently, so a row's neighbour is a random partner.
        other = functools.partial(jnp.roll, shift=1, axis=0)
        future = distance.apply(slow, after, other(after))
        target = jax.lax.stop_gradient(
            optax.huber_loss(reward - other(reward)) + sizes.gamma * future
        )
        now = distance.apply(params["distance"], z, other(z))
        return jnp.square(now - target).mean(), {"distance": now.mean(), "variance": target.var()}

    def update(carry: Any, rows: jax.Array) -> tuple[Any, Any]:
        params, slow, state = carry
        (residual, logs), gradients = jax.value_and_grad(loss, has_aux=True)(params, slow, rows)
        steps, state = adam.update(gradients, state)
        params = {x: optax.tree.add_scale(params[x], -rates[x], steps[x]) for x in params}
        slow = optax.incremental_update(params["distance"], slow, _POLYAK_RATE)
        return (params, slow, state), {"residual": residual, **logs}

    rows = jax.random.randint(batch_key, (sizes.updates, sizes.batch_size), 0, sizes.transitions)
    start = params, params["distance"], adam.init(params)
    (params, _, _), logs = jax.lax.scan(update, start, rows)
    curves = {name: x.reshape(_POINTS, -1).mean(axis=1) for name, x in logs.items()}
    return encoder.replace(params=params["encoder"]), curves


@jax.jit
def _latents(encoder: Encoder, frames: jax.Array) -> jax.Array:
    return jax.lax.collapse(jax.lax.map(lambda x: encoder(_images(x)), frames), 0, 2)


def _probes(encoder: Encoder, buffer: _Films, held_out: _Films) -> dict[str, float]:
    known, new = (_latents(encoder, films.frames) for films in (buffer, held_out))
    return {
        f"{name}_r2": probe_score(
            known, getattr(buffer, name).reshape(-1, 2), new, getattr(held_out, name).reshape(-1, 2)
        )
        for name in ("angle", "distractor")
    }
