"""The two implementations in plain JAX, against references and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.kernels import delta_rule, preconditioned_delta_rule
from jaxrl.kernels.delta import chunk, chunkwise, cpu, lanes, passes, recurrent
from jaxrl.kernels.delta.xla import Xla
from tests.kernels.cases import (
    GOLDEN,
    PER_TOKEN,
    assert_close,
    assert_matches_golden,
    assert_resets_like_separate_sequences,
    draw,
    relative_error,
    run,
    tokens,
    with_gradients,
)

RECURRENT = {"implementation": "recurrent"}
BOTH = pytest.mark.parametrize("implementation", ["recurrent", "xla"])


@pytest.mark.parametrize(
    "options",
    [
        RECURRENT,
        pytest.param({"chunk_size": 16}, marks=pytest.mark.slow(optimized=False)),
        {"chunk_size": 64},
    ],
    ids=str,
)
@pytest.mark.parametrize("case", GOLDEN)
def test_values_and_gradients_are_flas(case, options):
    assert_matches_golden(case, **options)


@pytest.mark.parametrize(
    "case",
    [
        x if x in ("pgdn_gva", "pkda_strong") else pytest.param(x, marks=pytest.mark.slow)
        for x in GOLDEN
    ],
)
def test_small_heads_in_lanes_have_flas_values_and_gradients(case, monkeypatch):
    monkeypatch.setattr(cpu, "run", lambda inputs, _: lanes.run(inputs))
    assert_matches_golden(case)


@pytest.mark.parametrize(
    "case",
    [x if x == "pgdn_gva" else pytest.param(x, marks=pytest.mark.slow) for x in GOLDEN],
)
def test_the_xla_form_of_accelerators_has_flas_values_and_gradients(case, monkeypatch):
    backend = Xla(half_precision=False)
    monkeypatch.setattr(cpu, "run", lambda inputs, _: chunkwise.run(inputs, backend, 16))
    assert_matches_golden(case)


@pytest.mark.parametrize("rule", ["pgdn", pytest.param("pkda", marks=pytest.mark.slow)])
def test_segments_in_lanes_are_separate_sequences(rule, monkeypatch):
    monkeypatch.setattr(cpu, "run", lambda inputs, _: lanes.run(inputs))
    assert_resets_like_separate_sequences(rule)


def test_many_small_heads_over_several_spans_agree_with_the_recurrence():
    inputs = draw("pkda", T=301, HV=4, K=4, V=3)
    inputs["g"][:, 5] = inputs["g_atk"][:, 9] = -np.inf
    inputs["k"][:, 290:] = 0
    ids = (np.random.default_rng(0).uniform(size=(2, 301)) < 0.03).cumsum(1)
    assert_close(
        with_gradients(inputs, segment_ids=ids),
        with_gradients(inputs, segment_ids=ids, **RECURRENT),
        1e-5,
    )


@BOTH
def test_one_token_by_hand(implementation):
    key, half = np.reshape([0.6, 0.8], (1, 1, 1, 2)), np.full((1, 1, 1), 0.5)
    o, (state, curvature) = preconditioned_delta_rule(
        *(key, key, np.ones((1, 1, 1, 1)), half),
        g_atk=-half,
        beta_atk=half,
        scale=1,
        implementation=implementation,
    )
    np.testing.assert_allclose(curvature.ravel(), [0.18, 0.32], atol=1e-5)
    np.testing.assert_allclose(state.ravel() / (0.5 * key.ravel()), [1.27664, 1.21702], atol=2e-5)
    assert o.item() == pytest.approx(0.61924, abs=1e-5)


def test_with_x_at_one_the_rule_is_plain_and_the_preconditioner_has_no_gradient():
    inputs = draw("pgdn")
    plain = {name: inputs[name] for name in ("q", "k", "v", "beta", "g", "S0")}
    expected = run(plain)
    weights = {"w_o": expected["o"], "w_S": expected["S"], "w_A": np.zeros_like(inputs["A0"])}
    found = with_gradients(inputs, weights, x=1)
    assert_close(expected, found, 1e-6)
    for name in ("g_atk", "beta_atk", "log_atk_scale"):
        assert not found[f"d_{name}"].any()
    assert relative_error(run(inputs)["o"], expected["o"]) > 0.05


def test_a_decay_that_all_channels_share_makes_pkda_pgdn():
    inputs = draw("pgdn")
    by_channel = inputs | {"g": inputs["g"][..., None].repeat(8, -1)}
    assert_close(run(by_channel), run(inputs), 1e-5)


def test_exact_preconditioning_gives_the_ridge_solution_at_every_token():
    rng, ridge = np.random.default_rng(0), 0.3
    q, k, v = rng.normal(size=(3, 32, 5))
    grams = ridge * np.eye(5) + np.einsum("ti,tj->tij", k, k).cumsum(0)
    fits = np.linalg.solve(grams, np.einsum("ti,tj->tij", k, v).cumsum(0))
    w = np.linalg.solve(grams, k[..., None])[..., 0]
    with jax.enable_x64():
        zeros, ops = jnp.zeros((32, 1)), Xla(half_precision=False)
        whole = chunk.Chunk(
            q=q, k=k, w=w, beta=zeros + 1, decay=chunk.Decay(log=zeros, resets=zeros)
        )
        tiles = jax.tree.map(lambda x: x[None, None], (whole, v))
        o, state = jax.jit(passes.run_chunks, static_argnums=0)(ops, *tiles, jnp.zeros((1, 5, 5)))
        one = np.ones((1, 1, 1))
        by_token = jax.lax.scan(
            lambda s, x: recurrent._write_and_read(s, (*x, one, one)),
            jnp.zeros((1, 1, 5, 5)),
            tuple(x[:, None, None] for x in (q, k, w, v)),
        )[1]
    np.testing.assert_allclose(state[0], fits[-1], atol=1e-12)
    for found in (o[0, 0], np.asarray(by_token)[:, 0, 0]):
        np.testing.assert_allclose(found, np.einsum("tkv,tk->tv", fits, q), atol=1e-12)


@pytest.mark.parametrize("cut", [0, 1, 16, 21])
def test_carrying_both_states_across_a_cut_equals_one_pass(cut):
    inputs = draw("pgdn")
    whole, first = run(inputs), run(tokens(inputs, slice(cut)))
    rest = tokens(inputs, slice(cut, None)) | {"S0": first["S"], "A0": first["A"]}
    second = run(rest)
    assert_close(second | {"o": np.concatenate([first["o"], second["o"]], 1)}, whole, 1e-5)
    assert relative_error(run(rest | {"A0": None})["o"], second["o"]) > 0.01


@pytest.mark.parametrize("rule", ["pgdn", "pkda"])
def test_later_tokens_change_no_output(rule):
    inputs, other = draw(rule), draw(rule, seed=1)
    changed = inputs | {
        name: np.concatenate([inputs[name][:, :21], other[name][:, 21:]], 1) for name in PER_TOKEN
    }
    before, after = run(inputs)["o"], run(changed)["o"]
    np.testing.assert_allclose(after[:, :21], before[:, :21], rtol=0, atol=1e-6)
    assert relative_error(after[:, 21], before[:, 21]) > 0.1


@BOTH
@pytest.mark.parametrize("rule", ["pgdn", "pkda"])
def test_segments_are_separate_sequences(rule, implementation):
    assert_resets_like_separate_sequences(rule, implementation=implementation, chunk_size=16)


@pytest.mark.slow(optimized=False)
@pytest.mark.parametrize("seed", range(4))
def test_random_shapes_agree_with_the_recurrence(seed):
    rng = np.random.default_rng(seed)
    B, H, group = rng.integers(1, 4, 3)
    T, K, V = rng.integers(2, 150), *rng.integers(2, 20, 2)
    rule = ("dn", "kda", "pgdn", "pkda")[seed]
    inputs = draw(rule, seed, B=B, T=T, H=H, HV=H * group, K=K, V=V)
    ids = (rng.uniform(size=(B, T)) < 0.05).cumsum(1)
    assert_close(
        with_gradients(inputs, segment_ids=ids, chunk_size=16 << (3 - seed)),
        with_gradients(inputs, segment_ids=ids, **RECURRENT),
    )


@pytest.mark.parametrize("rule", ["pgdn", "pkda"])
def test_zero_keys_and_infinite_decays_have_the_recurrences_gradients(rule):
    inputs = draw(rule)
    inputs["k"][:, 30:] = inputs["q"][:, 33:] = 0
    inputs["g"][:, 5] = inputs["g_atk"][:, 9] = -np.inf
    inputs["g"][:, 18] = -1e30
    assert_close(with_gradients(inputs), with_gradients(inputs, **RECURRENT))


def test_one_key_repeated_at_the_largest_step_stays_accurate():
    inputs = draw("dn", T=128)
    inputs["k"][:], inputs["beta"][:] = inputs["k"][:, :1], 1.9
    assert_close(with_gradients(inputs, chunk_size=64), with_gradients(inputs, **RECURRENT))


@BOTH
def test_bfloat16_keeps_the_states_and_weak_decays_in_float32(implementation):
    inputs = draw("pgdn", T=200, dtype=jnp.bfloat16)
    weak = np.full_like(inputs["g"], -0.001)
    inputs |= {"g": weak, "g_atk": weak, "beta": 0 * weak, "beta_atk": 0 * weak}
    found = run(inputs, implementation=implementation)
    assert [found[name].dtype for name in "oSA"] == [jnp.bfloat16, jnp.float32, jnp.float32]
    left = np.exp(200 * float(weak[0, 0, 0]))
    for name in "SA":
        assert relative_error(found[name], left * inputs[f"{name}0"].astype(float)) < 1e-4


def test_float64_is_kept():
    with jax.enable_x64():
        inputs = draw("pkda", dtype=float)
        assert_close(run(inputs), run(inputs, **RECURRENT), 1e-13)


def test_keys_can_be_left_as_they_are():
    k, one = np.reshape([0.3, 0.4], (1, 1, 1, 2)), np.ones((1, 1, 1))
    o, _ = delta_rule(k, k, one[None], one, scale=2, use_qk_l2norm_in_kernel=False)
    assert o.item() == pytest.approx(0.5)


def test_vmap_matches_a_loop():
    inputs, values = draw("pgdn"), np.stack([draw("pgdn", seed)["v"] for seed in (1, 2)])
    found = jax.vmap(lambda v: with_gradients(inputs | {"v": v}))(values)
    assert_close(
        {name: x[1] for name, x in found.items()}, with_gradients(inputs | {"v": values[1]})
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": np.ones((2, 37, 8))}, r"q must be \[B, T, H, K\].* but is \[2, 37, 8\]"),
        ({"k": np.ones((2, 2, 37, 8))}, r"k must be \[B, T, H, K\] = \[2, 37, 2, 8\]"),
        ({"v": np.ones((2, 36, 2, 6))}, r"v must be \[B, T, HV, V\] = \[2, 37, 2, 6\]"),
        ({"v": np.ones((2, 37, 3, 6))}, "3 heads, which must be a multiple of the 2"),
        ({"v": np.ones((2, 37, 2, 6), int)}, "v must hold floats"),
        ({"beta": 0.5}, r"beta must be \[B, T, HV\]"),
        ({"beta": None}, "beta must be an array"),
        ({"g": np.ones((2, 37, 2, 6))}, r"or \[B, T, HV, K\] = \[2, 37, 2, 8\]"),
        ({"g_atk": np.ones((2, 37, 2, 8))}, r"g_atk must be \[B, T, H\]"),
        ({"log_atk_scale": -0.2}, r"log_atk_scale must be \[H\]"),
        ({"initial_state": np.ones((2, 2, 8, 6))}, r"must be the pair \(S, A\)"),
        ({"initial_state": (np.ones((2, 2, 6, 8)), None)}, r"\[B, HV, K, V\] = \[2, 2, 8, 6\]"),
        ({"initial_state": (None, np.ones((2, 8)))}, r"A must be \[B, H, K\]"),
        ({"segment_ids": np.ones((2, 37), bool)}, "cumsum"),
        ({"segment_ids": np.ones(37, int)}, r"segment_ids must be \[B, T\]"),
        ({"x": 0.5}, "x=0.5 must be a finite number at least 1"),
        ({"eps": 0}, "eps=0"),
        ({"scale": np.nan}, "scale=nan"),
        ({"chunk_size": 48}, r"chunk_size=48 must be one of \(16"),
        ({"implementation": "pallas"}, "Did you mean pallas_"),
        ({"interpret": True}, "interpret needs"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    inputs = {name: x for name, x in draw("pgdn").items() if name in PER_TOKEN}
    with pytest.raises(jaxrl.ConfigError, match=message):
        preconditioned_delta_rule(**inputs | changes)


def test_a_plain_rule_refuses_a_pair_of_states():
    inputs = draw("dn")
    with pytest.raises(jaxrl.ConfigError, match="only preconditioned rules have an A"):
        run(inputs | {"S0": (inputs["S0"], None)})
