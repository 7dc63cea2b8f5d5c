"""The kernels, in the interpreters and lowered. On a GPU or TPU, its own kernels really run."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic.interpret import interpret_pallas_call
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

import jaxrl
from tests.kernels.cases import (
    GOLDEN,
    KERNEL_CALLS,
    assert_close,
    assert_matches_golden,
    assert_resets_like_separate_sequences,
    assert_strong_decay_keeps_its_gradient,
    assert_within_flas_tolerances,
    draw,
    gradient_of_sum,
    kernels_of,
    run,
    with_gradients,
)

KERNELS = pytest.mark.parametrize("name", ["gpu", "tpu"])
QUICK_CASES = ("pkda_strong",)
CHECKING = pltpu.InterpretParams(detect_races=True, out_of_bounds_reads="raise")


def kernel(name, interpret=True):
    on_hardware = jax.default_backend() == name
    return {"implementation": f"pallas_{name}", "interpret": not on_hardware and interpret}


def slow_unless(quick, *values):
    return pytest.param(*values, marks=[] if quick else pytest.mark.slow)


@pytest.mark.parametrize("case", [slow_unless(case in QUICK_CASES, case) for case in GOLDEN])
@KERNELS
def test_values_and_gradients_are_flas(name, case):
    options = kernel(name, CHECKING if name == "tpu" else True)
    assert_matches_golden(case, **options)
    if options["interpret"] is CHECKING:
        assert not interpret_pallas_call.races.races_found


@pytest.mark.parametrize("rule", ["pgdn", slow_unless(False, "pkda")])
@KERNELS
def test_segments_are_separate_sequences(name, rule):
    assert_resets_like_separate_sequences(rule, chunk_size=16, **kernel(name))


@pytest.mark.parametrize(("rule", "K", "V"), [("pgdn", 128, 130), ("pkda", 100, 70)])
@KERNELS
@pytest.mark.slow(optimized=False)
def test_wide_grouped_heads_with_segments_keep_the_digits_of_float32(name, rule, K, V):
    """On a GPU these take several strips, and one product in TF32 would be off by 1e-4."""
    inputs = draw(rule, B=2, T=150, H=1, HV=2, K=K, V=V)
    # The second sequence has no boundary, so that its states cross every chunk.
    ids = np.repeat([7, 2, 7, 0, 3], np.diff([0, 5, 6, 64, 127, 150])) * np.array([[1], [0]])
    expected = with_gradients(inputs, segment_ids=ids, implementation="recurrent")
    assert_close(with_gradients(inputs, segment_ids=ids, **kernel(name)), expected, 2e-5)


def test_the_kernels_are_the_same_with_packed_documents():
    """So the compile check's figures, which are taken without, hold for pretraining too."""

    def kernels(**options):
        gradient = functools.partial(gradient_of_sum, implementation="pallas_gpu", **options)
        return [str(x.params["jaxpr"]) for x in kernels_of(gradient, draw("pgdn"))]

    assert len(plain := kernels()) == KERNEL_CALLS["pgdn"]
    assert kernels(segment_ids=np.arange(74).reshape(2, 37) // 5) == plain


@pytest.mark.parametrize("rule", [slow_unless(False, "pgdn"), slow_unless(False, "pkda"), "gdn"])
@KERNELS
def test_bfloat16_is_within_flas_tolerances_at_the_usual_size(name, rule):
    inputs = draw(rule, B=1, T=130, H=1, HV=2, K=128, V=128, dtype=jnp.bfloat16)
    assert_within_flas_tolerances(inputs, **kernel(name))


@pytest.mark.parametrize("rule", ["gdn", slow_unless(False, "pkda")])
@KERNELS
def test_a_strong_decay_keeps_its_gradient_in_bfloat16(name, rule):
    assert_strong_decay_keeps_its_gradient(rule, **kernel(name))


def test_the_nan_that_a_gpu_makes_survives_a_product_of_float32():
    """Unlike a CPU's, it has every bit of its mantissa set."""
    inputs = draw("dn", B=1, T=16, H=1)
    inputs["v"][0, 3, 0, 0] = np.uint32(0x7FFFFFFF).view(np.float32)
    found = run(inputs, **kernel("gpu"))
    assert np.isnan(found["o"][0, 3:, 0, 0]).all() and np.isnan(found["S"][..., 0]).all()
    assert np.isfinite(found["S"][..., 1:]).all()


@pytest.mark.parametrize("name", ["gpu", "tpu"])
@pytest.mark.slow
def test_vmap_and_a_state_wider_than_one_kernels(name):
    inputs = draw("dn", B=1, T=20, H=1, V=300)
    values = jnp.stack([inputs["v"], -2 * inputs["v"]])
    found = jax.vmap(lambda v: with_gradients(inputs | {"v": v}, **kernel(name)))(values)
    expected = with_gradients(inputs | {"v": values[1]}, implementation="recurrent")
    assert_close({key: x[1] for key, x in found.items()}, expected)


@pytest.mark.parametrize(
    ("rule", "dtype", "sizes"),
    [
        ("pgdn", jnp.float32, {"K": 24, "V": 40}),
        ("pkda", jnp.bfloat16, {"K": 128, "V": 128}),
        slow_unless(False, "dn", jnp.float16, {"K": 256, "V": 128}),
    ],
)
@pytest.mark.parametrize(
    ("name", "platform", "call"),
    [("gpu", "cuda", "__gpu$xla.gpu.triton"), ("tpu", "tpu", "tpu_custom_call")],
)
def test_every_pass_lowers_to_a_kernel(name, platform, call, rule, dtype, sizes):
    gradient = functools.partial(gradient_of_sum, implementation=f"pallas_{name}")
    inputs = {key: x[None] for key, x in draw(rule, T=150, dtype=dtype, **sizes).items()}
    kind = {"gpu": "NVIDIA H100", "tpu": "TPU v5 lite"}[name]
    device = AbstractDevice(
        device_kind=kind, num_cores=1 if name == "tpu" else None, platform=platform
    )
    with use_abstract_mesh(AbstractMesh((), (), abstract_device=device)):
        lowered = jax.jit(jax.vmap(gradient)).trace(inputs).lower(lowering_platforms=(platform,))
    assert lowered.as_text().count(call) == KERNEL_CALLS[rule]


@KERNELS
def test_a_kernel_refuses_another_platform(name):
    if jax.default_backend() == name:
        pytest.skip("It runs here.")
    with pytest.raises(
        jaxrl.ConfigError, match=f"'pallas_{name}' needs an? .*PU, and this program"
    ):
        run(draw("dn", T=1), implementation=f"pallas_{name}")


@KERNELS
def test_a_kernel_refuses_what_it_cannot_hold(name):
    with pytest.raises(jaxrl.ConfigError, match="K up to 256, not 257"):
        run(draw("dn", K=257), **kernel(name))
    with jax.enable_x64(), pytest.raises(jaxrl.ConfigError, match="does not take float64"):
        run(draw("dn", dtype=float), **kernel(name))
