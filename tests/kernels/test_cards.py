"""What `pallas_gpu` does on each NVIDIA card."""

import functools

import jax
import jax.numpy as jnp
import pytest

from jaxrl.core import hardware
from jaxrl.kernels.delta import dispatch
from jaxrl.kernels.delta.mosaic.limits import OLDEST_JAX
from jaxrl.kernels.delta.xla import Xla
from tests.gpu_compile.kernels_cases import CARDS
from tests.kernels.cases import (
    assert_matches_golden,
    assert_resets_like_separate_sequences,
    assert_strong_decay_keeps_its_gradient,
    assert_within_flas_tolerances,
    draw,
    kernels_of,
    run,
)

T4 = hardware.Card("Tesla T4", (7, 5))
TRITON = functools.partial(run, implementation="pallas_gpu")


@pytest.fixture(autouse=True)
def _nothing_said_yet():
    dispatch._say_once.cache_clear()


def chunk_of(card, inputs, **options):
    with hardware.targeting("gpu", card):
        first, *_ = kernels_of(functools.partial(TRITON, **options), inputs)
    return first.invars[0].aval.shape[2]


def test_a_t4_runs_the_xla_form_and_says_so_once(caplog):
    with hardware.targeting("gpu", T4):
        assert kernels_of(TRITON, draw("pgdn")) == []
        assert_matches_golden("pgdn_gva", implementation="pallas_gpu")
    (message,) = caplog.messages
    assert "fits the Tesla T4" in message and "'xla' runs instead" in message


@pytest.mark.slow(optimized=False)
def test_the_xla_form_of_a_gpu_takes_strong_decays_and_segments():
    with hardware.targeting("gpu", T4):
        assert_matches_golden("pkda_strong", implementation="xla")
        assert_resets_like_separate_sequences("pkda", implementation="xla", chunk_size=16)


@pytest.mark.slow(optimized=False)
@pytest.mark.parametrize(("platform", "bits", "rule"), [("gpu", 10, "pkda"), ("tpu", 7, "gdn")])
def test_the_xla_form_keeps_a_strong_decays_gradient_where_products_round(
    platform, bits, rule, monkeypatch
):
    def dot(_, a, b):
        return jnp.dot(*(jax.lax.reduce_precision(x, 8, bits) for x in (a, b)), precision="highest")

    monkeypatch.setattr(Xla, "dot", dot)
    with hardware.targeting(platform):
        assert_strong_decay_keeps_its_gradient(rule, implementation="xla")


def test_the_default_is_no_kernel():
    with hardware.targeting("gpu", hardware.H100):
        assert kernels_of(run, draw("dn")) == []


@pytest.mark.parametrize(
    ("card", "rule", "dtype", "K", "tokens"),
    [
        ("H100", "kda", jnp.bfloat16, 128, 64),
        ("L4", "kda", jnp.bfloat16, 128, 32),
        ("L4", "gdn", jnp.bfloat16, 128, 64),
        ("H100", "gdn", jnp.float32, 64, 32),
        ("H100", "gdn", jnp.float32, 129, 16),
    ],
)
def test_the_chunk_follows_the_card_and_the_inputs(card, rule, dtype, K, tokens, caplog):
    assert chunk_of(CARDS[card], draw(rule, T=200, K=K, dtype=dtype)) == tokens
    assert caplog.messages == []


def test_a_chunk_that_is_too_large_is_cut_down_aloud(caplog):
    assert chunk_of(CARDS["A100"], draw("dn", T=200), chunk_size=16) == 16
    assert caplog.messages == []
    assert chunk_of(CARDS["A100"], draw("dn", T=200), chunk_size=128) == 32
    assert "chunk_size=128 does not fit" in caplog.text and "chunks of 32" in caplog.text


@pytest.mark.slow(optimized=False)
def test_an_l4s_sizes_are_within_flas_tolerances(monkeypatch):
    monkeypatch.setattr(hardware, "H100", CARDS["L4"])  # The interpreter takes this card's sizes.
    inputs = draw("pkda", B=1, T=130, H=1, K=128, V=128, dtype=jnp.bfloat16)
    assert_within_flas_tolerances(inputs, implementation="pallas_gpu", interpret=True)


def test_the_kernels_that_run_on_each_device():
    def on(*target):
        with hardware.targeting(*target):
            return dispatch.kernels_here()

    mosaic = ["pallas_mosaic_gpu"] * (jax.__version_info__ >= OLDEST_JAX)
    assert on("cpu") == on("gpu", T4) == []
    assert on("gpu", CARDS["A100"]) == on("gpu", CARDS["B200"]) == ["pallas_gpu"]
    assert on("gpu", CARDS["H100"]) == ["pallas_gpu", *mosaic]
    assert on("tpu") == ["pallas_tpu"]
