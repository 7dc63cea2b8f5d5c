import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import llm
from jaxrl.llm.generation.unmasking import Trajectory, unmask_until
from jaxrl.llm.methods import agrpo
from jaxrl.llm.methods.agrpo import StepLoss, one_pass
from jaxrl.llm.training.micro_batches import token_scores
from tests.llm.denoisers import MASK, as_rows, blank, gradient, random_table
from tests.llm.helpers import KEY, LETTERS, SMALL_MODEL, LowTokens, bare_rows, loss_gradient, tiny

REWARDS = np.random.default_rng(1).uniform(size=(2, 2, 2)).astype(np.float32)
CENTERED = llm.GroupAdvantage(standardize=False)
TOKEN_MEAN = llm.ClippedLoss(averaging="token")


def estimator(count=1, **options):
    usual = {"by_entropy": True, "stratified": True, "per_step": 1, "end_tokens": ()}
    return agrpo.StepEstimator(count=count, **usual | {"mask_token": MASK} | options)


def sampled(model, sequence, sampling=None, group_size=1, ends=(), **options):
    plan = llm.Unmasking(order="random", **options).plan(sequence.places.shape[1])
    return as_rows(
        unmask_until(KEY, model, sequence, plan, sampling or llm.Sampling(), ends), group_size
    )


def with_advantages(rows):
    rows = rows.replace(rewards=jnp.asarray(REWARDS)[tuple(rows.tokens.T)])
    return rows.replace(advantages=CENTERED(rows))


def all_trajectories(params):
    """48 of them: the tokens, their steps, and the log-probabilities that they were drawn from."""
    found = []
    for steps, tokens in itertools.product(itertools.permutations(range(3)), np.ndindex(2, 2, 2)):
        states = np.where(np.array(steps) < np.array(steps)[:, None], tokens, MASK) @ [1, 3, 9]
        found.append((tokens, steps, states))
    tokens, steps, states = map(np.array, zip(*found, strict=True))
    return tokens, steps, jax.nn.log_softmax(params)[states, np.arange(3)]


def chances_of(params):
    tokens, _, log_probs = all_trajectories(params)
    return jnp.exp(jnp.take_along_axis(log_probs, tokens[..., None], 2).sum((1, 2))) / 6


def true_gradient(table):
    rewards = REWARDS[tuple(all_trajectories(table.params)[0].T)]
    return jax.grad(lambda params: chances_of(params) @ rewards)(jnp.asarray(table.params))


@pytest.mark.parametrize("by_entropy", [True, False])
def test_the_expected_gradient_is_exactly_that_of_the_expected_reward(by_entropy):
    table, pairs = random_table(3), np.array(list(np.ndindex(48, 48))).ravel()
    tokens, steps, log_probs = (x[pairs] for x in all_trajectories(table.params))
    drawn = Trajectory(
        tokens=jnp.asarray(tokens),
        mask=jnp.ones(tokens.shape, bool),
        log_probs=jnp.take_along_axis(log_probs, tokens[..., None], 2)[..., 0],
        entropies=-(jnp.exp(log_probs) * log_probs).sum(2),
        step=jnp.asarray(steps),
        support=None,
    )
    rows, made = with_advantages(as_rows(drawn, 2)), estimator(by_entropy=by_entropy)
    chances, live_steps = made.proposal(rows)
    every_step, weights = agrpo.draw_steps(chances.cumsum(1) - chances / 2, chances, live_steps)
    of_group = chances_of(table.params)[pairs].reshape(-1, 2).prod(1).repeat(2)[:, None]
    # The loss is a mean over views, and each view should count by its probability.
    weights *= of_group * chances * chances.size / 2
    views = made.views_at(blank(len(pairs), 3), rows, every_step, weights)
    expected = true_gradient(table) * (2 - 1) / 2 / 3
    np.testing.assert_allclose(-gradient(table, views, StepLoss()), expected, atol=2e-7)
    assert (np.abs(expected).sum((1, 2)) > 0).sum() == 19


@pytest.mark.slow(optimized=False)
def test_the_sampler_and_the_estimator_together_are_unbiased_and_diffu_grpo_is_not():
    table, sequence = random_table(3), blank(80_000, 3)
    rows = with_advantages(sampled(table, sequence, group_size=8))
    expected = true_gradient(table) * 7 / 8 / 3
    found = -gradient(table, estimator(2)(KEY, sequence, rows), StepLoss())
    assert np.linalg.norm(found - expected) < 0.04 * np.linalg.norm(expected)
    touched = np.abs(gradient(table, one_pass(0.0, MASK, KEY, sequence, rows), TOKEN_MEAN)).sum(
        (1, 2)
    )
    assert np.flatnonzero(touched).tolist() == [26]


@pytest.mark.slow(optimized=False)
def test_replay_gives_the_recorded_log_probabilities_under_both_cuts():
    model, sequence = tiny(causal=False), blank(8, 8, (3, 4))
    sampling = llm.Sampling(temperature=0.7, top_k=5, top_p=0.8)
    rows = sampled(model, sequence, sampling, steps=4, block_length=4)
    steps = jnp.tile(jnp.arange(4), (8, 1))
    views = estimator(per_step=2, mask_token=12).views_at(sequence, rows, steps, steps * 1.0)
    np.testing.assert_allclose(token_scores(model, views, sampling)[0], views.log_probs, atol=1e-4)
    np.testing.assert_allclose(
        views.log_probs.reshape(8, 8).sum(1), rows.log_probs.sum(1), atol=1e-5
    )
    assert (rows.notes["support"] < 0).any()
    other = model.replace(params=jax.tree.map(lambda x: -x, model.params))
    assert token_scores(other, views, sampling)[0].min() > -100  # The support is the recorded one.


@pytest.mark.parametrize("by_entropy", [True, False])
def test_the_weights_undo_the_proposal_over_the_live_steps(by_entropy):
    rows = bare_rows([4, 4, 4]).replace(
        tokens=jnp.array([[5, 5, 9, 9], [5, 9, 9, 9], [9, 9, 9, 9]]),
        entropies=jnp.array([[1, 2, 0.5, 3.0]] * 3),
        notes={"step": jnp.array([[2, 0, 1, 3], [0, 1, 2, 3], [0, 1, 2, 3]])},
    )
    chances, live_steps = estimator(by_entropy=by_entropy, end_tokens=(9,)).proposal(rows)
    assert live_steps.tolist() == [3, 1, 0]
    np.testing.assert_allclose(
        chances[0], np.array([4, 1, 2, 0]) / 7 if by_entropy else [1 / 3] * 3 + [0], 1e-6
    )
    uniforms = jnp.tile(jnp.append((jnp.arange(2100) + 0.5) / 2100, 1.0), (3, 1))
    steps, weights = agrpo.draw_steps(uniforms, chances, live_steps)
    values = np.array([3.0, -1, 7, 100])
    np.testing.assert_allclose((weights * values[steps])[:, :-1].mean(1), [3, 3, 0], 1e-4)
    assert steps.max(1).tolist() == [2, 0, 0]


def test_stratified_uniforms_fall_one_in_each_interval():
    drawn = np.asarray(agrpo.stratified(KEY, (6, 5))).ravel()
    assert sorted((30 * drawn).astype(int)) == list(range(30)) != list((30 * drawn).astype(int))


@pytest.mark.slow(optimized=False)
def test_in_one_step_the_gradient_is_the_length_times_diffu_grpos():
    table, sequence = random_table(3), blank(16, 3)
    rows = with_advantages(sampled(table, sequence, group_size=8, steps=1))
    baseline = one_pass(0.0, MASK, KEY, sequence, rows).replace(log_probs=rows.log_probs)
    ours = gradient(table, estimator(per_step=3)(KEY, sequence, rows), StepLoss())
    np.testing.assert_allclose(ours, 3 * gradient(table, baseline, TOKEN_MEAN), atol=1e-6)
    assert np.abs(ours).max() > 0.01


def test_the_loss_clips_and_weighs_its_divergence_by_the_ratio():
    rows = bare_rows([1, 1], advantages=jnp.array([1.0, -1]), notes={"weight": jnp.array([2.0, 3])})
    log_probs = np.log(np.float32([[1.5], [1.5]]))
    np.testing.assert_allclose(loss_gradient(StepLoss(), log_probs, rows), [[0], [2.25]], 1e-6)
    rows = rows.replace(advantages=jnp.zeros(2), reference_log_probs=jnp.zeros((2, 1)))
    # With the reference at the sampler, the penalty is 1 - ρ + ρ log ρ.
    found = loss_gradient(StepLoss(kl_weight=1), log_probs, rows)
    np.testing.assert_allclose(found[:, 0], 1.5 * np.log(1.5) * np.array([1, 1.5]), 1e-5)


@pytest.mark.slow(optimized=False)
def test_each_epoch_of_diffu_grpo_masks_the_prompt_anew_and_starts_at_a_ratio_of_1():
    task = llm.TextTask([row | {"prompt": 20 * row["prompt"][0]} for row in LETTERS])
    options = {"batch_size": 4, "group_size": 4, "max_new_tokens": 2, "num_epochs": 3}
    grpo = llm.DiffuGRPO(architecture=SMALL_MODEL, reward=LowTokens(), learning_rate=0.2, **options)
    context = grpo.step_context(task, state := grpo.init(KEY, task), 0)
    rows = grpo.scheduler.collect(KEY, state.schedule, context)[1]
    hidden = grpo.views(KEY, context, rows).prompts.tokens.reshape(3, 16, -1) == 257
    assert hidden[..., -2:].all() and hidden[..., :-2].mean() == pytest.approx(0.15, abs=0.04)
    assert (hidden[0] != hidden[1]).any()
    metrics = grpo.step(KEY, task, state, jnp.int32(0))[1]
    assert metrics["sampler_gap"].total < 1e-5 < metrics["clip_fraction"].total


def test_top_p_needs_a_support_that_can_be_stored():
    with pytest.raises(jaxrl.ConfigError, match="top_k"):
        llm.AGRPO(sampling=llm.Sampling(top_p=0.9))
