"""Inputs for the delta rules, and one way to call all six.

`golden.npz` holds inputs, outputs and gradients from the naive float32 recurrences of
fla-org/flash-linear-attention at bc3b101d, run with torch 2.13.0 on a CPU. Its keys are
`case/name`. The loss is sum(o * w_o) + sum(S * w_S) + sum(A * w_A), and `d_x` its gradient by x.
"""

import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

from jaxrl.kernels import delta_rule, preconditioned_delta_rule

_FILE = np.load(Path(__file__).with_name("golden.npz"))
GOLDEN = {
    case: {key.partition("/")[2]: _FILE[key] for key in _FILE if key.startswith(f"{case}/")}
    for case in dict.fromkeys(key.partition("/")[0] for key in _FILE if "/" in key)
}
PER_TOKEN = ("q", "k", "v", "beta", "g", "g_atk", "beta_atk")
INPUTS = (*PER_TOKEN, "log_atk_scale", "S0", "A0")
RULES = ("dn", "gdn", "kda", "pdn", "pgdn", "pkda")
# Forward and backward: three loops each for the rule, and two and three for a preconditioner.
KERNEL_CALLS = {rule: 11 if rule.startswith("p") else 6 for rule in RULES}
_SEPARATELY = {}


def run(inputs, **options):
    """`o`, `S` and, if the inputs have a preconditioner's gates, `A`."""
    arrays = {name: x for name, x in inputs.items() if name not in ("S0", "A0")}
    if "g_atk" not in inputs:
        o, state = delta_rule(**arrays, initial_state=inputs.get("S0"), **options)
        return {"o": o, "S": state}
    start = inputs.get("S0"), inputs.get("A0")
    o, (state, curvature) = preconditioned_delta_rule(**arrays, initial_state=start, **options)
    return {"o": o, "S": state, "A": curvature}


def with_gradients(inputs, weights=None, function=run, **options):
    """The results, and as `d_x` the gradients of their weighted sum."""

    def both(inputs):
        results, pull_back = jax.vjp(lambda inputs: function(inputs, **options), inputs)
        rng = np.random.default_rng(0)
        cotangents = {
            name: (weights[f"w_{name}"] if weights else rng.normal(size=x.shape)).astype(x.dtype)
            for name, x in results.items()
        }
        return results | {f"d_{name}": x for name, x in pull_back(cotangents)[0].items()}

    return jax.jit(both)(inputs)


def draw(rule, seed=0, *, B=2, T=37, H=2, HV=None, K=8, V=6, dtype=np.float32):
    """Random inputs, with initial states."""
    rng, HV = np.random.default_rng(seed), HV or H
    inputs = {
        "q": rng.normal(size=(B, T, H, K)),
        "k": rng.normal(size=(B, T, H, K)),
        "v": rng.normal(size=(B, T, HV, V)),
        "beta": rng.uniform(size=(B, T, HV)),
        "S0": rng.normal(size=(B, HV, K, V)),
    }
    if rule.endswith(("gdn", "kda")):
        inputs["g"] = -rng.exponential(0.1, (B, T, HV, K) if "kda" in rule else (B, T, HV))
    if rule.startswith("p"):
        inputs["g_atk"] = -rng.exponential(0.1, (B, T, H))
        inputs["beta_atk"] = rng.uniform(size=(B, T, H))
        inputs["log_atk_scale"] = rng.normal(size=H)
        inputs["A0"] = rng.uniform(size=(B, H, K))
    return {name: x.astype(dtype) for name, x in inputs.items()}


def tokens(inputs, span):
    return {name: x[:, span] if name in PER_TOKEN else x for name, x in inputs.items()}


def relative_error(found, expected):
    found, expected = np.asarray(found, float), np.asarray(expected, float)
    assert found.shape == expected.shape
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def assert_close(found, expected, tolerance=1e-4):
    errors = {name: relative_error(x, expected[name]) for name, x in found.items()}
    assert all(error < tolerance for error in errors.values()), errors


def assert_matches_golden(case, **options):
    golden = GOLDEN[case]
    options |= {name: float(golden[name]) for name in ("scale", "x", "eps") if name in golden}
    found = with_gradients(
        {name: golden[name] for name in INPUTS if name in golden}, golden, **options
    )
    assert {name for name in golden if name.startswith("d_")} <= found.keys()
    assert_close(found, golden)


def assert_within_flas_tolerances(inputs, **options):
    """For inputs in bfloat16, against the recurrence in float32."""
    found = with_gradients(inputs, **options)
    expected = with_gradients(jax.tree.map(jnp.float32, inputs), implementation="recurrent")
    assert (found["o"].dtype, found["S"].dtype) == (jnp.bfloat16, jnp.float32)
    for key, x in found.items():
        limit = 0.005 if key in "oSA" else 0.008 if key in ("d_q", "d_k", "d_v") else 0.02
        assert relative_error(x, expected[key]) < limit, key


def assert_strong_decay_keeps_its_gradient(rule, **options):
    """It is what is left when terms 400 times as large cancel. q, k and v are in bfloat16."""
    inputs = draw(rule, B=1, T=32, H=1, K=16, V=16)
    inputs |= {name: inputs[name].astype(jnp.bfloat16) for name in "qkv"} | {"g": inputs["g"] - 6}
    expected = with_gradients(inputs, implementation="recurrent")
    assert relative_error(with_gradients(inputs, **options)["d_g"], expected["d_g"]) < 0.02


def gradient_of_sum(inputs, **options):
    def total(inputs):
        return sum(x.astype(float).sum() for x in run(inputs, **options).values())

    return jax.grad(total)(inputs)


def kernels_of(function, inputs):
    """The equations that call a Pallas kernel, in order."""

    def find(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name in ("pallas_call", "mpmd_map"):
                yield equation
            else:
                for inner in jaxprs_in_params(equation.params):
                    yield from find(inner)

    return list(find(jax.make_jaxpr(function)(inputs).jaxpr))


def assert_resets_like_separate_sequences(rule, **options):
    """With chunks of 16: a boundary at a chunk's start, at its end, and a segment of one token."""
    inputs, edges = draw(rule, B=1, T=50), (0, 5, 6, 16, 31, 50)
    # An id that comes back starts a new segment too.
    ids = np.repeat([7, 2, 7, 0, 3], np.diff(edges))[None]

    def separately(inputs):
        later = {name: x for name, x in inputs.items() if name not in ("S0", "A0")}
        parts = [
            run(tokens(later if start else inputs, slice(start, stop)), implementation="recurrent")
            for start, stop in itertools.pairwise(edges)
        ]
        return parts[-1] | {"o": jnp.concatenate([part["o"] for part in parts], 1)}

    if rule not in _SEPARATELY:
        _SEPARATELY[rule] = with_gradients(inputs, function=separately)
    assert_close(with_gradients(inputs, segment_ids=ids, **options), _SEPARATELY[rule])
