"""Models whose blocks have delta rules, alone or beside attention."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import ConfigError, llm
from jaxrl.kernels.delta import dispatch
from jaxrl.llm.models import checkpoint, decoder, peft_adapter
from jaxrl.llm.models.tokenizer import byte_tokenizer
from tests.helpers import assert_trees_close, run_python
from tests.llm.helpers import KEY, rows_of, shaken, tiny

HYBRID = ("pgdn", "attention")
TOKENS = np.array(rows_of(6, 6, 6, 6))
IDS = np.arange(6) // np.arange(2, 6)[:, None]


def test_a_pattern_repeats_over_the_blocks():
    architecture = llm.Architecture(mixer=["dn", "kda", "attention"], num_layers=6, qk_norm=True)
    assert architecture.mixers == ("dn", "kda", "attention", "dn", "kda", "attention")
    layers = checkpoint.abstract_model(architecture, "float32").params["layers"]
    assert ["q_norm" in x for x in layers] == [False, False, True] * 2
    assert ["g_up" in x.get("mixer", ()) for x in layers] == [False, True, False] * 2
    assert llm.Architecture(mixer=("gdn", "gdn")) == llm.Architecture(mixer="gdn")


@pytest.mark.parametrize(
    ("mixer", "gates"),
    [
        ("dn", 8 * 1024),
        ("pgdn", 4 * 8 * 1024 + 5 * 8),
        ("kda", 8 * 1024 + 2 * (2 * 128 * 1024 + 1024) + 8),
    ],
)
def test_the_parameters_of_the_papers_340m_and_355m_models(mixer, gates):
    sizes = {"vocab_size": 32_000, "hidden_size": 1024, "mlp_size": 2816, "num_heads": 8}
    architecture = llm.Architecture(**sizes, num_layers=24, mixer=mixer, output_gate=mixer == "kda")
    block = 4 * 1024**2 + 3 * 1024 * 2816 + 2 * 1024 + 4 * 3 * 1024 + 128 + gates
    assert architecture.num_parameters == 32_001 * 1024 + 24 * block
    assert architecture.num_parameters == pytest.approx(355e6 if mixer == "kda" else 340e6, 0.01)


def test_the_loop_traces_each_stretch_of_the_pattern_once():
    def products(**options):
        model = checkpoint.abstract_model(llm.Architecture(**options), "float32")
        traced = jax.make_jaxpr(lambda x: x(TOKENS))(model.replace(remat=True))
        return str(traced).count("dot_general")

    shallow = products(mixer=("dn", "attention"), num_layers=2)
    assert products(mixer=("dn", "dn", "dn", "attention"), num_layers=12) == shallow


def test_the_implementation_serves_several_tokens_and_not_one(monkeypatch):
    asked, run = [], dispatch.run

    def noting(inputs, implementation, *others):
        asked.append(implementation)
        return run(inputs, None, *others)

    model = checkpoint.abstract_model(llm.Architecture(mixer="dn", hidden_size=24), "float32")
    monkeypatch.setattr(dispatch, "run", noting)
    for tokens in (TOKENS, TOKENS[:, :1]):
        jax.eval_shape(
            llm.Decoder.__call__, model.replace(delta_implementation="pallas_gpu"), tokens
        )
    assert asked == ["pallas_gpu", None]


@pytest.mark.slow(optimized=False)
def test_a_hybrid_is_saved_with_its_adapters_merged_and_without_its_kernel(tmp_path):
    model = tiny(mixer=HYBRID, output_gate=False, vocab_size=257).with_lora(KEY, 2)
    assert [sorted(x) for x in model.adapters] == [
        ["down", "gate", "output", "qkv", "up"],
        ["down", "gate", "k", "output", "q", "up", "v"],
    ]
    model = model.replace(adapters=shaken(model.adapters))
    saved = model.replace(delta_implementation="pallas_gpu")
    llm.save_model(tmp_path, saved, byte_tokenizer())
    loaded = llm.load_model(tmp_path)
    assert loaded.architecture == model.architecture and loaded.delta_implementation is None
    np.testing.assert_allclose(loaded(TOKENS), model(TOKENS), atol=2e-4)
    with pytest.raises(ConfigError, match="mixer=pgdn,attention, so transformers has no class"):
        peft_adapter.check_layout(model.architecture)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "mixer"), [("2,2", "pkda"), ("1,4", "pgdn")])
def test_four_devices_match_one(shape, mixer):
    four = {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    script = f"from {__name__} import compare_on_mesh; compare_on_mesh(({shape}), {mixer!r})"
    assert run_python("-c", script, env=four | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}) == "same\n"


def compare_on_mesh(shape, mixer):
    decoder.is_tiny = lambda architecture: False
    one = tiny(mixer=(mixer, mixer, "attention"), num_layers=3, num_heads=4)
    four = one.shard(jax.make_mesh(shape, ("data", "model")))
    for name in ("qkv", "output", "beta"):
        kernel = four.params["layers"][1]["mixer"][name]["kernel"]
        assert kernel.addressable_shards[0].data.size == kernel.size // 4

    @jax.jit
    def outcomes(model):
        gradient = jax.grad(lambda x: jnp.sin(x.hidden_of_documents(TOKENS, IDS)).mean())
        return gradient(model).params, model.hidden(TOKENS, None, model.empty_cache(4, 6))

    assert_trees_close(outcomes(four), outcomes(one), atol=1e-4)
    print("same")
