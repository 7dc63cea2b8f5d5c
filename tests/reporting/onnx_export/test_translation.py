"""Each rule and decomposition in onnxruntime, beside JAX."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from jax import lax
from jax.extend.core import jaxprs_in_params

from jaxrl.core import ConfigError
from jaxrl.core.batching import any_in_batch
from jaxrl.core.random_streams import fast_key, normal
from jaxrl.reporting.onnx_export import decompositions, graph, model
from jaxrl.reporting.onnx_export.rules import RULES

BATCH = 5
_random = np.random.default_rng(0)


def floats(*shape):
    return _random.normal(size=(BATCH, *shape)).astype(np.float32)


def weights(*shape):
    return floats(*shape)[0]


def integers(low, high, *shape, dtype=np.int32):
    return _random.integers(low, high, (BATCH, *shape)).astype(dtype)


def words(dtype, *shape):
    """Over the whole range, with both ends."""
    limits = np.iinfo(dtype)
    drawn = integers(limits.min, limits.max + 1, *shape, dtype=dtype)
    drawn.flat[:2] = limits.min, limits.max
    return drawn


def rows(*values, dtype=np.float32):
    return np.tile(np.array(values, dtype), (BATCH, 1))


def convert(function, *batches):
    inputs = {f"x{i}": batch[0] for i, batch in enumerate(batches)}
    count = len(jax.tree.leaves(jax.eval_shape(function, *inputs.values())))
    return model.to_onnx(function, inputs, [f"y{i}" for i in range(count)], {})


def check(function, *batches, tolerance=1e-5, floor=1e-6):
    session = onnxruntime.InferenceSession(convert(function, *batches))
    expected = jax.tree.leaves(jax.jit(jax.vmap(function))(*batches))
    for size in (BATCH, 1):
        feed = {x.name: batches[int(x.name[1:])][:size] for x in session.get_inputs()}
        for index, (ours, theirs) in enumerate(zip(session.run(None, feed), expected, strict=True)):
            theirs, where = np.asarray(theirs)[:size], f"output {index}"
            if theirs.dtype.kind == "f":
                np.testing.assert_allclose(ours, theirs, tolerance, floor, True, where, strict=True)
            else:
                np.testing.assert_array_equal(ours, theirs, where, strict=True)


def each(*functions):
    return lambda *xs: [function(*xs) for function in functions]


def _arithmetic(x, y):
    odd = jnp.where(y > 1, y, 3)
    results = x + y, x - y, x * y, x * 7, -x, abs(x), jnp.sign(x), x**3, x // odd, x % odd
    return *results, jnp.maximum(x, y), jnp.minimum(x, y), x < y, x.max(), x.argmin()


def _bits(x, y):
    places = (y % 40).astype(x.dtype)
    shifts = each(lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic)
    return x & y, x | y, x ^ y, ~x, x ^ 5, x >> 3, shifts(x, places)


def _loops(x, start):
    def step(carry, row):
        return jnp.tanh(carry * start + row[0]) * row[1], (carry.sum(), row[1])

    scanned = x, np.float32([1, 2, 3])
    return (
        lax.scan(step, x[0], scanned),
        lax.scan(step, jnp.ones(4), scanned, reverse=True),
        lax.scan(step, x[0], (x[:0], np.zeros(0, np.float32))),
        lax.fori_loop(0, 3, lambda i, total: total * start + x[i], x[0]),
    )


def _branches(x, index):
    return (
        lax.cond(x.sum() > 0, lambda: (x, 1.0), lambda: (-2 * x, 3.0)),
        lax.switch(index, [jnp.sin, jnp.cos, jnp.zeros_like], x),
        lax.cond(any_in_batch(jnp.array(True)), jnp.exp, jnp.sort, x),
        jnp.where(jnp.array(False), jnp.sort(x), x),
    )


@jax.custom_vjp
def _doubled(x):
    return 2 * x


_doubled.defvjp(lambda x: (2 * x, ()), lambda _, slope: (2 * slope,))
W, TABLE, STACK = weights(4, 3), weights(6, 4, 3), weights(3, 4, 2)
KERNEL, GROUPED, LINE = weights(3, 2, 4, 5), weights(6, 2, 2, 2), weights(3, 4, 2)
SPECIAL = rows(0.0, -0.0, 1, -1.5, 3e38, -1.2e-38, 2 - 2**-23, np.inf, -np.inf, np.nan)

CASES = {
    "functions of any number": (
        each(
            *(jnp.abs, jnp.arcsinh, jnp.arctan, jnp.ceil, jnp.cos, jnp.cosh, jnp.exp, jnp.exp2),
            *(jnp.floor, jnp.negative, jnp.sign, jnp.sin, jnp.sinh, jnp.square, jnp.tan, jnp.tanh),
            *(lax.erf, lax.erfc, lambda x: [x**0, x**1, x**5, x**-2, x.clip(-1, 0.5)]),
        ),
        floats(2, 8),
    ),
    "functions of part of the line": (
        each(
            *(jnp.arccos, jnp.arcsin, jnp.arctanh, jnp.log, jnp.sqrt, lax.rsqrt, lax.erf_inv),
            lambda x: [jnp.arccosh(1 + x), x**0.3, lax.erf_inv(-x)],
        ),
        rows(1e-3, 0.1, 0.5, 0.9, 0.998, 0.99999, 1),
    ),
    "activations": (
        each(
            *(nn.relu, nn.silu, nn.elu, nn.gelu, nn.softplus, nn.sigmoid, nn.leaky_relu, nn.selu),
            *(nn.softmax, nn.log_softmax, nn.logsumexp, nn.standardize, jax.nn.mish),
            lambda x: nn.gelu(x, approximate=False),
        ),
        2 * floats(9),
    ),
    "rounding": (
        lambda x: [jnp.round(x), x.astype(int), x.astype(np.uint8), x.astype(bool)],
        rows(-2.5, -1.5, -0.7, 0, 0.5, 1.5, 2.5, 300.2),
    ),
    "numbers that are not finite": (each(jnp.isfinite, jnp.isnan, jnp.nan_to_num), SPECIAL),
    "pairs, with scalars and axes of 1": (
        lambda x, y, s: [
            function(a, b)
            for function in (jnp.subtract, jnp.divide, jnp.maximum, jnp.arctan2, jnp.mod)
            for a, b in ((x, y), (s, x), (W, s), (x, 0.7))
        ],
        *(floats(4, 3), floats(1, 3), floats()),
    ),
    "angles on the axes": (jnp.arctan2, rows(0, 0, 0, 1, -1, -0.0), rows(0, 1, -1, 0, 0, -1)),
    "comparisons": (
        lambda x, y: [x == y, x != y, x < y, x <= y, x > y, x >= y, lax.clamp(y, x, 1.0)],
        *(integers(-2, 3, 8, dtype=np.float32), integers(-2, 2, 8, dtype=np.float32)),
    ),
    "booleans": (
        lambda x, y: [
            *(x & y, x | y, x ^ y, ~x, x == y, x < y, jnp.where(x, y, ~y), jnp.maximum(x, y)),
            *(x.any(0), x.all(1), x.sum(), x.argmax(1), x * 2.5, x.T, jnp.append(x, True)),
        ],
        *(integers(0, 2, 2, 3, dtype=bool), integers(0, 2, 2, 3, dtype=bool)),
    ),
    **{
        f"arithmetic of {dtype}": (_arithmetic, words(dtype, 6), words(dtype, 6)[::-1])
        for dtype in ("int8", "uint8", "int32", "uint32")
    },
    **{
        f"bits of {dtype}": (_bits, words(dtype, 6), words(dtype, 6))
        for dtype in ("int8", "int32", "uint32")
    },
    "conversions of integers": (
        lambda x, y, z: [
            *(a.astype(to) for a in (x, y, z) for to in ("int8", "uint16", "int32", "uint32", "f")),
            *(lax.mulhi(y, y[::-1]), y.sum(), jnp.cumsum(z), lax.bitcast_convert_type(x, "uint32")),
        ],
        *(words("int32", 6), words("uint32", 6), words("uint8", 6)),
    ),
    "shapes": (
        lambda x: [
            *(x.reshape(6, 4).T, x.transpose(2, 0, 1), lax.reshape(x, (24,), (1, 2, 0)), x[1]),
            *(x[:, None].transpose(1, 0, 2, 3), x[:, ::2, 1:], x[::-1, :, ::-2], x[:, :0]),
            *(jnp.broadcast_to(x[0, :, :1], (2, 3, 5)), jnp.tile(x, (2, 1, 2)), jnp.roll(x, 1, 2)),
            *(jnp.split(x, [1], 2), jnp.unstack(x, axis=1), jnp.stack([x[0], W.T], 1)),
            *(jnp.concatenate([x[0, :0], x[0]]), jnp.concatenate([W.T, x[1], x[0]], 1)),
            *(jnp.pad(x, 1), lax.pad(x, x[0, 0, 0], [(0, 1, 0), (-1, 2, 1), (1, 0, 2)])),
        ],
        floats(2, 3, 4),
    ),
    "reductions": (
        lambda x: [
            *(x.sum((0, 2)), x.max(1), x.min(), x.prod(2), x.mean(()), x.var(-1), x.argmax(1)),
            *(x.argmin(2), x.cumsum(1), lax.cumsum(x, 2, reverse=True), jnp.sign(x).argmax()),
        ],
        floats(2, 3, 4),
    ),
    "products": (
        lambda x, v, m: [
            *(v @ W, W.T @ v, x @ W, W @ m, x @ v, v @ v, jnp.outer(v, v), m @ v, x @ m.T),
            *(jnp.einsum("abc,bcd->dba", x, STACK), jnp.einsum("bcd,abc->bda", STACK, x)),
            *(jnp.einsum("bcd,bc->bd", STACK, m), jnp.einsum("abc,bc->ab", x, m)),
            *(jnp.einsum("abc,cb->a", x, W), jnp.einsum("abc,abc->ab", x, x)),
            (3 * m).astype(int) @ np.arange(4),
        ],
        *(floats(2, 3, 4), floats(4), floats(3, 4)),
    ),
    "convolutions and pools": (
        lambda x: [
            lax.conv_general_dilated(
                x, KERNEL, (2, 1), "SAME", None, (1, 2), ("NHWC", "HWIO", "NHWC")
            ),
            lax.conv_general_dilated(
                x.transpose(0, 3, 1, 2), GROUPED, (1, 1), [(0, 1), (2, 0)], feature_group_count=2
            ),
            lax.conv_general_dilated(
                x[:1, 0], LINE, (1,), "VALID", None, None, ("NWC", "WIO", "WNC")
            ),
            *(nn.max_pool(x, (2, 3), (2, 2), "SAME"), nn.avg_pool(x, (2, 2), (2, 2))),
            lax.reduce_window(
                x, np.inf, lax.min, (1, 2, 1, 1), (1,) * 4, "VALID", None, (1, 2, 1, 1)
            ),
        ],
        floats(2, 5, 6, 4),
    ),
    "reading, in and out of bounds": (
        lambda x, i, js: [
            *(x[i], x[:, i], x[js], x[js, :, js], x[np.array([2, 0])], x[js[:, None], js]),
            *(jnp.asarray(TABLE)[i, :, js], jnp.take(TABLE, js, axis=1), jnp.asarray(W)[i, 1]),
            *(x.at[js].get(mode="fill", fill_value=9), x.at[:, js].get(mode="clip")),
            *(
                jnp.take_along_axis(x[0], js[:, None], 1),
                lax.dynamic_slice(x, (i, 1, i), (2, 2, 3)),
            ),
            *(nn.one_hot(js, 3), x[0, 0][x[1, 0].argmax()]),
        ],
        *(floats(6, 4, 3), np.int32([-1, 0, 2, 5, 9]), integers(-2, 8, 4)),
    ),
    "writing, in and out of bounds": (
        lambda x, i, js: [
            *(x.at[1].set(0), x.at[i].set(x[0]), x.at[:, i].add(1), x.at[js].add(x[:4] * 2)),
            *(x.at[js, 1].set(7, mode="clip"), jnp.zeros(4).at[np.array([3, 1])].set(x[0, :2])),
            lax.dynamic_update_slice(x, -x[:2, :2], (i, js[0])),
        ],
        *(floats(6, 3), np.int32([-1, 0, 2, 5, 9]), integers(-2, 8, 4)),
    ),
    "loops": (_loops, floats(3, 4), floats()),
    "branches": (_branches, floats(3), np.int32([-1, 0, 1, 2, 7])),
    "calls and marks": (
        each(
            *(jax.jit(jnp.sin), jax.checkpoint(jnp.cos), _doubled, lax.stop_gradient, jnp.copy),
            *(lax.optimization_barrier, jax.device_put, jax.grad(lambda x: (x * jnp.sin(x)).sum())),
        ),
        floats(3),
    ),
    "noise from a fixed key": (lambda x: x + jax.random.normal(jax.random.key(3), (4,)), floats(4)),
    "noise from a key among the inputs": (
        lambda x: [jax.random.bits(fast_key(x), (2, 3)), normal(fast_key(x), (2, 3))],
        words("uint32", 2),
    ),
    "constant results": (lambda x, y: [y, jnp.arange(3.0), 2], floats(2), floats(3)),
}


@pytest.mark.parametrize("name", CASES)
def test_onnxruntime_computes_what_jax_does(name):
    check(*CASES[name], floor=1e-5 if name in ("products", "convolutions and pools") else 1e-6)


def test_those_cases_use_every_rule():
    def primitives(jaxpr):
        for equation in jaxpr.eqns:
            yield equation.primitive.name
            for inner in jaxprs_in_params(equation.params):
                yield from primitives(inner)

    used = {"take", "bitcast_convert_type", "expm1", "log1p"}  # Internal, or tested below.
    for function, *batches in CASES.values():
        used.update(primitives(jax.make_jaxpr(function)(*(x[0] for x in batches)).jaxpr))
    assert not {*RULES, *decompositions._DECOMPOSITIONS} - used


def test_small_arguments_keep_their_digits():
    check(each(jnp.log1p, jnp.expm1), rows(-0.9, -1e-6, 0, 1e-9, 1e-4, 30, np.inf), floor=0)


def test_the_bits_of_floats_are_exact():
    scattered = floats(10) * 10.0 ** integers(-35, 35, 10, dtype=np.float32)
    numbers = np.hstack([SPECIAL, scattered])
    check(lambda x: lax.bitcast_convert_type(x, jnp.uint32), numbers)
    bits = numbers.view(np.uint32)
    check(lambda x: lax.bitcast_convert_type(x, jnp.float32), bits, tolerance=0, floor=0)


def test_doubles_become_floats():
    with jax.enable_x64():
        content = convert(lambda x: [jnp.tanh(x) * np.float64([2, 3]), x.argmax()], np.ones((1, 2)))
    scaled, index = onnxruntime.InferenceSession(content).run(None, {"x0": np.float32([[0, 1]])})
    np.testing.assert_allclose(scaled, np.float32([[0, 3 * np.tanh(1)]]), 1e-6, strict=True)
    assert index.tolist() == [1]


def test_constants_are_folded_and_shared_and_dead_code_is_dropped():
    def function(x, unused):
        jax.debug.print("{}", jnp.sort(unused))
        kernel = jnp.exp(W @ W.T)
        return lax.fori_loop(0, 3, lambda _, x: nn.relu(x @ kernel), x)

    found = onnx.load_from_string(convert(function, floats(4), floats(2))).graph
    assert [x.op_type for x in found.node] == ["MatMul", "Relu"] * 3 + ["Identity"]
    assert [x.name for x in found.input] == ["x0"]
    (kernel,) = map(onnx.numpy_helper.to_array, found.initializer)
    np.testing.assert_allclose(kernel, np.exp(W @ W.T), 1e-5)


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: jnp.sort(x) + 1, "the JAX primitive `sort`"),
        (lambda x: lax.while_loop(lambda x: x[0] < 9, jnp.exp, x), "the JAX primitive `while`"),
        (lambda x: jax.pure_callback(np.sin, jax.typeof(x), x), "`pure_callback`"),
        (lambda x: jnp.tanh(x.astype(jnp.bfloat16)).astype(float), "type bfloat16"),
        (lambda x: x.astype(jnp.float16), "type float16"),
        (lambda x: jax.random.normal(jax.random.key(x[0].astype(int))), "`random_seed`"),
        (lambda x: jax.random.bits(jax.random.wrap_key_data(x[:2].astype("I"))), "`random_bits`"),
        (lambda x: jax.random.key_data(fast_key(x.reshape(2, 2).astype("I"))[1]), "type key"),
        (lambda x: lax.conv(x[None, None], x[None, None], (1,), "SAME"), "varying kernel"),
        (lambda x: x.at[0].apply(jnp.sin), "`scatter` with a function"),
        (lambda x: lax.fori_loop(0, 10**9, lambda _, x: -x, x), "a loop of 1,000,000,000 steps"),
        (lax.round, "ties away from zero"),
    ],
)
def test_what_has_no_rule_is_refused_by_name(function, named):
    with pytest.raises(ConfigError, match=f"{named}.*cannot write as ONNX"):
        convert(function, floats(4))


def test_the_limits_of_size_are_kept(monkeypatch):
    monkeypatch.setattr(graph, "MAX_NODES", 20)
    with pytest.raises(ConfigError, match="over 20 ONNX operators"):
        convert(lambda x: lax.fori_loop(0, 21, lambda _, x: jnp.sin(x), x), floats(4))
    monkeypatch.setattr(model, "MAX_WEIGHT_BYTES", W.nbytes - 1)
    with pytest.raises(ConfigError, match="GB of weights"):
        convert(lambda x: x @ W, floats(4))
