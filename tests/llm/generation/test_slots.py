"""Continuous batching, beside the sampler that decodes all rows at once over a plain cache."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import ConfigError, envs, llm
from jaxrl.core import hardware, trees
from jaxrl.llm.generation import lanes, layout, pages, sampler, slots
from jaxrl.llm.training import evaluation
from tests.helpers import run_python
from tests.llm.helpers import KEY, rows_of, shaken, tiny

START, *RESTS = rows_of(37, 1, 20, 33, 5)
# One token, one that ends a page, some with a common start, and one twice.
PROMPTS = [[3], START[:17], *(START + x for x in RESTS), RESTS[1], [3]]
OPTIONS = {"max_new_tokens": 40, "end_tokens": [5], "sampling": llm.Sampling(temperature=2)}
QWEN = llm.Architecture(
    vocab_size=151_936,
    hidden_size=1536,
    mlp_size=8960,
    num_layers=28,
    num_heads=12,
    num_kv_heads=2,
)


def sample(model, prompts=PROMPTS, **options):
    return jax.device_get(llm.sample(KEY, model, *llm.pad_left(prompts), **OPTIONS | options))


def assert_same(found, expected, atol=1e-4):
    for name, x in vars(expected).items():
        np.testing.assert_allclose(getattr(found, name), x, atol=atol, err_msg=name)


def with_adapters(model):
    model = model.with_lora(KEY, 2)
    return model.replace(adapters=shaken(model.adapters))


@pytest.mark.parametrize(
    "make",
    [
        tiny,
        pytest.param(
            lambda: with_adapters(tiny(num_heads=4, num_kv_heads=2, qk_norm=True, qkv_bias=True)),
            marks=pytest.mark.slow(optimized=False),
        ),
        pytest.param(lambda: tiny(mixer="pgdn"), marks=pytest.mark.slow(optimized=False)),
    ],
)
def test_a_reply_is_the_same_whatever_its_neighbours_the_slots_or_the_order(make):
    model = make()
    expected = sample(model, group_size=3)
    lengths = expected.mask.sum(1)
    assert lengths.min() < 4 and lengths.max() > 16
    assert len({tuple(x) for x in expected.tokens}) > 18
    assert_same(sample(model, group_size=3, batch_size=10), expected)
    rows = np.random.default_rng(0).permutation(24)[:11]
    found = sample(model, [PROMPTS[x // 3] for x in rows], row_ids=rows, batch_size=1)
    assert_same(found, jax.tree.map(lambda x: x[rows], expected))


@pytest.mark.parametrize("batch_size", [None, 10])
def test_a_row_with_a_negative_id_stays_empty_and_progress_counts_the_rest(batch_size):
    ids, counts = np.where(np.arange(24) % 5, np.arange(24), -1), []
    found = sample(tiny(), group_size=3, batch_size=batch_size, row_ids=ids, progress=counts.append)
    whole = sample(tiny(), group_size=3)
    assert_same(found, jax.tree.map(lambda x: x * (ids >= 0)[:, None], whole))
    assert sum(counts) == 19


def test_a_row_of_nan_leaves_nothing_in_its_slot():
    model = tiny(tie_embeddings=False)
    table = jnp.asarray(model.params["embedding"]).at[11].set(jnp.nan)
    model = model.replace(params=model.params | {"embedding": table})
    greedy = {"sampling": llm.Sampling(temperature=0), "end_tokens": [11], "batch_size": 1}
    found = sample(model, [[1, 11, 1], [2, 4, 7]], **greedy)
    assert np.isnan(found.log_probs[0]).all() and np.isfinite(found.log_probs[1]).all()


@pytest.mark.slow(optimized=False)
def test_float32_weights_are_cast_before_the_first_step(monkeypatch):
    seen, apply = set(), slots._apply_blocks

    def noting(*arguments):
        seen.update(str(x.dtype) for x in jax.tree.leaves(arguments[3]) if x.ndim == 2)
        return apply(*arguments)

    monkeypatch.setattr(slots, "_apply_blocks", noting)
    model = tiny().replace(dtype="bfloat16")
    found = sample(model, batch_size=8, max_new_tokens=1)
    assert seen == {"bfloat16"}
    np.testing.assert_allclose(
        found.entropies, sample(model, max_new_tokens=1).entropies, atol=0.05
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.slow
def test_no_program_copies_the_cache_and_the_estimate_covers_them(dtype):
    model = jax.device_put(tiny().replace(dtype=dtype))
    sizes = 64, 64, 1500, 512
    shapes = layout.Layout.create(model, *sizes)
    cache = trees.size_in_bytes(slots._empty_caches.eval_shape(model, shapes, ("attention",)))
    programs = slots.lower_programs(model, shapes, llm.Sampling()).values()
    most = max(x.compile().memory_analysis().temp_size_in_bytes for x in programs)
    assert most < cache / 4
    assert 1 <= layout.working_bytes(model, *sizes) / (2 * cache + most) < 1.2


@pytest.mark.slow(optimized=False)
def test_an_accelerators_tiles_and_passes_give_the_same_replies(monkeypatch):
    model = tiny(num_layers=3)
    expected = sample(model, max_new_tokens=20)
    monkeypatch.setattr(hardware, "platform", lambda: "gpu")
    monkeypatch.setattr(pages, "_ACCELERATORS_TILE", (3, 100))
    assert_same(sample(model, max_new_tokens=20, batch_size=7), expected)


@pytest.mark.slow(optimized=False)
@pytest.mark.parametrize("name", ["Arithmetic", "KeyDoor"])
def test_an_evaluation_in_slots_has_the_scores_of_one_batch(name, monkeypatch):
    trainer = llm.GRPO(rollout=llm.MultiTurn()) if name == "KeyDoor" else llm.GRPO()
    dataset, model = trainer.dataset(envs.make(name)), tiny(vocab_size=257)
    asked, in_slots = [], sampler.sample_in_slots

    def noting(key, model, prompts, row_ids, shapes, *others):
        asked.append((len(row_ids), shapes.slots))
        return in_slots(key, model, prompts, row_ids, shapes, *others)

    def scores(**options):
        return evaluation.score_completions(
            KEY, model, dataset, count=8, max_new_tokens=3, **options
        )

    expected = scores()
    monkeypatch.setattr(evaluation, "is_tiny", lambda _: False)
    monkeypatch.setattr(sampler, "sample_in_slots", noting)
    jax.tree.map(np.testing.assert_allclose, scores(batch_size=2), expected)
    assert set(asked) == {(8, 2)}


def play(prompts, lengths, count, limit=64):
    """Drives one lane with no model. A page holds the tokens up to its end, or a row's number."""
    group_size, width = len(lengths) // len(prompts), max(map(len, prompts))
    shapes = layout.Layout.create(tiny(), count, len(prompts), width, limit)
    (lane,) = lanes.deal(shapes, prompts, np.ones(len(lengths), bool))
    held, tokens_read, batches = {}, 0, []
    while True:
        while due := lane.pages_due():
            rows = lane.read(shapes.reads[due >= shapes.reads[1]])
            tokens_read += (rows.tokens >= 0).sum()
            for tokens, table, place in zip(rows.tokens, rows.tables, rows.places, strict=True):
                before = held[table[place // 16 - 1]] if place else []
                held[table[place // 16]] = before + tokens[tokens >= 0].tolist()
        if not (live := lane.fill_slots()):
            return tokens_read, batches
        rows, ids, steps = lane.decode(shapes.batch_for(live))
        for table, place, row in zip(rows.tables, rows.places, ids[:live], strict=False):
            start = prompts[row // group_size][:-1]
            for column, page in enumerate(table[: place // 16 + 1]):
                if column * 16 < len(start):
                    assert held[page] == start[: (column + 1) * 16]
                elif column * 16 == place:
                    held[page] = row
                assert 0 < page < shapes.pages and (column * 16 < len(start) or held[page] == row)
        batches.append((live, len(ids)))
        lane.advance(ids, steps + 1 == lengths[ids])


def test_a_prompt_is_read_once_for_its_group_and_a_common_start_once():
    prompts = [[*START, k, *x] for k, x in enumerate(RESTS)]
    tokens_read, _ = play(prompts, np.full(32, 3), 5)
    assert tokens_read == sum(len(x) - 1 for x in prompts) - 3 * 32


def test_slots_stay_full_while_rows_wait_and_then_the_batch_narrows():
    lengths = np.random.default_rng(0).integers(1, 65, 200)
    live, sizes = np.transpose(play(rows_of(*[9] * 50), lengths, 32)[1])
    assert live.sum() == lengths.sum() and (np.diff(live) <= 0).all() and live[0] == 32
    assert set(sizes) <= {1, 8, 16, 24, 32} and (sizes - live < 8).all()


@pytest.mark.parametrize("seed", range(8))
def test_no_page_is_lost_or_lent_twice(seed):
    rng = np.random.default_rng(seed)
    starts, count = rows_of(0, 16, 40), rng.integers(1, 40)
    rests = (rng.integers(0, 2, rng.integers(1, 24)).tolist() for _ in range(count))
    prompts = [starts[rng.integers(3)] + x for x in rests]
    lengths = rng.integers(1, 40, count * rng.integers(1, 5))
    assert sum(x for x, _ in play(prompts, lengths, rng.integers(1, 9))[1]) == lengths.sum()


def test_groups_that_lack_rows_give_no_lane_more_prompts_than_it_has_pages_for():
    mesh = jax.sharding.AbstractMesh((2, 1), ("data", "model"))
    shapes = layout.Layout.create(tiny().replace(mesh=mesh), 128, 16, 32, 8)
    is_wanted = ((np.arange(8) == 0) | np.isin(np.arange(16), [13, 15])[:, None]).ravel()
    dealt = lanes.deal(shapes, [[x] * 32 for x in range(16)], is_wanted)
    for lane in dealt:
        lane.read(lane.pages_due())
    assert sum(lane.fill_slots() for lane in dealt) == 30


def test_a_batch_that_is_too_large_gets_the_slots_that_fit(monkeypatch):
    monkeypatch.setattr(hardware, "platform", lambda: "gpu")
    monkeypatch.setattr(hardware, "usable_memory", lambda: 48 * 10**9)
    model, sizes = llm.Decoder(params={}, architecture=QWEN, dtype="bfloat16"), (128, 256, 1024)
    count = layout.count_slots(model, 1024, *sizes)
    token = 28 * 2 * 2 * 128 * 2
    assert 9e9 < token * (count * 1024 + 128 * 256) < 12e9
    with pytest.raises(ConfigError, match=r"1 rows of 2,000,256 tokens .* 60\.\d GB .* Use fewer"):
        layout.count_slots(model, 1024, 128, 256, 2_000_000)


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["2,2", "4,1", "1,4"])
def test_four_devices_match_one(shape):
    four = {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    script = (
        f"from tests.llm.generation.test_slots import compare_on_mesh; compare_on_mesh({shape})"
    )
    assert run_python("-c", script, env=four | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}) == "same\n"


def compare_on_mesh(*shape):
    mesh = jax.make_mesh(shape, ("data", "model"))
    for one in [
        tiny(num_heads=4, num_kv_heads=2),
        *[tiny(mixer=("dn", "attention"))] * (shape == (2, 2)),
    ]:
        found = sample(one.shard(mesh), PROMPTS[:7], group_size=3, batch_size=8)
        assert_same(found, sample(one, PROMPTS[:7], group_size=3))
    four = tiny(num_heads=4, num_kv_heads=2).shard(mesh)
    shapes = layout.Layout.create(four, 8, 7, 70, 40)
    keys = slots._empty_caches(four, shapes, ("attention",))[0].keys
    assert keys.addressable_shards[0].data.shape[:2] == (shapes.pages, 1 if shape[1] == 2 else 2)
    for program in slots.lower_programs(four, shapes, llm.Sampling()).values():
        program.compile()
    decoding = slots.lower_programs(four, shapes, llm.Sampling())["decode attention"]
    assert shape[1] > 1 or "all-" not in decoding.compile().as_text()
    print("same")
