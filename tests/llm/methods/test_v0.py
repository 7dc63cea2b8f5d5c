import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import llm
from jaxrl.llm.methods.v0.allocation import allocate, utility
from jaxrl.llm.methods.v0.network import Context, Encoded, Queries, ValueNetwork, encode
from jaxrl.llm.models.pretrained import open_pretrained
from jaxrl.llm.models.tokenizer import byte_tokenizer
from tests.helpers import assert_trees_equal
from tests.llm.helpers import KEY, LETTERS, SMALL_MODEL, scripted_context, tiny

RNG = np.random.default_rng(0)
FEATURES, OUTCOMES = np.float32(RNG.normal(size=(12, 3))), np.float32(RNG.random(9))
CONTEXT = Context(features=FEATURES[3:], outcomes=OUTCOMES, is_known=np.ones(9, bool))
HEAD = ValueNetwork(
    adapter=None, log_kernel=jnp.log(jnp.array([2, 0.5, 3])), calibration=jnp.array([1.0, 0])
)


def test_the_head_is_kernel_regression_on_standardised_features():
    z = (FEATURES - FEATURES[3:].mean(0)) / FEATURES[3:].std(0)
    kernel = np.exp(-((z[:, None] - z[3:]) ** 2).mean(-1) / (2 * 2**2))
    weights = np.linalg.solve(kernel[3:] + 0.251 * np.eye(9), OUTCOMES - OUTCOMES.mean())
    expected = 1 / (1 + np.exp(-3 * (2 * (OUTCOMES.mean() + kernel[:3] @ weights) - 1)))
    np.testing.assert_allclose(HEAD.predict(FEATURES[:3], CONTEXT), expected, 1e-4)


def test_order_and_unknown_entries_change_nothing_and_opposite_results_mirror():
    plain, order = HEAD.predict(FEATURES[:3], CONTEXT), RNG.permutation(9)
    padded = jax.tree.map(
        lambda x: np.concatenate([x[order], x[:2] * np.nan if x.dtype != bool else ~x[:2]]), CONTEXT
    )
    np.testing.assert_allclose(HEAD.predict(FEATURES[:3], padded), plain, 1e-4)
    mirrored = HEAD.predict(FEATURES[:3], CONTEXT.replace(outcomes=1 - OUTCOMES))
    np.testing.assert_allclose(mirrored, 1 - plain, 1e-4)


def test_an_offset_leaves_the_ranking_term_alone_and_changes_the_cross_entropy():
    scores, outcomes = jnp.array([[1.0], [-1]]), jnp.array([[0.75], [0]])
    ranking, entropy = (llm.ValueFit(ranking_weight=x).loss for x in (1, 0))
    assert (
        ranking(scores, outcomes)
        == ranking(scores + 3, outcomes)
        == pytest.approx(np.log1p(np.exp(-2)))
    )
    assert entropy(scores, outcomes) == pytest.approx(np.log1p(np.exp(-1)) + 0.125)
    assert entropy(scores + 3, outcomes) > 1.5


def test_every_prompt_starts_with_the_same_queries_and_no_gradient_reaches_the_encoder():
    queries, params = jax.jit(Queries(4).init_with_output)(KEY, FEATURES)
    np.testing.assert_array_equal(queries, [params["params"]["base"]] * 12)
    tokens = jnp.arange(6).reshape(2, 3)
    gradients = jax.grad(lambda x: encode(x, tokens, tokens > 0).states.sum())(tiny(num_layers=1))
    assert not any(x.any() for x in jax.tree.leaves(gradients))


def test_the_allocation_is_exact_where_greedy_choices_are_not():
    chances = jnp.array([0, 0.1, 0.5, 0.9, 1])
    counts = allocate(chances, 16, 2, 8)
    assert counts.tolist() == [2, 8, 2, 2, 2]
    assert utility(chances, counts).sum() == pytest.approx(4.4363, abs=1e-4)
    assert utility(chances, np.array([2, 2, 8, 2, 2])).sum() == pytest.approx(4.3287, abs=1e-4)
    every = np.array([x for x in itertools.product(range(2, 9), repeat=5) if sum(x) == 16])
    for p in np.random.default_rng(1).random((20, 5), np.float32):
        best = (every * (1 - p) * (1 - (1 - p) ** (every - 1))).sum(1).max()
        assert utility(p, allocate(p, 16, 2, 8)).sum() == pytest.approx(best, 1e-5)


def test_rollouts_are_even_until_both_classes_are_known_and_then_follow_the_prediction():
    def play(prompts, group_size):
        return [
            1 if x else place % 2 * (place % 4 == 1) for place, x in enumerate(prompts.ids.tolist())
        ]

    scheduler, task = llm.Allocation(predictor="average"), llm.TextTask(LETTERS[:3], LETTERS[3:])
    context = scripted_context(llm.GRPO(batch_size=3, group_size=4), task, play)
    state, counts = scheduler.init(KEY, context), []
    for key in jax.random.split(KEY):
        state, rows, _ = scheduler.collect(key, state, context)
        counts.append(np.bincount(rows.ids).tolist())
        assert len({*zip(rows.ids.tolist(), rows.group.tolist(), strict=True)}) == 3
    assert counts == [[4, 4, 4], [8, 2, 2]] and state.context.is_known.sum() == 6
    assert sorted(state.context.outcomes[:6].tolist()) == [0.25, 0.25, 1, 1, 1, 1]


@pytest.mark.slow
def test_fitting_finds_the_one_feature_that_matters_and_calibrates():
    rng = np.random.default_rng(0)
    states = np.float32(rng.normal(size=(400, 1, 48)))
    prompts = Encoded(states=states, mask=np.ones((400, 1), bool))
    outcomes = np.float32([states[:, 0, 0] > 0.8, states[:, 0, 0] < -0.8])
    errors = []
    for rate in (0, 1e-2):
        fit = llm.ValueFit(num_queries=1, context_size=64, updates=500, learning_rate=rate)
        network = fit(KEY, jax.tree.map(lambda x: x[:300], prompts), outcomes[:, :300])
        features = network.features(prompts)
        context = Context(
            features=features[:64], outcomes=outcomes[0, :64], is_known=np.ones(64, bool)
        )
        chances = network.predict(features[300:], context)
        errors.append(np.mean((chances - outcomes[0, 300:]) ** 2))
    assert (
        errors[1] < 0.07 < 0.12 < errors[0]
        and abs(chances.mean() - outcomes[0, 300:].mean()) < 0.06
    )


@pytest.mark.slow(optimized=False)
def test_swapping_track_records_reverses_the_ranking_routes_and_survives_a_file(tmp_path):
    model = tiny(vocab_size=257, num_layers=1)
    llm.save_model(folder := tmp_path / "encoder", model, byte_tokenizer())
    sums, words = [f"{x}+{x}=" for x in range(20)], [f"spell {x}" for x in "abcdefghijklmnopqrst"]
    adder = dict.fromkeys(sums[2:], 1.0) | dict.fromkeys(words[2:], 0.0)
    speller = {prompt: 1 - rate for prompt, rate in adder.items()}
    llm.ValueModel.fit(folder, [adder, speller], updates=30, context_size=16).save(
        tmp_path / "v0.npz"
    )
    value, asked = llm.ValueModel.load(tmp_path / "v0.npz"), [*sums[:2], *words[:2]]
    assert_trees_equal(open_pretrained(*value.encoder).model("float32", None).params, model.params)
    assert value.predict(asked, adder).round().tolist() == [1, 1, 0, 0]
    assert value.predict(asked, speller).round().tolist() == [0, 0, 1, 1]
    routes = [value.route(asked, [adder, speller], [9, 1], x).tolist() for x in (1, 0.8, 0.3)]
    assert routes == [[0, 0, 1, 1], [0, 0, 1, 1], [1, 1, 1, 1]]

    task, scheduler = llm.TextTask(LETTERS), llm.Allocation(value_model=str(tmp_path / "v0.npz"))
    grpo = llm.GRPO(model=str(folder), scheduler=scheduler)
    grpo.check(task)
    assert_trees_equal(grpo.init(KEY, task).schedule.network, value.network)
    with pytest.raises(jaxrl.ConfigError, match="must start from that"):
        llm.GRPO(architecture=SMALL_MODEL, scheduler=scheduler).check(task)
    with pytest.raises(jaxrl.ConfigError, match="The rate of 'a'=2 must be"):
        value.predict(asked, {"a": 2})
