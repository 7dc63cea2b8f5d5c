import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

import jaxrl
from jaxrl.kernels import DeltaBlock, DeltaLayer
from tests.helpers import assert_trees_close
from tests.kernels.cases import RULES, relative_error

INPUTS = np.random.default_rng(0).normal(size=(2, 20, 12)).astype(np.float32)
layer = functools.partial(
    DeltaLayer,
    num_heads=2,
    key_size=4,
    value_size=3,
    num_value_heads=4,
    kernel_init=nn.initializers.lecun_normal(),
)


def weights(module):
    """Drawn in NumPy, so that none is at a value that hides it."""
    rng, shapes = np.random.default_rng(1), jax.eval_shape(module.init, jax.random.key(0), INPUTS)
    return jax.tree.map(lambda x: rng.normal(0, 0.4, x.shape).astype(np.float32), shapes)


def silu(x):
    return x * expit(x)


def rms_norm(x, scale):
    return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-5) * scale


def by_hand(p, h, rule, largest_beta=1):
    """One sequence through the layer above, in float64 loops."""

    def linear(name, x=h):
        return x @ p[name]["kernel"].astype(float) + p[name].get("bias", 0)

    def decay(name, logits):
        steps = np.logaddexp(0, logits + p[f"{name}_bias"]).reshape(
            20, len(p[f"{name}_log_rate"]), -1
        )
        return np.exp(-np.exp(p[f"{name}_log_rate"])[:, None] * steps)

    padded = np.pad(linear("qkv"), ((3, 0), (0, 0)))
    mixed = silu(np.array([(padded[t : t + 4] * p["convolution"]).sum(0) for t in range(20)]))
    q, k = (mixed[:, at : at + 8].reshape(20, 2, 4) for at in (0, 8))
    q, k = (x / np.sqrt((x**2).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    v, beta = mixed[:, 16:].reshape(20, 4, 3), largest_beta * expit(linear("beta"))
    kept, w, curvature = np.ones((20, 4, 1)), k.copy(), 0
    if "kda" in rule:
        kept, gate = (
            decay("g", linear("g_up", linear("g_down"))),
            expit(linear("gate_up", linear("gate_down"))),
        )
    else:
        kept, gate = decay("g", linear("g")) if "gdn" in rule else kept, silu(linear("gate"))
    for t in range(20 if rule.startswith("p") else 0):
        curvature *= decay("g_atk", linear("g_atk"))[t]
        curvature = curvature + expit(linear("beta_atk"))[t, :, None] * k[t] ** 2
        r = np.log(curvature + 1e-6) - p["log_atk_scale"][:, None]
        w[t] *= 1.5 ** (-r / (1 + abs(r)))
    o = np.zeros((20, 4, 3))
    for head in range(4):
        state = np.zeros((4, 3))
        for t in range(20):
            state *= kept[t, head, :, None]
            state += beta[t, head] * np.outer(w[t, head // 2], v[t, head] - k[t, head // 2] @ state)
            o[t, head] = q[t, head // 2] @ state / 2
    return linear("output", rms_norm(o, p["norm"]["scale"]).reshape(20, 12) * gate)


@pytest.mark.parametrize("rule", RULES)
def test_a_layer_follows_its_equations(rule):
    module = layer(rule=rule, allow_neg_eigval=rule == "gdn")
    variables = weights(module)
    expected = by_hand(variables["params"], INPUTS[1], rule, 2 if rule == "gdn" else 1)
    assert relative_error(jax.jit(module.apply)(variables, INPUTS)[0][1], expected) < 1e-5


def test_a_block_adds_the_mixer_and_then_a_swiglu():
    block = DeltaBlock(layer())
    variables = weights(block)
    p, x = variables["params"], INPUTS[0]
    x = x + by_hand(p["mixer"], rms_norm(x, p["mixer_norm"]["scale"]), "pgdn")
    h = rms_norm(x, p["mlp_norm"]["scale"])
    x = x + (silu(h @ p["gate"]["kernel"]) * (h @ p["up"]["kernel"])) @ p["down"]["kernel"]
    assert p["up"]["kernel"].shape == (12, 48)
    assert relative_error(jax.jit(block.apply)(variables, INPUTS)[0][0], x) < 1e-5


def test_a_blocks_hidden_ratio_can_be_a_fraction():
    assert weights(DeltaBlock(layer(), 2.4))["params"]["up"]["kernel"].shape == (12, 29)


@pytest.mark.parametrize("module", [DeltaBlock(layer(rule="pkda")), layer(rule="dn", conv_size=1)])
def test_decoding_from_a_prefix_matches_one_pass(module):
    apply = functools.partial(jax.jit(module.apply), weights(module))
    (expected, last), (_, cache) = apply(INPUTS), apply(INPUTS[:, :2])
    for t in range(2, 20):
        output, cache = apply(INPUTS[:, t : t + 1], cache)
        np.testing.assert_allclose(output[:, 0], expected[:, t], atol=5e-5)
    assert_trees_close(cache, last, atol=1e-5)


def test_a_new_segment_forgets_both_states_and_the_convolutions_window():
    module = layer()
    apply = functools.partial(jax.jit(module.apply), weights(module))
    stale = apply(INPUTS[::-1])[1]
    found, cache = apply(INPUTS, stale, segment_ids=np.tile(np.arange(20) // 18, (2, 1)))
    alone, expected = apply(INPUTS[:, 18:])
    np.testing.assert_allclose(found[:, 18:], alone, atol=1e-5)
    np.testing.assert_allclose(found[:, :18], apply(INPUTS, stale)[0][:, :18], atol=1e-5)
    assert_trees_close(cache, expected, atol=1e-5)


def test_the_first_gates_and_bfloat16():
    module = DeltaLayer(num_heads=64, key_size=2, dtype=jnp.bfloat16)
    (outputs, cache), variables = jax.jit(module.init_with_output)(jax.random.key(0), INPUTS)
    p = variables["params"]
    assert outputs.dtype == jnp.bfloat16
    assert {x.dtype for x in jax.tree.leaves((cache, p))} == {np.dtype("float32")}
    np.testing.assert_allclose(p["log_atk_scale"], -0.2)
    rates, steps = np.exp(p["g_log_rate"]), np.log10(np.logaddexp(0, p["g_bias"]))
    assert 0 < rates.min() < 1 and 15 < rates.max() < 16
    assert -3 < steps.min() < -2.8 and -1.2 < steps.max() < -1
    assert np.std(p["qkv"]["kernel"]) == pytest.approx(0.02, rel=0.05)
    undecayed = {name for name, x in p.items() if getattr(x, "ndim", 2) == 1}
    assert undecayed == {"g_log_rate", "g_bias", "g_atk_log_rate", "g_atk_bias", "log_atk_scale"}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layer(allow_neg_eigval=True), "β times x must be at most 2"),
        (lambda: layer(x=2.5), "β times x must be at most 2"),
        (lambda: layer(rule="GDN"), "Did you mean gdn"),
        (lambda: layer(num_value_heads=3), "multiple of num_heads=2"),
        (lambda: layer(key_size=0), "key_size=0"),
        (lambda: layer().apply({}, INPUTS[0]), r"must be \[B, T, D\], but are \[20, 12\]"),
        (lambda: layer().apply({}, INPUTS, layer(rule="gdn").empty_cache(2)), "another layer"),
        (lambda: layer().apply({}, INPUTS, layer().empty_cache(3)), "another layer or batch"),
    ],
)
def test_bad_options_are_named(make, message):
    with pytest.raises(jaxrl.ConfigError, match=message):
        make()
