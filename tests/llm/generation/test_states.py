"""Sampling from delta rules and from hybrids, beside a pass over the whole text."""

import jax
import numpy as np
import pytest

from jaxrl import ConfigError, llm
from jaxrl.core import trees
from jaxrl.llm.generation import lanes, layout, sampler, slots
from tests.llm.helpers import KEY, logits_of, rows_of, tiny

HYBRID = ("pgdn", "attention")
START, *RESTS = rows_of(40, 3, 3, 9)
# One token, one that fills pages, two that share pages and one that cannot, and one twice.
PROMPTS = [[3], START[:33], *(START + x for x in RESTS), RESTS[2], RESTS[2]]
SLOW = pytest.mark.slow(optimized=False)


def assert_drawn_from_a_whole_pass(model, prompts, drawn):
    tokens, mask = (x.repeat(len(drawn.mask) // len(prompts), 0) for x in llm.pad_left(prompts))
    joined = np.hstack([tokens, drawn.tokens]), np.hstack([mask, drawn.mask])
    logits = logits_of(model, *joined)[:, tokens.shape[1] - 1 : -1]
    expected = np.take_along_axis(jax.nn.log_softmax(logits), drawn.tokens[..., None], 2)[..., 0]
    np.testing.assert_allclose(drawn.log_probs[drawn.mask], expected[drawn.mask], atol=2e-4)


@pytest.mark.parametrize(
    ("mixer", "page", "batch_size"),
    [
        pytest.param(HYBRID, 16, 3, id="pages"),
        pytest.param(HYBRID, 256, 3, marks=SLOW, id="one_page"),
        pytest.param(HYBRID, 256, None, marks=SLOW, id="one_program"),
        pytest.param("pkda", 256, 3, marks=SLOW),
    ],
)
def test_a_row_in_a_used_slot_has_the_log_probs_of_a_whole_pass(
    mixer, page, batch_size, monkeypatch
):
    monkeypatch.setattr(layout, "_LARGEST_PAGE_OF_A_HYBRID", page)
    model, options = tiny(mixer=mixer), {"max_new_tokens": 40, "end_tokens": [5], "group_size": 3}
    drawn = llm.sample(KEY, model, *llm.pad_left(PROMPTS), batch_size=batch_size, **options)
    lengths = drawn.mask.sum(1)
    assert lengths.min() < 8 and lengths.max() > 16
    assert_drawn_from_a_whole_pass(model, PROMPTS, jax.device_get(drawn))


def test_only_attention_takes_more_memory_for_a_longer_reply():
    def sizes(mixer, limit):
        architecture = llm.Architecture(mixer=mixer)
        model = llm.Decoder(params={}, architecture=architecture)
        shapes = layout.Layout.create(model, 4, 2, 20, limit)
        caches = slots._empty_caches.eval_shape(model, shapes, architecture.mixers)
        return [*map(trees.size_in_bytes, caches), sampler._cache_bytes(model, 4, 20 + limit)]

    # S, A and three inputs of the convolution, for four slots, two prompts and a blank row.
    state = 4 * (4 * 16 * 16 + 4 * 16 + 3 * 3 * 64)
    assert sizes("pgdn", 1) == sizes("pgdn", 10**6) == [7 * state, 7 * state, 2 * 4 * state + 4]
    short, long = sizes(HYBRID, 1), sizes(HYBRID, 1000)
    assert short[0] == long[0] == 7 * state and long[1] > 10 * short[1]


@SLOW
def test_a_model_without_attention_writes_past_its_max_length():
    model, prompts = tiny(mixer="gdn", max_length=8), rows_of(12)
    drawn = jax.device_get(llm.sample(KEY, model, prompts, max_new_tokens=20))
    assert drawn.mask.all()
    assert_drawn_from_a_whole_pass(model, prompts, drawn)


@pytest.mark.parametrize("options", [{"mixer": HYBRID}, {"mixer": "gdn", "causal": False}])
def test_other_models_keep_to_their_max_length(options):
    architecture = llm.Architecture(max_length=8, **options)
    with pytest.raises(ConfigError, match="more than the model's 8"):
        sampler.check_lengths(architecture, [4], 5)
    assert architecture.length_limit(100) == 8
    assert architecture.replace(mixer="gdn", causal=True).length_limit(100) == 100


@pytest.mark.parametrize("seed", range(6))
def test_a_page_is_read_after_the_one_before_and_only_the_first_is_short(seed, monkeypatch):
    """Drives one lane with no model. A page's state is all the tokens up to its end."""
    monkeypatch.setattr(layout, "_LARGEST_PAGE_OF_A_HYBRID", 16)
    rng = np.random.default_rng(seed)
    prompts = [START[: rng.choice([0, 20, 36])] + x for x in rows_of(*rng.integers(1, 4, 20))]
    model = llm.Decoder(params={}, architecture=llm.Architecture(mixer=HYBRID))
    shapes = layout.Layout.create(model, rng.integers(1, 9), 20, 39, 1)
    (lane,), states, started = lanes.deal(shapes, prompts, np.ones(20, bool)), {}, []
    while len(started) < 20:
        while due := lane.pages_due():
            rows, before = lane.read(shapes.reads[due >= shapes.reads[1]]), dict(states)
            for tokens, table, place in zip(rows.tokens, rows.tables, rows.places, strict=True):
                assert not place or tokens.min() >= 0
                earlier = before[table[place // 16 - 1]] if place else []
                states[table[place // 16]] = earlier + tokens[tokens >= 0].tolist()
        rows, ids, _ = lane.decode(lane.fill_slots())
        for table, place, row in zip(rows.tables, rows.places, ids, strict=True):
            assert (states[table[place // 16 - 1]] if place else []) == prompts[row][:-1]
        started += ids.tolist()
        lane.advance(ids, ids >= 0)
    assert sorted(started) == list(range(20))
