"""The Mosaic GPU kernels, in the interpreter and lowered. On a Hopper GPU, they really run.

They need a newer JAX than the oldest that jaxrl supports, so `.ci/check-gpu-compile` runs this
file in its own environment, and `.ci/check-installs` runs one case of it on the newest JAX.
"""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

import jaxrl
from jaxrl.core import hardware
from jaxrl.kernels.delta.mosaic.limits import HOPPER, NAME, OLDEST_JAX
from tests.kernels.cases import (
    GOLDEN,
    INPUTS,
    KERNEL_CALLS,
    assert_close,
    assert_matches_golden,
    draw,
    gradient_of_sum,
    relative_error,
    run,
    with_gradients,
)

HAS_MOSAIC = jax.__version_info__ >= OLDEST_JAX
ON_HOPPER = getattr(hardware.card(), "capability", None) == HOPPER
KERNEL = {"implementation": NAME, "interpret": not ON_HOPPER}


needs_mosaic = pytest.mark.skipif(not HAS_MOSAIC, reason=".ci/check-gpu-compile runs it.")


def with_mosaic(test):
    return needs_mosaic(pytest.mark.slow(optimized=False)(test))


@with_mosaic
@pytest.mark.parametrize("case", GOLDEN)
def test_values_and_gradients_are_flas(case):
    assert_matches_golden(case, **KERNEL)


@needs_mosaic
@pytest.mark.slow
def test_values_without_a_gradient_are_flas():
    """XLA optimises here, and must not fold away the rounding that cuts a float32 in pieces."""
    golden = GOLDEN["pkda_zero"]
    found = run({name: golden[name] for name in INPUTS if name in golden}, **KERNEL)
    assert_close(found, golden, 1e-5)


@with_mosaic
@pytest.mark.parametrize(
    ("rule", "K", "V"), [("pgdn", 128, 130), ("pkda", 100, 70), ("dn", 8, 256)]
)
def test_several_strips_and_segments_keep_the_digits_of_float32(rule, K, V):
    """Segments begin at a chunk's first token and at its last, and one has a single token.

    With two pieces for a float32 in place of three, the errors are above this tolerance.
    """
    inputs = draw(rule, B=1, T=150, H=1, K=K, V=V)
    ids = np.repeat([7, 2, 7, 0, 3], np.diff([0, 5, 6, 64, 127, 150]))[None]
    # The second sequence has no boundary, so that its states cross all three chunks.
    inputs = {key: x if x.ndim == 1 else np.concatenate([x, x]) for key, x in inputs.items()}
    ids = np.concatenate([ids, np.zeros_like(ids)])
    expected = with_gradients(inputs, segment_ids=ids, implementation="recurrent")
    assert_close(with_gradients(inputs, segment_ids=ids, **KERNEL), expected, 2e-6)


@with_mosaic
@pytest.mark.parametrize("head", [64, 128])
@pytest.mark.parametrize("rule", ["pgdn", "pkda"])
def test_bfloat16_is_within_flas_tolerances(rule, head):
    inputs = draw(rule, B=1, T=130, H=1, HV=2, K=head, V=head, dtype=jnp.bfloat16)
    found = with_gradients(inputs, **KERNEL)
    expected = with_gradients(jax.tree.map(jnp.float32, inputs), implementation="recurrent")
    assert (found["o"].dtype, found["S"].dtype) == (jnp.bfloat16, jnp.float32)
    for key, x in found.items():
        limit = 0.005 if key in "oSA" else 0.008 if key in ("d_q", "d_k", "d_v") else 0.02
        assert relative_error(x, expected[key]) < limit, key


@with_mosaic
def test_vmap_over_one_token():
    inputs = draw("gdn", B=1, T=1, H=1)
    values = jnp.stack([inputs["v"], -2 * inputs["v"]])
    found = jax.vmap(lambda v: with_gradients(inputs | {"v": v}, **KERNEL))(values)
    expected = with_gradients(inputs | {"v": values[1]}, implementation="recurrent")
    assert_close({key: x[1] for key, x in found.items()}, expected)


@with_mosaic
def test_no_operand_is_read_before_its_fence_or_replaced_during_a_product():
    """The interpreter multiplies at once, so its values would show neither fault."""
    letters = {"commit_smem": "f", "wgmma_ref": "p", "wgmma_wait": "w"}
    letters["wgmma_accumulator_deref"] = "w"

    def events(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name == "store":
                yield "s" if equation.invars[0].aval.shape == (3, 64, 64) else ""
            yield letters.get(equation.primitive.name, "")
            for inner in jaxprs_in_params(equation.params):
                yield from events(inner)

    gradient = functools.partial(gradient_of_sum, implementation=NAME)
    found = "".join(events(jax.make_jaxpr(gradient)(draw("pkda", K=128, V=128)).jaxpr))
    # Stores and a fence, and then rounds of products that each end with a wait.
    assert re.fullmatch("(s+f(p+w)+)+", found), found


@with_mosaic
@pytest.mark.parametrize(
    ("rule", "dtype", "head", "x64"),
    [
        ("pkda", "float16", 24, False),
        ("pdn", "bfloat16", 64, False),
        ("kda", "bfloat16", 128, False),
        ("dn", "float32", 64, False),
        ("gdn", "float32", 40, True),
        ("pgdn", "float32", 128, False),
    ],
)
def test_the_lowered_program_calls_mosaic(rule, dtype, head, x64):
    gradient = jax.jit(jax.vmap(functools.partial(gradient_of_sum, implementation=NAME)))
    drawn = draw(rule, T=150, K=head, V=head, dtype=jnp.dtype(dtype))
    inputs = {key: x[None] for key, x in drawn.items()}
    with jax.enable_x64(x64):
        lowered = gradient.trace(inputs).lower(lowering_platforms=("cuda",))
    assert lowered.as_text().count("custom_call @mosaic_gpu_v2") == KERNEL_CALLS[rule]


@pytest.mark.skipif(hardware.card() is not None, reason="A card is here.")
def test_it_never_falls_back():
    cause = "needs an NVIDIA GPU, and this program is for" if HAS_MOSAIC else "needs jax 0.12.1"
    with pytest.raises(jaxrl.ConfigError, match=f"'pallas_mosaic_gpu' {cause}"):
        run(draw("dn", T=1), implementation=NAME)


@pytest.mark.parametrize(
    "card", [hardware.Card("NVIDIA A100", (8, 0)), hardware.Card("NVIDIA B200", (10, 0))]
)
def test_another_card_is_refused_by_name(card, monkeypatch):
    monkeypatch.setattr(hardware, "card", lambda: card)
    with pytest.raises(jaxrl.ConfigError, match=f"needs a Hopper GPU.*{card.name}"):
        run(draw("dn"), implementation=NAME)


def test_sizes_that_do_not_fit_are_refused():
    with pytest.raises(jaxrl.ConfigError, match="'pallas_mosaic_gpu' takes K up to 128, not 129"):
        run(draw("dn", K=129), **KERNEL)
    with pytest.raises(jaxrl.ConfigError, match="takes V up to 256, not 257"):
        run(draw("dn", V=257), **KERNEL)
    with pytest.raises(jaxrl.ConfigError, match="takes chunk_size=64, not 32"):
        run(draw("dn"), chunk_size=32, **KERNEL)
    with jax.enable_x64(), pytest.raises(jaxrl.ConfigError, match="does not take float64"):
        run(draw("dn", dtype=float), **KERNEL)
