import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import ConfigError, llm
from tests.helpers import assert_trees_close, run_python
from tests.llm.helpers import CHECKPOINTS, KEY, logits_of, rows_of, shaken, tiny

MIXERS = [
    "attention",
    "pgdn",
    pytest.param(("gdn", "attention"), marks=pytest.mark.slow, id="hybrid"),
    *(pytest.param(x, marks=pytest.mark.slow) for x in ("dn", "gdn", "kda", "pdn", "pkda")),
]
TOKENS, MASK = llm.pad_left(rows_of(9, 4))


def loss(model, tokens=TOKENS, mask=MASK):
    return jnp.where(mask, jax.nn.log_softmax(model(tokens, mask))[..., 0], 0).sum()


@pytest.mark.parametrize("mixer", MIXERS)
@pytest.mark.parametrize("causal", [True, False])
def test_padding_on_either_side_changes_nothing_and_only_a_causal_model_is_causal(mixer, causal):
    model, (row,) = tiny(mixer=mixer, causal=causal), rows_of(6)
    changed = [*row[:5], (row[5] + 1) % 12]
    tokens = np.array([[*row, 3, 4, 5], [-100, 99, 7, *row], [*changed, 0, 0, 0]])
    mask = np.array([[1] * 6 + [0] * 3, [0] * 3 + [1] * 6, [1] * 6 + [0] * 3])
    right, left, other = np.asarray(logits_of(model, tokens, mask))
    np.testing.assert_allclose(left[3:], right[:6], atol=1e-4)
    assert np.allclose(other[:5], right[:5], atol=1e-4) == causal
    assert not np.allclose(other[5], right[5], atol=1e-2)


@pytest.mark.parametrize("mixer", MIXERS)
def test_reading_in_pieces_gives_the_logits_of_the_whole(mixer):
    model, read = tiny(mixer=mixer), jax.jit(llm.Decoder.hidden)
    cache, pieces = model.empty_cache(2, 9), []
    for piece in (slice(0, 4), slice(4, 8), slice(8, 9)):
        hidden, cache = read(model, TOKENS[:, piece], MASK[:, piece], cache)
        pieces.append(model.logits(hidden))
    whole = logits_of(model, TOKENS, MASK)
    np.testing.assert_allclose(np.concatenate(pieces, 1)[MASK], whole[MASK], atol=1e-4)
    if not model.architecture.has_attention:  # Only its cache can fill up.
        return
    with pytest.raises(ConfigError, match=r"room for \[2, 0\]"):
        model.hidden(TOKENS[:, :1], None, cache)
    assert np.isnan(read(model, TOKENS[:, 8:], MASK[:, 8:], cache)[0]).all()


@pytest.mark.parametrize("mixer", MIXERS[:2])
def test_adapters_start_as_nothing_and_merge_as_their_product(mixer):
    plain = tiny(mixer=mixer)
    fresh = plain.with_lora(KEY, rank=2, alpha=1)
    np.testing.assert_allclose(logits_of(fresh, TOKENS), logits_of(plain, TOKENS), atol=1e-5)
    trained = fresh.replace(adapters=shaken(fresh.adapters))
    merged, adapter = trained.merge_lora(), trained.adapters[1]["up"]
    added = merged.params["layers"][1]["up"] - plain.params["layers"][1]["up"]
    np.testing.assert_allclose(added, 0.5 * np.dot(adapter.up, adapter.down), atol=1e-6)
    np.testing.assert_allclose(logits_of(merged, TOKENS), logits_of(trained, TOKENS), atol=1e-4)
    changes = jax.tree.map(lambda a, b: bool((a != b).any()), merged.params, plain.params)
    assert sum(jax.tree.leaves(changes)) == 2 * (7 if mixer == "attention" else 5)


def test_remat_stores_less_for_the_same_gradient():
    def stored(model):
        kept = jax.eval_shape(lambda: jax.vjp(lambda x: loss(x, long, long == 0), model)[1])
        return sum(x.size for x in jax.tree.leaves(kept))

    long, models = np.zeros((2, 128), int), (tiny(), tiny().replace(remat=True))
    assert stored(models[1]) < stored(models[0]) / 5
    plain, recomputed = (jax.jit(jax.grad(loss))(model).params for model in models)
    assert_trees_close(recomputed, plain, atol=1e-4)


@pytest.mark.parametrize("mixer", [MIXERS[0], pytest.param("pgdn", marks=pytest.mark.slow)])
def test_the_gradient_is_the_slope_even_beside_a_row_of_padding(mixer):
    model, mask = tiny(mixer=mixer), MASK & [[True], [False]]
    value_and_gradient = jax.jit(jax.value_and_grad(loss))
    gradient = value_and_gradient(model, TOKENS, mask)[1]
    norm = np.sqrt(sum(np.square(x).sum() for x in jax.tree.leaves(gradient)))
    above, below = (
        value_and_gradient(
            jax.tree.map(lambda x, g, h=h: x + h * g / norm, model, gradient), TOKENS, mask
        )[0]
        for h in (5e-4, -5e-4)
    )
    assert (above - below) / 1e-3 == pytest.approx(norm, rel=0.005)


def test_bfloat16_halves_the_weights_and_keeps_float32_logits():
    full, half = (
        llm.load_model(CHECKPOINTS / "qwen3", dtype=x) for x in (np.float32, jnp.bfloat16)
    )
    assert {x.dtype.name for x in jax.tree.leaves(half)} == {"bfloat16"}
    exact, rounded = logits_of(full, TOKENS), logits_of(half, TOKENS)
    assert rounded.dtype == np.float32
    assert 1e-4 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 0.03


def test_a_new_model_is_nearly_uniform_and_sweeps_by_vmap():
    architecture = llm.Architecture(vocab_size=12, tie_embeddings=False, qkv_bias=True)

    def first_loss(key):
        return loss(llm.Decoder.create(key, architecture)) / MASK.sum()

    losses = jax.jit(jax.vmap(first_loss))(jax.random.split(KEY, 3))
    assert len(set(losses.tolist())) == 3
    np.testing.assert_allclose(losses, -np.log(12), atol=0.3)


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: llm.Architecture(hidden_size=10), "multiple of num_heads"),
        (lambda: llm.Architecture(head_size=3), "even"),
        (lambda: llm.Architecture(mixer="gdn", qk_norm=True), "qk_norm"),
        (lambda: llm.Architecture(mixer="atention"), "attention"),
        (lambda: llm.Architecture(mixer=("gdn", "atention")), "mixer.*attention"),
        (lambda: llm.Architecture(mixer=("gdn", "gdn", "attention")), "multiple of the 3 names"),
        (lambda: llm.Architecture(mixer=()), "mixer"),
        (lambda: tiny().replace(delta_implementation="triton"), "pallas_gpu"),
        (lambda: tiny().hidden_of_documents(TOKENS, TOKENS[:1]), "segment_ids must be"),
        (lambda: tiny(causal=False).hidden_of_documents(TOKENS, TOKENS), "causal=False"),
        (lambda: tiny()([[1, 12]]), "Token 12 is outside"),
        (lambda: tiny()([[1, 2], [3]]), "differ in length"),
        (lambda: tiny()([1, 2]), r"integers \[B, T\]"),
        (lambda: tiny()(TOKENS, MASK[:1]), "mask is"),
        (lambda: tiny().replace(dtype="float16"), "dtype"),
        (lambda: tiny().with_lora(KEY, 0), "rank"),
        (lambda: tiny().with_lora(KEY, 1).with_lora(KEY, 1), "already"),
        (lambda: tiny().shard(jax.make_mesh((1,), ("rows",))), "'data', 'model'"),
    ],
)
def test_bad_input_is_named(call, named):
    with pytest.raises(ConfigError, match=named):
        call()


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["2,2", "4,1", "1,4"])
def test_four_devices_match_one(shape):
    four = {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    script = f"from tests.llm.models.test_decoder import compare_on_mesh; compare_on_mesh({shape})"
    assert run_python("-c", script, env=four | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}) == "same\n"


def compare_on_mesh(*shape):
    mesh, (tokens, mask) = (
        jax.make_mesh(shape, ("data", "model")),
        llm.pad_left(rows_of(9, 4, 2, 7)),
    )
    one = llm.load_model(CHECKPOINTS / "llama")
    four = llm.load_model(CHECKPOINTS / "llama", mesh=mesh)
    for model in (four, one.shard(mesh)):
        matrices = (x for x in jax.tree.leaves(model) if x.ndim == 2)
        assert all(x.addressable_shards[0].data.size == x.size // 4 for x in matrices)

    def outcomes(model):
        value, gradient = jax.jit(jax.value_and_grad(loss))(model, tokens, mask)
        return value, gradient.params, llm.sample(KEY, model, tokens, mask, max_new_tokens=6)

    assert_trees_close(outcomes(four), outcomes(one), atol=2e-4)
    print("same")
