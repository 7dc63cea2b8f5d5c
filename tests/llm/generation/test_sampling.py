import jax
import numpy as np
import pytest
import scipy.special
import scipy.stats

from jaxrl import ConfigError, llm
from jaxrl.llm.generation import sampler, token_distribution
from tests.llm.helpers import GREEDY, KEY, logits_of, rows_of, tiny

# The longest is read in several pieces, and the shortest is padding in all but the last.
PROMPTS, MASK = llm.pad_left(rows_of(3, 70, 33, 1))


def uncached_logits(model, completions, group_size=1):
    """Those from which each token should have been drawn."""
    tokens = np.concatenate([PROMPTS.repeat(group_size, 0), completions.tokens], 1)
    mask = np.concatenate([MASK.repeat(group_size, 0), completions.mask], 1)
    return np.float64(logits_of(model, tokens, mask))[:, PROMPTS.shape[1] - 1 : -1]


@pytest.mark.parametrize(
    "mixer", ["attention", pytest.param("pgdn", marks=pytest.mark.slow(optimized=False))]
)
def test_the_sampler_reports_what_an_uncached_pass_scores(mixer):
    model = tiny(mixer=mixer)
    options = {"max_new_tokens": 10, "end_tokens": [5, 6], "group_size": 3}
    for temperature in (0, 0.6, 1, 1.5):
        sampling = llm.Sampling(temperature=temperature)
        found = jax.device_get(llm.sample(KEY, model, PROMPTS, MASK, sampling=sampling, **options))
        log_probs = scipy.special.log_softmax(
            uncached_logits(model, found, 3) / (temperature or 1), -1
        )
        chosen = np.take_along_axis(log_probs, found.tokens[..., None], -1)[..., 0]
        entropies = scipy.stats.entropy(np.exp(log_probs), axis=-1)
        np.testing.assert_allclose(found.log_probs, chosen * found.mask, atol=1e-4)
        np.testing.assert_allclose(found.entropies, entropies * found.mask, atol=1e-4)
        is_greedy = (found.tokens == log_probs.argmax(-1))[found.mask].all()
        assert is_greedy == (temperature == 0)


@pytest.mark.parametrize("end_token", [0, 5])
def test_the_mask_ends_with_the_first_end_token_even_if_it_is_the_padding(end_token):
    options = {"max_new_tokens": 10, "group_size": 3, "sampling": llm.Sampling(temperature=3)}
    free = np.asarray(llm.sample(KEY, tiny(), PROMPTS, MASK, **options).tokens)
    ended = llm.sample(KEY, tiny(), PROMPTS, MASK, end_tokens=[end_token], **options)
    expected = (free == end_token).cumsum(1) - (free == end_token) == 0
    assert not expected.all() and expected[:, -1].any()
    np.testing.assert_array_equal(ended.mask, expected)
    np.testing.assert_array_equal(ended.tokens, free * expected)


def test_a_prompt_is_read_once_for_its_group_and_decoding_stops_early(monkeypatch):
    shapes, hidden = [], llm.Decoder.hidden

    def counted(model, tokens, *rest):
        jax.debug.callback(lambda x: shapes.append(x.shape), tokens)
        return hidden(model, tokens, *rest)

    monkeypatch.setattr(llm.Decoder, "hidden", counted)
    options = {"max_new_tokens": 500, "end_tokens": [*range(6)], "group_size": 5}
    found = llm.sample(KEY, tiny(), *llm.pad_left(rows_of(20, 32)), **options)
    longest = int(found.mask.sum(1).max())
    jax.effects_barrier()
    assert 1 < longest < 100 and shapes == [(2, 32), *[(10, 1)] * (longest - 1)]


@pytest.mark.parametrize(("shared", "shortest_rest", "read_once"), [(43, 1, 64), (32, 0, 32)])
def test_what_all_prompts_begin_with_is_read_once(shared, shortest_rest, read_once, monkeypatch):
    start, *rests = rows_of(shared, *[20, 5, 9] * 10, 1)
    prompts, mask = llm.pad_left([start + x for x in (*rests, rests[-1][:shortest_rest])])
    widths, hidden = [], llm.Decoder.hidden

    def counted(model, tokens, *rest):
        jax.debug.callback(lambda x: widths.append(x.shape[1] * (len(x) == 1)), tokens)
        return hidden(model, tokens, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(llm.Decoder, "hidden", counted)
        found = llm.sample(KEY, tiny(), prompts, mask, max_new_tokens=3, end_tokens=[99, shared])
        jax.effects_barrier()
    whole = np.hstack([prompts, found.tokens]), np.hstack([mask, found.mask])
    log_probs = scipy.special.log_softmax(logits_of(tiny(), *whole)[:, -4:-1], -1)
    expected = np.take_along_axis(log_probs, np.asarray(found.tokens)[..., None], -1)[..., 0]
    np.testing.assert_allclose(found.log_probs, expected, atol=1e-4)
    assert sum(widths) == read_once


def test_lengths_and_temperatures_share_a_program():
    before = sampler._sample._cache_size()
    for length, limit, temperature in ((1, 1, 0), (17, 32, 0.5), (32, 9, 2)):
        sampling = llm.Sampling(temperature=temperature, top_p=1 / limit)
        found = llm.sample(
            KEY, tiny(), rows_of(length) * 7, max_new_tokens=limit, sampling=sampling
        )
        assert found.tokens.shape == (7, limit) and found.mask.all()
    assert sampler._sample._cache_size() == before + 1


def test_padding_may_be_anywhere_and_sampling_sweeps_by_vmap():
    model = tiny()

    def tokens(key, temperature, prompts, mask):
        sampling = llm.Sampling(temperature=temperature)
        return llm.sample(key, model, prompts, mask, max_new_tokens=6, sampling=sampling).tokens

    keys, temperatures = jax.random.split(KEY, 2), np.float32([0, 1.5])
    scattered = np.array([[4, 9, 7, 2, 9]]), np.array([[1, 0, 1, 1, 0]])
    swept = jax.jit(jax.vmap(tokens, (0, 0, None, None)))(keys, temperatures, *scattered)
    for key, temperature, found in zip(keys, temperatures, swept, strict=True):
        np.testing.assert_array_equal(found, tokens(key, temperature, [[4, 7, 2]], None))


def kept_by_sorting(probabilities, top_k, top_p):
    order = np.argsort(-probabilities)[:top_k]
    shares = np.float64(probabilities[order]) / probabilities[order].sum()
    return sorted(order[shares.cumsum() - shares < top_p])


@pytest.mark.parametrize("top_k", [None, 1, 7, 1000])
def test_the_tokens_kept_are_those_that_sorting_finds(top_k):
    rng, keep = np.random.default_rng(0), jax.jit(llm.Sampling.kept)
    for top_p in (1e-6, 1, *rng.random(30)):
        probabilities = np.float32(scipy.special.softmax(rng.normal(0, rng.uniform(0.1, 3), 300)))
        kept = np.flatnonzero(keep(llm.Sampling(top_k=top_k, top_p=top_p), probabilities))
        assert kept.tolist() == kept_by_sorting(probabilities, top_k, top_p + (top_p == 1))
    np.testing.assert_array_equal(keep(llm.Sampling(top_p=0.5), np.float32([0, 1, 0])), [0, 1, 0])


@pytest.mark.parametrize(("top_k", "top_p"), [(None, 1), (20, 0.9)])
def test_draws_follow_the_tempered_and_cut_distribution(top_k, top_p):
    logits = np.float32(np.random.default_rng(0).standard_normal(50))
    sampling = llm.Sampling(temperature=1.4, top_k=top_k, top_p=top_p)
    rows = np.tile(sampling.log_probs(logits), (20_000, 1))
    counts = np.bincount(jax.jit(llm.Sampling.draw)(sampling, KEY, rows), minlength=50)
    expected = scipy.special.softmax(np.float64(logits) / 1.4)
    kept = kept_by_sorting(expected, top_k, top_p)
    assert np.flatnonzero(counts).tolist() == kept
    expected = 20_000 * expected[kept] / expected[kept].sum()
    assert scipy.stats.chisquare(counts[kept], expected).pvalue > 1e-3


def test_a_rows_noise_is_its_row_of_jaxs_gumbel_noise():
    words, rows = jax.random.key_data(KEY)[None], np.array([700, 3, 0, 2**20 + 3])
    found = jax.jit(token_distribution._gumbel, static_argnums=2)(words, rows, 48)
    expected = jax.random.gumbel(KEY, (701, 48), mode="high")
    np.testing.assert_allclose(found[:3], expected[rows[:3]], atol=1e-3)
    assert (found[3] != found[1]).all()


def test_a_tiny_temperature_is_greedy():
    options = {"max_new_tokens": 10, "end_tokens": [5, 6], "group_size": 3}
    cold, greedy = (
        llm.sample(KEY, tiny(), PROMPTS, MASK, sampling=x, **options)
        for x in (llm.Sampling(temperature=1e-37), GREEDY)
    )
    np.testing.assert_array_equal(cold.tokens, greedy.tokens)
    assert not (cold.log_probs.any() or cold.entropies.any())


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"max_new_tokens": 2000}, "Prompt 1 has 70 tokens"),
        ({"mask": MASK & [[1], [1], [0], [1]]}, "Prompt 2 has no tokens"),
        ({"group_size": 10**8}, "GB"),
        ({"group_size": 10**6, "batch_size": 10**7, "max_new_tokens": 100}, "smaller batch"),
        ({"batch_size": 0}, "batch_size"),
        ({"row_ids": [1, 2]}, "row_ids must be 4 integers"),
        ({"row_ids": [0, 1, 2, 2**31]}, "32 bits"),
        ({"end_tokens": 3}, "end_tokens"),
        ({"sampling": 0.7}, "Sampling"),
        ({"causal": False}, "causal=False"),
    ],
)
def test_bad_input_is_named(changes, named):
    options = {"mask": MASK, "max_new_tokens": 4} | changes
    with pytest.raises(ConfigError, match=named):
        llm.sample(KEY, tiny(causal=options.pop("causal", True)), PROMPTS, **options)
