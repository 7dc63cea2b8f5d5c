"""Attention beside a dense float64 reference. On a GPU or TPU, its own kernel really runs."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jaxrl.core import ConfigError, hardware
from jaxrl.kernels.attention import blockwise, cudnn, dense, splash
from jaxrl.kernels.attention.dispatch import attention, choose, working_bytes
from jaxrl.kernels.attention.mask import KeySpans
from jaxrl.kernels.attention.tiling import Tiling
from tests.helpers import run_python

PATTERNS = ("causal", "bidirectional", "cached", "sequences", "trees")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def _exact_products(monkeypatch):
    monkeypatch.delenv("JAXRL_ATTENTION", raising=False)
    with jax.default_matmul_precision("default" if hardware.platform() == "cpu" else "highest"):
        yield


def draw_forest(rng, length, branches):
    """Which nodes are each one's ancestors or itself, in depth-first order."""
    visible, path = np.zeros((length, length), bool), []
    for node in range(length):
        if rng.random() < 6 / length or node >= length - 3:
            path = path[: rng.integers(len(path) + 1) if branches else 0]
        path = [*path, node]
        visible[node, path] = True
    return visible


def draw_mask(rng, pattern, rows, length):
    """Spans, the same as a whole mask, and the queries whose results have a meaning."""
    if pattern in ("sequences", "trees"):
        visible = np.stack([draw_forest(rng, length, pattern == "trees") for _ in range(rows)])
        spans = KeySpans.of_trees(np.arange(length) + visible.sum(1), pattern == "trees")
        return spans, visible, np.ones((rows, length), bool)
    start, spare = rng.integers(1, length, 2) if pattern == "cached" else (0, 0)
    slots = np.arange(start + length + spare)
    filled = (rng.random((rows, len(slots))) < 0.9) & (slots < start + length)
    filled &= slots >= rng.integers(length, size=(rows, 1))
    filled[1:2] = False
    is_past = (slots <= start + np.arange(length)[:, None]) | (pattern == "bidirectional")
    spans = KeySpans.of_rows(filled, jnp.int32(start), length, pattern != "bidirectional")
    return spans, filled[:, None] & is_past, filled[:, start : start + length]


def reference(q, k, v, d_out, visible):
    """The output and the three gradients, with each key head repeated."""
    q, k, v, d_out = (np.asarray(x, np.float64) for x in (q, k, v, d_out))
    q, d_out = q.swapaxes(1, 2), d_out.swapaxes(1, 2)
    shape, scale = (*k.shape[:2], -1, *k.shape[2:]), q.shape[-1] ** -0.5
    k, v = (x.repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    weights = np.exp(scale * q @ k.swapaxes(2, 3)) * visible[:, None]
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    d_weights = d_out @ v.swapaxes(2, 3)
    d_scores = scale * weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True))
    dk, dv = d_scores.swapaxes(2, 3) @ q, weights.swapaxes(2, 3) @ d_out
    of_queries = (x.swapaxes(1, 2) for x in (weights @ v, d_scores @ k))
    return *of_queries, *(x.reshape(shape).sum(2) for x in (dk, dv))


def with_gradients(attend, q, k, v, d_out, spans):
    out, pull = jax.vjp(lambda *x: attend(*x, spans), q, k, v)
    return out, *pull(d_out)


def compare(attend, pattern, *, seed=0, rows=3, length=50, heads=(4, 2), width=8, dtype="float32"):
    rng = np.random.default_rng(seed)
    spans, visible, is_real = draw_mask(rng, pattern, rows, length)
    q, d_out = rng.normal(size=(2, rows, length, heads[0], width))
    k, v = rng.normal(size=(2, rows, heads[1], visible.shape[2], width))
    arrays = [jnp.asarray(x, dtype) for x in (2 * q, k, v, d_out * is_real[..., None, None])]
    found = jax.jit(functools.partial(with_gradients, attend))(*arrays, spans)
    assert all(x.dtype == dtype and np.isfinite(x).all() for x in found)
    expected, tolerance = reference(*arrays, visible), 1e-5 if dtype == "float32" else 2e-2
    for index, (x, y) in enumerate(zip(found, expected, strict=True)):
        where = is_real if index == 0 else ...
        error = np.abs(np.asarray(x, np.float64) - y)[where]
        assert error.max() <= tolerance * np.abs(y).max(), ("out", "q", "k", "v")[index]


def in_tiles(**sizes):
    def attend(q, k, v, spans):
        tiling = Tiling.choose(len(q), q.shape[1], k.shape[2], spans.pattern)
        return blockwise.in_tiles(q, k, v, spans, dataclasses.replace(tiling, **sizes))

    return attend


SMALL_TILES = in_tiles(rows=1, queries=8, keys=12)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_tiles_and_the_plain_formula_match_the_reference(pattern):
    compare(SMALL_TILES, pattern)
    compare(dense.attend, pattern)


@pytest.mark.parametrize("seed", [4, *map(slow, range(5, 25))])
def test_any_tiling_matches_the_reference(seed):
    rng = np.random.default_rng(seed)
    queries, keys, length, rows, key_heads, group = rng.integers(
        (2, 2, 40, 1, 1, 1), (16, 16, 120, 3, 4, 4)
    ).tolist()
    compare(
        in_tiles(rows=rows, queries=queries, keys=keys, platform=("gpu", "cpu")[seed % 2]),
        PATTERNS[seed % 5],
        seed=seed,
        rows=4,
        length=length,
        heads=(key_heads * group, key_heads),
        dtype="float32" if seed % 3 else "bfloat16",
    )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_what_this_device_chooses_matches_the_reference(pattern, dtype):
    compare(attention, pattern, length=1100, heads=(2, 1), width=128, dtype=dtype)


@pytest.mark.parametrize("transform", ["vmap", slow("scan")])
def test_rows_can_be_mapped_with_their_masks(transform):
    def attend(*inputs):
        one = jax.checkpoint(lambda x: SMALL_TILES(*jax.tree.map(lambda y: y[None], x))[0])
        return jax.vmap(one)(inputs) if transform == "vmap" else jax.lax.map(one, inputs)

    compare(attend, "cached")


def test_huge_scores_and_a_row_of_nan_leave_the_other_rows_right():
    q, v = jnp.ones((3, 20, 1, 4)), jnp.arange(20.0)[:, None] * jnp.ones((3, 1, 20, 4))
    k = v * jnp.array([jnp.nan, 1e4, -1e4])[:, None, None, None]
    out = SMALL_TILES(q, k, v, KeySpans.of_rows(jnp.ones((3, 20), bool), 0, 20, True))
    np.testing.assert_array_equal(out[1:, :, 0, 0], [np.arange(20), np.zeros(20)])


@pytest.mark.parametrize("pattern", PATTERNS[2:])
def test_only_tiles_in_which_something_is_visible_are_visited(pattern):
    spans, visible, _ = draw_mask(np.random.default_rng(0), pattern, 3, 64)
    tiling = Tiling.choose(*visible.shape, pattern)
    tiling = dataclasses.replace(tiling, rows=1, queries=8, keys=8)
    numbers, count = jax.jit(lambda x: tiling.schedule(*tiling.split_spans(x)))(spans)
    visible = np.pad(visible, ((0, 0), (0, 0), (0, -visible.shape[2] % 8)))
    needed = np.flatnonzero(visible.reshape(3, 8, 8, -1, 8).any((2, 4)))
    np.testing.assert_array_equal(np.asarray(numbers)[:count], needed)
    assert count <= tiling.most_tiles


def shapes(length, pattern="trees", dtype="float32", rows=1, heads=(4, 2), width=64):
    q = jax.ShapeDtypeStruct((rows, length, heads[0], width), dtype)
    k = jax.ShapeDtypeStruct((rows, heads[1], length, width), dtype)
    ends = jax.ShapeDtypeStruct((rows, length), jnp.int32)
    return q, k, k, q, KeySpans(first=ends, end=ends, pattern=pattern)


def test_a_policy_that_keeps_the_named_results_does_not_run_the_forward_pass_again():
    def loops(*names):
        policy = jax.checkpoint_policies.save_only_these_names(*names)
        attend = jax.checkpoint(SMALL_TILES, policy=policy)
        lowered = jax.jit(functools.partial(with_gradients, attend)).lower(*shapes(32))
        return lowered.as_text().count("stablehlo.while")

    assert (loops("attention"), loops()) == (2, 3)


@pytest.mark.parametrize("dtype", ["float32", slow("bfloat16")])
def test_memory_is_linear_in_the_length_and_within_the_bound(dtype):
    def temporary_bytes(length):
        lowered = jax.jit(functools.partial(with_gradients, attention)).lower(
            *shapes(length, dtype=dtype)
        )
        used = lowered.compile().memory_analysis().temp_size_in_bytes
        sizes = {"heads": 4, "key_heads": 2, "width": 64, "dtype": dtype}
        assert used <= working_bytes(1, length, length, **sizes, backward=True) <= 2 * used
        return used

    assert temporary_bytes(65536) <= 8.1 * temporary_bytes(8192)


@pytest.mark.parametrize("pattern", ["causal", "trees"])
def test_a_gpu_knows_the_length_of_its_loops(pattern):
    with hardware.targeting("gpu"):
        traced = jax.jit(functools.partial(with_gradients, attention)).trace(*shapes(4096, pattern))
    assert "while[" not in str(traced.jaxpr)
    assert re.findall(r"\blength=(\d+)\n", str(traced.jaxpr)) == ["10", "10"]


@pytest.mark.parametrize(
    ("platform", "call", "expected"),
    [
        ("cpu", (256, 256, 128, "bfloat16", "causal"), "dense"),
        ("cpu", (1, 100_000, 128, "bfloat16", "cached"), "dense"),
        ("cpu", (2048, 2048, 128, "bfloat16", "causal"), "xla"),
        ("gpu", (2048, 2048, 128, "bfloat16", "causal"), "cudnn"),
        ("gpu", (2048, 2048, 128, "float32", "causal"), "xla"),
        ("gpu", (2048, 2048, 128, "bfloat16", "sequences"), "xla"),
        ("tpu", (2048, 2048, 128, "bfloat16", "sequences"), "splash"),
        ("tpu", (2048, 2048, 128, "bfloat16", "trees"), "xla"),
        ("tpu", (2048, 4096, 128, "bfloat16", "bidirectional"), "xla"),
        ("tpu", (2048, 2048, 80, "bfloat16", "causal"), "xla"),
    ],
)
def test_a_kernel_is_chosen_only_where_it_serves(platform, call, expected, monkeypatch):
    monkeypatch.setattr(hardware, "platform", lambda: platform)
    monkeypatch.setattr(cudnn, "_compute_capability", lambda: 9.0)
    assert choose(*call) == expected
    monkeypatch.setenv("JAXRL_ATTENTION", "xla")
    assert choose(*call) == ("dense" if expected == "dense" else "xla")
    monkeypatch.setenv("JAXRL_ATTENTION", "dense")
    assert choose(*call) == "dense"
    monkeypatch.setenv("JAXRL_ATTENTION", "flash")
    with pytest.raises(ConfigError, match=r"JAXRL_ATTENTION.*xla"):
        choose(*call)


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="The card is present.")
def test_an_absent_card_gets_the_xla_path(monkeypatch):
    monkeypatch.setattr(hardware, "platform", lambda: "gpu")
    assert choose(2048, 2048, 128, "bfloat16", "causal") == "xla"


def test_the_rows_that_cudnn_would_get_give_the_reference():
    compare(functools.partial(cudnn.attend, implementation="xla"), "causal")


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["causal", "bidirectional", "sequences"])
def test_splash_matches_the_reference_in_the_interpreter(pattern):
    compare(functools.partial(splash.attend, interpret=True), pattern, length=700, width=128)


@pytest.mark.slow
@pytest.mark.parametrize(("pattern", "kernels"), [("sequences", 3), ("trees", 0)])
def test_a_gradient_lowers_for_a_tpu(pattern, kernels):
    policy = jax.checkpoint_policies.save_only_these_names("attention")
    mesh = AbstractMesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2)
    attend = jax.checkpoint(functools.partial(attention, mesh=mesh), policy=policy)
    inputs = jax.tree.map(
        lambda x: x.update(sharding=NamedSharding(mesh, PartitionSpec("data"))),
        shapes(2000, pattern, "bfloat16", rows=4, width=128),
    )
    with hardware.targeting("tpu"):
        traced = jax.jit(functools.partial(with_gradients, attend)).trace(*inputs)
        assert (
            traced.lower(lowering_platforms=("tpu",)).as_text().count("tpu_custom_call") == kernels
        )


@pytest.mark.slow
def test_two_devices_match_the_reference_without_talking():
    script = "from tests.kernels.test_attention import compare_on_meshes; compare_on_meshes()"
    two = {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    assert run_python("-c", script, env=two | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}) == "same\n"


def compare_on_meshes():
    by_rows, by_heads = (Mesh(np.array(jax.devices()), (axis,)) for axis in ("data", "model"))
    for mesh, rows, heads in [
        (by_rows, 2, (3, 1)),
        (by_rows, 3, (3, 1)),
        (by_heads, 1, (4, 2)),
        (by_heads, 1, (4, 1)),
        (by_heads, 1, (9, 3)),
    ]:
        compare(
            functools.partial(attention, mesh=mesh), "trees", rows=rows, length=300, heads=heads
        )
    for mesh, specs in [
        (by_rows, [("data",)] * 5),
        (by_heads, [(None, None, "model"), *[(None, "model")] * 2, (None, None, "model"), ()]),
    ]:
        program = jax.jit(
            functools.partial(with_gradients, functools.partial(attention, mesh=mesh)),
            in_shardings=[NamedSharding(mesh, PartitionSpec(*spec)) for spec in specs],
        )
        text = program.lower(*shapes(300, rows=2)).compile().as_text()
        assert not re.search("all-gather|all-reduce|all-to-all|collective-permute", text)
    print("same")
