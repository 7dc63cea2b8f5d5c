"""Each loss beside the same equations in NumPy."""

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.control.pixels.representation import Latents
from tests.control.batches import shaken

ROWS, SIZE, GAMMA, KEY = 12, 3, 0.9, jax.random.key(0)
LINEAR, DISTANCE = jaxrl.MLP(hidden_sizes=()), jaxrl.PAMD(hidden_sizes=(8,), anisotropy_weight=0.5)
SHARED = {"reward_scale": 2, "metric_weight": 0.3}
MODELS = {**SHARED, "model": LINEAR, "model_weight": 0.7, "model_weight_decay": 0.01}
PLUG_INS = {
    "dbc": jaxrl.DBC(**MODELS),
    "dbc_probabilistic": jaxrl.DBC(**MODELS, probabilistic=True),
    "dbc_pamd": jaxrl.DBC(**MODELS, distance=DISTANCE),
    "simsr": jaxrl.SimSR(**MODELS, num_models=3),
    "simsr_pamd": jaxrl.SimSR(**MODELS, num_models=3, distance=DISTANCE),
    "mico": jaxrl.MICo(**SHARED),
    "mico_pamd": jaxrl.MICo(**SHARED, distance=DISTANCE),
}
BATCH = shaken(
    Latents(
        **dict.fromkeys(("now", "next", "slow_now", "slow_next"), np.zeros((ROWS, SIZE))),
        action=np.zeros((ROWS, 2)),
        reward=np.zeros(ROWS),
    ),
    seed=0,
    scale=1,
)


def weights_of(plug_in):
    shapes = jax.eval_shape(lambda: plug_in.init(KEY, SIZE, 2))
    return shaken(jax.tree.map(lambda x: np.zeros(x.shape), shapes), seed=1)


def moves(tree):
    return any(np.any(x) for x in jax.tree.leaves(tree))


def h(x):
    return np.where(abs(x) < 1, x**2 / 2, abs(x) - 0.5)


def linear(params, *inputs):
    return np.hstack(inputs) @ params["output"]["kernel"] + params["output"]["bias"][..., None, :]


def likelihood(mean, std):
    return (((mean - BATCH.next) / std) ** 2 / 2 + np.log(std)).mean()


def pamd(params):
    apply, anisotropy = jax.jit(DISTANCE.apply), jax.jit(DISTANCE.anisotropy)
    return lambda *x: apply(params["distance"], *x), lambda *x: anisotropy(params["distance"], *x)


def dbc_terms(plug_in, params):
    z, r, j = BATCH.now, 2 * BATCH.reward, np.asarray(jax.random.permutation(KEY, ROWS))
    outputs = linear(params["dynamics"], z, BATCH.action)
    m, std, future = outputs[:, :SIZE], 1, h(outputs - outputs[j])
    if plug_in.probabilistic:
        std = 1e-4 + (10 - 1e-4) / (1 + np.exp(-outputs[:, SIZE:]))
        future = np.sqrt((m - m[j]) ** 2 + (std - std[j]) ** 2)
    metric = ((h(z - z[j]) - h(r - r[j])[:, None] - GAMMA * future) ** 2).mean()
    if plug_in.distance:
        d, bonus = pamd(params)
        metric = ((d(z, z[j]) - h(r - r[j]) - GAMMA * d(m, m[j])) ** 2).mean() - bonus(z, z[j]) / 2
    reward = ((linear(params["reward"], m)[:, 0] - r) ** 2).mean()
    return {"metric": metric, "dynamics": likelihood(m, std), "reward": reward}


def simsr_terms(plug_in, params):
    def predict(z):
        outputs = linear(params["dynamics"], z, BATCH.action)
        return outputs[..., :SIZE], 1e-4 * 1e5 ** ((np.tanh(outputs[..., SIZE:]) + 1) / 2)

    (sample_key, pair_key), z, r = jax.random.split(KEY), BATCH.now, 2 * BATCH.reward
    member_key, noise_key = jax.random.split(sample_key)
    mean, std = (x[jax.random.randint(member_key, (), 0, 3)] for x in predict(BATCH.slow_now))
    n = mean + std * np.asarray(jax.random.normal(noise_key, z.shape))
    pairs = [(i, k) for i in range(ROWS) for k in range(ROWS)]
    metric = np.mean(
        [h(1 - z[i] @ z[k] - abs(r[i] - r[k]) - GAMMA * (1 - n[i] @ n[k])) for i, k in pairs]
    )
    if plug_in.distance:
        (d, bonus), j = pamd(params), np.asarray(jax.random.permutation(pair_key, ROWS))
        metric = h(d(z, z[j]) - abs(r - r[j]) - GAMMA * d(n, n[j])).mean() - bonus(z, z[j]) / 2
    return {"metric": metric, "dynamics": likelihood(*predict(z))}


def mico_terms(plug_in, params):
    def u(x, y):
        x, y = np.float64(x), np.float64(y)
        lengths = np.linalg.norm(x, axis=1), np.linalg.norm(y, axis=1)
        cosine = ((x * y).sum(axis=1) / lengths[0] / lengths[1]).clip(-1 + 1e-6, 1 - 1e-6)
        return (lengths[0] ** 2 + lengths[1] ** 2) / 2 + 0.1 * np.arctan2(
            (1 - cosine**2) ** 0.5, cosine
        )

    d, bonus = pamd(params) if plug_in.distance else (u, lambda x, y: 0)
    r, j = 2 * BATCH.reward, np.asarray(jax.random.permutation(KEY, ROWS))
    pair, target = (BATCH.now, BATCH.slow_now[j]), d(BATCH.slow_next, BATCH.slow_next[j])
    return {"metric": h(d(*pair) - abs(r - r[j]) - GAMMA * target).mean() - bonus(*pair) / 2}


@pytest.mark.parametrize("name", PLUG_INS)
def test_the_loss_is_the_papers_and_its_target_has_no_gradient(name):
    plug_in = PLUG_INS[name]
    params = weights_of(plug_in)

    def metric(params, batch):
        total, terms = plug_in.loss(KEY, params, batch, GAMMA)
        return terms["metric"], (total, terms)

    measure = jax.jit(jax.grad(metric, (0, 1), has_aux=True))
    (by_weights, by_batch), (total, terms) = measure(params, BATCH)
    expected = {"dbc": dbc_terms, "simsr": simsr_terms, "mico": mico_terms}[plug_in.name](
        plug_in, params
    )
    terms, expected = jax.tree.map(float, (terms, expected))
    assert terms == pytest.approx(expected, rel=1e-4)
    models = {name: x for name, x in params.items() if name != "distance"}
    decay = 0.005 * sum(np.square(x).sum() for x in jax.tree.leaves(models))
    others = sum(expected.values()) - expected["metric"] + decay
    assert total == pytest.approx(0.3 * expected["metric"] + 0.7 * others, rel=1e-4)

    assert moves(by_batch.now) and moves(by_weights["distance"]) == bool(plug_in.distance)
    assert not moves([by_weights[name] for name in models])
    assert not moves([by_batch.reward, by_batch.action, by_batch.next, by_batch.slow_next])

    # Equal latents make every gap 0 and every cosine 1, where roots and angles have no slope.
    same = BATCH.replace(**dict.fromkeys(("now", "slow_now", "slow_next"), np.ones_like(BATCH.now)))
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(measure(params, same)))


@pytest.mark.parametrize("name", ["dbc_pamd", "simsr_pamd"])
def test_gradients_reach_the_models_and_not_the_metric_network_through_the_target(name):
    plug_in = PLUG_INS[name].replace(distance=DISTANCE.replace(anisotropy_weight=0))
    collapsed, params = BATCH.replace(now=np.ones_like(BATCH.now)), weights_of(plug_in)
    slopes = jax.jit(jax.jacrev(lambda *x: plug_in.loss(KEY, *x, GAMMA)[1], (0, 1)))(
        params, collapsed
    )
    # With equal latents the fitted side has no slope, so any would be the target's.
    assert not moves(slopes.pop("metric")[0]["distance"])
    for by_weights, by_batch in slopes.values():
        assert moves(by_weights["dynamics"]) and moves(by_batch.now) and not moves(by_batch.next)


def test_a_gaussian_model_refuses_a_learned_distance():
    with pytest.raises(jaxrl.ConfigError, match="presumes the Euclidean distance"):
        jaxrl.DBC(probabilistic=True, distance=DISTANCE)
